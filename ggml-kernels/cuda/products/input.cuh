/* Normalizes a token's input, and finds the power of 2 that brings it into the range of F16. Activations of
 * real models do overflow F16, and small ones would lose their bits. */
#ifndef INFER_CUDA_PRODUCTS_INPUT_CUH
#define INFER_CUDA_PRODUCTS_INPUT_CUH

#include "cuda/common.cuh"

namespace infer {

/* Eight consecutive columns, from a multiple of 8. */
struct octet {
    float values[8];
};

/* Zeros past the row's end. */
DEVICE octet load_octet(const float *row, int32_t col, int32_t n_cols) {
    octet o = {};
    if (n_cols % 8 != 0) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            o.values[i] = col + i < n_cols ? row[col + i] : 0;
    } else if (col < n_cols) {
        const float4 a = *(const float4 *)(row + col), b = *(const float4 *)(row + col + 4);
        o = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    return o;
}

/* Nothing past the row's end. */
DEVICE void store_octet(float *row, int32_t col, int32_t n_cols, const octet &o) {
    const float *v = o.values;
    if (n_cols % 8 != 0) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (col + i < n_cols)
                row[col + i] = v[i];
    } else if (col < n_cols) {
        *(float4 *)(row + col) = {v[0], v[1], v[2], v[3]};
        *(float4 *)(row + col + 4) = {v[4], v[5], v[6], v[7]};
    }
}

DEVICE uint4 halves_of(const octet &o) {
    const float *v = o.values;
    return {pair_of(v[0], v[1]), pair_of(v[2], v[3]), pair_of(v[4], v[5]), pair_of(v[6], v[7])};
}

DEVICE uint4 bf16_halves_of(const octet &o) {
    const float *v = o.values;
    return {bf16_pair_of(v[0], v[1]), bf16_pair_of(v[2], v[3]), bf16_pair_of(v[4], v[5]),
            bf16_pair_of(v[6], v[7])};
}

/* A power of 2, of which 2^15 exceed `peak`. */
struct input_unit {
    float size, inverse;
};

DEVICE input_unit unit_for(float peak) {
    const uint32_t exponent = larger(__float_as_uint(peak) >> 23 & 255, 15u) - 14;
    return {__uint_as_float(exponent << 23), __uint_as_float((254 - exponent) << 23)};
}

struct scaled_input {
    const float *row;
    int32_t n_cols;
    float mean, inverse_deviation;
    float unit, inverse_unit; /* the normalized values are below 2^15 units */

    DEVICE float normalize(float value, float gain, float bias) const {
        return (value - mean) * inverse_deviation * gain + bias;
    }

    /* Normalized, in units. */
    DEVICE octet read(const row_norm &norm, int32_t col) const {
        octet o = load_octet(row, col, n_cols);
        if (norm.gain) {
            const octet gain = load_octet(norm.gain, col, n_cols);
            const octet bias = norm.bias ? load_octet(norm.bias, col, n_cols) : octet{};
#pragma unroll
            for (int i = 0; i < 8; i++)
                o.values[i] = normalize(o.values[i], gain.values[i], bias.values[i]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            o.values[i] *= inverse_unit;
        return o;
    }
};

/* The whole block calls this, once between two of its barriers. */
DEVICE scaled_input measure_input(const float *row, int32_t n_cols, const row_norm &norm) {
    __shared__ sum_and_max per_warp[2][WARP_LANES];
    const int32_t first = 8 * (int32_t)threadIdx.x, stride = 8 * (int32_t)blockDim.x;

    sum_and_max level = {}; /* the sum of the row, and the largest bias */
    if (norm.subtracts_mean || norm.bias) {
        for (int32_t col = (int32_t)threadIdx.x; col < n_cols; col += (int32_t)blockDim.x)
            level = {level.sum + row[col], norm.bias ? fmaxf(level.max, fabsf(norm.bias[col])) : 0};
        level = block_reduce(level, per_warp[0]);
    }
    const float mean = norm.subtracts_mean ? level.sum / (float)n_cols : 0;

    sum_and_max spread = {}; /* the sum of squares, and the largest value times its gain */
#pragma unroll 2
    for (int32_t col = first; col < n_cols; col += stride) {
        const octet x = load_octet(row, col, n_cols);
        const octet gain = norm.gain ? load_octet(norm.gain, col, n_cols) : octet{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float centred = col + i < n_cols ? x.values[i] - mean : 0;
            spread = {spread.sum + centred * centred, fmaxf(spread.max, fabsf(centred * gain.values[i]))};
        }
    }
    spread = block_reduce(spread, per_warp[1]);

    const float inverse_deviation = norm.gain ? rsqrtf(spread.sum / (float)n_cols + norm.epsilon) : 1;
    const input_unit unit = unit_for(spread.max * inverse_deviation + level.max);
    return {row, n_cols, mean, inverse_deviation, unit.size, unit.inverse};
}

} // namespace infer

#endif
