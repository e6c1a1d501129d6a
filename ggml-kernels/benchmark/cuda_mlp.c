/* Times a gated MLP on a GPU, with sparse types or quiet neurons, as a chain of layers whose weights come
 * from main memory. The tokens are independent, so they have fewer quiet neurons in common than a text's do.
 */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"
#include "product.h"

static const char usage[] = "usage: bench_cuda_mlp PLUGIN TYPE,... TOKENS,... [SHARE]\n"
                            "With a share of quiet neurons, each time is compared with that without.\n";

enum {
    /* Those of Llama 3 8B. */
    WIDTH = 4096,
    N_NEURONS = 14336,

    N_LAYERS = 8,
    N_PAIRS = 9,
    MAX_TOKENS = 4096,
    EXIT_USAGE = 2
};

enum {
    INPUT = 1,
    NEURONS,
    OUTPUT,
    N_VALUES
};

typedef struct mlp_chain {
    op_weight matrices[N_LAYERS][3];
    op ops[2 * N_LAYERS];
} mlp_chain;

static void create_chain(mlp_chain *c, const backend *device, const type_info *type, float share) {
    for (int i = 0; i < N_LAYERS; i++) {
        op_weight *gate = c->matrices[i], *up = gate + 1, *down = gate + 2;
        *gate = random_matrices(device, type, WIDTH, N_NEURONS, 1);
        *up = random_matrices(device, type, WIDTH, N_NEURONS, 1);
        *down = random_matrices(device, type, N_NEURONS, WIDTH, 1);
        if (share > 0) { /* these layouts only reorder the codes, which are random */
            up->skips = SKIPS_ROWS;
            down->skips = SKIPS_COLUMNS;
        }
        c->ops[2 * i] = (op){OP_LINEAR, .inputs = {INPUT}, .outputs = {NEURONS},
                             .linear = {.products = {{gate, NULL, ACTIVATION_SILU}, {up}},
                                        .n_products = 2,
                                        .is_gated = true,
                                        .mask = {share}}};
        c->ops[2 * i + 1] = (op){OP_LINEAR, .inputs = {NEURONS, INPUT}, .outputs = {OUTPUT},
                                 .linear = {.products = {{down}}, .n_products = 1}};
    }
}

static void release_chain(const mlp_chain *c, const backend *device) {
    for (int i = 0; i < 3 * N_LAYERS; i++)
        device->release(device, c->matrices[i / 3][i % 3].packed);
}

/* Returns the time of one layer. */
static double time_layers(const backend *device, const program *p) {
    bool is_sparse[MAX_TOKENS];
    memset(is_sparse, true, sizeof is_sparse);
    const double start = omp_get_wtime();
    require_success(
        device->run(device, p, &(step_batch){.n_rows = p->options.max_rows, .is_sparse = is_sparse}));
    return (omp_get_wtime() - start) / N_LAYERS;
}

/* The last chain's time, and its speed against the first. */
static void print_row(const backend *device, const mlp_chain *chains, int n_chains, int32_t n_tokens) {
    value_buffer values[N_VALUES] = {
        [INPUT].width = WIDTH, [NEURONS].width = N_NEURONS, [OUTPUT].width = WIDTH};
    for (int id = INPUT; id < N_VALUES; id++)
        values[id].data =
            random_array(device, infer_type_info(TYPE_F32), (size_t)n_tokens * (size_t)values[id].width);
    program programs[2];
    for (int i = 0; i < n_chains; i++) {
        program *p = &programs[i];
        *p = (program){
            chains[i].ops, 2 * N_LAYERS, values, NULL, {n_tokens, .n_threads = 1, .activation_bits = 16}};
        p->workspace = device->allocate(device, device->workspace_bytes(device, p), false);
        require_success(p->workspace ? device->prepare(device, p) : "out of memory");
    }

    double times[N_PAIRS], ratios[N_PAIRS];
    for (int i = 0; i < N_PAIRS; i++) {
        times[i] = time_layers(device, &programs[n_chains - 1]);
        ratios[i] = n_chains > 1 ? time_layers(device, programs) / times[i] : 1;
    }
    printf("%-14s %6d %9.1f %10.2f\n", chains->matrices[0][0].rows.type->name, n_tokens,
           1e6 * median(times, N_PAIRS), median(ratios, N_PAIRS));

    for (int i = 0; i < n_chains; i++) {
        device->finish(device, &programs[i]);
        device->release(device, programs[i].workspace);
    }
    for (int id = INPUT; id < N_VALUES; id++)
        device->release(device, values[id].data);
}

static void time_type(const backend *device, const type_info *type, char *token_counts, float share) {
    mlp_chain chains[2];
    const int n_chains = share > 0 ? 2 : 1;
    for (int i = 0; i < n_chains; i++)
        create_chain(&chains[i], device, type, i > 0 ? share : 0);
    for (char *next = token_counts; *next; next += *next != '\0') {
        const long n_tokens = strtol(next, &next, 10);
        if (n_tokens >= 1 && n_tokens <= MAX_TOKENS)
            print_row(device, chains, n_chains, (int32_t)n_tokens);
    }
    for (int i = 0; i < n_chains; i++)
        release_chain(&chains[i], device);
}

int main(int argc, char **argv) {
    const float share = argc > 4 ? strtof(argv[4], NULL) : 0;
    if (argc < 4 || argc > 5 || !(share >= 0 && share <= 1)) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    backend *device = open_gpu(argv[1]);
    printf("%s\n%-14s %6s %9s %10s\n", device->name, "type", "tokens", "layer us", "x unmasked");
    char *rest;
    for (const char *name = strtok_r(argv[2], ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        const type_info *type = infer_type_named(name);
        require_success(type && type->is_supported ? NULL : "that is no supported type");
        time_type(device, type, argv[3], share);
    }
    device->close(device);
    return EXIT_SUCCESS;
}
