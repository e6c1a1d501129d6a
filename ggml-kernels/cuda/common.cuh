/* The C headers as C++ sees them, and the small steps that many kernels share. */
#ifndef INFER_CUDA_COMMON_CUH
#define INFER_CUDA_COMMON_CUH

#include <cuda_runtime.h>
#include <math.h>
#include <type_traits>

#define restrict __restrict__
extern "C" {
#include "cache_rows.h"
#include "cuda/plugin.h"
#include "low_rank.h"
}
#undef restrict

#include "cuda/ptx.cuh"

#define ANYWHERE __host__ __device__ __forceinline__

namespace infer {

constexpr int WARP_LANES = 32;
constexpr uint32_t ALL_LANES = 0xFFFFFFFF;
constexpr int CACHE_LINE_BYTES = 128;
constexpr int COPY_BYTES = 16;                  /* of copy_async */
constexpr int PORTABLE_SHARED_BYTES = 99 << 10; /* what a block may have on every GPU from sm_80 */

/* For counts. Unsigned, since a signed division takes several instructions even by a power of 2. */
template <class T> ANYWHERE constexpr T divide_up(T n, int divisor) {
    using count = std::make_unsigned_t<T>;
    return (T)(((count)n + (count)divisor - 1) / (count)divisor);
}

template <class T> ANYWHERE constexpr T round_up(T n, int multiple) {
    return divide_up(n, multiple) * (T)multiple;
}

template <class T> ANYWHERE constexpr T smaller(T a, T b) {
    return b < a ? b : a;
}

template <class T> ANYWHERE constexpr T larger(T a, T b) {
    return a < b ? b : a;
}

/* Blocks have one dimension. */
DEVICE int lane_index() {
    return (int)(threadIdx.x % WARP_LANES);
}

DEVICE int warp_index() {
    return (int)(threadIdx.x / WARP_LANES);
}

/* Shows the compiler that all lanes have the same value, which then needs no register of theirs. */
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

/* To the L2 cache, by one warp. */
DEVICE void prefetch_bytes(const void *start, int32_t n_bytes) {
#pragma unroll 1
    for (int32_t offset = lane_index() * CACHE_LINE_BYTES; offset < n_bytes;
         offset += WARP_LANES * CACHE_LINE_BYTES)
        prefetch_to_l2((const uint8_t *)start + offset);
}

/* ---- Reductions. Every thread gets the result, whose order of operations is fixed. ---- */

/* Over a team, which is an aligned run of lanes. All teams of a warp must call it together. */
template <int TEAM_LANES, class T> DEVICE T team_sum(T x) {
    for (int distance = TEAM_LANES / 2; distance > 0; distance /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

template <class T> DEVICE T warp_sum(T x) {
    return team_sum<WARP_LANES>(x);
}

DEVICE float warp_max(float x) {
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

/* Over this lane and those before it. */
DEVICE int32_t running_sum(int32_t x) {
    for (int distance = 1; distance < WARP_LANES; distance *= 2) {
        const int32_t earlier = __shfl_up_sync(ALL_LANES, x, distance);
        x += lane_index() >= distance ? earlier : 0;
    }
    return x;
}

struct sum_and_max {
    float sum, max; /* the maximum is of values that are 0 or more */
};

/* `per_warp` is shared memory, which the block must not reuse before its next barrier. */
DEVICE sum_and_max block_reduce(sum_and_max mine, sum_and_max *per_warp) {
    mine = {warp_sum(mine.sum), warp_max(mine.max)};
    if (lane_index() == 0)
        per_warp[warp_index()] = mine;
    __syncthreads();
    mine = lane_index() < (int)(blockDim.x / WARP_LANES) ? per_warp[lane_index()] : sum_and_max{0, 0};
    return {warp_sum(mine.sum), warp_max(mine.max)};
}

/* ---- Steps of ops ---- */

/* A norm_step, with its weights on the device. Without a gain there is no norm. */
struct row_norm {
    const float *gain, *bias;
    float epsilon;
    bool subtracts_mean;
};

inline const float *floats_of(const op_weight *weight) {
    return weight ? static_cast<const float *>(weight->packed) : nullptr;
}

inline row_norm norm_of(const norm_step &norm) {
    return {floats_of(norm.gain), floats_of(norm.bias), norm.epsilon, norm.subtracts_mean};
}

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + fast_exp2(x * -(float)M_LOG2E));
}

/* Out of line, since epilogues are unrolled and these are long. */
static __device__ __noinline__ float activate_rare(float x, activation function) {
    switch (function) {
    case ACTIVATION_GELU: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    case ACTIVATION_GELU_ERF: return 0.5f * x * (1 + erff(x * (float)M_SQRT1_2));
    case ACTIVATION_SIGMOID: return sigmoid(x);
    /* Comparisons keep a NaN, which fminf and fmaxf would drop. */
    case ACTIVATION_RELU_SQUARED: return x < 0 ? 0 : x * x;
    case ACTIVATION_CAPPED_SWISH: return smaller(x, GLU_LIMIT) * sigmoid(SWISH_SLOPE * smaller(x, GLU_LIMIT));
    case ACTIVATION_CLAMPED_PLUS_ONE: return 1 + larger(smaller(x, GLU_LIMIT), -GLU_LIMIT);
    default: return tanhf(x);
    }
}

DEVICE float activate(float x, activation function) {
    if (function == ACTIVATION_NONE)
        return x;
    return function == ACTIVATION_SILU ? x * sigmoid(x) : activate_rare(x, function);
}

} // namespace infer

#endif
