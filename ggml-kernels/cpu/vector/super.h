/* SUPER panels times 8-bit activations.
 *
 * Widening a chain multiplies it by its sub-scale, so a whole block is summed in integers and adds
 *
 *     float(sum) * (scale * input.scale), and then float(sub-offsets · input.sums) * (offset * input.scale).
 */
#ifndef INFER_CPU_VECTOR_SUPER_H
#define INFER_CPU_VECTOR_SUPER_H

#include "cpu/vector/by_row.h"
#include "cpu/vector/prepare.h"
#include "cpu/vector/super_block.h"

typedef uvec run_multipliers[STRIP_VECS];

static ALWAYS_INLINE void load_multipliers(run_multipliers *out, const super_block *block, intptr_t g,
                                           const block_shape *shape) {
    unrolled_for (int run = 0; run < count_runs(shape); run++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            out[run][part] = as_multiplier(load_factor(block, g * count_runs(shape) + run, part));
}

/* Each of `rows` is a super_input, `multipliers` are those of group `g`, and `totals` are [panels][tokens].
 */
static ALWAYS_INLINE void multiply_super_group(uvec (*totals)[STRIP_VECS], group_source group,
                                               const uvec *multipliers, const int8_t *const *rows, intptr_t g,
                                               int n_tokens, const block_shape *shape) {
    const int n_chains = GROUP_QUADS / chain_quads(shape);
    unrolled_for (int c = 0; c < n_chains; c++) {
        const int run = c * count_runs(shape) / n_chains;
        chain_tile chains[CHAIN_PANELS];
        run_chains(chains, group, rows, g * GROUP_COLS,
                   (intptr_t)offsetof(super_input, centres) + 4 * (g * n_chains + c), c * chain_quads(shape),
                   n_tokens, shape);
        unrolled_for (int p = 0; p < count_source_panels(group); p++)
            add_widened(totals + p * n_tokens, chains + p, in_panel(multipliers + run * STRIP_VECS, p),
                        n_tokens, shape);
    }
}

/* All that a block needs beside its codes and sub-scales. */
typedef struct block_factors {
    vec scales[STRIP_VECS], offsets[STRIP_VECS];
    uvec offset_pairs[MAX_SUB_BLOCKS / 2][STRIP_VECS]; /* as multiply_pairs wants them */
} block_factors;

static ALWAYS_INLINE void load_block_factors(block_factors *out, const super_block *block,
                                             const block_shape *shape) {
    const int n_runs = count_block_runs(shape);
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        out->scales[part] = block->scales[part];
        if (!shape->has_offset)
            continue;
        out->offsets[part] = block->offsets[part];
        unrolled_for (int run = 0; run < n_runs; run += 2) /* they are never negative */
            out->offset_pairs[run / 2][part] = (uvec)load_factor(block, n_runs + run, part) |
                                               (uvec)load_factor(block, n_runs + run + 1, part) << 16;
    }
}

static ALWAYS_INLINE void finish_block(float *sums, const uvec *totals, const block_factors *w,
                                       const super_input *x, const block_shape *shape) {
    const float input_scale = x->scale;
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        vec sum = vec_madd(vec_from_ints((ivec)totals[part]), w->scales[part] * input_scale,
                           vec_load(sums + part * LANES));
        if (shape->has_offset) {
            uvec total = {0};
            unrolled_for (int run = 0; run < count_block_runs(shape); run += 2)
                total += multiply_pairs(broadcast_word(x->sums + run), w->offset_pairs[run / 2][part]);
            sum = vec_madd(vec_from_ints((ivec)total), w->offsets[part] * input_scale, sum);
        }
        vec_store(sums + part * LANES, sum);
    }
}

/* ---- A few tokens ---- */

static ALWAYS_INLINE void finish_thin_block(float *sums, uvec (*totals)[STRIP_VECS],
                                            const super_block *opened, const int8_t *const *rows,
                                            int n_tokens, const block_shape *shape) {
    block_factors factors;
    load_block_factors(&factors, opened, shape);
    unrolled_for (int t = 0; t < n_tokens; t++)
        finish_block(sums + t * SUMS_STRIDE, totals[t], &factors, (const super_input *)rows[t], shape);
}

/* With a `walk`, the blocks have only their headers. */
static ALWAYS_INLINE void super_thin_tile(float *sums, const panel_layout *layout, const uint8_t *block,
                                          row_walk *walk, const input_row *inputs, int32_t first_block,
                                          int32_t n_blocks, int n_tokens, const block_shape *shape) {
    const operand_tables tables = load_tables(layout, shape);
    super_block opened;
    for (int32_t b = first_block; b < first_block + n_blocks; b++, block += layout->block_bytes) {
        const int8_t *rows[MAX_GEMV_TOKENS];
        find_rows(rows, inputs, (size_t)b * sizeof(super_input), n_tokens);
        open_block(&opened, layout, block, shape);
        uvec totals[MAX_GEMV_TOKENS][STRIP_VECS] = {0};
#pragma GCC unroll 1
        for (intptr_t g = 0; g < SUPER_GROUPS; g++) {
            spelled_group room;
            const uint8_t *codes = walk ? gather_next_group(&room, walk)
                                        : find_group(&room, &opened, layout, block, g, n_tokens, shape);
            const group_source group = {false, codes, &tables};
            run_multipliers multipliers[2];
            load_multipliers(multipliers, &opened, g, shape);
            multiply_super_group(totals, group, (const uvec *)multipliers, rows, g, n_tokens, shape);
        }
        finish_thin_block(sums, totals, &opened, rows, n_tokens, shape);
    }
}

static ALWAYS_INLINE void super_gemv(float *sums, const panel_layout *layout, const void *blocks,
                                     const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                     int32_t n_blocks, const block_shape *shape) {
    FOR_EACH_THIN_TILE(t, size, n_tokens, thin_tile_tokens(shape),
                       super_thin_tile(sums + t * SUMS_STRIDE, layout, blocks, NULL, inputs + t, first_block,
                                       n_blocks, size, shape))
}

static void gemv_super_q8(float *sums, const panel_layout *layout, const void *blocks,
                          const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    WITH_SUPER_SHAPE(layout->id, super_gemv, sums, layout, blocks, inputs, n_tokens, first_block, n_blocks)
}

/* ---- Many tokens ---- */

typedef struct expanded_super {
    expanded_group digits[SUPER_GROUPS * MAX_DIGITS];
    run_multipliers multipliers[MAX_SUB_BLOCKS];
    block_factors factors;
} expanded_super;

_Static_assert(INTEGER_CHUNK_COLS / SUPER_COLS * sizeof(expanded_super) <= MAX_EXPANDED_BYTES,
               "a chunk must fit");

/* Its chains start from 0, and the block's sum gains its centre. */
static const block_shape folded_super_shape = {PANEL_SUPER, SUPER_COLS, 8, 0, GROUP_COLS, .was_folded = true};

/* The products are negated, since those of Q3_K run from -124 to 128. */
static ALWAYS_INLINE void fold_group(expanded_group *out, const uint8_t *group, const super_block *block,
                                     intptr_t g, const block_shape *shape) {
    unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            const ivec sub_scales =
                load_factor(block, g * count_runs(shape) + quad / chain_quads(shape), part);
            store_operand(out, quad, part,
                          fold_codes(load_codes(group, quad, part, shape->bits), -sub_scales,
                                     128 + shape->zero * sub_scales));
        }
}

static ALWAYS_INLINE void super_expand(expanded_super *out, const panel_layout *layout, const uint8_t *block,
                                       int32_t n_blocks, const block_shape *shape) {
    const operand_tables tables = load_tables(layout, shape);
    super_block opened;
    for (; n_blocks > 0; n_blocks--, block += layout->block_bytes, out++) {
        open_block(&opened, layout, block, shape);
#pragma GCC unroll 1
        for (intptr_t g = 0; g < SUPER_GROUPS; g++) {
            spelled_group room;
            const group_source group = {false, find_group(&room, &opened, layout, block, g, 0, shape),
                                        &tables};
            if (is_folded(shape)) {
                fold_group(out->digits + g, group.data, &opened, g, shape);
                continue;
            }
            expand_group(out->digits + g * count_digits(shape), group, shape);
            load_multipliers(out->multipliers + g * count_runs(shape), &opened, g, shape);
        }
        load_block_factors(&out->factors, &opened, shape);
    }
}

static void expand_super_q8(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                            int32_t n_blocks) {
    WITH_SUPER_SHAPE(layout->id, super_expand, expanded, layout, blocks, n_blocks)
}

static ALWAYS_INLINE void super_tile(float *sums, const expanded_super *w, const input_row *inputs,
                                     int32_t n_left, int32_t first_block, int32_t n_blocks, int n_panels,
                                     int n_tokens, const block_shape *shape) {
    for (int32_t b = first_block; b < first_block + n_blocks; b++, w++) {
        const tile_inputs x =
            find_inputs(sums, inputs, n_left, (size_t)b * sizeof(super_input), n_panels, n_tokens);
        uvec totals[CHAIN_PANELS * TILE_TOKENS][STRIP_VECS] = {0};
#pragma GCC unroll 1
        for (intptr_t g = 0; g < SUPER_GROUPS; g++) {
            prefetch_inputs(&x, g * (intptr_t)(sizeof(super_input) / SUPER_GROUPS), n_tokens);
            multiply_super_group(totals, expanded_source(w->digits + g * count_digits(shape), n_panels),
                                 (const uvec *)(w->multipliers + g * count_runs(shape)), x.rows, g, n_tokens,
                                 is_folded(shape) ? &folded_super_shape : shape);
        }
        unrolled_for (int i = 0; i < n_panels * n_tokens; i++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                if (is_folded(shape))
                    totals[i][part] =
                        -(totals[i][part] +
                          broadcast_word(x.rows[i % n_tokens] + offsetof(super_input, folded_centre)));
        unrolled_for (int p = 0; p < n_panels; p++)
            unrolled_for (int t = 0; t < n_tokens; t++)
                finish_block(sums + t * SUMS_STRIDE + p * PANEL_ROWS, totals[p * n_tokens + t],
                             in_panel(&w->factors, p), (const super_input *)x.rows[t], shape);
    }
}

static ALWAYS_INLINE void super_gemm(float *sums, const void *expanded, const input_row *inputs,
                                     int32_t n_tokens, int32_t first_block, int32_t n_blocks, int n_panels,
                                     const block_shape *shape) {
    FOR_EACH_TILE(t, size, n_tokens, tile_tokens(n_panels, shape),
                  super_tile(sums + t * SUMS_STRIDE, expanded, inputs + t, n_tokens - t, first_block,
                             n_blocks, n_panels, size, shape))
}

/* Once expanded, some shapes look like another. */
static shape_id expanded_like(shape_id id) {
    if (id == SUPER_TERNARY)
        return SUPER_BOOK_5;
    if ((id == SUPER_3 && !HAS_DOT_PRODUCT) || id == SUPER_BOOK_6 || (HAS_DOT_PRODUCT && id == SUPER_BOOK_7))
        return SUPER_6;
    return HAS_DOT_PRODUCT && id == SUPER_5 ? SUPER_4 : id;
}

static void gemm_super_q8(float *sums, const panel_layout *layout, const void *expanded,
                          const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    WITH_SUPER_SHAPE(expanded_like(layout->id), super_gemm, sums, expanded, inputs, n_tokens, first_block,
                     n_blocks, 1)
}

static void paired_gemm_super_q8(float *sums, const panel_layout *layout, const void *expanded,
                                 const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                 int32_t n_blocks) {
    WITH_SUPER_SHAPE(expanded_like(layout->id), super_gemm, sums, expanded, inputs, n_tokens, first_block,
                     n_blocks, CHAIN_PANELS)
}

static const matmul_kernel super_q8 = {.name = "super_q8_" LAYER_NAME,
                                       .arithmetic = ARITHMETIC_INTEGER,
                                       .input_cols = SUPER_COLS,
                                       .input_bytes = sizeof(super_input),
                                       .chunk_cols = INTEGER_CHUNK_COLS,
                                       .prepare = prepare_super,
                                       .gemv = gemv_super_q8,
                                       .is_thin_for_all = IS_THIN_FOR_ALL,
                                       .expand = expand_super_q8,
                                       .gemm = gemm_super_q8,
                                       .paired_gemm = CHAIN_PANELS > 1 ? paired_gemm_super_q8 : NULL};

#endif
