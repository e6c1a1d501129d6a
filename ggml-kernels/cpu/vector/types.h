/* The kernels of this folder are written once, over a vector whose width and few special operations come from
 * the layer. A layer is one file that sets
 *
 *   LAYER_NAME, LANES
 *   TILE_ROWS, TILE_TOKENS          how many rows of 16 float sums, or of 16 integer chains, fit in registers
 *
 * then includes this header, defines the functions below, and includes all.h.
 *
 *   vec_madd(a, b, c)               a * b + c
 *   vec_max(a, b), vec_min(a, b)    which give b if either is NaN
 *   vec_load_f16, vec_load_bf16, vec_load_i8, vec_store_f16
 *   round_group(codes, x, factor)   rounds 32 products x * factor to bytes, and sums those
 *   multiply_bytes(codes, a)        in each 16 bits, the sum of two products of an unsigned and a signed byte
 *   multiply_pairs(a, b)            in each 32 bits, the sum of two products of signed 16-bit values
 *   look_up_bytes(table, indexes)   each 16 bytes of `table` hold the same entries
 *   pinned(v)                       v, which the compiler must now have computed and keep in a register */
#ifndef INFER_CPU_VECTOR_TYPES_H
#define INFER_CPU_VECTOR_TYPES_H

#include <string.h>

#include "cpu/kernels.h"

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef int16_t svec __attribute__((vector_size(LANES * 4)));
typedef uint16_t usvec __attribute__((vector_size(LANES * 4)));

enum {
    STRIP_VECS = 16 / LANES /* vectors across a panel, or a strip of a page */
};

/* Adding this to a small float leaves the nearest integer in the low bits of the sum. */
#define ROUNDING_BIAS 0x1.8p23f

/* For each 16 codes: the sum over columns 0 and 1 of their quads, then over columns 2 and 3. */
typedef struct pair_sums {
    int16_t of_half[2][2];
} pair_sums;

static inline vec vec_splat(float x) {
    return x - (vec){0};
}

static inline vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

static inline vec vec_load(const float *x) {
    vec v;
    memcpy(&v, x, sizeof v);
    return v;
}

static inline void vec_store(float *out, vec v) {
    memcpy(out, &v, sizeof v);
}

/* These two touch at most `n_left` floats, so a row's tail goes through the same arithmetic as its body. */
static ALWAYS_INLINE vec vec_load_upto(const float *x, int32_t n_left) {
    if (__builtin_expect(n_left >= LANES, 1))
        return vec_load(x);
    float tail[LANES] = {0};
    memcpy(tail, x, (size_t)n_left * sizeof *x);
    return vec_load(tail);
}

static ALWAYS_INLINE void vec_store_upto(float *out, vec v, int32_t n_left) {
    if (__builtin_expect(n_left >= LANES, 1)) {
        vec_store(out, v);
        return;
    }
    float tail[LANES];
    vec_store(tail, v);
    memcpy(out, tail, (size_t)n_left * sizeof *out);
}

#endif
