/* Times OP_ATTENTION on a GPU, with RoPE and the storing of the step's keys and values.
 *
 * A step runs through enough layers that their pages come from main memory. The figure is what a second pass
 * through them adds to the step, which leaves out sending the batch and waiting for the GPU. */
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"
#include "product.h"

static const char usage[] =
    "usage: bench_cuda_attention PLUGIN CASE...\n"
    "A case is KV_HEADS,GROUP_SIZE,HEAD_SIZE,SEQUENCES,CONTEXT,ROWS: each sequence has CONTEXT tokens in "
    "its\n"
    "cache, and adds ROWS. So 8,4,128,1,4096,1 decodes, and 32,1,128,1,0,512 reads a prompt.\n"
    "A seventh number makes the cache latent, with values of that size: 1,16,576,1,4096,1,512.\n";

enum {
    MAX_LAYERS = 64,
    MAX_ROWS = 1 << 16,
    MAX_CONTEXT = 1 << 20,
    N_TIMINGS = 7,
    EXIT_USAGE = 2
};

enum {
    QUERIES = 1,
    KEYS,
    VALUES,
    ANGLES,
    OUTPUT,
    N_VALUES
};

typedef struct attention_case {
    int32_t n_heads, group_size, head_size, n_sequences, context, n_rows;
    int32_t latent_size; /* or 0 */
} attention_case;

typedef struct timed_attention {
    const backend *device;
    int32_t n_layers;
    op ops[2 * MAX_LAYERS];
    cache_spec caches[MAX_LAYERS];
    value_buffer values[N_VALUES];
    program program;
    char *pages;
    void **page_memory;
    int32_t *page_ids, *positions;
    page_list *lists;         /* [sequence][layer][head] */
    const page_list **layers; /* [sequence][layer] */
    batch_segment *segments;
    step_batch batch;
} timed_attention;

static bool parse_case(attention_case *c, char *text) {
    int32_t *const fields[] = {&c->n_heads, &c->group_size, &c->head_size,  &c->n_sequences,
                               &c->context, &c->n_rows,     &c->latent_size};
    static const long limits[] = {256, 256, 1024, MAX_ROWS, MAX_CONTEXT, MAX_ROWS, 1024};
    *c = (attention_case){0};
    for (int i = 0; i == 0 || (i < 7 && *text == ','); i++) {
        const long number = strtol(text + (i > 0), &text, 10);
        if (number < (fields[i] != &c->context) || number > limits[i])
            return false;
        *fields[i] = (int32_t)number;
    }
    const int32_t n_turned = c->head_size - c->latent_size;
    return *text == '\0' && c->n_rows > 0 && c->n_rows <= MAX_ROWS / c->n_sequences && n_turned > 0 &&
           n_turned % 2 == 0;
}

static void *host_array(size_t n, size_t item_bytes) {
    return heap_memory().allocate(NULL, n * item_bytes, BACKEND_ALIGNMENT);
}

static void make_batch(timed_attention *t, const attention_case *c, const cache_spec *cache) {
    const size_t page_bytes = t->device->page_bytes(t->device, cache);
    const size_t list_pages = (size_t)(c->context + c->n_rows + PAGE_SLOTS - 1) / PAGE_SLOTS;
    const size_t layer_lists = (size_t)c->n_sequences * (size_t)c->n_heads;
    const size_t n_wanted = ROTATED_BYTES / (layer_lists * list_pages * page_bytes) + 1;
    t->n_layers = n_wanted < MAX_LAYERS ? (int32_t)n_wanted : MAX_LAYERS;
    const size_t n_lists = (size_t)t->n_layers * layer_lists, n_pages = n_lists * list_pages;
    t->pages = random_array(t->device, infer_type_info(TYPE_F16), n_pages * page_bytes / sizeof(uint16_t));
    t->page_memory = host_array(n_pages, sizeof *t->page_memory);
    t->page_ids = host_array(n_pages, sizeof *t->page_ids);
    for (size_t i = 0; i < n_pages; i++) {
        t->page_memory[i] = t->pages + i * page_bytes;
        t->page_ids[i] = (int32_t)(i % list_pages * n_lists + i / list_pages); /* lists grow side by side */
    }

    t->lists = host_array(n_lists, sizeof *t->lists);
    t->layers = host_array(n_lists / (size_t)c->n_heads, sizeof(const page_list *));
    for (size_t i = 0; i < n_lists; i++) {
        t->lists[i] = (page_list){t->page_ids + i * list_pages, 0, c->context};
        if (i % (size_t)c->n_heads == 0)
            t->layers[i / (size_t)c->n_heads] = &t->lists[i];
    }

    const int32_t n_rows = c->n_sequences * c->n_rows;
    t->segments = host_array((size_t)c->n_sequences, sizeof *t->segments);
    t->positions = host_array((size_t)n_rows, sizeof *t->positions);
    for (int32_t s = 0; s < c->n_sequences; s++)
        t->segments[s] = (batch_segment){s * c->n_rows, c->n_rows, t->layers + s * t->n_layers};
    for (int32_t row = 0; row < n_rows; row++)
        t->positions[row] = c->context + row % c->n_rows;
    t->batch = (step_batch){.positions = t->positions,
                            .n_rows = n_rows,
                            .segments = t->segments,
                            .n_segments = c->n_sequences,
                            .page_memory = t->page_memory,
                            .n_pages = (int32_t)n_pages};
}

static void create(timed_attention *t, const backend *device, const attention_case *c) {
    *t = (timed_attention){device};
    const bool is_latent = c->latent_size > 0;
    const cache_spec cache = {CACHE_FULL, c->n_heads, c->head_size, is_latent ? c->latent_size : c->head_size,
                              .is_latent = is_latent};
    make_batch(t, c, &cache);

    t->values[KEYS].width = t->values[VALUES].width = c->n_heads * c->head_size;
    t->values[QUERIES].width = c->n_heads * c->group_size * c->head_size;
    t->values[OUTPUT].width = c->n_heads * c->group_size * cache.value_size;
    t->values[ANGLES].width = c->head_size - c->latent_size;
    for (int id = QUERIES; id < N_VALUES; id++)
        t->values[id].data = random_array(device, infer_type_info(TYPE_F32),
                                          (size_t)t->batch.n_rows * (size_t)t->values[id].width);

    op node = {OP_ATTENTION, .inputs = {QUERIES, KEYS, is_latent ? 0 : VALUES, ANGLES}, .outputs = {OUTPUT}};
    node.attention.rope = (rope_step){ROPE_ADJACENT, c->head_size, t->values[ANGLES].width / 2};
    node.attention.scores.scale =
        100 / sqrtf((float)c->head_size); /* the inputs are small; scores spread by about 1 */
    for (node.layer = 0; node.layer < t->n_layers; node.layer++) {
        t->ops[node.layer] = t->ops[t->n_layers + node.layer] = node;
        t->caches[node.layer] = cache;
    }
    t->program = (program){t->ops, 2 * t->n_layers, t->values, t->caches, {t->batch.n_rows}};
    t->program.workspace = device->allocate(device, device->workspace_bytes(device, &t->program), false);
    require_success(t->program.workspace ? device->prepare(device, &t->program) : "out of memory");
}

static void release(timed_attention *t) {
    t->device->finish(t->device, &t->program);
    t->device->release(t->device, t->program.workspace);
    t->device->release(t->device, t->pages);
    for (int id = QUERIES; id < N_VALUES; id++)
        t->device->release(t->device, t->values[id].data);
    free(t->page_memory);
    free(t->page_ids);
    free(t->positions);
    free(t->lists);
    free(t->layers);
    free(t->segments);
}

static double time_step(timed_attention *t, int32_t n_passes) {
    t->batch.n_ops = n_passes * t->n_layers;
    const double start = omp_get_wtime();
    require_success(t->device->run(t->device, &t->program, &t->batch));
    return omp_get_wtime() - start;
}

static double time_layer(timed_attention *t) {
    double times[N_TIMINGS];
    for (int i = -2; i < N_TIMINGS; i++) { /* the first two load the kernels and capture the graphs */
        const double once = time_step(t, 1);
        times[i < 0 ? 0 : i] = (time_step(t, 2) - once) / t->n_layers;
    }
    return median(times, N_TIMINGS);
}

int main(int argc, char **argv) {
    attention_case c;
    bool is_valid = argc > 2;
    for (int i = 2; i < argc; i++)
        is_valid = is_valid && parse_case(&c, argv[i]);
    if (!is_valid) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    backend *device = open_gpu(argv[1]);
    printf("%s\n%8s %5s %4s %9s %7s %6s %9s %7s %8s\n", device->name, "KV heads", "group", "size",
           "sequences", "context", "rows", "us", "GB/s", "TFLOP/s");
    for (int i = 2; i < argc && parse_case(&c, argv[i]); i++) {
        timed_attention t;
        create(&t, device, &c);
        const double seconds = time_layer(&t);
        const op_cost cost = infer_op_cost(device, &t.program, t.ops, &t.batch);
        printf("%8d %5d %4d %9d %7d %6d %9.1f %7.0f %8.1f\n", c.n_heads, c.group_size, c.head_size,
               c.n_sequences, c.context, c.n_rows, 1e6 * seconds, 1e-9 * cost.bytes / seconds,
               2e-12 * cost.macs[ARITHMETIC_FLOAT] / seconds);
        release(&t);
    }
    device->close(device);
    return EXIT_SUCCESS;
}
