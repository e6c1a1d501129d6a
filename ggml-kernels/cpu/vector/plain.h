/* PLAIN panels times 8-bit activations.
 *
 * A chain covers a block. Centred, it is at most 16 * 127 * 16 and fits. Widening multiplies it by the
 * input's step, so each digit of each block adds
 *
 *     float(sum) * scale, and then input.sum * offset if there is one. */
#include "cpu/vector/chains.h"

static ALWAYS_INLINE vec load_digit_scales(const uint8_t *block, int part, int width, int digit) {
    return load_scales(block, part) * (float)digit_weight(width, digit);
}

/* Types with an offset count their codes from 0, so the offset must make up for the centring. */
static ALWAYS_INLINE vec load_centred_offsets(const uint8_t *block, int part, int width) {
    return vec_madd(load_scales(block, part), vec_splat(width == 5 ? 16 : 8), load_offsets(block, part));
}

static ALWAYS_INLINE vec add_chain(vec sum, uvec chain, uvec step, vec scales) {
    return vec_madd(to_floats(multiply_pairs(chain, step)), scales, sum);
}

/* ---- One token ---- */

static ALWAYS_INLINE void plain_gemv(float *out, const panel_layout *layout, const uint8_t *block,
                                     const plain_input *x, int32_t n_blocks, int width) {
    const bool has_offset = layout->type->codes.has_offset;
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    const uvec table = load_table(layout, width);
    vec sums[STRIP_VECS] = {0};
    for (; n_blocks > 0; n_blocks--, block += block_bytes, x++) {
        prefetch_ahead(block, (stored_bits(width) + 1) * LINE_BYTES);
        uvec chains[MAX_DIGITS][STRIP_VECS] = {0};
        start_chains(chains[0], load_centre(x->centre, width == 5 ? 0 : 1));
        extend_from_group(chains, block + header_bytes, x->codes, 0, GROUP_QUADS, width, table);
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            unrolled_for (int digit = 0; digit < count_digits(width); digit++)
                sums[part] = add_chain(sums[part], chains[digit][part], broadcast_word(x->step),
                                       load_digit_scales(block, part, width, digit));
            if (has_offset)
                sums[part] =
                    vec_madd(vec_splat(x->sum), load_centred_offsets(block, part, width), sums[part]);
        }
    }
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        vec_store(out + part * LANES, sums[part]);
}

static void gemv_plain_q8(float *sums, const panel_layout *layout, const uint8_t *panel, const void *input,
                          int32_t n_blocks) {
    switch (layout->width) {
    case 4: plain_gemv(sums, layout, panel, input, n_blocks, 4); break;
    case 5: plain_gemv(sums, layout, panel, input, n_blocks, 5); break;
    case 8: plain_gemv(sums, layout, panel, input, n_blocks, 8); break;
    default: plain_gemv(sums, layout, panel, input, n_blocks, TABLE_CODES); break;
    }
}

/* ---- Many tokens ---- */

typedef struct expanded_digit {
    expanded_group codes; /* a block's first digit is centred on 16, whatever its width */
    vec scales[STRIP_VECS], offsets[STRIP_VECS];
} expanded_digit;

_Static_assert(MAX_DIGITS * sizeof(expanded_digit) * (INTEGER_CHUNK_COLS / GROUP_COLS) <= MAX_EXPANDED_BYTES,
               "a chunk must fit");

static ALWAYS_INLINE void plain_expand(expanded_digit *out, const panel_layout *layout, const uint8_t *block,
                                       int32_t n_blocks, int width) {
    const bool has_offset = layout->type->codes.has_offset;
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    const uvec table = load_table(layout, width);
    for (; n_blocks > 0; n_blocks--, block += block_bytes) {
        prefetch_ahead(block, (stored_bits(width) + 1) * LINE_BYTES);
        unrolled_for (int digit = 0; digit < count_digits(width); digit++, out++) {
            expand_group(&out->codes, block + header_bytes, width, table, digit,
                         width != 5 && digit == 0 ? 8 : 0);
            unrolled_for (int part = 0; part < STRIP_VECS; part++) {
                out->scales[part] = load_digit_scales(block, part, width, digit);
                if (has_offset)
                    out->offsets[part] = load_centred_offsets(block, part, width);
            }
        }
    }
}

static void expand_plain_q8(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                            int32_t n_blocks) {
    switch (layout->width) {
    case 4: plain_expand(expanded, layout, blocks, n_blocks, 4); break;
    case 5: plain_expand(expanded, layout, blocks, n_blocks, 5); break;
    case 8: plain_expand(expanded, layout, blocks, n_blocks, 8); break;
    default: plain_expand(expanded, layout, blocks, n_blocks, TABLE_CODES); break;
    }
}

static ALWAYS_INLINE void multiply_digit(float *sums, const expanded_digit *w, const tile_inputs *inputs,
                                         intptr_t offset, int n_tokens, bool is_centred, bool has_offset) {
    const plain_input *x[TILE_TOKENS];
    uvec chains[TILE_TOKENS][STRIP_VECS];
    unrolled_for (int t = 0; t < n_tokens; t++) {
        x[t] = (const plain_input *)(inputs->rows[t] + offset);
        start_chains(chains[t], is_centred ? load_centre(x[t]->centre, 0) : (uvec){0});
    }
    extend_tile(chains, &w->codes, inputs, offset, 0, GROUP_QUADS, n_tokens);

    __asm__ volatile("" : : : "memory"); /* keeps the sums out of the registers, which the chains need */
    vec scales[STRIP_VECS];
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        scales[part] = w->scales[part];
    unrolled_for (int t = 0; t < n_tokens; t++) {
        uvec step = broadcast_word(x[t]->step);
        vec input_sum = vec_splat(x[t]->sum);
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            float *out = sums + t * SUMS_STRIDE + part * LANES;
            vec sum = add_chain(vec_load(out), chains[t][part], step, scales[part]);
            vec_store(out, has_offset ? vec_madd(input_sum, w->offsets[part], sum) : sum);
        }
    }
}

static ALWAYS_INLINE void plain_tile(float *sums, const expanded_digit *w, const tile_inputs *x,
                                     int32_t n_blocks, int n_tokens, int n_digits, bool has_offset) {
    const intptr_t input_bytes = sizeof(plain_input);
    for (intptr_t offset = 0; offset < n_blocks * input_bytes; offset += input_bytes) {
        prefetch_inputs(x, offset, n_tokens);
        unrolled_for (int digit = 0; digit < n_digits; digit++)
            multiply_digit(sums, w++, x, offset, n_tokens, digit == 0, has_offset);
    }
}

static ALWAYS_INLINE void plain_gemm(float *sums, const expanded_digit *w, const input_row *inputs,
                                     int32_t n_tokens, int32_t first_block, int32_t n_blocks, int n_digits,
                                     bool has_offset) {
    const size_t offset = (size_t)first_block * sizeof(plain_input);
    int32_t t = 0;
    for (; n_tokens - t >= TILE_TOKENS; t += TILE_TOKENS, sums += TILE_TOKENS * SUMS_STRIDE) {
        tile_inputs x = find_inputs(sums, inputs + t, n_tokens - t, offset, TILE_TOKENS);
        plain_tile(sums, w, &x, n_blocks, TILE_TOKENS, n_digits, has_offset);
    }
    for (; t < n_tokens; t++, sums += SUMS_STRIDE) {
        tile_inputs x = find_inputs(sums, inputs + t, n_tokens - t, offset, 1);
        plain_tile(sums, w, &x, n_blocks, 1, n_digits, has_offset);
    }
}

static void gemm_plain_q8(float *sums, const panel_layout *layout, const void *expanded,
                          const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    if (count_digits(layout->width) == 2)
        plain_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 2, false);
    else if (layout->type->codes.has_offset)
        plain_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 1, true);
    else
        plain_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 1, false);
}

static const matmul_kernel plain_q8 = {"plain_q8_" LAYER_NAME, INPUT_PLAIN,     INTEGER_CHUNK_COLS,
                                       gemv_plain_q8,          expand_plain_q8, gemm_plain_q8};
