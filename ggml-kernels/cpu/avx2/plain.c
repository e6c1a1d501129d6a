/* PLAIN panels times 8-bit activations.
 *
 * A chain covers a block. It starts from the input's `centre`, so it ends as the sum of (code - 16) * a,
 * which is at most 16 * 127 * 16 and fits. Widening multiplies by the input's step. Each block then adds
 *
 *     float(sum) * scale, and then input.sum * offset if there is one.
 *
 * Codes of 8 bits are too large for chains, and count as two digits of 4 bits: a centred one with 16 times
 * the scale, then a plain one. */
#include "cpu/avx2/codes.h"

enum {
    CHUNK_COLS = 512
};

static ALWAYS_INLINE int count_digits(int bits) {
    return bits == 8 ? 2 : 1;
}

static ALWAYS_INLINE __m256i load_digit(const uint8_t *group, int quad, int half, int bits, int digit) {
    __m256i codes = load_quad(group, quad, half, bits);
    return bits == 8 ? move_bits(codes, digit == 0 ? 4 : 0, 0, 4) : codes;
}

static ALWAYS_INLINE vec load_digit_scales(const uint8_t *block, int half, int bits, int digit) {
    return bits == 8 && digit == 0 ? load_scales(block, half) * 16.0f : load_scales(block, half);
}

/* Types with an offset count their codes from 0, so the offset must make up for the centring. */
static ALWAYS_INLINE vec load_centred_offsets(const uint8_t *block, int half, int bits) {
    return vec_madd(load_scales(block, half), vec_splat((float)(1 << (bits - 1))), load_offsets(block, half));
}

static ALWAYS_INLINE vec add_chain(vec sum, __m256i chain, __m256i step, vec scales) {
    return vec_madd(_mm256_cvtepi32_ps(_mm256_madd_epi16(chain, step)), scales, sum);
}

/* ---- One token ---- */

static ALWAYS_INLINE void gemv(float *out, const panel_layout *layout, const uint8_t *block,
                               const plain_input *x, int32_t n_blocks, int bits) {
    const bool has_offset = layout->type->codes.has_offset;
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    vec sums[HALVES] = {0};
    for (; n_blocks > 0; n_blocks--, block += block_bytes, x++) {
        prefetch_ahead(block, (bits + 1) * LINE_BYTES);
        __m256i centre = broadcast_word(x->centre);
        __m256i chains[2][HALVES] = {0};
        chains[0][0] = chains[0][1] =
            bits == 5 ? centre : _mm256_srai_epi16(centre, 1); /* 4 bits centre on 8 */
        unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
            __m256i activations = broadcast_word(x->codes + 4 * quad);
            unrolled_for (int half = 0; half < HALVES; half++)
                unrolled_for (int digit = 0; digit < count_digits(bits); digit++)
                    chains[digit][half] =
                        extend_chain(chains[digit][half],
                                     load_digit(block + header_bytes, quad, half, bits, digit), activations);
        }
        unrolled_for (int half = 0; half < HALVES; half++) {
            unrolled_for (int digit = 0; digit < count_digits(bits); digit++)
                sums[half] = add_chain(sums[half], chains[digit][half], broadcast_word(x->step),
                                       load_digit_scales(block, half, bits, digit));
            if (has_offset)
                sums[half] = vec_madd(vec_splat(x->sum), load_centred_offsets(block, half, bits), sums[half]);
        }
    }
    vec_store(out, sums[0]);
    vec_store(out + LANES, sums[1]);
}

static void gemv_plain_q8_16x1_avx2(float *sums, const panel_layout *layout, const uint8_t *panel,
                                    const void *input, int32_t n_blocks) {
    switch (layout->type->codes.bits) {
    case 4: gemv(sums, layout, panel, input, n_blocks, 4); break;
    case 5: gemv(sums, layout, panel, input, n_blocks, 5); break;
    default: gemv(sums, layout, panel, input, n_blocks, 8); break;
    }
}

/* ---- Many tokens ---- */

typedef struct expanded_digit {
    __m256i codes[GROUP_QUADS][HALVES]; /* a block's first digit is centred on 16, whatever its width */
    vec scales[HALVES], offsets[HALVES];
} expanded_digit;

_Static_assert(2 * CHUNK_COLS / GROUP_COLS * sizeof(expanded_digit) <= MAX_EXPANDED_BYTES,
               "a chunk must fit");

static ALWAYS_INLINE void expand(expanded_digit *out, const panel_layout *layout, const uint8_t *block,
                                 int32_t n_blocks, int bits) {
    const bool has_offset = layout->type->codes.has_offset;
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    for (; n_blocks > 0; n_blocks--, block += block_bytes) {
        prefetch_ahead(block, (bits + 1) * LINE_BYTES);
        unrolled_for (int digit = 0; digit < count_digits(bits); digit++, out++) {
            __m256i recentre = _mm256_set1_epi8(bits != 5 && digit == 0 ? 8 : 0);
            unrolled_for (int half = 0; half < HALVES; half++) {
                unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++)
                    out->codes[quad][half] =
                        _mm256_add_epi8(load_digit(block + header_bytes, quad, half, bits, digit), recentre);
                out->scales[half] = load_digit_scales(block, half, bits, digit);
                if (has_offset)
                    out->offsets[half] = load_centred_offsets(block, half, bits);
            }
        }
    }
}

static void expand_plain_avx2(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                              int32_t n_blocks) {
    switch (layout->type->codes.bits) {
    case 4: expand(expanded, layout, blocks, n_blocks, 4); break;
    case 5: expand(expanded, layout, blocks, n_blocks, 5); break;
    default: expand(expanded, layout, blocks, n_blocks, 8); break;
    }
}

static ALWAYS_INLINE void multiply_digit(float *sums, const expanded_digit *w, const tile_inputs *inputs,
                                         intptr_t offset, int n_tokens, bool is_centred, bool has_offset) {
    const plain_input *x[TILE_TOKENS];
    chain_tile chains = {0};
    unrolled_for (int t = 0; t < n_tokens; t++) {
        x[t] = (const plain_input *)(inputs->rows[t] + offset);
        if (is_centred)
            chains.of[t][0] = chains.of[t][1] = broadcast_word(x[t]->centre);
    }
    extend_tile(&chains, w->codes, GROUP_QUADS, inputs->rows, offset, n_tokens);

    keep_in_memory(sums);
    vec scales[HALVES] = {w->scales[0], w->scales[1]};
    unrolled_for (int t = 0; t < n_tokens; t++) {
        __m256i step = broadcast_word(x[t]->step);
        vec input_sum = vec_splat(x[t]->sum);
        unrolled_for (int half = 0; half < HALVES; half++) {
            float *out = sums + t * SUMS_STRIDE + half * LANES;
            vec sum = add_chain(vec_load(out), chains.of[t][half], step, scales[half]);
            vec_store(out, has_offset ? vec_madd(input_sum, w->offsets[half], sum) : sum);
        }
    }
}

static ALWAYS_INLINE void multiply_tile(float *sums, const expanded_digit *w, const tile_inputs *x,
                                        int32_t n_blocks, int n_tokens, int n_digits, bool has_offset) {
    for (intptr_t offset = 0; offset < n_blocks * (intptr_t)sizeof(plain_input);
         offset += sizeof(plain_input)) {
        prefetch_inputs(x, offset, n_tokens);
        unrolled_for (int digit = 0; digit < n_digits; digit++)
            multiply_digit(sums, w++, x, offset, n_tokens, digit == 0, has_offset);
    }
}

static ALWAYS_INLINE void gemm(float *sums, const expanded_digit *w, const input_row *inputs,
                               int32_t n_tokens, int32_t first_block, int32_t n_blocks, int n_digits,
                               bool has_offset) {
    const size_t offset = (size_t)first_block * sizeof(plain_input);
    for (; n_tokens >= TILE_TOKENS;
         n_tokens -= TILE_TOKENS, inputs += TILE_TOKENS, sums += TILE_TOKENS * SUMS_STRIDE) {
        tile_inputs x = find_inputs(sums, inputs, n_tokens, offset, TILE_TOKENS);
        multiply_tile(sums, w, &x, n_blocks, TILE_TOKENS, n_digits, has_offset);
    }
    for (; n_tokens > 0; n_tokens--, inputs++, sums += SUMS_STRIDE) {
        tile_inputs x = find_inputs(sums, inputs, n_tokens, offset, 1);
        multiply_tile(sums, w, &x, n_blocks, 1, n_digits, has_offset);
    }
}

static void gemm_plain_q8_16x4_avx2(float *sums, const panel_layout *layout, const void *expanded,
                                    const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                    int32_t n_blocks) {
    if (layout->type->codes.bits == 8)
        gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 2, false);
    else if (layout->type->codes.has_offset)
        gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 1, true);
    else
        gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 1, false);
}

const matmul_kernel infer_cpu_plain_q8_avx2 = {
    "plain_q8_16x4_avx2",    INPUT_PLAIN,       CHUNK_COLS,
    gemv_plain_q8_16x1_avx2, expand_plain_avx2, gemm_plain_q8_16x4_avx2,
};
