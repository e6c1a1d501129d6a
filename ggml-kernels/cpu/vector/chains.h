/* What the integer products share: chains of byte products.
 *
 * multiply_bytes takes a quad of unsigned codes and four signed activations, and leaves two 16-bit sums per
 * row. Small codes let several such results be added in 16 bits before one multiply_pairs widens them, and
 * that chain is what makes these kernels fast. The additions wrap, so only a chain's final value has to fit,
 * and a chain that starts from -z * the sum of its activations ends as the sum of (code - z) * activation.
 *
 * Codes of 8 bits, which a table yields too, are too large for chains. They count as two digits of 4 bits:
 * the first is centred on 8 and weighs 16 times as much, and the second is not centred. */
#ifndef INFER_CPU_VECTOR_CHAINS_H
#define INFER_CPU_VECTOR_CHAINS_H

#include "cpu/vector/codes.h"

enum {
    INTEGER_CHUNK_COLS = 512, /* expands to 10 KB, or 20 KB with two digits */
    MAX_DIGITS = 2
};

static ALWAYS_INLINE int count_digits(int width) {
    return width == 8 || width == TABLE_CODES ? 2 : 1;
}

static ALWAYS_INLINE int digit_weight(int width, int digit) {
    return count_digits(width) == 2 && digit == 0 ? 16 : 1;
}

static ALWAYS_INLINE uvec digit_of(uvec codes, int width, int digit) {
    return count_digits(width) == 2 ? move_bits(codes, digit == 0 ? 4 : 0, 0, 4) : codes;
}

/* Four activations, or a pair of 16-bit values, in every lane. */
static inline uvec broadcast_word(const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    return (uvec){0} | bits;
}

static inline uvec add_pairs(uvec a, uvec b) {
    return (uvec)((usvec)a + (usvec)b);
}

/* An input's centre for codes centred on z, turned into that for z >> shift. */
static ALWAYS_INLINE uvec load_centre(const int16_t centre[2], int shift) {
    return (uvec)((svec)broadcast_word(centre) >> shift);
}

static inline vec to_floats(uvec totals) {
    return __builtin_convertvector((ivec)totals, vec);
}

/* Extends the chains of a panel's rows by one quad. Pinning stops the compiler from regrouping the additions,
 * which would spill registers, and keeps the products ahead of them, which is faster on Zen 3. */
static ALWAYS_INLINE void extend_chains(uvec chains[STRIP_VECS], const uvec codes[STRIP_VECS],
                                        uvec activations) {
    uvec products[STRIP_VECS];
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        products[part] = pinned(multiply_bytes(codes[part], activations));
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        chains[part] = pinned(add_pairs(chains[part], products[part]));
}

static ALWAYS_INLINE void start_chains(uvec chains[STRIP_VECS], uvec centre) {
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        chains[part] = centre;
}

/* ---- One token: straight from a packed group ---- */

static ALWAYS_INLINE void extend_from_group(uvec chains[MAX_DIGITS][STRIP_VECS], const uint8_t *group,
                                            const int8_t *activations, int first_quad, int n_quads, int width,
                                            uvec table) {
    unrolled_for (int quad = first_quad; quad < first_quad + n_quads; quad++) {
        uvec digits[MAX_DIGITS][STRIP_VECS];
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            uvec codes = load_quad(group, quad, part, width, table);
            unrolled_for (int digit = 0; digit < count_digits(width); digit++)
                digits[digit][part] = digit_of(codes, width, digit);
        }
        unrolled_for (int digit = 0; digit < count_digits(width); digit++)
            extend_chains(chains[digit], digits[digit], broadcast_word(activations + 4 * quad));
    }
}

/* ---- Many tokens: from one digit of a group, with a byte per code ---- */

typedef struct expanded_group {
    uvec quads[GROUP_QUADS][STRIP_VECS];
} expanded_group;

static ALWAYS_INLINE void expand_group(expanded_group *out, const uint8_t *group, int width, uvec table,
                                       int digit, uint32_t added) {
    unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            out->quads[quad][part] =
                digit_of(load_quad(group, quad, part, width, table), width, digit) + added * EVERY_BYTE;
}

/* A tile's activations, and those of the tile after it, which are fetched from the second cache meanwhile. */
typedef struct tile_inputs {
    const int8_t *rows[TILE_TOKENS], *next[TILE_TOKENS];
} tile_inputs;

/* `n_left` counts this tile's tokens and all later ones. The next tile's sums are fetched too. */
static ALWAYS_INLINE tile_inputs find_inputs(const float *sums, const input_row *inputs, int32_t n_left,
                                             size_t offset, int n_tokens) {
    const int to_next = n_left >= 2 * n_tokens ? n_tokens : 0;
    tile_inputs x;
    unrolled_for (int t = 0; t < n_tokens; t++) {
        x.rows[t] = (const int8_t *)inputs[t].blocks + offset;
        x.next[t] = (const int8_t *)inputs[to_next + t].blocks + offset;
        __builtin_prefetch(sums + (to_next + t) * SUMS_STRIDE);
    }
    return x;
}

static ALWAYS_INLINE void prefetch_inputs(const tile_inputs *x, intptr_t offset, int n_tokens) {
    unrolled_for (int t = 0; t < n_tokens; t++)
        if (n_tokens > 1)
            __builtin_prefetch(x->next[t] + offset);
}

/* The group's activations start `offset` bytes into each token's row. */
static ALWAYS_INLINE void extend_tile(uvec chains[TILE_TOKENS][STRIP_VECS], const expanded_group *group,
                                      const tile_inputs *x, intptr_t offset, int first_quad, int n_quads,
                                      int n_tokens) {
    unrolled_for (int quad = first_quad; quad < first_quad + n_quads; quad++) {
        uvec codes[STRIP_VECS];
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            codes[part] = group->quads[quad][part];
        unrolled_for (int t = 0; t < n_tokens; t++)
            extend_chains(chains[t], codes, broadcast_word(x->rows[t] + offset + 4 * quad));
    }
}

#endif
