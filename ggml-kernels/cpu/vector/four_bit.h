/* STEPPED_4 panels times 4-bit activations, with the very bits of stepped.h. No processor multiplies nibbles,
 * so a dot product takes them as it takes any bytes. Without one, a batch gains from them in two ways.
 *
 * One chain has room for a whole span. So the span's two blocks are woven together, each into one half of
 * every lane, and one multiply_pairs gives both their steps:
 *
 *     a quad of each block     | f3 f2 f1 f0 |   | s3 s2 s1 s0 |
 *     the two woven            | s1 s0 f1 f0 |   | s3 s2 f3 f2 |
 *     of weights, activations       u, a              v, b
 *
 * And a byte has room for the sum of two nibbles, which allows Winograd's identity for inner products:
 *
 *     u * a + v * b = (u + b) * (v + a) - u * v - a * b
 *
 * The last two terms are summed beforehand. That trades a multiplication for an addition, which more of a
 * core's pipes can do.
 *
 * Spans of 8 bits are woven too and then run as ever, with two chains. A short span is left as it is. */
#include "cpu/vector/stepped.h"

#if HAS_DOT_PRODUCT

static float prepare_stepped_q4(void *out, const panel_layout *layout, const float *x, int32_t n) {
    return prepare_stepped(out, layout, x, n, w4a4_wide_columns(n));
}

static const matmul_kernel stepped_q4 = {.name = "stepped_q4_" LAYER_NAME,
                                         .arithmetic = ARITHMETIC_INTEGER,
                                         .input_cols = SPAN_COLS,
                                         .input_bytes = sizeof(stepped_input),
                                         .chunk_cols = INTEGER_CHUNK_COLS,
                                         .prepare = prepare_stepped_q4,
                                         .gemv = gemv_stepped,
                                         .expand = expand_stepped,
                                         .gemm = gemm_stepped,
                                         .paired_gemm = CHAIN_PANELS > 1 ? paired_gemm_stepped : NULL};

#else

enum {
    CODE_BIAS = MAX_FOUR_BIT_CODE + 1 /* is added to b, so that u + b is never negative */
};

_Static_assert(SPAN_BLOCKS == 2, "a lane has two halves");

static inline uvec weave_low(uvec first, uvec second) {
    return (first & 0xFFFF) | second << 16;
}

static inline uvec weave_high(uvec first, uvec second) {
    return first >> 16 | (second & 0xFFFF0000);
}

/* ---- Activations. A row has all its spans woven, and then all again as they were, for a lone token. ---- */

/* Of each half apart. */
static inline uint32_t sum_over_lanes(usvec halves) {
    uint32_t low = 0, high = 0;
    for (int lane = 0; lane < LANES; lane++) {
        low += ((uvec)halves)[lane];
        high += ((uvec)halves)[lane] >> 16;
    }
    return (low & 0xFFFF) | high << 16;
}

/* Its codes become 16 quads of a, then 16 of b. With 4 bits, the one centre also takes away a * b. */
static void weave_input(stepped_input *restrict out, const stepped_input *restrict span) {
    usvec crossed = {0};
    unrolled_for (int col = 0; col < STEPPED_COLS; col += 4 * LANES) {
        const uvec first = load_bytes(span->codes + col);
        const uvec second = load_bytes(span->codes + STEPPED_COLS + col);
        const uvec a = weave_low(first, second);
        const uvec b = add_to_bytes(weave_high(first, second), span->has_four_bits ? CODE_BIAS : 0);
        store_bytes(out->codes + col, a);
        store_bytes(out->codes + STEPPED_COLS + col, b);
        if (span->has_four_bits)
            crossed += (usvec)multiply_bytes(b, a);
    }
    const uvec first = broadcast_word(span->centres), second = broadcast_word(span->centres + 1);
    const usvec of_a = (usvec)weave_low(first, second), of_b = (usvec)weave_high(first, second);
    const usvec of_both = of_a + of_b - (usvec)((uvec){0} + sum_over_lanes(crossed));
    out->centres[0] = ((uvec)(span->has_four_bits ? of_both : of_a))[0];
    out->centres[1] = ((uvec)of_b)[0];
    out->scale = span->scale;
    out->has_four_bits = span->has_four_bits;
}

static float prepare_woven(void *out, const panel_layout *layout, const float *x, int32_t n) {
    stepped_input *woven = out, *spans = woven + divide_up(n, SPAN_COLS);
    const float scale = prepare_stepped(spans, layout, x, n, w4a4_wide_columns(n));
    for (; n >= SPAN_COLS; n -= SPAN_COLS)
        weave_input(woven++, spans++);
    if (n > 0)
        *woven = *spans;
    return scale;
}

static void gemv_past_woven(float *sums, const panel_layout *layout, const void *blocks,
                            const input_row *inputs, int32_t n_tokens, int32_t first_block,
                            int32_t n_blocks) {
    for (int32_t t = 0; t < n_tokens; t++) {
        const input_row spans = {(const stepped_input *)inputs[t].blocks +
                                 divide_up(inputs[t].n_cols, SPAN_COLS)};
        gemv_stepped(sums + t * SUMS_STRIDE, layout, blocks, &spans, 1, first_block, n_blocks);
    }
}

/* ---- Weights ---- */

typedef struct woven_span {
    expanded_span span;       /* with 16 quads of u, then 16 of v */
    uvec crossed[STRIP_VECS]; /* the 16-bit sums of (u + CODE_BIAS) * v */
} woven_span;

_Static_assert(INTEGER_CHUNK_COLS / SPAN_COLS * sizeof(woven_span) <= MAX_EXPANDED_BYTES, "a chunk must fit");

static ALWAYS_INLINE void weave_weights(woven_span *out, const panel_layout *layout, const uint8_t *first) {
    const block_shape *shape = &block_shapes[STEPPED_4];
    const uint8_t *second = first + layout->block_bytes;
    const uint8_t *first_lines = first + layout->header_bytes, *second_lines = second + layout->header_bytes;
    prefetch_ahead(first, STEPPED_GROUPS * group_bytes(shape) + LINE_BYTES);
    prefetch_ahead(second, STEPPED_GROUPS * group_bytes(shape) + LINE_BYTES);
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        uvec crossed = {0};
        unrolled_for (int line = 0; line < STEPPED_QUADS / 2; line++) {
            const uvec f = load_line(first_lines, line, part), s = load_line(second_lines, line, part);
            unrolled_for (int quad = 2 * line; quad < 2 * line + 2; quad++) {
                const uvec u = move_bits(weave_low(f, s), quad % 2 * 4, 0, 4);
                const uvec v = move_bits(weave_high(f, s), quad % 2 * 4, 0, 4);
                expanded_group *group = out->span.groups + quad / GROUP_QUADS;
                group[0].quads[quad % GROUP_QUADS][part] = u;
                group[STEPPED_GROUPS].quads[quad % GROUP_QUADS][part] = v;
                crossed = pinned(add_halves(crossed, multiply_bytes(add_to_bytes(u, CODE_BIAS), v)));
            }
        }
        out->crossed[part] = crossed;
        out->span.multipliers[0][part] = out->span.multipliers[1][part] =
            weave_low((uvec)load_steps(first, part, shape), (uvec)load_steps(second, part, shape));
    }
}

static void expand_woven(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                         int32_t n_blocks) {
    woven_span *out = expanded;
    for (; n_blocks >= SPAN_BLOCKS; n_blocks -= SPAN_BLOCKS, blocks += SPAN_BLOCKS * layout->block_bytes)
        weave_weights(out++, layout, blocks);
    if (n_blocks > 0)
        expand_stepped(&out->span, layout, blocks, n_blocks);
}

/* ---- Many tokens ---- */

/* Only in this order do a tile's chains, weights and factors fit 16 registers. */
static ALWAYS_INLINE void extend_crossed_chains(uvec *chains, const uvec *u, const uvec *v, const int8_t *a) {
    uvec left[STRIP_VECS], right[STRIP_VECS];
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        left[part] = pinned((uvec)((bvec)u[part] + (bvec)broadcast_word(a + STEPPED_COLS)));
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        right[part] = pinned((uvec)((bvec)v[part] + (bvec)broadcast_word(a)));
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        left[part] = pinned(multiply_bytes(left[part], right[part]));
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        chains[part] = pinned(add_halves(chains[part], left[part]));
}

/* Each half of a chain ends as a block's sum, which is within ±64 * 8 * 8. */
static ALWAYS_INLINE void multiply_crossed_span(float *sums, const woven_span *w, const tile_inputs *x,
                                                int n_tokens) {
    uvec chains[TILE_TOKENS][STRIP_VECS];
    unrolled_for (int t = 0; t < n_tokens; t++) {
        const usvec centre = (usvec)broadcast_word(x->rows[t] + offsetof(stepped_input, centres));
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            chains[t][part] = pinned((uvec)(centre - (usvec)w->crossed[part]));
    }
    unrolled_for (int quad = 0; quad < STEPPED_QUADS; quad++) {
        if (quad % 6 == 0) /* the three lines of a span, at an even pace */
            prefetch_inputs(x, quad / 6 * LINE_BYTES, n_tokens);
        const expanded_group *group = w->span.groups + quad / GROUP_QUADS;
        uvec u[STRIP_VECS], v[STRIP_VECS];
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            u[part] = held(group[0].quads[quad % GROUP_QUADS][part]);
            v[part] = held(group[STEPPED_GROUPS].quads[quad % GROUP_QUADS][part]);
        }
        unrolled_for (int t = 0; t < n_tokens; t++)
            extend_crossed_chains(chains[t], u, v, x->rows[t] + 4 * quad);
    }
    unrolled_for (int t = 0; t < n_tokens; t++) {
        uvec totals[STRIP_VECS];
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            totals[part] = multiply_pairs(chains[t][part], w->span.multipliers[0][part]);
        finish_span(sums + t * SUMS_STRIDE, totals, NULL, (const stepped_input *)x->rows[t],
                    &block_shapes[STEPPED_4]);
    }
}

static ALWAYS_INLINE void woven_tile(float *sums, const woven_span *w, const input_row *inputs,
                                     int32_t n_left, int32_t first_block, int32_t n_blocks, int n_tokens) {
    tile_inputs x = find_inputs(sums, inputs, n_left, span_offset(first_block), 1, n_tokens);
    for (; n_blocks > 0; n_blocks -= SPAN_BLOCKS, w++) {
        if (n_blocks >= SPAN_BLOCKS && ((const stepped_input *)x.rows[0])->has_four_bits)
            multiply_crossed_span(sums, w, &x, n_tokens);
        else
            multiply_span(sums, &w->span, &x, min_i32(n_blocks, SPAN_BLOCKS), 1, n_tokens,
                          &block_shapes[STEPPED_4]);
        advance_inputs(&x, sizeof(stepped_input), n_tokens);
        disturb(NULL); /* keeps the sums out of the registers, which the chains need */
    }
}

static void gemm_woven(float *sums, const panel_layout *layout, const void *expanded, const input_row *inputs,
                       int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    (void)layout;
    FOR_EACH_TILE(
        t, size, n_tokens, TILE_TOKENS,
        woven_tile(sums + t * SUMS_STRIDE, expanded, inputs + t, n_tokens - t, first_block, n_blocks, size))
}

static const matmul_kernel stepped_q4 = {.name = "stepped_q4_" LAYER_NAME,
                                         .arithmetic = ARITHMETIC_INTEGER,
                                         .input_cols = SPAN_COLS,
                                         .input_bytes = 2 * sizeof(stepped_input),
                                         .chunk_cols = INTEGER_CHUNK_COLS,
                                         .prepare = prepare_woven,
                                         .gemv = gemv_past_woven,
                                         .expand = expand_woven,
                                         .gemm = gemm_woven};

#endif
