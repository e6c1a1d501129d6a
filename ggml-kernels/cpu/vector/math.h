/* Reductions and functions of vectors. They use no approximate instructions, which differ between vendors. */
#ifndef INFER_CPU_VECTOR_MATH_H
#define INFER_CPU_VECTOR_MATH_H

#include <math.h>

#define LOG2_E 1.44269504f

/* Each lane takes the value of the one `distance` away, which is a power of two. */
static ALWAYS_INLINE vec swap_lanes(vec v, int distance) {
    vec swapped = v;
    unrolled_for (int i = 0; i < LANES; i++)
        swapped[i] = v[i ^ distance];
    return swapped;
}

static inline float vec_sum(vec v) {
    unrolled_for (int distance = LANES / 2; distance > 0; distance >>= 1)
        v += swap_lanes(v, distance);
    return v[0];
}

static inline float vec_largest(vec v) {
    unrolled_for (int distance = LANES / 2; distance > 0; distance >>= 1)
        v = vec_max(v, swap_lanes(v, distance));
    return v[0];
}

static inline vec vec_abs(vec v) {
    return (vec)((ivec)v & 0x7FFFFFFF);
}

/* 2^x for x <= 128, within 2e-7 of its value: exactly 0 from -127 down, and infinity from 127.5 up. */
static inline vec vec_exp2(vec x) {
    x = vec_max(vec_splat(-127), x);
    vec shifted = x + (ROUNDING_BIAS + 127); /* its low bits are the exponent field of 2^round(x) */
    vec f = x - (shifted - (ROUNDING_BIAS + 127));
    vec p = vec_madd(f, vec_splat(0.00132647272f), vec_splat(0.00967151281f)); /* minimax on ±1/2 */
    p = vec_madd(f, p, vec_splat(0.0555073374f));
    p = vec_madd(f, p, vec_splat(0.240222421f));
    p = vec_madd(f, p, vec_splat(0.693146978f));
    p = vec_madd(f, p, vec_splat(1));
    return p * (vec)((uvec)shifted << 23);
}

/* y * sigmoid(x) */
static inline vec vec_times_sigmoid(vec y, vec x) {
    return y / (1.0f + vec_exp2(vec_min(vec_splat(128), x * -LOG2_E)));
}

/* The normal distribution function, within 1e-7: Abramowitz and Stegun, formula 7.1.26. */
static inline vec vec_normal_cdf(vec x) {
    vec z = vec_abs(x) * 0.70710678f, t = 1.0f / vec_madd(z, vec_splat(0.3275911f), vec_splat(1));
    vec p = vec_madd(t, vec_splat(1.061405429f), vec_splat(-1.453152027f));
    p = vec_madd(t, p, vec_splat(1.421413741f));
    p = vec_madd(t, p, vec_splat(-0.284496736f));
    p = vec_madd(t, p, vec_splat(0.254829592f));
    vec tail = 0.5f * t * p * vec_exp2(z * z * -LOG2_E);
    return vec_select(x < 0.0f, tail, 1.0f - tail);
}

#endif
