/* Times products with quantized weights on a GPU, against cuBLAS with F16 weights.
 *
 * Ours is the whole op, from F32 to F32, with the kernel that prepares its input. cuBLAS gets one F16 matrix
 * of all the op's rows, reads and writes F16, and sums in F32. Both run as a chain, with weights from main
 * memory. */
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"
#include "product.h"

static const char usage[] =
    "usage: bench_cuda_products PLUGIN TYPE,... 70b|8b|7b TOKENS,... [ACTIVATION_BITS [PAIRS]]\n"
    "The bits are 16 by default, and 0 is each type's own. With 0 pairs, cuBLAS is left out.\n";

enum {
    N_SHAPES = 4,
    MAX_PAIRS = 15,
    MAX_TOKENS = 16384,
    EXIT_USAGE = 2
};

#define SECONDS_PER_TIMING 0.005

/* One layer of each. */
static const struct {
    const char *name;
    product_shape shapes[N_SHAPES];
} models[] = {
    {"70b",
     {{"QKV", 8192, {8192, 1024, 1024}},
      {"output", 8192, {8192}},
      {"gated", 8192, {28672, 28672}, true},
      {"down", 28672, {8192}}}},
    {"8b",
     {{"QKV", 4096, {4096, 1024, 1024}},
      {"output", 4096, {4096}},
      {"gated", 4096, {14336, 14336}, true},
      {"down", 14336, {4096}}}},
    {"7b",
     {{"QKV", 4096, {4096, 4096, 4096}},
      {"output", 4096, {4096}},
      {"gated", 4096, {11008, 11008}, true},
      {"down", 11008, {4096}}}},
};

typedef struct settings {
    const backend *device;
    const char *token_counts;
    int32_t activation_bits, n_pairs;
    cublasHandle_t blas;
    cudaStream_t stream;
} settings;

static int32_t count_rows(const product_shape *shape) {
    return shape->n_rows[0] + shape->n_rows[1] + shape->n_rows[2];
}

/* ---- The baseline ---- */

static void require_cuda(cudaError_t error) {
    require_success(error ? cudaGetErrorString(error) : NULL);
}

static void require_blas(cublasStatus_t status) {
    require_success(status ? cublasGetStatusString(status) : NULL);
}

static size_t count_half_copies(const product_shape *shape) {
    return ROTATED_BYTES / (sizeof(uint16_t) * (size_t)count_rows(shape) * (size_t)shape->n_cols) + 1;
}

static double time_blas(const settings *s, const product_shape *shape, const uint16_t *weights,
                        int32_t n_tokens) {
    const type_info *half = infer_type_info(TYPE_F16);
    const int32_t n_rows = count_rows(shape), n_cols = shape->n_cols;
    const size_t n_copies = count_half_copies(shape), n_calls = align_up(n_tokens <= 64 ? 24 : 8, n_copies);
    void *input = random_array(s->device, half, (size_t)n_tokens * (size_t)n_cols);
    void *output = random_array(s->device, half, (size_t)n_tokens * (size_t)n_rows);
    const float one = 1, zero = 0;

    cudaGraph_t graph;
    cudaGraphExec_t chain;
    require_cuda(cudaStreamBeginCapture(s->stream, cudaStreamCaptureModeRelaxed));
    for (size_t call = 0; call < n_calls; call++)
        require_blas(cublasGemmEx(s->blas, CUBLAS_OP_T, CUBLAS_OP_N, n_rows, n_tokens, n_cols, &one,
                                  weights + call % n_copies * (size_t)n_rows * (size_t)n_cols, CUDA_R_16F,
                                  n_cols, input, CUDA_R_16F, n_cols, &zero, output, CUDA_R_16F, n_rows,
                                  CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    require_cuda(cudaStreamEndCapture(s->stream, &graph));
    require_cuda(cudaGraphInstantiateWithFlags(&chain, graph, 0));

    double times[3];
    for (int run = 0; run < 3; run++) {
        const double start = omp_get_wtime();
        require_cuda(cudaGraphLaunch(chain, s->stream));
        require_cuda(cudaStreamSynchronize(s->stream));
        times[run] = (omp_get_wtime() - start) / (double)n_calls;
    }
    require_cuda(cudaGraphExecDestroy(chain));
    require_cuda(cudaGraphDestroy(graph));
    s->device->release(s->device, input);
    s->device->release(s->device, output);
    return median(times, 3);
}

static void start_blas(settings *s) {
    const size_t workspace_bytes = 32 << 20; /* what its manual advises for Hopper */
    require_cuda(cudaStreamCreateWithFlags(&s->stream, cudaStreamNonBlocking));
    require_blas(cublasCreate(&s->blas));
    require_blas(cublasSetStream(s->blas, s->stream));
    require_blas(
        cublasSetWorkspace(s->blas, s->device->allocate(s->device, workspace_bytes, false), workspace_bytes));
}

/* ---- The table ---- */

static void print_row(const settings *s, timed_product *p, const product_shape *shape, const uint16_t *halves,
                      int32_t n_tokens) {
    double ours[MAX_PAIRS], ratios[MAX_PAIRS];
    const size_t n_timings = s->n_pairs > 0 ? (size_t)s->n_pairs : 1;
    op_cost cost;
    for (size_t i = 0; i < n_timings; i++) {
        const product_timing timing = product_time(p, n_tokens, SECONDS_PER_TIMING);
        cost = timing.cost;
        ours[i] = timing.median_seconds;
        ratios[i] = halves ? time_blas(s, shape, halves, n_tokens) / ours[i] : 0;
    }
    const double seconds = median(ours, n_timings);
    printf("%-7s %-6s %6d x %-6d %6d %9.1f %7.0f %8.0f", p->matrices[0][0].rows.type->name, shape->name,
           count_rows(shape), shape->n_cols, n_tokens, 1e6 * seconds, 1e-9 * cost.bytes / seconds,
           2e-12 * (cost.macs[ARITHMETIC_FLOAT] + cost.macs[ARITHMETIC_INTEGER]) / seconds);
    if (halves)
        printf(" %9.2f", median(ratios, n_timings));
    putchar('\n');
}

static void time_shape(const settings *s, const type_info *type, const product_shape *shape) {
    const size_t n_halves = count_half_copies(shape) * (size_t)count_rows(shape) * (size_t)shape->n_cols;
    uint16_t *halves = s->n_pairs > 0 ? random_array(s->device, infer_type_info(TYPE_F16), n_halves) : NULL;
    const run_options options = {.n_threads = omp_get_num_procs(), .activation_bits = s->activation_bits};
    timed_product p;
    product_create(&p, s->device, options, type, shape);
    for (char *next = (char *)s->token_counts; *next; next += *next != '\0') {
        const long n_tokens = strtol(next, &next, 10);
        if (n_tokens >= 1 && n_tokens <= MAX_TOKENS)
            print_row(s, &p, shape, halves, (int32_t)n_tokens);
    }
    fflush(stdout);
    product_release(&p);
    s->device->release(s->device, halves);
}

static int fail_with_usage(void) {
    fputs(usage, stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    const product_shape *shapes = NULL;
    for (size_t i = 0; argc > 4 && i < sizeof models / sizeof models[0]; i++)
        shapes = strcmp(argv[3], models[i].name) == 0 ? models[i].shapes : shapes;
    settings s = {.activation_bits = argc > 5 ? (int32_t)strtol(argv[5], NULL, 10) : 16,
                  .n_pairs = argc > 6 ? (int32_t)strtol(argv[6], NULL, 10) : 3};
    if (!shapes || s.n_pairs < 0 || s.n_pairs > MAX_PAIRS)
        return fail_with_usage();
    s.token_counts = argv[4];
    backend *device = open_gpu(argv[1]);
    s.device = device;
    if (s.n_pairs > 0)
        start_blas(&s);

    printf("%s\n%-7s %-22s %6s %9s %7s %8s %9s\n", device->name, "type", "product", "tokens", "us", "GB/s",
           "TFLOP/s", "x cuBLAS");
    char *rest;
    for (const char *name = strtok_r(argv[2], ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        const type_info *type = infer_type_named(name);
        if (!type || !type->is_supported)
            return fail_with_usage();
        for (int i = 0; i < N_SHAPES; i++)
            time_shape(&s, type, &shapes[i]);
    }
    device->close(device);
    return EXIT_SUCCESS;
}
