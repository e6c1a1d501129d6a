/* SUPER panels times 8-bit activations.
 *
 * Widening a chain multiplies it by its sub-scale, so a whole block is summed in integers and adds
 *
 *     float(sum) * (scale * input.scale), and then float(sub-offsets · input.sums) * (offset * input.scale).
 *
 *   codes     chain                         largest value
 *   4 bits    32 columns                    15 * 127 * 16
 *   5 bits    16 columns                    31 * 127 * 8
 *   6 bits    16 columns, centred on 32     32 * 127 * 8
 *
 * The types of 4 and 5 bits have offsets and sub-blocks of 32; that of 6 bits has none, and sub-blocks of 16.
 */
#include "cpu/avx2/codes.h"

enum {
    CHUNK_COLS = 512,
    SUPER_QUADS = SUPER_COLS / 4,
    OFFSET_PAIRS = SUPER_GROUPS / 2
};

static ALWAYS_INLINE bool has_offset(int bits) {
    return bits != 6;
}

static ALWAYS_INLINE int chain_quads(int bits) {
    return bits == 4 ? 8 : 4;
}

/* The sub-block that a quad is in. */
static ALWAYS_INLINE size_t sub_block_of(size_t quad, int bits) {
    return bits == 6 ? quad / 4 : quad / 8;
}

static ALWAYS_INLINE __m256i start_chain(const super_input *x, size_t quad, int bits) {
    return bits == 6 ? broadcast_word(x->centres[quad / 4]) : _mm256_setzero_si256();
}

/* Two arrays of factors as the 16-bit halves of each lane, which is how vpmaddwd wants them. */
static inline __m256i load_factor_pair(const sub_factors *factors, int low, int high, int half) {
    __m256i upper = _mm256_slli_epi32(load_sub_factor(factors, high, half), 16);
    return _mm256_blend_epi16(load_sub_factor(factors, low, half), upper, 0xAA);
}

static inline __m256i load_offset_pair(const sub_factors *factors, int pair, int half) {
    return load_factor_pair(factors, SUPER_GROUPS + 2 * pair, SUPER_GROUPS + 2 * pair + 1, half);
}

static inline __m256i add_widened(__m256i total, __m256i pairs, __m256i factors) {
    return _mm256_add_epi32(total, _mm256_madd_epi16(pairs, factors));
}

static inline vec add_scaled(vec sum, __m256i total, vec scales, float input_scale) {
    return vec_madd(_mm256_cvtepi32_ps(total), scales * input_scale, sum);
}

/* ---- One token ---- */

static ALWAYS_INLINE void gemv_group(__m256i *totals, const uint8_t *group, const sub_factors *factors,
                                     const super_input *x, int first_quad, int bits) {
    unrolled_for (int first = 0; first < GROUP_QUADS; first += chain_quads(bits)) {
        __m256i start = start_chain(x, first_quad + first, bits), chains[HALVES] = {start, start};
        unrolled_for (int quad = first; quad < first + chain_quads(bits); quad++) {
            __m256i activations = broadcast_word(x->codes + 4 * (first_quad + quad));
            unrolled_for (int half = 0; half < HALVES; half++)
                chains[half] = extend_chain(chains[half], load_quad(group, quad, half, bits), activations);
        }
        int s = sub_block_of(first_quad + first, bits);
        unrolled_for (int half = 0; half < HALVES; half++)
            totals[half] = add_widened(totals[half], chains[half], load_factor_pair(factors, s, s, half));
    }
}

static ALWAYS_INLINE void gemv(float *out, const panel_layout *layout, const uint8_t *block,
                               const super_input *x, int32_t n_blocks, int bits) {
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    vec sums[HALVES] = {0};
    for (; n_blocks > 0; n_blocks--, block += block_bytes, x++) {
        prefetch_ahead(block, header_bytes);
        sub_factors factors;
        unpack_sub_factors(&factors, block, has_offset(bits));
        __m256i totals[HALVES] = {0};
        for (int g = 0; g < SUPER_GROUPS; g++) {
            const uint8_t *group = block + header_bytes + g * bits * LINE_BYTES;
            prefetch_ahead(group, bits * LINE_BYTES);
            gemv_group(totals, group, &factors, x, g * GROUP_QUADS, bits);
        }
        unrolled_for (int half = 0; half < HALVES; half++) {
            sums[half] = add_scaled(sums[half], totals[half], load_scales(block, half), x->scale);
            if (!has_offset(bits))
                continue;
            __m256i total = _mm256_setzero_si256();
            unrolled_for (int pair = 0; pair < OFFSET_PAIRS; pair++)
                total = add_widened(total, broadcast_word(x->sums + 2 * pair),
                                    load_offset_pair(&factors, pair, half));
            sums[half] = add_scaled(sums[half], total, load_offsets(block, half), x->scale);
        }
    }
    vec_store(out, sums[0]);
    vec_store(out + LANES, sums[1]);
}

static void gemv_super_q8_16x1_avx2(float *sums, const panel_layout *layout, const uint8_t *panel,
                                    const void *input, int32_t n_blocks) {
    switch (layout->type->codes.bits) {
    case 4: gemv(sums, layout, panel, input, n_blocks, 4); break;
    case 5: gemv(sums, layout, panel, input, n_blocks, 5); break;
    default: gemv(sums, layout, panel, input, n_blocks, 6); break;
    }
}

/* ---- Many tokens ---- */

typedef struct expanded_block {
    __m256i codes[SUPER_QUADS][HALVES];
    __m256i sub_scales[MAX_SUB_BLOCKS][HALVES], offset_pairs[OFFSET_PAIRS][HALVES];
    vec scales[HALVES], offsets[HALVES];
} expanded_block;

_Static_assert(CHUNK_COLS / SUPER_COLS * sizeof(expanded_block) <= MAX_EXPANDED_BYTES, "a chunk must fit");

static ALWAYS_INLINE void expand(expanded_block *out, const panel_layout *layout, const uint8_t *block,
                                 int32_t n_blocks, int bits) {
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    for (; n_blocks > 0; n_blocks--, block += block_bytes, out++) {
        prefetch_ahead(block, header_bytes);
        for (int g = 0; g < SUPER_GROUPS; g++) {
            const uint8_t *group = block + header_bytes + g * bits * LINE_BYTES;
            prefetch_ahead(group, bits * LINE_BYTES);
            unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++)
                unrolled_for (int half = 0; half < HALVES; half++)
                    out->codes[g * GROUP_QUADS + quad][half] = load_quad(group, quad, half, bits);
        }
        sub_factors factors;
        unpack_sub_factors(&factors, block, has_offset(bits));
        for (int half = 0; half < HALVES; half++) {
            out->scales[half] = load_scales(block, half);
            for (int s = 0; s < (int)sub_block_of(SUPER_QUADS, bits); s++)
                out->sub_scales[s][half] = load_factor_pair(&factors, s, s, half);
            if (!has_offset(bits))
                continue;
            out->offsets[half] = load_offsets(block, half);
            for (int pair = 0; pair < OFFSET_PAIRS; pair++)
                out->offset_pairs[pair][half] = load_offset_pair(&factors, pair, half);
        }
    }
}

static void expand_super_avx2(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                              int32_t n_blocks) {
    switch (layout->type->codes.bits) {
    case 4: expand(expanded, layout, blocks, n_blocks, 4); break;
    case 5: expand(expanded, layout, blocks, n_blocks, 5); break;
    default: expand(expanded, layout, blocks, n_blocks, 6); break;
    }
}

static ALWAYS_INLINE void multiply_chain(__m256i (*totals)[HALVES], const expanded_block *w,
                                         const tile_inputs *x, intptr_t first_quad, int n_tokens, int bits) {
    chain_tile chains;
    unrolled_for (int t = 0; t < n_tokens; t++)
        chains.of[t][0] = chains.of[t][1] = start_chain((const super_input *)x->rows[t], first_quad, bits);
    extend_tile(&chains, w->codes + first_quad, chain_quads(bits), x->rows, 4 * first_quad, n_tokens);
    unrolled_for (int half = 0; half < HALVES; half++) {
        __m256i sub_scales = w->sub_scales[sub_block_of(first_quad, bits)][half];
        unrolled_for (int t = 0; t < n_tokens; t++)
            totals[t][half] = add_widened(totals[t][half], chains.of[t][half], sub_scales);
    }
}

static ALWAYS_INLINE void finish_block(float *sums, const __m256i *totals, const expanded_block *w,
                                       const super_input *x, int bits) {
    unrolled_for (int half = 0; half < HALVES; half++) {
        vec sum = add_scaled(vec_load(sums + half * LANES), totals[half], w->scales[half], x->scale);
        if (has_offset(bits)) {
            __m256i total = _mm256_setzero_si256();
            unrolled_for (int pair = 0; pair < OFFSET_PAIRS; pair++)
                total = add_widened(total, broadcast_word(x->sums + 2 * pair), w->offset_pairs[pair][half]);
            sum = add_scaled(sum, total, w->offsets[half], x->scale);
        }
        vec_store(sums + half * LANES, sum);
    }
}

static ALWAYS_INLINE void multiply_tile(float *sums, const expanded_block *w, const input_row *inputs,
                                        int32_t n_left, int32_t first_block, int32_t n_blocks, int n_tokens,
                                        int bits) {
    for (int32_t b = first_block; b < first_block + n_blocks; b++, w++) {
        tile_inputs x = find_inputs(sums, inputs, n_left, (size_t)b * sizeof(super_input), n_tokens);
        __m256i totals[TILE_TOKENS][HALVES] = {0};
#pragma GCC unroll 1
        for (intptr_t g = 0; g < SUPER_GROUPS; g++) {
            prefetch_inputs(&x, g * (intptr_t)sizeof(super_input) / (SUPER_GROUPS - 1), n_tokens);
            unrolled_for (int quad = 0; quad < GROUP_QUADS; quad += chain_quads(bits))
                multiply_chain(totals, w, &x, g * GROUP_QUADS + quad, n_tokens, bits);
        }
        unrolled_for (int t = 0; t < n_tokens; t++)
            finish_block(sums + t * SUMS_STRIDE, totals[t], w, (const super_input *)x.rows[t], bits);
    }
}

static ALWAYS_INLINE void gemm(float *sums, const expanded_block *w, const input_row *inputs,
                               int32_t n_tokens, int32_t first_block, int32_t n_blocks, int bits) {
    int32_t t = 0;
    for (; n_tokens - t >= TILE_TOKENS; t += TILE_TOKENS)
        multiply_tile(sums + t * SUMS_STRIDE, w, inputs + t, n_tokens - t, first_block, n_blocks, TILE_TOKENS,
                      bits);
    for (; t < n_tokens; t++)
        multiply_tile(sums + t * SUMS_STRIDE, w, inputs + t, n_tokens - t, first_block, n_blocks, 1, bits);
}

static void gemm_super_q8_16x4_avx2(float *sums, const panel_layout *layout, const void *expanded,
                                    const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                    int32_t n_blocks) {
    switch (layout->type->codes.bits) {
    case 4: gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 4); break;
    case 5: gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 5); break;
    default: gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 6); break;
    }
}

const matmul_kernel infer_cpu_super_q8_avx2 = {
    "super_q8_16x4_avx2",    INPUT_SUPER,       CHUNK_COLS,
    gemv_super_q8_16x1_avx2, expand_super_avx2, gemm_super_q8_16x4_avx2,
};
