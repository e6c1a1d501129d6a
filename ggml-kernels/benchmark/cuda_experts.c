/* Times a layer's router and experts on a GPU, as a chain of layers whose routers choose differently, so that
 * the weights come from main memory. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"
#include "product.h"

static const char usage[] = "usage: bench_cuda_experts PLUGIN TYPE,... TOKENS,...\n";

enum {
    /* Those of Qwen3-30B-A3B. */
    WIDTH = 2048,
    N_HIDDEN = 768,
    N_EXPERTS = 128,
    N_USED = 8,

    N_LAYERS = 24,
    N_RUNS = 7,
    MAX_TOKENS = 8192,
    EXIT_USAGE = 2
};

enum {
    INPUT = 1,
    LOGITS,
    OUTPUT,
    N_VALUES
};

/* Returns the time of one layer. */
static double time_layers(const backend *device, const op *ops, int32_t n_ops, int32_t n_tokens) {
    value_buffer values[N_VALUES] = {
        [INPUT].width = WIDTH, [LOGITS].width = N_EXPERTS, [OUTPUT].width = WIDTH};
    for (int id = INPUT; id < N_VALUES; id++)
        values[id].data =
            random_array(device, infer_type_info(TYPE_F32), (size_t)n_tokens * (size_t)values[id].width);
    program bound = {ops, n_ops, values, NULL, {.max_rows = n_tokens, .n_threads = 1, .activation_bits = 16}};
    bound.workspace = device->allocate(device, device->workspace_bytes(device, &bound), false);
    require_success(bound.workspace ? device->prepare(device, &bound) : "out of memory");

    double times[N_RUNS];
    for (int run = 0; run < N_RUNS; run++) {
        const double start = omp_get_wtime();
        require_success(device->run(device, &bound, &(step_batch){.n_rows = n_tokens}));
        times[run] = (omp_get_wtime() - start) / N_LAYERS;
    }
    device->finish(device, &bound);
    device->release(device, bound.workspace);
    for (int id = INPUT; id < N_VALUES; id++)
        device->release(device, values[id].data);
    return median(times, N_RUNS);
}

static void time_type(const backend *device, const op *routers, const type_info *type, char *token_counts) {
    const op_weight matrices[] = {random_matrices(device, type, WIDTH, N_HIDDEN, N_EXPERTS),
                                  random_matrices(device, type, WIDTH, N_HIDDEN, N_EXPERTS),
                                  random_matrices(device, type, N_HIDDEN, WIDTH, N_EXPERTS)};
    op ops[2 * N_LAYERS];
    for (int i = 0; i < N_LAYERS; i++) {
        ops[2 * i] = routers[i];
        ops[2 * i + 1] =
            (op){OP_EXPERTS, .inputs = {INPUT, INPUT, LOGITS}, .outputs = {OUTPUT},
                 .experts = {
                     {&matrices[0], NULL, ACTIVATION_SILU}, {&matrices[1]}, {&matrices[2]}, {N_USED, true}}};
    }
    for (char *next = token_counts; *next; next += *next != '\0') {
        const long n_tokens = strtol(next, &next, 10);
        if (n_tokens >= 1 && n_tokens <= MAX_TOKENS)
            printf("%-7s %6ld %9.1f %9.1f\n", type->name, n_tokens,
                   1e6 * time_layers(device, routers, N_LAYERS, (int32_t)n_tokens),
                   1e6 * time_layers(device, ops, 2 * N_LAYERS, (int32_t)n_tokens));
    }
    for (int i = 0; i < 3; i++)
        device->release(device, matrices[i].packed);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    backend *device = open_gpu(argv[1]);
    op_weight matrices[N_LAYERS];
    op routers[N_LAYERS];
    for (int i = 0; i < N_LAYERS; i++) {
        matrices[i] = random_matrices(device, infer_type_info(TYPE_F32), WIDTH, N_EXPERTS, 1);
        routers[i] = (op){OP_LINEAR, .inputs = {INPUT}, .outputs = {LOGITS},
                          .linear = {.products = {{&matrices[i]}}, .n_products = 1}};
    }

    printf("%s\n%-7s %6s %9s %9s\n", device->name, "type", "tokens", "router us", "layer us");
    char *rest;
    for (const char *name = strtok_r(argv[2], ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        const type_info *type = infer_type_named(name);
        require_success(type && type->is_supported ? NULL : "that is no supported type");
        time_type(device, routers, type, argv[3]);
    }
    for (int i = 0; i < N_LAYERS; i++)
        device->release(device, matrices[i].packed);
    device->close(device);
    return EXIT_SUCCESS;
}
