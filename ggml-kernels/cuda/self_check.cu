/* Admits the kernel families one by one, each on problems that reach it, beside those already admitted. */
#include "cuda/backend.cuh"

#include <stdio.h>

extern "C" {
#include "self_check.h"
}

namespace infer {
namespace {

/* ---- Problems ---- */

/* Each is several times what rounding the operands to that precision does to these problems. */
constexpr float F16_TOLERANCE = 1.0f / 128, BF16_TOLERANCE = 1.0f / 32, INT8_TOLERANCE = 1.0f / 16;

constexpr int32_t N_COLS = 512, EXPERT_WIDTH = 128;

/* One for each tile layout. */
constexpr tensor_type TILED[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_Q4_K, TYPE_Q5_0,   TYPE_Q5_1,
                                 TYPE_Q5_K, TYPE_Q6_K, TYPE_Q8_0, TYPE_IQ4_NL, TYPE_IQ4_XS};
constexpr tensor_type ROTATED[] = {TYPE_W4A8, TYPE_HIGGS4, TYPE_HIGGS3, TYPE_HIGGS2};
constexpr tensor_type FOUR_BITS[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_Q4_K, TYPE_IQ4_NL, TYPE_IQ4_XS, TYPE_W4A8};
constexpr tensor_type W4A4[] = {TYPE_W4A4};
constexpr tensor_type UNTILED[] = {TYPE_Q3_K, TYPE_IQ2_XS, TYPE_F16, TYPE_BF16};
constexpr tensor_type MIXED[] = {TYPE_Q4_0, TYPE_Q6_K, TYPE_Q2_K, TYPE_IQ2_S, TYPE_F16, TYPE_BF16, TYPE_F32};

constexpr tensor_type SPARSE[] = {HALF_FULL(SPARSE_BLOCKS, TYPE_Q4_0), HALF_FULL(SPARSE_BLOCKS, TYPE_Q8_0),
                                  HALF_FULL(SPARSE_BITMASK, TYPE_Q8_0), HALF_FULL(SPARSE_BITMASK, TYPE_F16)};

template <class T, size_t N> constexpr size_t count_of(const T (&)[N]) {
    return N;
}

template <size_t N>
constexpr check_problem products(const tensor_type (&types)[N], int32_t bits, float tolerance, int32_t n_rows,
                                 int32_t more_rows = 0) {
    return {PROBLEM_PRODUCTS, types, N, N_COLS, bits, tolerance, {n_rows, more_rows}};
}

constexpr check_problem tiles(int32_t n_rows, int32_t more_rows = 0) {
    return products(TILED, 16, F16_TOLERANCE, n_rows, more_rows);
}

/* Through column maps. */
constexpr check_problem rotated_tiles(int32_t n_rows, int32_t more_rows = 0) {
    check_problem problem = products(ROTATED, 16, F16_TOLERANCE, n_rows, more_rows);
    problem.has_map = true;
    return problem;
}

/* Both sides round to the same codes, unless a value is halfway between two. */
constexpr check_problem W4A4_PRODUCT = {PROBLEM_PRODUCTS, W4A4, 1, 1024, 4, INT8_TOLERANCE, {70}, 0, true};

/* Large enough that rings of stages wrap round, and that blocks take several tasks and share sums. */
constexpr check_problem long_product(int32_t bits, float tolerance, int32_t n_rows) {
    return {PROBLEM_PRODUCTS, TILED, 1, 2560, bits, tolerance, {n_rows}, 300};
}

constexpr check_problem experts(int32_t n_rows, int32_t more_rows = 0) {
    return {PROBLEM_EXPERTS, TILED, 1, EXPERT_WIDTH, 16, F16_TOLERANCE, {n_rows, more_rows}};
}

constexpr check_problem masked_mlp(int32_t width, int32_t n_neurons, int32_t n_rows, int32_t more_rows) {
    return {PROBLEM_MASKED_MLP, TILED, 1, width, 16, F16_TOLERANCE, {n_rows, more_rows}, n_neurons};
}

constexpr check_problem attention(int32_t head_size, int32_t n_rows, uint8_t extras = 0) {
    check_problem problem = {PROBLEM_ATTENTION, nullptr, 0, head_size, 16, F16_TOLERANCE, {n_rows, 1}};
    problem.extras = extras;
    return problem;
}

constexpr check_problem QUANTIZED_ATTENTION = {PROBLEM_ATTENTION, nullptr, 0,     64, 16,    INT8_TOLERANCE,
                                               {39, 1},           0,       false, 0,  ROW_Q8};

/* The second step of one row is captured, and the third is replayed on a new page. */
constexpr check_problem DECODING[] = {{PROBLEM_LAYER, TILED, 1, 64, 16, F16_TOLERANCE, {30, 1, 1, 1}}};

constexpr check_problem PLAIN[] = {products(MIXED, 16, F16_TOLERANCE, 3), rotated_tiles(3), experts(1),
                                   attention(16, 3),
                                   attention(18, 4, WITH_SCORE_STEPS | WITH_LATENT_CACHE | WITH_BORROWER)};
constexpr check_problem GEMV[] = {tiles(1), rotated_tiles(1), long_product(16, F16_TOLERANCE, 1), experts(1)};
constexpr check_problem MMA[] = {tiles(5, 39),
                                 rotated_tiles(5, 39),
                                 long_product(16, F16_TOLERANCE, 5),
                                 experts(9, 39),
                                 products(UNTILED, 16, BF16_TOLERANCE, 5, 20),
                                 products(SPARSE, 16, F16_TOLERANCE, 5, 20)};
constexpr check_problem WGMMA[] = {tiles(70), rotated_tiles(70), long_product(16, F16_TOLERANCE, 70)};
constexpr check_problem INT8[] = {products(FOUR_BITS, 8, INT8_TOLERANCE, 70),
                                  long_product(8, INT8_TOLERANCE, 70), W4A4_PRODUCT};
constexpr check_problem INT4[] = {W4A4_PRODUCT};
constexpr check_problem SKIPPING[] = {masked_mlp(1024, 128, 2, 3), masked_mlp(128, 640, 1, 20),
                                      masked_mlp(128, 128, 70, 0)};
constexpr check_problem FLASH[] = {attention(64, 39),
                                   attention(128, MAX_PROBLEM_LENGTH - 5),
                                   QUANTIZED_ATTENTION,
                                   attention(256, 20, WITH_SCORE_STEPS | WITH_BORROWER),
                                   attention(32, 20, WITH_MUTUAL_CACHE),
                                   attention(512, 33),
                                   attention(576, 100, WITH_LATENT_CACHE)};
constexpr check_problem BLAS[] = {products(MIXED, 16, BF16_TOLERANCE, 20)};

struct family_check {
    uint32_t family;
    const char *name;
    const check_problem *problems;
    size_t n_problems;
};

constexpr family_check PLAIN_CHECK = {0, "plain", PLAIN, count_of(PLAIN)};
constexpr family_check BLAS_CHECK = {FAMILY_BLAS, "cuBLAS", BLAS, count_of(BLAS)};
constexpr family_check FAST_CHECKS[] = {{FAMILY_GEMV, "gemv kernels", GEMV, count_of(GEMV)},
                                        {FAMILY_MMA, "mma kernels", MMA, count_of(MMA)},
                                        {FAMILY_WGMMA, "wgmma kernels", WGMMA, count_of(WGMMA)},
                                        {FAMILY_INT8, "int8 kernels", INT8, count_of(INT8)},
                                        {FAMILY_INT4, "int4 kernels", INT4, count_of(INT4)},
                                        {FAMILY_SKIPPING, "skipping kernels", SKIPPING, count_of(SKIPPING)},
                                        {FAMILY_FLASH, "flash attention", FLASH, count_of(FLASH)},
                                        {FAMILY_GRAPHS, "graphs", DECODING, count_of(DECODING)},
                                        {FAMILY_OVERLAP, "dependent launch", DECODING, count_of(DECODING)}};

/* ---- Verdicts ---- */

/* The same GPU with other families, and so few multiprocessors that small problems keep each busy for several
 * rounds. It is not to be closed. */
cuda_backend variant_of(const cuda_backend &self, uint32_t families) {
    cuda_backend variant = self;
    variant.device.families = families;
    variant.device.n_multiprocessors = 2;
    variant.blas_check = nullptr;
    return variant;
}

/* What went wrong that is not the family's doing, or that no other would survive: some faults of a kernel
 * spoil the GPU for the whole process. */
device_fault find_general_fault(const cuda_backend &self, const check_verdict &verdict) {
    const device_fault no_memory = cudaGetErrorString(cudaErrorMemoryAllocation);
    if (verdict.fault &&
        (strcmp(verdict.fault, no_memory) == 0 || strcmp(verdict.fault, NO_HOST_MEMORY) == 0))
        return verdict.fault;
    const device_scope scope(&self.table);
    const device_fault lasting = scope.fault ? scope.fault : fault_of(cudaStreamSynchronize(self.copies));
    return !lasting && verdict.lacks_memory ? no_memory : lasting;
}

struct judgement {
    bool is_sound;
    device_fault fault; /* if there is one, nothing was learnt */
    char warning[512];
};

judgement judge(const cuda_backend &self, uint32_t admitted, const family_check &check,
                const backend *trusted) {
    const cuda_backend tested = variant_of(self, admitted | check.family);
    const check_verdict verdict =
        infer_compare_backends(&tested.table, trusted, check.problems, check.n_problems, self.device.memory);
    judgement result = {check_passed(&verdict)};
    if (result.is_sound)
        return result;
    result.fault = check.family == 0 && verdict.fault ? verdict.fault : find_general_fault(self, verdict);
    if (!result.fault)
        snprintf(result.warning, sizeof result.warning, "%s does without %s, which failed the self-check%s%s",
                 self.name, check.name, verdict.fault ? ": " : " on ",
                 verdict.fault ? verdict.fault : verdict.mismatch);
    return result;
}

} // namespace

device_fault check_families(cuda_backend &self, const cuda_request &request) {
    const judgement plain = judge(self, 0, PLAIN_CHECK, request.reference);
    if (!plain.is_sound)
        return plain.fault ? plain.fault : "its plainest kernels disagree with the CPU in the self-check";
    uint32_t admitted = 0;
    for (const family_check &check : FAST_CHECKS) {
        if (!(self.device.families & check.family))
            continue;
        const judgement result = judge(self, admitted, check, request.reference);
        if (result.fault)
            return result.fault;
        if (result.is_sound)
            admitted |= check.family;
        else if (request.warn)
            request.warn(request.user, result.warning);
    }
    self.device.families &= admitted | FAMILY_BLAS;
    self.blas_check = allocate_zeros<late_check>(request.memory);
    if (!self.blas_check)
        return NO_HOST_MEMORY;
    *self.blas_check = {late_check::PENDING, request.warn, request.user};
    return nullptr;
}

/* The reference is gone by now, but the plain kernels have agreed with it. */
device_fault check_blas(const backend *table, bool is_open) {
    const cuda_backend &self = cuda_of(table);
    late_check *check = self.blas_check;
    if (!check || __atomic_load_n(&check->outcome, __ATOMIC_RELAXED) != late_check::PENDING)
        return nullptr;
    const cuda_backend plain = variant_of(self, 0);
    judgement result = {};
    if (is_open)
        result = judge(self, 0, BLAS_CHECK, &plain.table);
    else
        snprintf(result.warning, sizeof result.warning,
                 "%s does without cuBLAS, which could not be loaded; long prompts will be slower", self.name);
    if (result.fault)
        return result.fault;
    int expected = late_check::PENDING;
    const int outcome = result.is_sound ? late_check::PASSED : late_check::FAILED;
    const bool is_first = __atomic_compare_exchange_n(&check->outcome, &expected, outcome, false,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    if (is_first && !result.is_sound && check->warn)
        check->warn(check->user, result.warning);
    return nullptr;
}

} // namespace infer
