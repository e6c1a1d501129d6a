/* What the AVX2 products share: reading the fields of a panel, and chains of byte products.
 *
 * A vector holds half a line: 8 rows, with 4 columns of each. vpmaddubsw multiplies its unsigned codes by
 * four signed activations and leaves two 16-bit sums per row. Small codes let several such results be added
 * in 16 bits before one vpmaddwd widens them, and that chain is what makes these kernels fast. */
#ifndef INFER_CPU_AVX2_CODES_H
#define INFER_CPU_AVX2_CODES_H

#include "cpu/avx2/vector.h"

enum {
    HALVES = PANEL_ROWS / LANES,
    TILE_TOKENS = 4 /* 8 chains, 2 code vectors and the broadcasts fill the 16 registers */
};

extern const matmul_kernel infer_cpu_plain_q8_avx2, infer_cpu_super_q8_avx2;

static inline __m256i load_line(const uint8_t *group, int line, int half) {
    return _mm256_load_si256((const __m256i *)(group + line * LINE_BYTES) + half);
}

/* Moves the `width` bits at `from` in each byte to `to`, and clears the rest. */
static ALWAYS_INLINE __m256i move_bits(__m256i bytes, int from, int to, int width) {
    __m256i moved = from > to ? _mm256_srli_epi16(bytes, from - to) : _mm256_slli_epi16(bytes, to - from);
    return _mm256_and_si256(moved, _mm256_set1_epi8((char)(((1 << width) - 1) << to)));
}

static ALWAYS_INLINE __m256i load_quad(const uint8_t *group, int quad, int half, int bits) {
    if (bits == 8)
        return load_line(group, quad, half);
    __m256i low = move_bits(load_line(group, quad / 2, half), quad % 2 * 4, 0, 4);
    if (bits == 5)
        return _mm256_or_si256(low, move_bits(load_line(group, 4, half), quad, 4, 1));
    if (bits == 6)
        return _mm256_or_si256(low, move_bits(load_line(group, 4 + quad / 4, half), quad % 4 * 2, 4, 2));
    return low;
}

static inline vec load_scales(const uint8_t *block, int half) {
    return vec_load_f16((const uint16_t *)block + half * LANES);
}

static inline vec load_offsets(const uint8_t *block, int half) {
    return load_scales(block + SCALES_BYTES, half);
}

/* A super block's 16 arrays of factors: its sub-scales, or 8 of those and then 8 sub-offsets. */
typedef union sub_factors {
    int8_t arrays[MAX_SUB_BLOCKS][PANEL_ROWS];
    __m256i pairs[MAX_SUB_BLOCKS / 2];
} sub_factors;

static ALWAYS_INLINE void unpack_sub_factors(sub_factors *out, const uint8_t *block, bool has_offset) {
    const __m256i *packed = (const __m256i *)(block + (1 + has_offset) * SCALES_BYTES);
    if (!has_offset) {
        memcpy(out, packed, sizeof *out);
        return;
    }
    unrolled_for (int i = 0; i < 2; i++) {
        __m256i guests = _mm256_setzero_si256();
        unrolled_for (int part = 0; part < 3; part++) {
            out->pairs[2 * part + i] = move_bits(packed[2 * part + i], 0, 0, 6);
            guests = _mm256_or_si256(guests, move_bits(packed[2 * part + i], 6, 2 * part, 2));
        }
        out->pairs[6 + i] = guests;
    }
}

static inline __m256i load_sub_factor(const sub_factors *factors, int index, int half) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(factors->arrays[index] + half * LANES)));
}

/* Four activations, or a pair of 16-bit values, in every lane. */
static inline __m256i broadcast_word(const void *word) {
    float bits;
    memcpy(&bits, word, sizeof bits);
    return (__m256i)_mm256_set1_ps(bits);
}

/* Stops the compiler from regrouping a chain's additions, which would make it spill registers. */
static ALWAYS_INLINE __m256i pinned(__m256i chain) {
    __asm__ volatile("" : "+x"(chain));
    return chain;
}

/* Stops the compiler from holding totals in registers that the chains need. */
static ALWAYS_INLINE void keep_in_memory(void *totals) {
    __asm__ volatile("" : : "r"(totals) : "memory");
}

/* The addition wraps, so only a chain's final value has to fit 16 bits. */
static ALWAYS_INLINE __m256i extend_chain(__m256i chain, __m256i codes, __m256i activations) {
    return pinned(_mm256_add_epi16(chain, _mm256_maddubs_epi16(codes, activations)));
}

typedef struct chain_tile {
    __m256i of[TILE_TOKENS][HALVES];
} chain_tile;

/* Extends the chains of `n_tokens` by `n_quads` of expanded codes, from column `col` of each token's
 * activations. Both products come before their additions: on Zen 3 that order keeps the multipliers busier.
 */
static ALWAYS_INLINE void extend_tile(chain_tile *chains, const __m256i (*codes)[HALVES], int n_quads,
                                      const int8_t *const *rows, intptr_t col, int n_tokens) {
    unrolled_for (int quad = 0; quad < n_quads; quad++) {
        __m256i weights[HALVES] = {codes[quad][0], codes[quad][1]};
        unrolled_for (int t = 0; t < n_tokens; t++) {
            __m256i activations = broadcast_word(rows[t] + col + 4 * quad);
            __m256i products[HALVES];
            unrolled_for (int half = 0; half < HALVES; half++)
                products[half] = pinned(_mm256_maddubs_epi16(weights[half], activations));
            unrolled_for (int half = 0; half < HALVES; half++)
                chains->of[t][half] = pinned(_mm256_add_epi16(chains->of[t][half], products[half]));
        }
    }
}

/* A tile's activations, and those of the tile after it, which are fetched from the second cache meanwhile. */
typedef struct tile_inputs {
    const int8_t *rows[TILE_TOKENS], *next[TILE_TOKENS];
} tile_inputs;

/* `n_left` counts this tile's tokens and all later ones. The next tile's sums are fetched too. */
static ALWAYS_INLINE tile_inputs find_inputs(const float *sums, const input_row *inputs, int32_t n_left,
                                             size_t offset, int n_tokens) {
    const input_row *next = n_left >= 2 * n_tokens ? inputs + n_tokens : inputs;
    tile_inputs x;
    unrolled_for (int t = 0; t < n_tokens; t++) {
        x.rows[t] = (const int8_t *)inputs[t].blocks + offset;
        x.next[t] = (const int8_t *)next[t].blocks + offset;
        __builtin_prefetch(sums + (n_tokens + t) * SUMS_STRIDE);
    }
    return x;
}

static ALWAYS_INLINE void prefetch_inputs(const tile_inputs *x, intptr_t offset, int n_tokens) {
    unrolled_for (int t = 0; t < n_tokens && n_tokens > 1; t++)
        __builtin_prefetch(x->next[t] + offset);
}

#endif
