/* STEPPED panels times 8-bit or 4-bit activations, which have a scale for each span of two blocks. A span
 * is summed in integers and adds
 *
 *     float(sum) * input.scale.
 *
 * Widening a chain multiplies it by its block's step, unless the block is_folded, with its step and offset.
 */
#ifndef INFER_CPU_VECTOR_STEPPED_H
#define INFER_CPU_VECTOR_STEPPED_H

#include "cpu/vector/prepare.h"

enum {
    SPAN_COLS = W4A4_GROUP_COLUMNS,
    SPAN_BLOCKS = SPAN_COLS / STEPPED_COLS,
    STEPPED_QUADS = STEPPED_COLS / 4,
    /* Chains of 16 bits join their totals so often that those need registers too. */
    STEPPED_TILE_TOKENS = HAS_DOT_PRODUCT ? TILE_TOKENS : TILE_TOKENS - TILE_TOKENS / 4
};

/* ---- Activations ---- */

/* x[i] = scale * codes[i]. A row's last may be short, and has zeros for the rest. */
typedef struct stepped_input {
    _Alignas(LANES == 16 ? LINE_BYTES : 4) int8_t codes[SPAN_COLS]; /* AMX loads them by the line */
    float scale;
    uint32_t centres[SPAN_COLS / 16]; /* of each chain */
    int32_t folded_centre;            /* of the whole span */
    int16_t sums[SPAN_BLOCKS];
    bool has_four_bits;
} stepped_input;

/* In a prepared row, of the span that starts with this block. */
static inline size_t span_offset(int32_t block) {
    return (size_t)block / SPAN_BLOCKS * sizeof(stepped_input);
}

static ALWAYS_INLINE int count_stepped_chains(const block_shape *shape) {
    return STEPPED_QUADS / chain_quads(shape);
}

static ALWAYS_INLINE void describe_stepped(stepped_input *span, const block_shape *shape) {
    const int n_chains = count_stepped_chains(shape);
    int32_t block_sums[SPAN_BLOCKS] = {0}, total = 0;
    unrolled_for (int c = 0; c < SPAN_BLOCKS * n_chains; c++) {
        const pair_sums sums = sum_quads(span->codes + 4 * chain_quads(shape) * c, chain_quads(shape));
        span->centres[c] = centre_of(sums, shape);
        block_sums[c / n_chains] += sums.low + sums.high;
    }
    unrolled_for (int b = 0; b < SPAN_BLOCKS; b++) {
        span->sums[b] = (int16_t)block_sums[b];
        total += block_sums[b];
    }
    span->folded_centre = -FOLDED_ZERO * total;
}

/* With 4 bits, as ops.h has it. */
static ALWAYS_INLINE void round_span(stepped_input *span, const float *x, int32_t n, bool has_four_bits) {
    const float extreme = has_four_bits ? extreme_value(x, n) : largest_magnitude(x, n);
    const float its_code = has_four_bits ? -MAX_FOUR_BIT_CODE - 1 : MAX_CODE;
    const int32_t n_rounded = fabsf(extreme) < SMALLEST_MAGNITUDE || !isfinite(extreme) ? 0 : n;
    span->scale = extreme / its_code;
    span->has_four_bits = has_four_bits;
    unrolled_for (int col = 0; col < SPAN_COLS; col += GROUP_COLS) {
        if (col < n_rounded)
            round_group(span->codes + col, x + col, its_code / extreme);
        else
            memset(span->codes + col, 0, GROUP_COLS);
    }
    for (int col = 0; has_four_bits && col < SPAN_COLS; col++)
        span->codes[col] =
            (int8_t)(span->codes[col] < MAX_FOUR_BIT_CODE ? span->codes[col] : MAX_FOUR_BIT_CODE);
}

/* The first `n_wide` columns keep 8 bits. */
static float prepare_stepped(stepped_input *spans, const panel_layout *layout, const float *x, int32_t n,
                             int32_t n_wide) {
    for (int32_t first = 0; first < n; first += SPAN_COLS)
        round_span(spans + first / SPAN_COLS, x + first, n - first < SPAN_COLS ? STEPPED_COLS : SPAN_COLS,
                   first >= n_wide);
    for (int32_t i = 0; i < divide_up(n, SPAN_COLS); i++)
        WITH_STEPPED_SHAPE(layout->id, describe_stepped, spans + i)
    return 1;
}

static float prepare_stepped_q8(void *out, const panel_layout *layout, const float *x, int32_t n) {
    return prepare_stepped(out, layout, x, n, n);
}

/* ---- Blocks and spans ---- */

/* Its chains start from 0, and the span's sum from its centre. */
static const block_shape folded_shape = {PANEL_STEPPED, STEPPED_COLS, 8, 0, STEPPED_COLS, .was_folded = true};

/* Each of `rows` is a stepped_input, of which this is block `b`. `totals` are [panels][tokens]. */
static ALWAYS_INLINE void multiply_stepped_block(uvec (*totals)[STRIP_VECS], group_source groups,
                                                 const uvec *multipliers, const int8_t *const *rows,
                                                 intptr_t b, int n_tokens, const block_shape *shape) {
    const int n_chains = count_stepped_chains(shape);
    unrolled_for (int c = 0; c < n_chains; c++) {
        chain_tile chains[CHAIN_PANELS];
        run_chains(chains, groups, rows, b * STEPPED_COLS,
                   (intptr_t)offsetof(stepped_input, centres) + 4 * (b * n_chains + c),
                   c * chain_quads(shape), n_tokens, shape);
        unrolled_for (int p = 0; p < count_source_panels(groups); p++)
            add_widened(totals + p * n_tokens, chains + p, in_panel(multipliers, p), n_tokens, shape);
        unrolled_for (int t = 0; t < n_tokens; t++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                if (n_tokens != 1 && n_tokens != TILE_TOKENS)
                    pinned(totals[t][part]);
    }
}

/* The offsets of a span's blocks, as multiply_pairs wants them. */
typedef struct span_offsets {
    uvec pairs[SPAN_BLOCKS / 2][STRIP_VECS];
} span_offsets;

static ALWAYS_INLINE void add_block_offsets(span_offsets *out, const uint8_t *block, intptr_t b,
                                            const block_shape *shape) {
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        out->pairs[b / 2][part] |= (uvec)load_step_offsets(block, part, shape) << b % 2 * 16;
}

static ALWAYS_INLINE void finish_span(float *sums, const uvec *totals, const span_offsets *offsets,
                                      const stepped_input *x, const block_shape *shape) {
    const vec scale = vec_splat(x->scale);
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        uvec total = totals[part];
        unrolled_for (int b = 0; b < SPAN_BLOCKS; b += 2)
            if (shape->has_offset)
                total += multiply_pairs(broadcast_word(x->sums + b), offsets->pairs[b / 2][part]);
        vec_store(sums + part * LANES,
                  vec_madd(vec_from_ints((ivec)total), scale, vec_load(sums + part * LANES)));
    }
}

/* ---- One token ---- */

static ALWAYS_INLINE void stepped_gemv(float *sums, const panel_layout *layout, const uint8_t *block,
                                       const int8_t *input, int32_t n_blocks, const block_shape *shape) {
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    const operand_tables tables = load_tables(layout, shape);
    for (; n_blocks > 0; n_blocks -= SPAN_BLOCKS, input += sizeof(stepped_input)) {
        uvec totals[1][STRIP_VECS] = {0};
        span_offsets offsets = {0};
#pragma GCC unroll 1
        for (intptr_t b = 0; b < min_i32(n_blocks, SPAN_BLOCKS); b++, block += block_bytes) {
            prefetch_for_gemv(block, STEPPED_GROUPS * group_bytes(shape) + LINE_BYTES);
            uvec multipliers[STRIP_VECS];
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                multipliers[part] = as_multiplier(load_steps(block, part, shape));
            add_block_offsets(&offsets, block, b, shape);
            multiply_stepped_block(totals,
                                   (group_source){false, block + header_bytes, &tables, find_signs(block, 0)},
                                   multipliers, &input, b, 1, shape);
        }
        finish_span(sums, totals[0], &offsets, (const stepped_input *)input, shape);
    }
}

static void gemv_stepped(float *sums, const panel_layout *layout, const void *blocks, const input_row *inputs,
                         int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    for (int32_t t = 0; t < n_tokens; t++, sums += SUMS_STRIDE) {
        const int8_t *input = (const int8_t *)inputs[t].blocks + span_offset(first_block);
        WITH_STEPPED_SHAPE(layout->id, stepped_gemv, sums, layout, blocks, input, n_blocks)
    }
}

/* ---- Many tokens ---- */

typedef struct expanded_span {
    expanded_group groups[SPAN_BLOCKS * STEPPED_GROUPS];
    uvec multipliers[SPAN_BLOCKS][STRIP_VECS];
    span_offsets offsets;
} expanded_span;

_Static_assert(INTEGER_CHUNK_COLS / SPAN_COLS * sizeof(expanded_span) <= MAX_EXPANDED_BYTES,
               "a chunk must fit");

static ALWAYS_INLINE void fold_block(expanded_group *out, const uint8_t *block, const uint8_t *groups,
                                     const block_shape *shape) {
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        const ivec steps = load_steps(block, part, shape);
        const ivec lowest = 128 + load_step_offsets(block, part, shape) - shape->zero * steps;
#pragma GCC unroll 1
        for (intptr_t g = 0; g < STEPPED_GROUPS; g++) {
            unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
                const uvec codes = load_codes(groups + g * group_bytes(shape), quad, part, shape->bits);
                store_operand(out + g, quad, part, fold_codes(codes, steps, lowest));
            }
        }
    }
}

static ALWAYS_INLINE void stepped_expand(expanded_span *out, const panel_layout *layout, const uint8_t *block,
                                         int32_t n_blocks, const block_shape *shape) {
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    const operand_tables tables = load_tables(layout, shape);
    for (; n_blocks > 0; n_blocks -= SPAN_BLOCKS, out++) {
        out->offsets = (span_offsets){0};
#pragma GCC unroll 1
        for (intptr_t b = 0; b < min_i32(n_blocks, SPAN_BLOCKS); b++, block += block_bytes) {
            expanded_group *groups = out->groups + b * STEPPED_GROUPS;
            prefetch_next_chunk(block, STEPPED_GROUPS * group_bytes(shape) + LINE_BYTES, shape);
            if (is_folded(shape)) {
                fold_block(groups, block, block + header_bytes, shape);
                continue;
            }
#pragma GCC unroll 1
            for (intptr_t g = 0; g < STEPPED_GROUPS; g++) {
                const uint8_t *group = block + header_bytes + g * group_bytes(shape);
                expand_group(groups + g, (group_source){false, group, &tables, find_signs(block, g)}, shape);
            }
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                out->multipliers[b][part] = as_multiplier(load_steps(block, part, shape));
            add_block_offsets(&out->offsets, block, b, shape);
        }
    }
}

static void expand_stepped(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                           int32_t n_blocks) {
    WITH_STEPPED_SHAPE(layout->id, stepped_expand, expanded, layout, blocks, n_blocks)
}

static ALWAYS_INLINE void multiply_span(float *sums, const expanded_span *w, const tile_inputs *x,
                                        int32_t n_blocks, int n_panels, int n_tokens,
                                        const block_shape *shape) {
    uvec totals[CHAIN_PANELS * TILE_TOKENS][STRIP_VECS];
    unrolled_for (int i = 0; i < n_panels * n_tokens; i++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            totals[i][part] =
                is_folded(shape)
                    ? broadcast_word(x->rows[i % n_tokens] + offsetof(stepped_input, folded_centre))
                    : (uvec){0};
    prefetch_inputs(x, 0, n_tokens);
#pragma GCC unroll 1
    for (intptr_t b = 0; b < n_blocks; b++) {
        const group_source groups = expanded_source(w->groups + b * STEPPED_GROUPS, n_panels);
        prefetch_inputs(x, (1 + b) * LINE_BYTES, n_tokens);
        multiply_stepped_block(totals, groups, w->multipliers[b], x->rows, b, n_tokens, shape);
    }
    unrolled_for (int p = 0; p < n_panels; p++)
        unrolled_for (int t = 0; t < n_tokens; t++)
            finish_span(sums + t * SUMS_STRIDE + p * PANEL_ROWS, totals[p * n_tokens + t],
                        in_panel(&w->offsets, p), (const stepped_input *)x->rows[t], shape);
}

static ALWAYS_INLINE void stepped_tile(float *sums, const expanded_span *w, const input_row *inputs,
                                       int32_t n_left, int32_t first_block, int32_t n_blocks, int n_panels,
                                       int n_tokens, const block_shape *shape) {
    tile_inputs x = find_inputs(sums, inputs, n_left, span_offset(first_block), n_panels, n_tokens);
    for (; n_blocks > 0; n_blocks -= SPAN_BLOCKS, w++) {
        multiply_span(sums, w, &x, min_i32(n_blocks, SPAN_BLOCKS), n_panels, n_tokens, shape);
        advance_inputs(&x, sizeof(stepped_input), n_tokens);
    }
}

static ALWAYS_INLINE void stepped_tiles_of(float *sums, const void *expanded, const input_row *inputs,
                                           int32_t n_tokens, int32_t first_block, int32_t n_blocks,
                                           int n_panels, const block_shape *shape) {
    FOR_EACH_TILE(t, size, n_tokens, n_panels > 1 ? PAIRED_TOKENS : STEPPED_TILE_TOKENS,
                  stepped_tile(sums + t * SUMS_STRIDE, expanded, inputs + t, n_tokens - t, first_block,
                               n_blocks, n_panels, size, shape))
}

static ALWAYS_INLINE void stepped_gemm(float *sums, const panel_layout *layout, const void *expanded,
                                       const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                       int32_t n_blocks, int n_panels) {
    const block_shape *shape = &block_shapes[layout->id];
    if (is_folded(shape))
        stepped_tiles_of(sums, expanded, inputs, n_tokens, first_block, n_blocks, n_panels, &folded_shape);
    else if (shape->has_table)
        stepped_tiles_of(sums, expanded, inputs, n_tokens, first_block, n_blocks, n_panels,
                         &block_shapes[STEPPED_TABLE_4]);
    else if (shape->has_offset)
        stepped_tiles_of(sums, expanded, inputs, n_tokens, first_block, n_blocks, n_panels,
                         &block_shapes[STEPPED_4_OFFSET]);
    else
        stepped_tiles_of(sums, expanded, inputs, n_tokens, first_block, n_blocks, n_panels,
                         &block_shapes[STEPPED_4]);
}

static void gemm_stepped(float *sums, const panel_layout *layout, const void *expanded,
                         const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    stepped_gemm(sums, layout, expanded, inputs, n_tokens, first_block, n_blocks, 1);
}

static void paired_gemm_stepped(float *sums, const panel_layout *layout, const void *expanded,
                                const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                int32_t n_blocks) {
    stepped_gemm(sums, layout, expanded, inputs, n_tokens, first_block, n_blocks, CHAIN_PANELS);
}

static const matmul_kernel stepped_q8 = {.name = "stepped_q8_" LAYER_NAME,
                                         .arithmetic = ARITHMETIC_INTEGER,
                                         .input_cols = SPAN_COLS,
                                         .input_bytes = sizeof(stepped_input),
                                         .chunk_cols = INTEGER_CHUNK_COLS,
                                         .prepare = prepare_stepped_q8,
                                         .gemv = gemv_stepped,
                                         .expand = expand_stepped,
                                         .gemm = gemm_stepped,
                                         .paired_gemm = CHAIN_PANELS > 1 ? paired_gemm_stepped : NULL};

#endif
