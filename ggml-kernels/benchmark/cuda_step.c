/* What a step costs on a GPU beside its products and attention: the way there and back, the page lists, the
 * top logits and a recurrent layer. Times are medians, from the call of `run` to its return. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"
#include "product.h"

enum {
    N_RUNS = 101,
    N_LAYERS = 32, /* and as many KV heads, as in Llama 2 7B */
    MAX_OPS = 5 * N_LAYERS,
    MAX_PAGES = 4096 / PAGE_SLOTS,
    MAX_ROWS = 512,
    MAX_TOP = 256,
    N_FLOATS = MAX_ROWS * 8192
};

typedef struct bench {
    const backend *device;
    float *input, *output, *state; /* N_FLOATS each */
    op ops[MAX_OPS];
    cache_spec caches[N_LAYERS];
} bench;

static double microseconds(const bench *b, int32_t n_ops, const value_buffer *values,
                           const step_batch *batch) {
    const backend *device = b->device;
    program p = {b->ops, n_ops, values, b->caches, {batch->n_rows, batch->n_selected, 1, 16}};
    p.workspace = device->allocate(device, device->workspace_bytes(device, &p), true);
    require_success(p.workspace ? device->prepare(device, &p) : "out of memory");
    double times[N_RUNS];
    for (int i = 0; i < N_RUNS; i++) {
        const double start = omp_get_wtime();
        require_success(device->run(device, &p, batch));
        times[i] = 1e6 * (omp_get_wtime() - start);
    }
    device->finish(device, &p);
    device->release(device, p.workspace);
    return median(times, N_RUNS);
}

static void fill_with_scales(bench *b) {
    for (int32_t i = 0; i < MAX_OPS; i++)
        b->ops[i] = (op){OP_SCALE, .inputs = {1}, .outputs = {2}, .factor = 1};
}

static void time_launches(bench *b) {
    const value_buffer values[] = {{0}, {b->input, 4}, {b->output, 4}};
    fill_with_scales(b);
    printf("%-44s %7.1f us\n", "one tiny op", microseconds(b, 1, values, &(step_batch){.n_rows = 1}));
    printf("%-44s %7.1f us\n", "160 tiny ops", microseconds(b, MAX_OPS, values, &(step_batch){.n_rows = 1}));
}

/* These ops of attention have no rows, so they cost only their lists. */
static void time_lists(bench *b) {
    static int32_t pages[N_LAYERS][N_LAYERS][MAX_PAGES];
    static page_list lists[N_LAYERS][N_LAYERS];
    const page_list *layers[N_LAYERS];
    const value_buffer values[] = {{0}, {b->input, 4}, {b->output, 4}};
    fill_with_scales(b);
    for (int32_t length = 512; length <= MAX_PAGES * PAGE_SLOTS; length *= 8) {
        for (int32_t layer = 0; layer < N_LAYERS; layer++) {
            b->caches[layer] = (cache_spec){CACHE_FULL, N_LAYERS, 128, 128};
            b->ops[1 + layer] = (op){OP_ATTENTION, layer, .on_selected_rows = true};
            layers[layer] = lists[layer];
            for (int32_t head = 0; head < N_LAYERS; head++)
                lists[layer][head] = (page_list){pages[layer][head], 0, length - 1};
        }
        const step_batch batch = {.n_rows = 1, .segments = &(batch_segment){0, 1, layers}, .n_segments = 1};
        printf("one tiny op, and 1024 lists of %4d tokens    %7.1f us\n", length,
               microseconds(b, 1 + N_LAYERS, values, &batch));
    }
}

static void time_top(bench *b) {
    static const int32_t widths[] = {32000, 262144}, counts[] = {1, 40, MAX_TOP};
    fill_with_scales(b);
    for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
        const value_buffer values[] = {{0}, {b->input, widths[i]}, {b->output, widths[i]}};
        step_batch batch = {.n_rows = 1, .n_selected = 1};
        const double without = microseconds(b, 1, values, &batch);
        top_logit top[MAX_TOP];
        for (size_t j = 0; j < sizeof counts / sizeof *counts; j++) {
            batch.top = top;
            batch.n_top = counts[j];
            printf("top %3d of %6d logits adds                %7.1f us\n", counts[j], widths[i],
                   microseconds(b, 1, values, &batch) - without);
        }
    }
}

/* A layer of Qwen3.5 9B, with its state in the L2 cache. */
static void time_recurrence(bench *b) {
    const op_weight floats = {.packed = b->input};
    const value_buffer values[] = {
        {0}, {b->input, 8192}, {b->output, 8192}, {b->input, 32}, {b->output, 4096}};
    const op ops[] = {
        {OP_CONVOLVE, .inputs = {1}, .outputs = {2}, .convolution.taps = &floats},
        {OP_DELTA_SCAN, .inputs = {1, 3, 3}, .outputs = {4}, .scan = {&floats, &floats, 16, 1e-6f}}};
    b->caches[0] = (cache_spec){CACHE_RECURRENT, 32, 128, 128, 0, 8192, 4};
    const page_list list = {(int32_t[]){0}}, *layer = &list;
    static const int32_t positions[MAX_ROWS] = {1};
    for (int i = 0; i < 4; i++) {
        const int32_t n_rows = i % 2 ? MAX_ROWS : 1, n_more = i % 2 ? 1 : 32;
        const step_batch batch = {.positions = positions,
                                  .n_rows = n_rows,
                                  .segments = &(batch_segment){0, n_rows, &layer},
                                  .n_segments = 1,
                                  .page_memory = (void *[]){b->state},
                                  .n_pages = 1};
        for (int32_t j = 0; j <= n_more; j++)
            b->ops[j] = ops[i / 2];
        printf("%-11s of %3d tokens adds                %7.1f us\n", i / 2 ? "delta rule" : "convolution",
               n_rows,
               (microseconds(b, 1 + n_more, values, &batch) - microseconds(b, 1, values, &batch)) / n_more);
    }
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s libinfer-cuda.so\n", argv[0]);
        return EXIT_FAILURE;
    }
    backend *device = open_gpu(argv[1]);
    const type_info *type = infer_type_info(TYPE_F32);
    bench b = {device, random_array(device, type, N_FLOATS), random_array(device, type, N_FLOATS),
               random_array(device, type, N_FLOATS)};
    puts(device->name);
    time_launches(&b);
    time_lists(&b);
    time_top(&b);
    time_recurrence(&b);
    device_limits limits;
    require_success(device->measure_limits(device, &limits, 1) ? NULL : "the limits could not be measured");
    printf("limits: %.0f GB/s, %.0f F16 TFLOP/s, %.0f int8 TOP/s\n", limits.bytes_per_second * 1e-9,
           limits.macs_per_second[ARITHMETIC_FLOAT] * 2e-12,
           limits.macs_per_second[ARITHMETIC_INTEGER] * 2e-12);
    device->release(device, b.input);
    device->release(device, b.output);
    device->release(device, b.state);
    device->close(device);
    return EXIT_SUCCESS;
}
