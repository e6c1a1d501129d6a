/* The kernels of this folder are written once, over a vector whose width and few special operations come from
 * the layer. A layer is one file that sets
 *
 *   LAYER_NAME, LANES
 *   TILE_ROWS, TILE_TOKENS          how many rows of 16 float sums, or of 16 integer chains, fit in registers
 *   TILE_PANELS                     a macro: 2 if one vector spans a panel, and loading an activation for
 *                                   each multiplication would be the limit. Then also PAIRED_ROWS and _TOKENS
 *   HAS_DOT_PRODUCT                 a macro, 0 or 1; and DOT_IS_SIGNED, if its weights are signed bytes
 *
 * then includes this header, defines the functions below, and includes all.h.
 *
 *   vec_madd(a, b, c)               a * b + c
 *   vec_max(a, b), vec_min(a, b)    which give b if either is NaN
 *   vec_load_f16, vec_load_i8, vec_store_f16
 *   round_group(codes, x, factor)   rounds 32 products x * factor to bytes
 *   multiply_signed(w, a)           in each 16 bits, the sum of two products of signed bytes; a > -128
 *   multiply_pairs(a, b)            in each 32 bits, the sum of two products of signed 16-bit values
 *   look_up_bytes(table, indexes)   within each 16 bytes. If LOOK_UP_WRAPS, it ignores an index's bits 4 to 6
 *   weave_items(a, b, size, high)   as `weave` (cpu/weave.h) within each 16 bytes, for items of 1 or 4 bytes
 *   gather_pieces(rows, at)         16 bytes from each of rows[0] + at, rows[4] + at and so on
 *   select_by_bit(v, bit, yes, no)  `yes` in the lanes where v has that bit set
 *   gather_words(table, indexes)    with both in memory
 *   look_up_windows(windows)        a lane_window for each 16 bytes. An index with its top bit set gives 0
 *
 * If HAS_EXPAND is defined:
 *
 *   expand_values(from, mask, size) spreads values of 1 or 2 bytes to the set bits, with zeros between them
 *
 * With a dot product:
 *
 *   add_dot(sums, w, a, quad)       sums + each lane's four bytes · quad 0 to 3 of the 16 signed bytes at `a`
 *
 * and, if HAS_TILE_PRODUCT is defined, a way of its own with an expanded group:
 *
 *   arrange_for_tiles(a, b)         reorders the bytes of one part of two consecutive quads
 *   add_tile_dots                   the loop of run_chains. A token's chains all start from the same value
 *
 * Without:
 *
 *   multiply_bytes(w, a)            in each 16 bits, the sum of two products of bytes; w < 128, a is signed
 */
#ifndef INFER_CPU_VECTOR_TYPES_H
#define INFER_CPU_VECTOR_TYPES_H

#include <string.h>

#include "cpu/kernels.h"
#include "cpu/layers.h"

#ifndef DOT_IS_SIGNED
#define DOT_IS_SIGNED 0
#endif

#ifndef LOOK_UP_WRAPS
#define LOOK_UP_WRAPS 0
#endif

#ifndef TILE_PANELS
#define TILE_PANELS 1
enum {
    PAIRED_ROWS = TILE_ROWS,
    PAIRED_TOKENS = TILE_TOKENS
};
#endif

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef int16_t svec __attribute__((vector_size(LANES * 4)));
typedef uint16_t usvec __attribute__((vector_size(LANES * 4)));
typedef uint8_t bvec __attribute__((vector_size(LANES * 4)));
typedef uint32_t any_word __attribute__((may_alias));

enum {
    STRIP_VECS = 16 / LANES /* vectors across a panel, or a strip of a page */
};

/* A table of 16 bytes, and twice 8 indexes into it. The word after the low ones and the word before the high
 * ones can be read too. */
typedef struct lane_window {
    const uint8_t *bytes;
    const uint64_t *low_indexes, *high_indexes;
} lane_window;

/* Adding this to a small float leaves the nearest integer in the low bits of the sum. */
#define ROUNDING_BIAS 0x1.8p23f

/* Covers `n` tokens with tiles of `largest`, then of a half or a third of that, then of one. `statement` sees
 * where its tile starts, and its size as a constant. */
/* NOLINTBEGIN(bugprone-macro-parentheses): names and a statement */
#define FOR_EACH_TILE(first, size, n, largest, statement)                                                    \
    int32_t first = 0;                                                                                       \
    unrolled_for (int pass = 0; pass < 3; pass++) {                                                          \
        const int size = pass == 0 ? (largest) : pass == 1 ? (largest) / ((largest) % 3 ? 2 : 3) : 1;        \
        for (; (size > 1 || pass == 2) && (n)-first >= size; first += size)                                  \
            statement;                                                                                       \
    }

/* The same with tiles of every size, so that a few tokens meet each weight just once. */
#define FOR_EACH_THIN_TILE(first, size, n, largest, statement)                                               \
    int32_t first = 0;                                                                                       \
    unrolled_for (int size = MAX_GEMV_TOKENS; size > 0; size--)                                              \
        for (; size <= (largest) && (n)-first >= size; first += size)                                        \
            statement;
/* NOLINTEND(bugprone-macro-parentheses) */

/* From anything in the expanded chunk of a pair's first panel, to the same in either's. */
static ALWAYS_INLINE const void *in_panel(const void *expanded, int panel) {
    return (const char *)expanded + panel * MAX_EXPANDED_BYTES;
}

/* The compiler must assume that the memory has been read and changed. */
static inline void disturb(const void *memory) {
    __asm__ volatile("" : : "r"(memory) : "memory");
}

static inline vec vec_splat(float x) {
    return x - (vec){0};
}

static inline vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

static inline vec vec_from_ints(ivec v) {
    return __builtin_convertvector(v, vec);
}

/* From 4 bits of exponent and 3 of mantissa. */
static inline vec vec_from_e4m3(ivec bits) {
    return vec_select(bits < 8, vec_from_ints(bits) * 0x1p-9f, (vec)((bits << 20) + ((127 - 7) << 23)));
}

static inline uvec load_bytes(const void *bytes) {
    uvec v;
    memcpy(&v, bytes, sizeof v);
    return v;
}

/* Four activations, or any other word, in every lane. */
static inline uvec broadcast_word(const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    return (uvec){0} | bits;
}

static inline void store_bytes(void *out, uvec v) {
    memcpy(out, &v, sizeof v);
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
