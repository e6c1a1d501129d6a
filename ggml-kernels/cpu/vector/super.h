/* SUPER panels times 8-bit activations.
 *
 * Widening a chain multiplies it by its sub-scale, so a whole block is summed in integers and adds
 *
 *     float(sum) * (scale * input.scale), and then float(sub-offsets · input.sums) * (offset * input.scale).
 *
 *   codes     sub-block   offsets   chain                        its largest value
 *   2 bits    16          yes       16 columns                    3 * 127 * 8
 *   3 bits    16                    16 columns, centred on 4      4 * 127 * 8
 *   4 bits    32          yes       32 columns                   15 * 127 * 16
 *   5 bits    32          yes       16 columns                   31 * 127 * 8
 *   6 bits    16                    16 columns, centred on 32    32 * 127 * 8
 *   table     32                    32 columns, in two digits    15 * 127 * 16 */
#include "cpu/vector/chains.h"

static ALWAYS_INLINE int chain_quads(int width) {
    return width == 4 || width == TABLE_CODES ? 8 : 4;
}

/* These two describe the chain that starts at `quad` of group `g`. */
static ALWAYS_INLINE intptr_t sub_block_of(intptr_t g, int quad, int width) {
    return count_sub_blocks(width) == 16 ? 2 * g + quad / 4 : g;
}

static ALWAYS_INLINE uvec chain_centre(const super_input *x, intptr_t g, int quad, int width, int digit) {
    if (width == TABLE_CODES && digit == 0)
        return add_pairs(load_centre(x->centres[2 * g], 2), load_centre(x->centres[2 * g + 1], 2));
    return width == 3 || width == 6 ? load_centre(x->centres[2 * g + quad / 4], width == 3 ? 3 : 0)
                                    : (uvec){0};
}

/* Two arrays of factors as the 16-bit halves of each lane, which is how multiply_pairs wants them. */
static inline uvec load_factor_pair(const sub_factors *factors, intptr_t low, intptr_t high, int part) {
    return ((uvec)load_sub_factor(factors, (int)low, part) & 0xFFFF) |
           (uvec)load_sub_factor(factors, (int)high, part) << 16;
}

static ALWAYS_INLINE uvec load_sub_scales(const sub_factors *factors, intptr_t s, int part, int width,
                                          int digit) {
    return (uvec)((usvec)load_factor_pair(factors, s, s, part) * (uint16_t)digit_weight(width, digit));
}

/* All that a block needs beside its codes and sub-scales. */
typedef struct block_factors {
    vec scales[STRIP_VECS], offsets[STRIP_VECS];
    uvec offset_pairs[MAX_SUB_BLOCKS / 2][STRIP_VECS];
} block_factors;

static ALWAYS_INLINE void load_block_factors(block_factors *out, const uint8_t *block,
                                             const sub_factors *factors, int width) {
    const int n_subs = count_sub_blocks(width);
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        out->scales[part] = load_scales(block, part);
        if (!has_sub_offsets(width))
            continue;
        out->offsets[part] = load_offsets(block, part);
        unrolled_for (int s = 0; s < n_subs; s += 2)
            out->offset_pairs[s / 2][part] = load_factor_pair(factors, n_subs + s, n_subs + s + 1, part);
    }
}

static ALWAYS_INLINE void finish_block(float *sums, const uvec *totals, const block_factors *w,
                                       const super_input *x, int width) {
    const int16_t *input_sums = count_sub_blocks(width) == 16 ? x->half_sums : x->sums;
    const float input_scale = x->scale;
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        vec sum =
            vec_madd(to_floats(totals[part]), w->scales[part] * input_scale, vec_load(sums + part * LANES));
        if (has_sub_offsets(width)) {
            uvec total = {0};
            unrolled_for (int s = 0; s < count_sub_blocks(width); s += 2)
                total += multiply_pairs(broadcast_word(input_sums + s), w->offset_pairs[s / 2][part]);
            sum = vec_madd(to_floats(total), w->offsets[part] * input_scale, sum);
        }
        vec_store(sums + part * LANES, sum);
    }
}

/* ---- One token ---- */

static ALWAYS_INLINE void gemv_group(uvec *totals, const uint8_t *group, const sub_factors *factors,
                                     const super_input *x, intptr_t g, int width, uvec table) {
    unrolled_for (int quad = 0; quad < GROUP_QUADS; quad += chain_quads(width)) {
        uvec chains[MAX_DIGITS][STRIP_VECS];
        unrolled_for (int digit = 0; digit < count_digits(width); digit++)
            start_chains(chains[digit], chain_centre(x, g, quad, width, digit));
        extend_from_group(chains, group, x->codes + g * GROUP_COLS, quad, chain_quads(width), width, table);
        unrolled_for (int digit = 0; digit < count_digits(width); digit++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                totals[part] +=
                    multiply_pairs(chains[digit][part], load_sub_scales(factors, sub_block_of(g, quad, width),
                                                                        part, width, digit));
    }
}

static ALWAYS_INLINE void super_gemv(float *sums, const panel_layout *layout, const uint8_t *block,
                                     const super_input *x, int32_t n_blocks, int width) {
    const int32_t header_bytes = layout->header_bytes, group_bytes = stored_bits(width) * LINE_BYTES;
    const uvec table = load_table(layout, width);
    memset(sums, 0, PANEL_ROWS * sizeof *sums);
    for (; n_blocks > 0; n_blocks--, block += header_bytes + SUPER_GROUPS * group_bytes, x++) {
        prefetch_ahead(block, MAX_HEADER_BYTES);
        sub_factors factors;
        unpack_sub_factors(&factors, block, width);
        uvec totals[STRIP_VECS] = {0};
#pragma GCC unroll 1
        for (intptr_t g = 0; g < SUPER_GROUPS; g++) {
            prefetch_ahead(block + header_bytes + g * group_bytes, group_bytes);
            gemv_group(totals, block + header_bytes + g * group_bytes, &factors, x, g, width, table);
        }
        block_factors rest;
        load_block_factors(&rest, block, &factors, width);
        finish_block(sums, totals, &rest, x, width);
    }
}

static void gemv_super_q8(float *sums, const panel_layout *layout, const uint8_t *panel, const void *input,
                          int32_t n_blocks) {
    switch (layout->width) {
    case 2: super_gemv(sums, layout, panel, input, n_blocks, 2); break;
    case 3: super_gemv(sums, layout, panel, input, n_blocks, 3); break;
    case 4: super_gemv(sums, layout, panel, input, n_blocks, 4); break;
    case 5: super_gemv(sums, layout, panel, input, n_blocks, 5); break;
    case 6: super_gemv(sums, layout, panel, input, n_blocks, 6); break;
    default: super_gemv(sums, layout, panel, input, n_blocks, TABLE_CODES); break;
    }
}

/* ---- Many tokens ---- */

typedef struct expanded_super {
    expanded_group groups[MAX_DIGITS][SUPER_GROUPS];
    uvec sub_scales[MAX_DIGITS][MAX_SUB_BLOCKS][STRIP_VECS];
    block_factors factors;
} expanded_super;

_Static_assert(INTEGER_CHUNK_COLS / SUPER_COLS * sizeof(expanded_super) <= MAX_EXPANDED_BYTES,
               "a chunk must fit");

static ALWAYS_INLINE void super_expand(expanded_super *out, const panel_layout *layout, const uint8_t *block,
                                       int32_t n_blocks, int width) {
    const int32_t header_bytes = layout->header_bytes, group_bytes = stored_bits(width) * LINE_BYTES;
    const uvec table = load_table(layout, width);
    for (; n_blocks > 0; n_blocks--, block += header_bytes + SUPER_GROUPS * group_bytes, out++) {
        prefetch_ahead(block, MAX_HEADER_BYTES);
        sub_factors factors;
        unpack_sub_factors(&factors, block, width);
#pragma GCC unroll 1
        for (int g = 0; g < SUPER_GROUPS; g++) {
            const uint8_t *group = block + header_bytes + g * group_bytes;
            prefetch_ahead(group, group_bytes);
            unrolled_for (int digit = 0; digit < count_digits(width); digit++) {
                expand_group(&out->groups[digit][g], group, width, table, digit, 0);
                unrolled_for (int quad = 0; quad < GROUP_QUADS; quad += chain_quads(width)) {
                    intptr_t s = sub_block_of(g, quad, width);
                    unrolled_for (int part = 0; part < STRIP_VECS; part++)
                        out->sub_scales[digit][s][part] = load_sub_scales(&factors, s, part, width, digit);
                }
            }
        }
        load_block_factors(&out->factors, block, &factors, width);
    }
}

static void expand_super_q8(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                            int32_t n_blocks) {
    switch (layout->width) {
    case 2: super_expand(expanded, layout, blocks, n_blocks, 2); break;
    case 3: super_expand(expanded, layout, blocks, n_blocks, 3); break;
    case 4: super_expand(expanded, layout, blocks, n_blocks, 4); break;
    case 5: super_expand(expanded, layout, blocks, n_blocks, 5); break;
    case 6: super_expand(expanded, layout, blocks, n_blocks, 6); break;
    default: super_expand(expanded, layout, blocks, n_blocks, TABLE_CODES); break;
    }
}

static ALWAYS_INLINE void multiply_chain(uvec totals[TILE_TOKENS][STRIP_VECS], const expanded_super *w,
                                         const tile_inputs *x, intptr_t g, int quad, int digit, int n_tokens,
                                         int width) {
    uvec chains[TILE_TOKENS][STRIP_VECS];
    unrolled_for (int t = 0; t < n_tokens; t++)
        start_chains(chains[t], chain_centre((const super_input *)x->rows[t], g, quad, width, digit));
    extend_tile(chains, &w->groups[digit][g], x, g * GROUP_COLS, quad, chain_quads(width), n_tokens);
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        uvec sub_scales = w->sub_scales[digit][sub_block_of(g, quad, width)][part];
        unrolled_for (int t = 0; t < n_tokens; t++)
            totals[t][part] += multiply_pairs(chains[t][part], sub_scales);
    }
}

static ALWAYS_INLINE void super_tile(float *sums, const expanded_super *w, const input_row *inputs,
                                     int32_t n_left, int32_t first_block, int32_t n_blocks, int n_tokens,
                                     int width) {
    for (int32_t b = first_block; b < first_block + n_blocks; b++, w++) {
        tile_inputs x = find_inputs(sums, inputs, n_left, (size_t)b * sizeof(super_input), n_tokens);
        uvec totals[TILE_TOKENS][STRIP_VECS] = {0};
#pragma GCC unroll 1
        for (intptr_t g = 0; g < SUPER_GROUPS; g++) {
            prefetch_inputs(&x, g * (intptr_t)(sizeof(super_input) / (SUPER_GROUPS - 1)), n_tokens);
            unrolled_for (int digit = 0; digit < count_digits(width); digit++)
                unrolled_for (int quad = 0; quad < GROUP_QUADS; quad += chain_quads(width))
                    multiply_chain(totals, w, &x, g, quad, digit, n_tokens, width);
        }
        unrolled_for (int t = 0; t < n_tokens; t++)
            finish_block(sums + t * SUMS_STRIDE, totals[t], &w->factors, (const super_input *)x.rows[t],
                         width);
    }
}

static ALWAYS_INLINE void super_gemm(float *sums, const expanded_super *w, const input_row *inputs,
                                     int32_t n_tokens, int32_t first_block, int32_t n_blocks, int width) {
    int32_t t = 0;
    for (; n_tokens - t >= TILE_TOKENS; t += TILE_TOKENS, sums += TILE_TOKENS * SUMS_STRIDE)
        super_tile(sums, w, inputs + t, n_tokens - t, first_block, n_blocks, TILE_TOKENS, width);
    for (; t < n_tokens; t++, sums += SUMS_STRIDE)
        super_tile(sums, w, inputs + t, n_tokens - t, first_block, n_blocks, 1, width);
}

static void gemm_super_q8(float *sums, const panel_layout *layout, const void *expanded,
                          const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    switch (layout->width) {
    case 2: super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 2); break;
    case 3: super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 3); break;
    case 4: super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 4); break;
    case 5: super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 5); break;
    case 6: super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, 6); break;
    default: super_gemm(sums, expanded, inputs, n_tokens, first_block, n_blocks, TABLE_CODES); break;
    }
}

static const matmul_kernel super_q8 = {"super_q8_" LAYER_NAME, INPUT_SUPER,     INTEGER_CHUNK_COLS,
                                       gemv_super_q8,          expand_super_q8, gemm_super_q8};
