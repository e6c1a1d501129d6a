/* Times products with weights: those of an 8B model at every batch size, or one of any shape. */
#include <stdio.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "product.h"

static const char usage[] =
    "usage: bench_linear [TYPE...] [LAYER]\n"
    "       bench_linear TYPE ROWS COLUMNS TOKENS,... [THREADS [ACTIVATION_BITS [LAYER]]]\n";

/* One layer of Llama 3 8B. */
static const product_shape shapes[] = {
    {"QKV, 6144 x 4096", 4096, {4096, 1024, 1024}},
    {"output, 4096 x 4096", 4096, {4096}},
    {"gated, 28672 x 4096", 4096, {14336, 14336}, true},
    {"down, 4096 x 14336", 14336, {4096}},
};

enum {
    N_SHAPES = sizeof shapes / sizeof shapes[0],
    N_BATCHES = 10, /* 1, 2, 4 ... 512 */
    MAX_TOKENS = 4096,
    EXIT_USAGE = 2
};

static const type_info *supported_type(const char *name) {
    const type_info *type = infer_type_named(name);
    return type && type->is_supported ? type : NULL;
}

/* ---- The sweep ---- */

static void print_head(const backend *device, int32_t n_threads, const device_limits *limits) {
    printf("kernels %s, threads %d\nlimits: %.1f GB/s from memory, %.0f GMAC/s in integers, %.0f GMAC/s in "
           "floats\n",
           device->name, n_threads, 1e-9 * limits->bytes_per_second,
           1e-9 * limits->macs_per_second[ARITHMETIC_INTEGER],
           1e-9 * limits->macs_per_second[ARITHMETIC_FLOAT]);
    printf("Each cell has the median speed in the unit of the limit that binds it, and its share of that "
           "limit.\n\n"
           "| type    | tokens |");
    for (int s = 0; s < N_SHAPES; s++)
        printf(" %19s |", shapes[s].name);
    printf("\n| ------- | -----: |");
    for (int s = 0; s < N_SHAPES; s++)
        printf(" ------------------: |");
    putchar('\n');
}

static void print_cell(const product_timing *timing, const device_limits *limits) {
    const op_cost *cost = &timing->cost;
    const double seconds = timing->median_seconds, memory = cost->bytes / limits->bytes_per_second;
    double compute = 0;
    for (arithmetic kind = 0; kind < N_ARITHMETICS; kind++)
        compute += cost->macs[kind] / limits->macs_per_second[kind];
    if (compute > memory)
        printf(" %7.1f GMAC/s %3.0f%% |", giga_macs(cost) / seconds, 100 * compute / seconds);
    else
        printf(" %7.1f GB/s   %3.0f%% |", 1e-9 * cost->bytes / seconds, 100 * memory / seconds);
}

static void sweep_type(const backend *device, run_options options, const type_info *type,
                       const device_limits *limits) {
    product_timing timings[N_BATCHES][N_SHAPES];
    for (int s = 0; s < N_SHAPES; s++) {
        timed_product p;
        product_create(&p, device, options, type, &shapes[s]);
        for (int batch = 0; batch < N_BATCHES; batch++)
            timings[batch][s] = product_time(&p, 1 << batch, 0.15);
        product_release(&p);
    }
    for (int batch = 0; batch < N_BATCHES; batch++) {
        printf("| %-7s | %6d |", type->name, 1 << batch);
        for (int s = 0; s < N_SHAPES; s++)
            print_cell(&timings[batch][s], limits);
        putchar('\n');
    }
    fflush(stdout);
}

static int sweep(const char *const *names, int n_names) {
    const bool names_layer = n_names > 0 && !infer_type_named(names[n_names - 1]);
    const cpu_layer *layer = cpu_best_layer(names_layer ? names[--n_names] : NULL);
    for (int i = 0; i < n_names; i++)
        if (!supported_type(names[i]))
            return EXIT_USAGE;
    if (!layer)
        return EXIT_USAGE;
    if (n_names == 0) {
        static const char *const usual[] = {"Q4_0", "Q4_K", "Q6_K", "Q8_0"};
        names = usual;
        n_names = sizeof usual / sizeof usual[0];
    }

    backend *device = open_cpu(layer);
    const run_options options = {.n_threads = infer_cpu_default_threads()};
    device_limits limits;
    device->measure_limits(device, &limits, options.n_threads);
    print_head(device, options.n_threads, &limits);
    for (int i = 0; i < n_names; i++)
        sweep_type(device, options, supported_type(names[i]), &limits);
    device->close(device);
    return EXIT_SUCCESS;
}

/* ---- One shape ---- */

static int32_t number_at(int index, int argc, char **argv, int32_t fallback) {
    return index < argc ? (int32_t)strtol(argv[index], NULL, 10) : fallback;
}

static int time_one_shape(int argc, char **argv) {
    const type_info *type = argc > 4 ? supported_type(argv[1]) : NULL;
    const int32_t n_rows = number_at(2, argc, argv, 0), n_cols = number_at(3, argc, argv, 0);
    const cpu_layer *layer = cpu_best_layer(argc > 7 ? argv[7] : NULL);
    const run_options options = {.n_threads = number_at(5, argc, argv, infer_cpu_default_threads()),
                                 .activation_bits = number_at(6, argc, argv, 0)};
    if (!type || n_cols < 1 || n_cols % type->block_size != 0 || !layer || options.n_threads < 1)
        return EXIT_USAGE;

    backend *device = open_cpu(layer);
    timed_product p;
    product_create(&p, device, options, type, &(product_shape){NULL, n_cols, {n_rows}});
    for (char *next = argv[4]; *next; next += *next != '\0') {
        const long n_tokens = strtol(next, &next, 10);
        if (n_tokens < 1 || n_tokens > MAX_TOKENS)
            continue;
        const product_timing t = product_time(&p, (int32_t)n_tokens, 1);
        printf("%-5s %6d x %-6d %4ld tokens  %7.1f GMAC/s (best %6.1f)  %5.1f GB/s\n", type->name, n_rows,
               n_cols, n_tokens, giga_macs(&t.cost) / t.median_seconds, giga_macs(&t.cost) / t.best_seconds,
               1e-9 * t.cost.bytes / t.median_seconds);
    }
    product_release(&p);
    device->close(device);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    const bool has_shape = number_at(2, argc, argv, 0) > 0;
    const int status =
        has_shape ? time_one_shape(argc, argv) : sweep((const char *const *)argv + 1, argc - 1);
    if (status == EXIT_USAGE)
        fputs(usage, stderr);
    return status;
}
