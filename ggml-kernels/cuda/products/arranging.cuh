/* Arranges a token's input as the stored weights expect it: normalized, then mapped, then rotated. */
#ifndef INFER_CUDA_PRODUCTS_ARRANGING_CUH
#define INFER_CUDA_PRODUCTS_ARRANGING_CUH

#include "cuda/products/job.cuh"
#include "cuda/products/rotation.cuh"

namespace infer {

constexpr int WARP_COLS = 8 * WARP_LANES;

/* Nothing counts as smaller, so that the inverse of a scale is finite. */
constexpr float SMALLEST_PEAK = 0x1p-100f;

/* In units of 1. The whole block calls this, once between two of its barriers. */
DEVICE scaled_input normalized_input(const float *row, int32_t n_cols, const row_norm &norm) {
    scaled_input input = norm.gain ? measure_input(row, n_cols, norm) : scaled_input{row, n_cols, 0, 1};
    input.unit = input.inverse_unit = 1;
    return input;
}

DEVICE octet gather_octet(const product_job &job, const scaled_input &input, int32_t col) {
    const octet sources = load_octet(job.map.sources, col, input.n_cols);
    const octet factors = load_octet(job.map.factors, col, input.n_cols);
    const row_norm &norm = job.norm;
    octet o;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int32_t source = (int32_t)sources.values[i];
        float value = input.row[source];
        if (norm.gain)
            value = input.normalize(value, norm.gain[source], norm.bias ? norm.bias[source] : 0);
        o.values[i] = col + i < input.n_cols ? value * factors.values[i] : 0;
    }
    return o;
}

/* A warp reads WARP_COLS together, from a multiple of that, and gets zeros past the row's end. `input` is in
 * units of 1. */
DEVICE octet read_arranged(const product_job &job, const scaled_input &input, int32_t col) {
    octet o = job.map.sources ? gather_octet(job, input, col) : input.read(job.norm, col);
    if (job.is_rotated)
        rotate(o, col, input.n_cols);
    return o;
}

/* Calls visit(octet, col) in every lane of the warps that meet a row's first `n_cols`. */
template <class Visitor>
DEVICE void for_each_arranged(const product_job &job, const scaled_input &input, int32_t n_cols,
                              Visitor visit) {
#pragma unroll 1
    for (int32_t first = WARP_COLS * warp_index(); first < n_cols; first += 8 * (int32_t)blockDim.x)
        visit(read_arranged(job, input, first + 8 * lane_index()), first + 8 * lane_index());
}

/* The value of the largest magnitude in an aligned run of columns, or the negative one of two. Compared as
 * integers, a NaN is the largest, and so reaches the result. */
template <int RUN_COLS> DEVICE float find_extreme(const octet &o) {
    uint32_t largest = __float_as_uint(SMALLEST_PEAK) << 1; /* with the sign as its lowest bit */
#pragma unroll
    for (const float value : o.values)
        largest = larger(largest, __funnelshift_r(__float_as_uint(value), __float_as_uint(value), 31));
    for (int distance = RUN_COLS / 8 / 2; distance > 0; distance /= 2)
        largest = larger(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    return __uint_as_float(__funnelshift_r(largest, largest, 1));
}

/* The largest magnitude of the arranged row, or NaN if a value is not finite. By the whole block, once. */
DEVICE float find_row_peak(const product_job &job, const scaled_input &input) {
    __shared__ sum_and_max per_warp[WARP_LANES];
    sum_and_max found = {0, SMALLEST_PEAK};
    for_each_arranged(job, input, input.n_cols, [&](const octet &o, int32_t) {
        const float peak = fabsf(find_extreme<8>(o));
        found = {found.sum + peak * 0, fmaxf(found.max, peak)};
    });
    found = block_reduce(found, per_warp);
    return found.max + found.sum;
}

/* For the kernels that do not arrange their own input: returns a job that reads it, arranged, from scratch.
 * With `has_four_bits` its values are also rounded, as the CPU rounds those that meet Q4_0. */
product_job arrange_input(step &s, const product_job &job, bool has_four_bits);

} // namespace infer

#endif
