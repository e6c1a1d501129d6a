/* Runs a program's steps on a stream of its own. Small steps, whose kernels take less time than launching
 * them would, are replayed as graphs.
 *
 * The workspace is  padding | counters | scratch. */
#include "cuda/backend.cuh"
#include "cuda/batch.cuh"
#include "cuda/products/blas.cuh"

namespace infer {
namespace {

constexpr int32_t MAX_GRAPH_ROWS = 64;
constexpr int SCRATCH_ALIGNMENT = 256;
constexpr size_t COUNTER_BYTES = N_COUNTERS * sizeof(int32_t);

/* All that shapes a step's launches. */
struct step_shape {
    int32_t first_op, end_op, n_rows, n_selected, n_segments, n_top, n_packs, n_packed_rows, has_sparse_rows;
    uint32_t ranks[2]; /* a hash of each op's, or 0 without adapters */
};

struct known_step {
    step_shape shape;
    uint64_t last_use;     /* 0 if the entry is free */
    cudaGraphExec_t graph; /* NULL until the shape has come twice */
};

struct program_state {
    gpu device;
    step blank; /* what every step starts from */
    kernel_set configured_kernels;
    batch_mirror mirror;
    bool has_zero_counters;
    known_step *known_steps;
    int32_t max_known_steps;
    uint64_t n_uses;
    cudaEvent_t *events; /* [n_ops + 1], made when first needed: one before each op, and one after the last */
};

step_shape shape_of(const program &p, const step_batch &batch) {
    return {batch.first_op,   (int32_t)(end_op_of(&p, &batch) - p.ops),
            batch.n_rows,     batch.n_selected,
            batch.n_segments, batch.top && batch.n_selected > 0 ? batch.n_top : 0};
}

/* ---- Launching ---- */

void run_op(step &s, const op &node) {
    s.scratch_used = 0;
    switch (node.kind) {
    case OP_EMBED: return run_embed(s, node);
    case OP_LINEAR: return run_linear(s, node);
    case OP_LINEAR_BY_HEAD: return run_linear_by_head(s, node);
    case OP_EXPERTS: return run_experts(s, node);
    case OP_ATTENTION: return run_attention(s, node);
    case OP_CONVOLVE: return run_convolve(s, node);
    case OP_DELTA_SCAN: return run_delta_scan(s, node);
    default: return run_rowwise(s, node);
    }
}

void mark_time(step &s, cudaEvent_t &event) {
    if (!event && !s.fault)
        s.check(cudaEventCreate(&event));
    if (!s.fault)
        s.check(cudaEventRecord(event, s.stream));
}

void launch_step(step &s, program_state &state, const step_batch &batch) {
    const step_shape shape = shape_of(*s.program, batch);
    for (int32_t i = shape.first_op; i < shape.end_op && !s.fault; i++) {
        const op &node = s.program->ops[i];
        s.n_rows = op_rows(&node, &batch);
        s.rank = s.batch.mixes ? total_rank(s.program, &node, &batch) : 0;
        s.lists = uses_cache(&node) ? state.mirror.layers[cache_layer(&node)].lists : nullptr;
        if (batch.op_seconds)
            mark_time(s, state.events[i]);
        if (s.n_rows > 0)
            run_op(s, node);
    }
    if (batch.op_seconds)
        mark_time(s, state.events[shape.end_op]);
    if (shape.n_top > 0) {
        s.n_rows = batch.n_selected;
        s.scratch_used = 0;
        find_top(s, s.program->ops[shape.end_op - 1].outputs[0], (top_logit *)state.mirror.top.data,
                 shape.n_top);
    }
}

void read_results(step &s, const program_state &state, const step_batch &batch) {
    const step_shape shape = shape_of(*s.program, batch);
    if (shape.n_top > 0)
        memcpy(batch.top, state.mirror.top.data, (size_t)batch.n_selected * shape.n_top * sizeof *batch.top);
    for (int32_t i = shape.first_op; i < shape.end_op && batch.op_seconds; i++) {
        if (op_rows(&s.program->ops[i], &batch) == 0)
            continue;
        float milliseconds = 0;
        s.check(cudaEventElapsedTime(&milliseconds, state.events[i], state.events[i + 1]));
        batch.op_seconds[i] = 1e-3 * milliseconds;
    }
}

/* ---- Graphs ---- */

/* With its experts on the CPU, a model's step is a range of ops for each layer, and checking drafts brings
 * each range in several counts of rows. */
int32_t count_known_steps(const program &p) {
    return 128 + 2 * p.n_ops;
}

void forget(known_step &entry) {
    if (entry.graph)
        fault_of(cudaGraphExecDestroy(entry.graph));
    entry = {};
}

void forget_graphs(program_state &state) {
    for (int32_t i = 0; i < state.max_known_steps; i++)
        forget(state.known_steps[i]);
}

/* NULL for a shape that is new, which then takes the place of the one least recently used. Capturing costs
 * more than launching, so it is kept for shapes that return, when all their kernels are loaded too. */
known_step *recall(program_state &state, const step_shape &shape) {
    known_step *oldest = state.known_steps;
    for (int32_t i = 0; i < state.max_known_steps; i++) {
        known_step &entry = state.known_steps[i];
        if (entry.last_use && memcmp(&entry.shape, &shape, sizeof shape) == 0) {
            entry.last_use = ++state.n_uses;
            return &entry;
        }
        oldest = entry.last_use < oldest->last_use ? &entry : oldest;
    }
    forget(*oldest);
    *oldest = {shape, ++state.n_uses};
    return nullptr;
}

/* NULL without a fault if the capture was spoilt, as it is when another thread waits for the whole GPU. */
cudaGraphExec_t capture(step &s, program_state &state, const step_batch &batch) {
    s.check(cudaStreamBeginCapture(s.stream, cudaStreamCaptureModeThreadLocal));
    if (s.fault)
        return nullptr;
    step recorded = s;
    launch_step(recorded, state, batch);
    cudaGraph_t graph = nullptr;
    const cudaError_t error = cudaStreamEndCapture(s.stream, &graph);
    recorded.check(error);
    if (error == cudaErrorStreamCaptureInvalidated)
        return nullptr;

    cudaGraphExec_t executable = nullptr;
    if (!recorded.fault)
        recorded.check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    if (graph)
        fault_of(cudaGraphDestroy(graph));
    s.fault = recorded.fault;
    return s.fault ? nullptr : executable;
}

/* FNV-1a */
uint64_t hash_ranks(const program &p, const step_batch &batch) {
    uint64_t hash = 0xCBF29CE484222325;
    for (const op *node = first_op_of(&p, &batch); node < end_op_of(&p, &batch); node++)
        hash = (hash ^ (uint64_t)(total_rank(&p, node, &batch) / STRIP_ROWS)) * 0x100000001B3;
    return hash;
}

cudaGraphExec_t graph_for(step &s, program_state &state, const step_batch &batch) {
    if (s.fault || !s.has(FAMILY_GRAPHS) || batch.n_rows > MAX_GRAPH_ROWS || batch.op_seconds)
        return nullptr;
    step_shape shape = shape_of(*s.program, batch);
    shape.n_packs = s.batch.n_packs;
    shape.n_packed_rows = s.batch.n_packed_rows;
    shape.has_sparse_rows = s.has_sparse_rows;
    const uint64_t ranks = s.batch.mixes ? hash_ranks(*s.program, batch) : 0;
    memcpy(shape.ranks, &ranks, sizeof ranks);
    known_step *entry = recall(state, shape);
    if (entry && !entry->graph)
        entry->graph = capture(s, state, batch);
    return entry ? entry->graph : nullptr;
}

/* ---- Scratch ---- */

int32_t next_measured_rows(int32_t n_rows, int32_t max_rows) {
    return n_rows < MAX_GRAPH_ROWS || n_rows == max_rows ? n_rows + 1 : smaller(2 * n_rows, max_rows);
}

size_t measure_scratch(const gpu &device, const program &p) {
    step s = {&device, &p};
    s.is_measuring = true;
    s.n_rows = p.options.max_selected;
    find_top(s, 0, nullptr, MAX_TOP);
    size_t n_bytes = s.scratch_used;
    for (const op *node = p.ops; node < p.ops + p.n_ops; node++) {
        const int32_t max_rows = node->on_selected_rows ? p.options.max_selected : p.options.max_rows;
        for (int32_t n_rows = 1; n_rows <= max_rows; n_rows = next_measured_rows(n_rows, max_rows)) {
            for (int i = 0; i < (uses_cache(node) || has_mask(node) ? 2 : 1); i++) {
                s.n_rows = n_rows;
                s.has_sparse_rows = i > 0;
                s.batch.n_rows = i == 0 ? p.options.max_rows : n_rows;
                s.batch.n_segments = i == 0 ? 1 : n_rows;
                s.batch.n_packs = s.batch.n_segments / 2;
                s.batch.n_packed_rows = s.batch.n_segments;
                for (s.rank = 0; s.rank <= (count_adaptable(node) ? MAX_TOTAL_RANK : 0);
                     s.rank += MAX_TOTAL_RANK) {
                    run_op(s, *node);
                    n_bytes = larger(n_bytes, s.scratch_used);
                }
            }
        }
    }
    return n_bytes;
}

/* Whether cuBLAS can be used shows only in `prepare`, so there is room for doing without. */
size_t scratch_bytes(gpu device, const program &p) {
    const size_t n_bytes = measure_scratch(device, p);
    if (!(device.families & FAMILY_BLAS) || !wants_blas(device, p))
        return n_bytes;
    device.families &= ~(uint32_t)FAMILY_BLAS;
    return larger(n_bytes, measure_scratch(device, p));
}

} // namespace

size_t workspace_bytes(const backend *self, const program *p) {
    return SCRATCH_ALIGNMENT + COUNTER_BYTES + scratch_bytes(cuda_of(self).device, *p);
}

device_fault prepare_program(const backend *self, program *p) {
    const gpu &device = cuda_of(self).device;
    program_state *state = allocate_zeros<program_state>(device.memory);
    p->state = state;
    if (!state)
        return NO_HOST_MEMORY;
    state->device = usable_device(self);
    state->events = allocate_zeros<cudaEvent_t>(device.memory, p->n_ops + 1);
    state->known_steps = allocate_zeros<known_step>(device.memory, count_known_steps(*p));
    if (!state->events || !state->known_steps)
        return NO_HOST_MEMORY;
    state->max_known_steps = count_known_steps(*p);

    step &s = state->blank = {&state->device, p};
    uint8_t *workspace = (uint8_t *)p->workspace + -(uintptr_t)p->workspace % SCRATCH_ALIGNMENT;
    s.counters = (int32_t *)workspace;
    s.scratch = workspace + COUNTER_BYTES;
    s.scratch_bytes = scratch_bytes(device, *p);
    s.configured_kernels = &state->configured_kernels;

    const device_scope scope(self);
    s.fault = scope.fault ? scope.fault : open_mirror(state->mirror, device, *p);
    if (!s.fault)
        s.check(cudaStreamCreateWithFlags(&s.stream, cudaStreamNonBlocking));
    if (!s.fault && s.has(FAMILY_BLAS) && wants_blas(device, *p)) {
        s.blas = open_blas(s);
        s.fault = check_blas(self, s.blas != nullptr);
    }
    if (!(usable_device(self).families & FAMILY_BLAS)) {
        close_blas(s.blas);
        s.blas = nullptr;
    }
    return s.fault;
}

void finish_program(const backend *self, program *p) {
    program_state *state = (program_state *)p->state;
    if (!state)
        return;
    const gpu &device = cuda_of(self).device;
    const device_scope scope(self);
    forget_graphs(*state);
    for (int32_t i = 0; state->events && i <= p->n_ops; i++)
        if (state->events[i])
            fault_of(cudaEventDestroy(state->events[i]));
    close_blas(state->blank.blas);
    if (state->blank.stream)
        fault_of(cudaStreamDestroy(state->blank.stream));
    close_mirror(state->mirror, device);
    release_host(device.memory, state->known_steps);
    release_host(device.memory, state->events);
    release_host(device.memory, state);
    p->state = nullptr;
}

device_fault run_program(const backend *self, const program *p, const step_batch *batch) {
    program_state &state = *(program_state *)p->state;
    const device_scope scope(self);
    if (scope.fault)
        return scope.fault;
    step s = state.blank;
    s.program = p;
    if (!state.has_zero_counters)
        s.check(cudaMemsetAsync(s.counters, 0, COUNTER_BYTES, s.stream));
    send_batch(s, state.mirror, *batch);
    if (state.mirror.has_moved)
        forget_graphs(state);
    state.mirror.has_moved = false;

    if (cudaGraphExec_t graph = graph_for(s, state, *batch))
        s.check(cudaGraphLaunch(graph, s.stream));
    else
        launch_step(s, state, *batch);
    s.check(cudaStreamSynchronize(s.stream)); /* after a fault too, so that nothing is left running */

    state.has_zero_counters = !s.fault;
    if (s.fault)
        forget_contents(state.mirror);
    else
        read_results(s, state, *batch);
    return s.fault;
}

} // namespace infer
