/* The CPU's entry in the backend table. */
#include <omp.h>
#include <string.h>

#include "cpu/by_row.h"
#include "cpu/cpu.h"
#include "cpu/limits.h"
#include "cpu/matmul.h"
#include "cpu/numa.h"
#include "cpu/tally.h"

typedef struct cpu_backend {
    backend table;
    host_memory memory;
    cpu_kernels kernels;
    numa_nodes nodes;
} cpu_backend;

static const cpu_backend *cpu_of(const backend *self) {
    return (const cpu_backend *)self;
}

/* ---- Memory ---- */

static uint64_t free_bytes(const backend *self) {
    (void)self;
    const machine here = infer_machine_here();
    return infer_machine_free_bytes(&here);
}

static void *allocate(const backend *self, size_t n_bytes, bool is_dense) {
    const host_memory *host = &cpu_of(self)->memory;
    bool is_huge = is_dense && n_bytes >= HUGE_PAGE_BYTES;
    void *memory = host->allocate(host->user, n_bytes, is_huge ? HUGE_PAGE_BYTES : BACKEND_ALIGNMENT);
    if (memory && is_huge)
        infer_cpu_advise_huge_pages(memory, n_bytes);
    return memory;
}

static void release(const backend *self, void *memory) {
    const host_memory *host = &cpu_of(self)->memory;
    if (memory)
        host->release(host->user, memory);
}

static device_fault copy(const backend *self, void *to, const void *from, size_t n_bytes) {
    (void)self;
    memcpy(to, from, n_bytes);
    return NULL;
}

static void close_backend(backend *self) {
    release(self, self);
}

static size_t page_bytes(const backend *self, const cache_spec *cache) {
    (void)self;
    size_t n_bytes =
        cache->kind == CACHE_RECURRENT ? infer_cpu_state_bytes(cache) : (size_t)page_layout_of(cache).n_bytes;
    return align_up(n_bytes, BACKEND_ALIGNMENT);
}

static void unpack_page(uint8_t *records, const cache_spec *cache, const void *page) {
    if (cache->kind == CACHE_RECURRENT)
        infer_cpu_move_state((float *)records, page, cache, false);
    else
        infer_cpu_unpack_page(records, cache, page);
}

static void pack_page(void *page, const cache_spec *cache, const uint8_t *records) {
    if (cache->kind == CACHE_RECURRENT)
        infer_cpu_move_state(page, (const float *)records, cache, true);
    else
        infer_cpu_pack_page(page, cache, records);
}

static device_fault tally(const backend *self, const attention_tally *job) {
    infer_cpu_tally(job, &cpu_of(self)->kernels, &cpu_of(self)->nodes);
    return NULL;
}

/* ---- Weights ---- */

static size_t packed_bytes(const backend *self, const op_weight *weight) {
    (void)self;
    const tensor_rows *rows = &weight->rows;
    panel_layout layout = infer_panel_layout(rows->type);
    switch (weight->use) {
    case WEIGHT_FLOATS: return (size_t)rows->n_rows * (size_t)rows->n_cols * sizeof(float);
    case WEIGHT_TABLE: return 0;
    case WEIGHT_MATRIX: break;
    }
    switch (order_of(weight, &layout)) {
    case BY_ROW: return infer_by_row_bytes(&layout, rows);
    case BY_COLUMN: return infer_by_column_bytes(&layout, rows);
    case AS_LIST:
    case AS_BITMASK: return infer_sparse_panel_offset(&layout, rows, rows->n_matrices, 0);
    default: return panel_offset(&layout, rows, rows->n_matrices, 0);
    }
}

static void place(const backend *self, const op_weight *weight, const op *ops, int32_t n_ops,
                  int32_t n_threads) {
    infer_numa_place(&cpu_of(self)->nodes, weight, packed_bytes(self, weight), ops, n_ops, n_threads);
}

static void pack_panel(const op_weight *weight, const panel_layout *layout, int32_t matrix, int32_t panel) {
    const tensor_rows *rows = &weight->rows;
    uint8_t *out = (uint8_t *)weight->packed + panel_offset(layout, rows, matrix, panel);
    if (has_row_scales(layout))
        infer_panel_pack_scales((float *)out, rows, matrix, panel);
    infer_panel_pack(out + block_offset(layout, 0), layout, rows, matrix, panel, 0,
                     count_blocks(layout, rows->n_cols));
}

static int32_t count_packers(const panel_layout *layout, int32_t n_cols, int32_t n_rows, int32_t n_threads) {
    const bool is_large = panel_bytes(layout, n_cols) * (size_t)count_panels(n_rows) > 256 << 10;
    return is_large ? infer_cpu_secure_threads(n_threads) : 1;
}

static device_fault pack(const backend *self, const op_weight *weight, int32_t matrix, int32_t first_row,
                         int32_t n_rows, int32_t n_threads) {
    (void)self;
    const tensor_rows *rows = &weight->rows;
    if (weight->use == WEIGHT_FLOATS) {
        for (size_t row = (size_t)first_row; row < (size_t)first_row + (size_t)n_rows; row++)
            infer_decode_row((float *)weight->packed + row * (size_t)rows->n_cols, rows->type,
                             tensor_row(rows, row), (size_t)rows->n_cols);
        return NULL;
    }
    const panel_layout layout = infer_panel_layout(rows->type);
    const matrix_order order = order_of(weight, &layout);
    const int32_t unit_rows = order == BY_COLUMN ? BAND_ROWS : PANEL_ROWS,
                  end = divide_up(first_row + n_rows, unit_rows);
#pragma omp parallel for num_threads(count_packers(&layout, rows->n_cols, n_rows, n_threads)) schedule(static)
    for (int32_t unit = first_row / unit_rows; unit < end; unit++)
        switch (order) {
        case IN_PANELS: pack_panel(weight, &layout, matrix, unit); break;
        case BY_ROW: infer_by_row_pack(weight->packed, &layout, rows, unit); break;
        case BY_COLUMN: infer_by_column_pack(weight->packed, &layout, rows, unit); break;
        case AS_LIST:
        case AS_BITMASK: infer_sparse_panel_pack(weight->packed, &layout, rows, matrix, unit); break;
        }
    return NULL;
}

/* ---- Running ---- */

static cpu_op *const ops[] = {
    [OP_EMBED] = infer_cpu_rowwise,        [OP_ROPE_ANGLES] = infer_cpu_rowwise,
    [OP_SELECT] = infer_cpu_rowwise,       [OP_NORM] = infer_cpu_rowwise,
    [OP_ROPE] = infer_cpu_rowwise,         [OP_ADD] = infer_cpu_elementwise,
    [OP_MUL] = infer_cpu_elementwise,      [OP_SCALE] = infer_cpu_elementwise,
    [OP_ACTIVATE] = infer_cpu_elementwise, [OP_GATHER] = infer_cpu_gather,
    [OP_LINEAR] = infer_cpu_linear,        [OP_LINEAR_BY_HEAD] = infer_cpu_linear_by_head,
    [OP_EXPERTS] = infer_cpu_experts,      [OP_ATTENTION] = infer_cpu_attention,
    [OP_CONVOLVE] = infer_cpu_convolve,    [OP_DELTA_SCAN] = infer_cpu_delta_scan,
};

/* The workspace is  this header | the team | shared scratch | each thread's own scratch. */
typedef struct workspace_plan {
    size_t team_offset, shared_offset, own_offset, own_bytes;
    bool shares_processors;
} workspace_plan;

static workspace_plan plan_workspace(const backend *self, const program *p) {
    size_t shared_bytes = 0, own_bytes = 0;
    for (const op *node = p->ops; node < p->ops + p->n_ops; node++) {
        worker w = {&cpu_of(self)->kernels, p};
        w.n_rows = node->on_selected_rows ? p->options.max_selected : p->options.max_rows;
        ops[node->kind](&w, node);
        shared_bytes = w.shared.n_used > shared_bytes ? w.shared.n_used : shared_bytes;
        own_bytes = w.own.n_used > own_bytes ? w.own.n_used : own_bytes;
    }
    workspace_plan plan = {.team_offset = align_up(sizeof plan, BACKEND_ALIGNMENT), .own_bytes = own_bytes};
    plan.shared_offset = plan.team_offset + infer_team_bytes(p->options.n_threads);
    plan.own_offset = plan.shared_offset + shared_bytes;
    return plan;
}

static size_t workspace_bytes(const backend *self, const program *p) {
    workspace_plan plan = plan_workspace(self, p);
    return plan.own_offset + (size_t)p->options.n_threads * plan.own_bytes;
}

static device_fault prepare(const backend *self, program *p) {
    workspace_plan *plan = p->workspace;
    const machine here = infer_machine_here();
    *plan = plan_workspace(self, p);
    plan->shares_processors =
        p->options.n_threads > 1 && p->options.n_threads > infer_machine_max_threads(&here);
    return NULL;
}

static void finish(const backend *self, program *p) {
    (void)self, (void)p;
}

static void run_thread(void *context, int32_t thread, int32_t n_threads) {
    worker w = *(const worker *)context;
    w.team.thread = thread;
    w.team.n_threads = n_threads;
    const program *p = w.program;
    const step_batch *batch = w.batch;
    const workspace_plan *plan = p->workspace;
    char *workspace = p->workspace;
    uint64_t host_mode = infer_cpu_enter_float_mode();
    if (batch->op_seconds) /* so that the first op does not pay for waking the threads */
        infer_team_barrier(&w.team);
    const bool keeps_time = batch->op_seconds && w.team.thread == 0;
    for (const op *node = first_op_of(p, batch); node < end_op_of(p, batch); node++) {
        w.n_rows = op_rows(node, batch);
        if (w.n_rows == 0)
            continue;
        const double start = keeps_time ? omp_get_wtime() : 0;
        w.shared = (scratch){workspace + plan->shared_offset};
        w.own = (scratch){workspace + plan->own_offset + (size_t)w.team.thread * plan->own_bytes};
        ops[node->kind](&w, node);
        infer_team_barrier(&w.team);
        if (keeps_time)
            batch->op_seconds[node - p->ops] = omp_get_wtime() - start;
    }
    infer_cpu_leave_float_mode(host_mode);
}

static device_fault run(const backend *self, const program *p, const step_batch *batch) {
    const workspace_plan *plan = p->workspace;
    team *threads = infer_team_reset((char *)p->workspace + plan->team_offset, p->options.n_threads,
                                     plan->shares_processors);
    worker first = {&cpu_of(self)->kernels, p, batch, .team = {threads}};
    infer_numa_run(&cpu_of(self)->nodes, p->options.n_threads, run_thread, &first);
    return NULL;
}

/* ---- Profiles ---- */

static product_kernel kernel_of(const backend *self, const op_weight *matrix, const run_options *options) {
    const panel_layout layout = infer_panel_layout(matrix->rows.type);
    const matmul_choice choice = choose_matmul(&cpu_of(self)->kernels, &layout, options->activation_bits);
    return (product_kernel){matmul_name(choice), choice.kernel->arithmetic};
}

static bool measure_limits(const backend *self, device_limits *out, int32_t n_threads) {
    return infer_cpu_measure_limits(out, self, &cpu_of(self)->kernels, &cpu_of(self)->nodes, n_threads);
}

backend *infer_cpu_open(const cpu_layer *layer, host_memory memory) {
    cpu_backend *self = memory.allocate(memory.user, sizeof *self, _Alignof(cpu_backend));
    if (!self)
        return NULL;
    self->table = (backend){.name = layer->name,
                            .close = close_backend,
                            .free_bytes = free_bytes,
                            .allocate = allocate,
                            .release = release,
                            .copy = copy,
                            .packed_bytes = packed_bytes,
                            .place = place,
                            .pack = pack,
                            .page_bytes = page_bytes,
                            .unpack_page = unpack_page,
                            .pack_page = pack_page,
                            .tally_bytes = infer_cpu_tally_bytes,
                            .tally = tally,
                            .workspace_bytes = workspace_bytes,
                            .prepare = prepare,
                            .finish = finish,
                            .run = run,
                            .product_kernel = kernel_of,
                            .measure_limits = measure_limits};
    self->memory = memory;
    const machine here = infer_machine_here();
    infer_numa_find_nodes(&self->nodes, &here);
    self->kernels = (cpu_kernels){0};
    layer->install(&self->kernels);
    return &self->table;
}
