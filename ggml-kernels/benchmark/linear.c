/* Times one product through the backend table, as a model would run it.
 *
 *     bench_linear TYPE ROWS COLUMNS TOKENS,... [THREADS [ACTIVATION_BITS [LAYER]]]
 *
 * Runs rotate through enough copies of the matrix that it always comes from main memory. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/cpu.h"

enum {
    ROTATED_BYTES = 256 << 20,

    MAX_TOKENS = 4096,
    MAX_RUNS = 1000
};

static void *allocate(void *user, size_t n_bytes, size_t alignment) {
    (void)user;
    void *memory = aligned_alloc(alignment, align_up(n_bytes, alignment));
    if (!memory) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
    return memory;
}

static void release(void *user, void *memory) {
    (void)user;
    free(memory);
}

static float *random_floats(const backend *cpu, size_t n) {
    float *values = cpu->allocate(cpu, n * sizeof *values, false);
    for (size_t i = 0; i < n; i++)
        values[i] = (float)(drand48() - 0.5);
    return values;
}

typedef struct bench {
    const backend *cpu;
    run_options options;
    op_weight matrix;
    char *copies;
    size_t copy_bytes, n_copies;
} bench;

static void pack_copies(bench *b, const type_info *type, int32_t n_rows, int32_t n_cols) {
    const backend *cpu = b->cpu;
    /* One row serves for all, since the contents do not affect the speed. This byte is an ordinary number in
     * any field. */
    size_t row_bytes = type_row_bytes(type, (size_t)n_cols);
    uint8_t *row = memset(cpu->allocate(cpu, row_bytes, false), 0x35, row_bytes);

    b->matrix = (op_weight){{type, row, n_cols, n_rows, 1, 1, 0}, WEIGHT_MATRIX};
    b->copy_bytes = align_up(cpu->packed_bytes(cpu, &b->matrix), BACKEND_ALIGNMENT);
    b->n_copies = ROTATED_BYTES / b->copy_bytes + 1;
    b->matrix.packed = b->copies = cpu->allocate(cpu, b->n_copies * b->copy_bytes, true);
    cpu->pack(cpu, &b->matrix, 0, 0, n_rows, b->options.n_threads);
    for (size_t i = 1; i < b->n_copies; i++)
        cpu->copy(cpu, b->copies + i * b->copy_bytes, b->copies, b->copy_bytes);
    cpu->release(cpu, row);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_product(bench *b, int32_t n_tokens) {
    const backend *cpu = b->cpu;
    const tensor_rows *rows = &b->matrix.rows;
    value_buffer values[] = {{0},
                             {random_floats(cpu, (size_t)n_tokens * (size_t)rows->n_cols), rows->n_cols},
                             {random_floats(cpu, (size_t)n_tokens * (size_t)rows->n_rows), rows->n_rows}};
    op node = {OP_LINEAR, .inputs = {1}, .outputs = {2},
               .linear = {.products = {{&b->matrix}}, .n_products = 1}};
    b->options.max_rows = n_tokens;
    program p = {&node, 1, values, NULL, b->options};
    p.workspace = cpu->allocate(cpu, cpu->workspace_bytes(cpu, &p), false);
    cpu->prepare(cpu, &p);

    double seconds[MAX_RUNS], end = omp_get_wtime() + 1;
    size_t n_runs = 0;
    for (; n_runs < 3 || (n_runs < MAX_RUNS && omp_get_wtime() < end); n_runs++) {
        b->matrix.packed = b->copies + n_runs % b->n_copies * b->copy_bytes;
        double start = omp_get_wtime();
        cpu->run(cpu, &p, &(step_batch){.n_rows = n_tokens});
        seconds[n_runs] = omp_get_wtime() - start;
    }
    qsort(seconds, n_runs, sizeof *seconds, compare_doubles);
    double giga_macs = 1e-9 * n_tokens * rows->n_rows * rows->n_cols, median = seconds[n_runs / 2];
    printf("%-5s %6d x %-6d %4d tokens  %7.1f GMAC/s (best %6.1f)  %5.1f GB/s\n", rows->type->name,
           rows->n_rows, rows->n_cols, n_tokens, giga_macs / median, giga_macs / seconds[0],
           1e-9 * (double)b->copy_bytes / median);
    cpu->release(cpu, p.workspace);
    cpu->release(cpu, values[1].data);
    cpu->release(cpu, values[2].data);
}

static int32_t number_at(int index, int argc, char **argv, int32_t fallback) {
    return index < argc ? (int32_t)strtol(argv[index], NULL, 10) : fallback;
}

int main(int argc, char **argv) {
    const type_info *type = argc > 4 ? infer_type_named(argv[1]) : NULL;
    int32_t n_rows = number_at(2, argc, argv, 0), n_cols = number_at(3, argc, argv, 0);
    const cpu_layer *layer = cpu_best_layer(argc > 7 ? argv[7] : NULL);
    bench b = {.options = {.n_threads = number_at(5, argc, argv, infer_cpu_default_threads()),
                           .activation_bits = number_at(6, argc, argv, 8)}};
    if (!type || !type->is_supported || n_rows < 1 || n_cols < 1 || n_cols % type->block_size != 0 ||
        !layer || b.options.n_threads < 1) {
        fputs("usage: bench_linear TYPE ROWS COLUMNS TOKENS,... [THREADS [ACTIVATION_BITS [LAYER]]]\n",
              stderr);
        return 2;
    }
    backend *cpu = infer_cpu_open(layer, (host_memory){allocate, release});
    b.cpu = cpu;
    pack_copies(&b, type, n_rows, n_cols);
    for (char *next = argv[4]; *next; next += *next != '\0') {
        long n_tokens = strtol(next, &next, 10);
        if (n_tokens >= 1 && n_tokens <= MAX_TOKENS)
            time_product(&b, (int32_t)n_tokens);
    }
    cpu->release(cpu, b.copies);
    cpu->close(cpu);
    return 0;
}
