/* SUPER panels times tiles of 8-bit activations, with the very bits of vector/super.h.
 *
 * Sub-scales would cut a product into runs of 16 or 32 columns, so they are multiplied into the weights. That
 * leaves 16-bit weights within ±4096, of which a tile takes one byte:
 *
 *     (value - zero) * sub-scale = 256 * high + low,   with `high` signed and `low` unsigned
 *
 * Both bytes are summed over a whole block by tiles of full depth. Meanwhile the vector units finish the
 * block before. */
#include "cpu/layers/amx/tiles.h"
#include "cpu/vector/super.h"

/* Two tiles of tokens meet both bytes of the weights. */
#define SUPER_LOW          0
#define SUPER_HIGH         1
#define SUPER_FIRST_TOKENS 2
#define SUPER_FIRST_LOW    3
#define SUPER_FIRST_HIGH   4
#define SUPER_LAST_TOKENS  5
#define SUPER_LAST_LOW     6
#define SUPER_LAST_HIGH    7

enum {
    SPAN_TOKENS = 2 * TILE_HEIGHT,
    SUPER_QUADS = SUPER_COLS / 4,
    BLOCK_STEPS = SUPER_QUADS / TILE_HEIGHT, /* tiles of weights in a block */
    FOLDED_CHUNK_COLS = 2 * SUPER_COLS
};

/* ---- Folding sub-scales into weights ---- */

typedef struct folded_super {
    uvec low[SUPER_QUADS], high[SUPER_QUADS];
    block_factors factors;
} folded_super;

_Static_assert(FOLDED_CHUNK_COLS / SUPER_COLS * sizeof(folded_super) <= MAX_EXPANDED_BYTES,
               "a chunk must fit");

/* Even and odd columns are multiplied apart, each in 16 bits. */
static inline void fold_quad(uvec *low, uvec *high, uvec values, int16_t zero, svec sub_scales) {
    const usvec even = (usvec)(((svec)((usvec)values & 0xFF) - zero) * sub_scales);
    const usvec odd = (usvec)(((svec)((usvec)values >> 8) - zero) * sub_scales);
    *low = (uvec)((even & 0xFF) | odd << 8);
    *high = (uvec)(even >> 8 | (odd & 0xFF00));
}

static void expand_super_tiles(void *expanded, const panel_layout *layout, const uint8_t *block,
                               int32_t n_blocks) {
    const block_shape shape = block_shapes[layout->id];
    const int run_quads = shape.run_cols / 4;
    for (folded_super *out = expanded; n_blocks > 0; n_blocks--, block += layout->block_bytes, out++) {
        expanded_super w;
        super_q8.expand(&w, layout, block, 1);
        for (int run = 0; run < count_block_runs(&shape); run++) {
            const uvec multiplier = is_folded(&shape) ? (uvec){0} - 1 : w.multipliers[run][0];
            const svec sub_scales = (svec)in_both_halves((ivec)multiplier);
            for (size_t i = (size_t)run * run_quads; i < (size_t)(run + 1) * run_quads; i++)
                fold_quad(&out->low[i], &out->high[i], w.digits[i / GROUP_QUADS].quads[i % GROUP_QUADS][0],
                          (int16_t)(is_folded(&shape) ? FOLDED_ZERO : shape.zero), sub_scales);
        }
        out->factors = w.factors;
    }
}

/* ---- Products ---- */

/* A block of a span whose integer sums have left the tiles. They are aligned to the end of the arrays. */
typedef struct summed_block {
    uvec low[SPAN_TOKENS], high[SPAN_TOKENS];
    token_span span;
    const block_factors *factors;
} summed_block;

/* Finishes one step's share of the tokens. */
static ALWAYS_INLINE void finish_share(const summed_block *block, int step, const block_shape *shape) {
    const token_span span = block->span;
    const intptr_t end = span.n_tokens * (step + 1) / BLOCK_STEPS, first_row = SPAN_TOKENS - span.n_tokens;
    for (intptr_t t = span.n_tokens * step / BLOCK_STEPS; t < end; t++) {
        const uvec total = (block->high[first_row + t] << 8) + block->low[first_row + t];
        finish_block(span.sums + t * SUMS_STRIDE, &total, block->factors,
                     (const super_input *)(span.inputs + t * span.stride), shape);
    }
}

/* Inputs are streamed, which leaves the first cache to the weights. A span of one tile has only the last. */
static ALWAYS_INLINE void multiply_step(token_span span, const folded_super *w, int step) {
    _tile_loadd(SUPER_LOW, w->low + step * TILE_HEIGHT, LINE_BYTES);
    _tile_stream_loadd(SUPER_LAST_TOKENS, last_tile(span) + step * LINE_BYTES, span.stride);
    _tile_dpbsud(SUPER_LAST_LOW, SUPER_LAST_TOKENS, SUPER_LOW);
    _tile_loadd(SUPER_HIGH, w->high + step * TILE_HEIGHT, LINE_BYTES);
    _tile_dpbssd(SUPER_LAST_HIGH, SUPER_LAST_TOKENS, SUPER_HIGH);
    if (span.n_tokens > TILE_HEIGHT) {
        _tile_stream_loadd(SUPER_FIRST_TOKENS, span.inputs + step * LINE_BYTES, span.stride);
        _tile_dpbsud(SUPER_FIRST_LOW, SUPER_FIRST_TOKENS, SUPER_LOW);
        _tile_dpbssd(SUPER_FIRST_HIGH, SUPER_FIRST_TOKENS, SUPER_HIGH);
    }
}

/* Finishes the block that is `pending` while the tiles sum this one, which then takes its place. */
static ALWAYS_INLINE void sum_block(summed_block *pending, token_span span, const folded_super *w,
                                    const block_shape *shape) {
    _tile_zero(SUPER_LAST_LOW);
    _tile_zero(SUPER_LAST_HIGH);
    _tile_zero(SUPER_FIRST_LOW);
    _tile_zero(SUPER_FIRST_HIGH);
#pragma GCC unroll 1
    for (int step = 0; step < BLOCK_STEPS; step++) {
        multiply_step(span, w, step);
        finish_share(pending, step, shape);
    }
    _tile_stored(SUPER_LAST_LOW, pending->low + TILE_HEIGHT, LINE_BYTES);
    _tile_stored(SUPER_LAST_HIGH, pending->high + TILE_HEIGHT, LINE_BYTES);
    if (span.n_tokens > TILE_HEIGHT) { /* where the two overlap, they agree */
        _tile_stored(SUPER_FIRST_LOW, pending->low + SPAN_TOKENS - span.n_tokens, LINE_BYTES);
        _tile_stored(SUPER_FIRST_HIGH, pending->high + SPAN_TOKENS - span.n_tokens, LINE_BYTES);
    }
    pending->span = span;
    pending->factors = &w->factors;
}

static ALWAYS_INLINE void multiply_super_spans(token_span rest, const folded_super *w, int32_t n_blocks,
                                               const block_shape *shape) {
    summed_block pending;
    pending.span = (token_span){0};
    while (rest.n_tokens > 0) {
        token_span span = take_tokens(&rest, SPAN_TOKENS);
        for (int32_t b = 0; b < n_blocks; b++, span.inputs += sizeof(super_input))
            sum_block(&pending, span, w + b, shape);
    }
#pragma GCC unroll 1
    for (int step = 0; step < BLOCK_STEPS; step++)
        finish_share(&pending, step, shape);
}

/* Once folded, shapes differ only in their offsets. */
static void gemm_super_tiles(float *sums, const panel_layout *layout, const void *expanded,
                             const input_row *inputs, int32_t n_tokens, int32_t first_block,
                             int32_t n_blocks) {
    const block_shape *shape = &block_shapes[layout->id];
    const token_span all = span_tokens(sums, inputs, n_tokens, (size_t)first_block * sizeof(super_input));
    disturb(expanded);
    if (!shape->has_offset)
        multiply_super_spans(all, expanded, n_blocks, &block_shapes[SUPER_6]);
    else if (shape->run_cols == 16)
        multiply_super_spans(all, expanded, n_blocks, &block_shapes[SUPER_2]);
    else
        multiply_super_spans(all, expanded, n_blocks, &block_shapes[SUPER_4]);
}

static const matmul_kernel super_tiles = {.name = "super_q8_amx",
                                          .input_cols = SUPER_COLS,
                                          .input_bytes = sizeof(super_input),
                                          .chunk_cols = FOLDED_CHUNK_COLS,
                                          .min_tokens = TILE_HEIGHT,
                                          .needs_even_inputs = true,
                                          .expand = expand_super_tiles,
                                          .gemm = gemm_super_tiles,
                                          .begin = begin_full_tiles,
                                          .end = return_tiles};
