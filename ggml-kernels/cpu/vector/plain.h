/* PLAIN panels times 8-bit activations. A chain covers a run, and each run adds
 *
 *     float(chain * input.step) * scale, and then input.sum * offset if there is one. */
#ifndef INFER_CPU_VECTOR_PLAIN_H
#define INFER_CPU_VECTOR_PLAIN_H

#include "cpu/vector/by_row.h"
#include "cpu/vector/prepare.h"

typedef struct plain_factors {
    vec scales[STRIP_VECS];
    union {
        vec second_scales[STRIP_VECS]; /* if the group has two runs */
        vec offsets[STRIP_VECS];
    };
} plain_factors;

static ALWAYS_INLINE void load_plain_factors(plain_factors *out, const uint8_t *block, intptr_t g,
                                             const block_shape *shape) {
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        out->scales[part] = load_scales(block, g * count_runs(shape), part, shape);
        if (count_runs(shape) == 2)
            out->second_scales[part] = load_scales(block, 2 * g + 1, part, shape);
        if (shape->has_offset) /* the file counts these codes from 0, but the chains centre them */
            out->offsets[part] =
                vec_madd(out->scales[part], vec_splat((float)shape->zero), load_offsets(block, part));
    }
}

/* Both ways round the same exact product once. */
static ALWAYS_INLINE vec times_step(const chain_tile *chains, int token, int part, const plain_input *x,
                                    const block_shape *shape) {
    if (has_integer_steps(shape))
        return vec_from_ints((ivec)widen_chain(chains, token, part, broadcast_word(x->step_pair), shape));
    return vec_from_ints((ivec)widen_chain(chains, token, part, as_multiplier((ivec){0} + 1), shape)) *
           x->step;
}

static ALWAYS_INLINE vec add_plain_run(vec sum, const chain_tile *chains, int token, int part, vec scales,
                                       const plain_factors *w, const plain_input *x,
                                       const block_shape *shape) {
    sum = vec_madd(times_step(chains, token, part, x, shape), scales, sum);
    return shape->has_offset ? vec_madd(vec_splat(x->sum), w->offsets[part], sum) : sum;
}

/* A tile's sums: where they lie, or a copy that stays in registers if the chains leave room for it. */
typedef struct plain_sums {
    float *home;
    bool is_held; /* a constant */
    vec held[TILE_TOKENS][CHAIN_PANELS * STRIP_VECS];
} plain_sums;

static ALWAYS_INLINE vec *token_sums(plain_sums *sums, int token) {
    return sums->is_held ? sums->held[token] : (vec *)(sums->home + token * SUMS_STRIDE);
}

static ALWAYS_INLINE void take_sums(plain_sums *sums, float *home, int n_panels, int n_tokens) {
    sums->home = home;
    sums->is_held = n_tokens == 1 || CHAIN_PANELS > 1;
    unrolled_for (int t = 0; t < n_tokens; t++)
        unrolled_for (int v = 0; v < n_panels * STRIP_VECS; v++)
            if (sums->is_held)
                sums->held[t][v] = vec_load(home + t * SUMS_STRIDE + v * LANES);
}

static ALWAYS_INLINE void return_sums(const plain_sums *sums, int n_panels, int n_tokens) {
    unrolled_for (int t = 0; t < n_tokens; t++)
        unrolled_for (int v = 0; v < n_panels * STRIP_VECS; v++)
            if (sums->is_held)
                vec_store(sums->home + t * SUMS_STRIDE + v * LANES, sums->held[t][v]);
}

static ALWAYS_INLINE void finish_plain_run(plain_sums *sums, int panel, const chain_tile *chains, int run,
                                           const plain_factors *w, const int8_t *const *rows, intptr_t offset,
                                           int n_tokens, const block_shape *shape) {
    vec scales[STRIP_VECS];
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        scales[part] = run == 0 ? w->scales[part] : w->second_scales[part];
    unrolled_for (int t = 0; t < n_tokens; t++) {
        const plain_input *x = (const plain_input *)(rows[t] + offset);
        vec *out = token_sums(sums, t) + panel * STRIP_VECS, updated[STRIP_VECS];
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            updated[part] = add_plain_run(out[part], chains, t, part, scales[part], w, x, shape);
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            out[part] = updated[part];
    }
}

/* The group's input is `offset` bytes into each token's row. */
static ALWAYS_INLINE void multiply_plain_group(plain_sums *sums, group_source group, const plain_factors *w,
                                               const int8_t *const *rows, intptr_t offset, int n_tokens,
                                               const block_shape *shape) {
    unrolled_for (int run = 0; run < count_runs(shape); run++) {
        chain_tile chains[CHAIN_PANELS];
        run_chains(chains, group, rows, offset, offset + (intptr_t)offsetof(plain_input, centres) + 4 * run,
                   run * chain_quads(shape), n_tokens, shape);
        if (!sums->is_held && !HAS_DOT_PRODUCT)
            disturb(NULL); /* keeps the sums out of the registers, which the chains need */
        unrolled_for (int p = 0; p < count_source_panels(group); p++)
            finish_plain_run(sums, p, chains + p, run, in_panel(w, p), rows, offset, n_tokens, shape);
    }
}

/* ---- A few tokens ---- */

/* With a `walk`, the blocks have only their headers. */
static ALWAYS_INLINE void plain_thin_tile(float *out, const panel_layout *layout, const uint8_t *block,
                                          row_walk *walk, const input_row *inputs, int32_t first_block,
                                          int32_t n_blocks, int n_tokens, const block_shape *shape) {
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    const operand_tables tables = load_tables(layout, shape);
    const int8_t *rows[MAX_GEMV_TOKENS];
    find_rows(rows, inputs, (size_t)(first_block * count_groups(shape)) * sizeof(plain_input), n_tokens);
    plain_sums sums;
    take_sums(&sums, out, 1, n_tokens);
    for (intptr_t offset = 0; n_blocks > 0; n_blocks--, block += block_bytes) {
#pragma GCC unroll 1
        for (intptr_t g = 0; g < count_groups(shape); g++, offset += sizeof(plain_input)) {
            const uint8_t *group = block + header_bytes + g * group_bytes(shape);
            spelled_group room;
            if (walk)
                group = gather_next_group(&room, walk);
            else if (takes_streams(n_tokens))
                prefetch_streams(group, group_bytes(shape) + LINE_BYTES);
            else
                prefetch_for_gemv(group, group_bytes(shape) + LINE_BYTES);
            plain_factors factors;
            load_plain_factors(&factors, block, g, shape);
            multiply_plain_group(&sums, (group_source){false, group, &tables}, &factors, rows, offset,
                                 n_tokens, shape);
        }
    }
    return_sums(&sums, 1, n_tokens);
}

static ALWAYS_INLINE void plain_gemv(float *sums, const panel_layout *layout, const void *blocks,
                                     const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                     int32_t n_blocks, const block_shape *shape) {
    FOR_EACH_THIN_TILE(t, size, n_tokens, thin_tile_tokens(shape),
                       plain_thin_tile(sums + t * SUMS_STRIDE, layout, blocks, NULL, inputs + t, first_block,
                                       n_blocks, size, shape))
}

static void gemv_plain_q8(float *sums, const panel_layout *layout, const void *blocks,
                          const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    WITH_PLAIN_SHAPE(layout->id, plain_gemv, sums, layout, blocks, inputs, n_tokens, first_block, n_blocks)
}

/* ---- Many tokens ---- */

typedef struct expanded_plain {
    plain_factors factors;
    expanded_group digits[];
} expanded_plain;

static ALWAYS_INLINE size_t expanded_plain_bytes(const block_shape *shape) {
    return sizeof(expanded_plain) + (size_t)count_digits(shape) * sizeof(expanded_group);
}

_Static_assert((sizeof(expanded_plain) + MAX_DIGITS * sizeof(expanded_group)) *
                       (INTEGER_CHUNK_COLS / GROUP_COLS) <=
                   MAX_EXPANDED_BYTES,
               "a chunk must fit");

static ALWAYS_INLINE void plain_expand(char *out, const panel_layout *layout, const uint8_t *block,
                                       int32_t n_blocks, const block_shape *shape) {
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    const operand_tables tables = load_tables(layout, shape);
    for (; n_blocks > 0; n_blocks--, block += block_bytes) {
#pragma GCC unroll 1
        for (intptr_t g = 0; g < count_groups(shape); g++, out += expanded_plain_bytes(shape)) {
            const uint8_t *group = block + header_bytes + g * group_bytes(shape);
            expanded_plain *w = (expanded_plain *)out;
            prefetch_next_chunk(group, group_bytes(shape) + LINE_BYTES, shape);
            load_plain_factors(&w->factors, block, g, shape);
            expand_group(w->digits, (group_source){false, group, &tables}, shape);
        }
    }
}

static void expand_plain_q8(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                            int32_t n_blocks) {
    WITH_PLAIN_SHAPE(layout->id, plain_expand, expanded, layout, blocks, n_blocks)
}

static ALWAYS_INLINE void plain_tile(float *out, const char *expanded, const input_row *inputs,
                                     int32_t n_left, int32_t first_group, int32_t n_groups, int n_panels,
                                     int n_tokens, const block_shape *shape) {
    const intptr_t input_bytes = sizeof(plain_input);
    const tile_inputs x =
        find_inputs(out, inputs, n_left, (size_t)(first_group * input_bytes), n_panels, n_tokens);
    plain_sums sums;
    take_sums(&sums, out, n_panels, n_tokens);
    for (intptr_t offset = 0; offset < n_groups * input_bytes; offset += input_bytes) {
        const expanded_plain *w = (const expanded_plain *)expanded;
        prefetch_inputs(&x, offset, n_tokens);
        multiply_plain_group(&sums, expanded_source(w->digits, n_panels), &w->factors, x.rows, offset,
                             n_tokens, shape);
        expanded += expanded_plain_bytes(shape);
    }
    return_sums(&sums, n_panels, n_tokens);
}

static ALWAYS_INLINE void plain_tiles_of(float *sums, const void *expanded, const input_row *inputs,
                                         int32_t n_tokens, int32_t first_group, int32_t n_groups,
                                         int n_panels, shape_id id) {
    const block_shape *shape = &block_shapes[id];
    FOR_EACH_TILE(t, size, n_tokens, tile_tokens(n_panels, shape),
                  plain_tile(sums + t * SUMS_STRIDE, expanded, inputs + t, n_tokens - t, first_group,
                             n_groups, n_panels, size, shape))
}

/* Once expanded, most shapes look like another. */
static ALWAYS_INLINE void plain_gemm(float *sums, const panel_layout *layout, const void *expanded,
                                     const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                     int32_t n_blocks, int n_panels) {
    const block_shape *shape = &block_shapes[layout->id];
    const int32_t first_group = first_block * count_groups(shape), n_groups = n_blocks * count_groups(shape);
    if (shape->zero == 128 && (MAX_DIGITS == 2 || DOT_IS_SIGNED))
        plain_tiles_of(sums, expanded, inputs, n_tokens, first_group, n_groups, n_panels, PLAIN_8);
    else if (shape->has_offset)
        plain_tiles_of(sums, expanded, inputs, n_tokens, first_group, n_groups, n_panels, PLAIN_4_OFFSET);
    else if (shape->run_cols == 16)
        plain_tiles_of(sums, expanded, inputs, n_tokens, first_group, n_groups, n_panels, PLAIN_NV);
    else
        plain_tiles_of(sums, expanded, inputs, n_tokens, first_group, n_groups, n_panels, PLAIN_4);
}

static void gemm_plain_q8(float *sums, const panel_layout *layout, const void *expanded,
                          const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    plain_gemm(sums, layout, expanded, inputs, n_tokens, first_block, n_blocks, 1);
}

static void paired_gemm_plain_q8(float *sums, const panel_layout *layout, const void *expanded,
                                 const input_row *inputs, int32_t n_tokens, int32_t first_block,
                                 int32_t n_blocks) {
    plain_gemm(sums, layout, expanded, inputs, n_tokens, first_block, n_blocks, CHAIN_PANELS);
}

/* ---- Listed blocks, which have one group each ---- */

static ALWAYS_INLINE void listed_thin_tile(float *out, const uint8_t *block, const input_row *inputs,
                                           const int32_t *places, int32_t n_blocks, int n_tokens,
                                           const block_shape *shape) {
    const int8_t *rows[MAX_GEMV_TOKENS];
    find_rows(rows, inputs, 0, n_tokens);
    plain_sums sums;
    take_sums(&sums, out, 1, n_tokens);
    for (intptr_t b = 0; b < n_blocks; b++, block += SCALES_BYTES + group_bytes(shape)) {
        prefetch_for_gemv(block, group_bytes(shape) + LINE_BYTES);
        plain_factors factors;
        load_plain_factors(&factors, block, 0, shape);
        multiply_plain_group(&sums, (group_source){false, block + SCALES_BYTES}, &factors, rows,
                             places[b] * (intptr_t)sizeof(plain_input), n_tokens, shape);
    }
    return_sums(&sums, 1, n_tokens);
}

static ALWAYS_INLINE void listed_gemv(float *sums, const void *blocks, const input_row *inputs,
                                      int32_t n_tokens, const int32_t *places, int32_t n_blocks,
                                      const block_shape *shape) {
    FOR_EACH_THIN_TILE(
        t, size, n_tokens, thin_tile_tokens(shape),
        listed_thin_tile(sums + t * SUMS_STRIDE, blocks, inputs + t, places, n_blocks, size, shape))
}

static void listed_gemv_plain_q8(float *sums, const panel_layout *layout, const void *blocks,
                                 const input_row *inputs, int32_t n_tokens, const int32_t *places,
                                 int32_t n_blocks) {
    WITH_LISTED_SHAPE(layout->id, listed_gemv, sums, blocks, inputs, n_tokens, places, n_blocks)
}

/* An input stands alone here, so both of the lines that it may touch are fetched. */
static ALWAYS_INLINE void listed_tile(float *out, const char *expanded, const input_row *inputs,
                                      int32_t n_left, const int32_t *places, int32_t n_blocks, int n_tokens,
                                      const block_shape *shape) {
    const tile_inputs x = find_inputs(out, inputs, n_left, 0, 1, n_tokens);
    plain_sums sums;
    take_sums(&sums, out, 1, n_tokens);
    for (intptr_t b = 0; b < n_blocks; b++, expanded += expanded_plain_bytes(shape)) {
        const expanded_plain *w = (const expanded_plain *)expanded;
        const intptr_t offset = places[b] * (intptr_t)sizeof(plain_input);
        prefetch_inputs(&x, offset, n_tokens);
        prefetch_inputs(&x, offset + (intptr_t)sizeof(plain_input) - 1, n_tokens);
        multiply_plain_group(&sums, expanded_source(w->digits, 1), &w->factors, x.rows, offset, n_tokens,
                             shape);
    }
    return_sums(&sums, 1, n_tokens);
}

static ALWAYS_INLINE void listed_gemm(float *sums, const void *expanded, const input_row *inputs,
                                      int32_t n_tokens, const int32_t *places, int32_t n_blocks,
                                      const block_shape *shape) {
    FOR_EACH_TILE(t, size, n_tokens, tile_tokens(1, shape),
                  listed_tile(sums + t * SUMS_STRIDE, expanded, inputs + t, n_tokens - t, places, n_blocks,
                              size, shape))
}

static void listed_gemm_plain_q8(float *sums, const panel_layout *layout, const void *expanded,
                                 const input_row *inputs, int32_t n_tokens, const int32_t *places,
                                 int32_t n_blocks) {
    WITH_LISTED_SHAPE(layout->id, listed_gemm, sums, expanded, inputs, n_tokens, places, n_blocks)
}

static const matmul_kernel plain_q8 = {.name = "plain_q8_" LAYER_NAME,
                                       .arithmetic = ARITHMETIC_INTEGER,
                                       .input_cols = GROUP_COLS,
                                       .input_bytes = sizeof(plain_input),
                                       .chunk_cols = INTEGER_CHUNK_COLS,
                                       .prepare = prepare_plain_q8,
                                       .gemv = gemv_plain_q8,
                                       .is_thin_for_all = IS_THIN_FOR_ALL,
                                       .expand = expand_plain_q8,
                                       .gemm = gemm_plain_q8,
                                       .paired_gemm = CHAIN_PANELS > 1 ? paired_gemm_plain_q8 : NULL,
                                       .listed_gemv = listed_gemv_plain_q8,
                                       .listed_gemm = listed_gemm_plain_q8};

/* No processor multiplies nibbles, so they are held in bytes. */
static const matmul_kernel plain_q4 = {.name = "plain_q4_" LAYER_NAME,
                                       .arithmetic = ARITHMETIC_INTEGER,
                                       .input_cols = GROUP_COLS,
                                       .input_bytes = sizeof(plain_input),
                                       .chunk_cols = INTEGER_CHUNK_COLS,
                                       .prepare = prepare_plain_q4,
                                       .gemv = gemv_plain_q8,
                                       .is_thin_for_all = IS_THIN_FOR_ALL,
                                       .expand = expand_plain_q8,
                                       .gemm = gemm_plain_q8,
                                       .paired_gemm = CHAIN_PANELS > 1 ? paired_gemm_plain_q8 : NULL,
                                       .listed_gemv = listed_gemv_plain_q8,
                                       .listed_gemm = listed_gemm_plain_q8};

#endif
