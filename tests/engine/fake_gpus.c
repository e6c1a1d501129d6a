#include "fake_gpus.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/device.h"
#include "base/memory.h"
#include "cpu/cpu.h"
#include "support/support.h"

typedef struct block {
    char *memory;
    size_t n_bytes;
} block;

typedef struct fake_gpu {
    backend table;
    backend *cpu;
    int32_t ordinal;
    block blocks[256];
    size_t n_blocks;
} fake_gpu;

fake_machine fake_gpus;

void fake_gpus_reset(int32_t n_gpus, uint64_t memory_bytes) {
    const fake_machine left = fake_gpus;
    fake_gpus = (fake_machine){n_gpus, memory_bytes};
    assert_true(left.n_open == 0 && left.n_prepared == 0);
}

static fake_gpu *gpu_of(const backend *self) {
    return (fake_gpu *)self;
}

static block *find_block(const backend *self, const void *memory) {
    fake_gpu *gpu = gpu_of(self);
    for (block *b = gpu->blocks; b < gpu->blocks + gpu->n_blocks; b++)
        if ((uintptr_t)memory - (uintptr_t)b->memory < b->n_bytes)
            return b;
    return NULL;
}

static void protect(const backend *self, int access) {
    const fake_gpu *gpu = gpu_of(self);
    for (const block *b = gpu->blocks; b < gpu->blocks + gpu->n_blocks; b++)
        assert_int_equal(mprotect(b->memory, b->n_bytes, access), 0);
}

static const backend *enter(const backend *self) {
    protect(self, PROT_READ | PROT_WRITE);
    return gpu_of(self)->cpu;
}

static device_fault count_call(void) {
    return ++fake_gpus.n_calls >= fake_gpus.fail_at && fake_gpus.fail_at ? "a staged fault" : NULL;
}

static device_fault leave(const backend *self) {
    protect(self, PROT_NONE);
    return count_call();
}

/* ---- Memory ---- */

static uint64_t free_bytes(const backend *self) {
    const uint64_t used = fake_gpus.used_bytes[gpu_of(self)->ordinal];
    return used < fake_gpus.memory_bytes ? fake_gpus.memory_bytes - used : 0;
}

static void *allocate(const backend *self, size_t n_bytes, bool is_dense) {
    (void)is_dense;
    fake_gpu *gpu = gpu_of(self);
    if (n_bytes > free_bytes(self))
        return NULL;
    char *memory = mmap(NULL, n_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED && gpu->n_blocks < COUNT(gpu->blocks));
    gpu->blocks[gpu->n_blocks++] = (block){memory, n_bytes};
    fake_gpus.used_bytes[gpu->ordinal] += n_bytes;
    fake_gpus.n_allocations++;
    return memory;
}

static void release(const backend *self, void *memory) {
    fake_gpu *gpu = gpu_of(self);
    block *b = find_block(self, memory);
    assert_true(b && munmap(memory, b->n_bytes) == 0);
    if (!b)
        return;
    fake_gpus.used_bytes[gpu->ordinal] -= b->n_bytes;
    *b = gpu->blocks[--gpu->n_blocks];
}

static device_fault copy(const backend *self, void *to, const void *from, size_t n_bytes) {
    enter(self);
    memcpy(to, from, n_bytes);
    fake_gpus.bytes_to_host += find_block(self, to) ? 0 : n_bytes;
    return leave(self);
}

/* ---- Weights. A table is a copy of its rows. ---- */

static size_t packed_bytes(const backend *self, const op_weight *w) {
    const backend *cpu = gpu_of(self)->cpu;
    return w->use == WEIGHT_TABLE
               ? (size_t)w->rows.n_rows * type_row_bytes(w->rows.type, (size_t)w->rows.n_cols)
               : cpu->packed_bytes(cpu, w);
}

static device_fault pack(const backend *self, const op_weight *w, int32_t matrix, int32_t first_row,
                         int32_t n_rows, int32_t n_threads) {
    assert_true(find_block(self, w->packed) && (uintptr_t)w->packed % GPU_ALIGNMENT == 0);
    const backend *cpu = enter(self);
    if (w->use == WEIGHT_TABLE) {
        assert_int_equal(n_rows, w->rows.n_rows);
        memcpy(w->packed, w->rows.data, packed_bytes(self, w));
    } else {
        cpu->pack(cpu, w, matrix, first_row, n_rows, n_threads);
    }
    return leave(self);
}

/* ---- Running ---- */

static size_t page_bytes(const backend *self, const cache_spec *cache) {
    return gpu_of(self)->cpu->page_bytes(gpu_of(self)->cpu, cache);
}

/* The CPU's own would dwarf a tiny model, so that one is the program's state. */
static size_t workspace_bytes(const backend *self, const program *p) {
    (void)self, (void)p;
    return 4096;
}

static device_fault prepare(const backend *self, program *p) {
    const backend *cpu = enter(self);
    memset(p->workspace, 0xFF, workspace_bytes(self, p));
    program inner = *p;
    p->state = inner.workspace = cpu->allocate(cpu, cpu->workspace_bytes(cpu, p), false);
    cpu->prepare(cpu, &inner);
    fake_gpus.n_prepared++;
    fake_gpus.activation_bits = p->options.activation_bits;
    return leave(self);
}

static void finish(const backend *self, program *p) {
    gpu_of(self)->cpu->release(gpu_of(self)->cpu, p->state);
    fake_gpus.n_prepared--;
}

static void run_op(const backend *cpu, const program *p, int32_t index, step_batch batch) {
    op node = p->ops[index];
    op_weight table;
    if (node.kind == OP_EMBED && node.embed.table->use == WEIGHT_TABLE) {
        table = (op_weight){node.embed.table->rows, WEIGHT_TABLE};
        table.rows.data = node.embed.table->packed;
        node.embed.table = &table;
    }
    op *ops = calloc((size_t)index + 1, sizeof *ops); /* adapters know an op by its place */
    assert_non_null(ops);
    ops[index] = node;
    program alone = *p;
    alone.workspace = p->state;
    alone.ops = ops;
    batch.first_op = index;
    batch.n_ops = 1;
    cpu->run(cpu, &alone, &batch);
    free(ops);
}

static void find_top(const value_buffer *logits, const step_batch *batch) {
    assert_true(batch->n_top <= FAKE_MAX_TOP && batch->n_top <= logits->width);
    for (size_t row = 0; row < (size_t)batch->n_selected; row++) {
        const float *values = logits->data + row * (size_t)logits->width;
        for (int32_t token = 0; token < logits->width; token++) {
            int32_t rank = 0;
            for (int32_t other = 0; other < logits->width && rank < batch->n_top; other++)
                rank += values[other] > values[token] || (values[other] == values[token] && other < token);
            if (rank < batch->n_top)
                batch->top[row * (size_t)batch->n_top + (size_t)rank] = (top_logit){token, values[token]};
        }
    }
}

static device_fault run(const backend *self, const program *p, const step_batch *batch) {
    const backend *cpu = enter(self);
    for (const op *node = first_op_of(p, batch); node < end_op_of(p, batch); node++)
        run_op(cpu, p, (int32_t)(node - p->ops), *batch);
    if (batch->top)
        find_top(&p->values[end_op_of(p, batch)[-1].outputs[0]], batch);
    return leave(self);
}

static product_kernel kernel_of(const backend *self, const op_weight *matrix, const run_options *options) {
    (void)self, (void)matrix, (void)options;
    return (product_kernel){"fake", ARITHMETIC_FLOAT};
}

/* ---- The plug-in ---- */

static void close_gpu(backend *self) {
    fake_gpu *gpu = gpu_of(self);
    assert_int_equal(gpu->n_blocks, 0);
    gpu->cpu->close(gpu->cpu);
    free(gpu);
    fake_gpus.n_open--;
}

static void *allocate_host(void *user, size_t n_bytes, size_t alignment) {
    return infer_alloc_aligned(user, n_bytes, alignment);
}

static void release_host(void *user, void *memory) {
    infer_release(user, memory);
}

static device_fault open_gpu(backend **out, const cuda_request *request) {
    const device_fault fault = count_call();
    fake_gpu *gpu = fault ? NULL : malloc(sizeof *gpu);
    if (!gpu)
        return fault;
    const backend table = {.name = "fake GPU",
                           .has_own_memory = true,
                           .max_top = FAKE_MAX_TOP,
                           .close = close_gpu,
                           .free_bytes = free_bytes,
                           .allocate = allocate,
                           .release = release,
                           .copy = copy,
                           .packed_bytes = packed_bytes,
                           .pack = pack,
                           .page_bytes = page_bytes,
                           .workspace_bytes = workspace_bytes,
                           .prepare = prepare,
                           .finish = finish,
                           .run = run,
                           .product_kernel = kernel_of};
    backend *cpu = infer_cpu_open(cpu_best_layer(FAKE_ISA), (host_memory){allocate_host, release_host});
    *gpu = (fake_gpu){table, cpu, request->ordinal};
    fake_gpus.n_open++;
    fake_gpus.n_checked += request->reference != NULL;
    *out = &gpu->table;
    return NULL;
}

static device_fault count_devices(int32_t *out) {
    *out = fake_gpus.n_gpus;
    return *out > 0 ? NULL : "no fake GPU";
}

__attribute__((visibility("default")))
const cuda_plugin infer_cuda_plugin = {CUDA_PLUGIN_VERSION, count_devices, open_gpu};

infer_status open_fake_plugin(const void **out) __asm__("__wrap_infer_plugin_open");

infer_status open_fake_plugin(const void **out) {
    *out = &infer_cuda_plugin;
    return INFER_OK;
}
