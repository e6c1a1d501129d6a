/* STEPPED panels times tiles of activations, with the very bits of vector/stepped.h. An expanded block is a
 * tile as it lies. The sums of a span's two blocks share a tile if they are folded, and else leave theirs
 * apart, to meet their steps. Meanwhile the vector units finish the span before. */
#include "cpu/layers/amx/tiles.h"
#include "cpu/vector/stepped.h"

/* Two tiles of tokens meet each tile of weights. */
#define STEPPED_WEIGHTS      0
#define STEPPED_FIRST_TOKENS 1
#define STEPPED_FIRST_SUMS   2
#define STEPPED_FIRST_APART  3
#define STEPPED_LAST_TOKENS  4
#define STEPPED_LAST_SUMS    5
#define STEPPED_LAST_APART   6

_Static_assert(SPAN_BLOCKS == 2, "there are tiles for two blocks");

/* Integer sums that have left the tiles. They are aligned to the end of the arrays. */
typedef struct summed_span {
    uvec sums[2 * TILE_HEIGHT], apart[2 * TILE_HEIGHT];
    token_span tokens;
    const expanded_span *weights;
    bool has_apart;
} summed_span;

static ALWAYS_INLINE void finish_tokens(const summed_span *span, bool folded) {
    const token_span tokens = span->tokens;
    for (intptr_t t = 0, row = 2 * TILE_HEIGHT - tokens.n_tokens; t < tokens.n_tokens; t++, row++) {
        const stepped_input *x = (const stepped_input *)(tokens.inputs + t * tokens.stride);
        uvec total = folded ? span->sums[row] + (uint32_t)x->folded_centre
                            : (span->sums[row] + x->centres[0]) * span->weights->multipliers[0][0];
        if (!folded && span->has_apart)
            total += (span->apart[row] + x->centres[1]) * span->weights->multipliers[1][0];
        finish_span(tokens.sums + t * SUMS_STRIDE, &total, NULL, x, &folded_shape);
    }
}

/* A span of one tile of tokens has only the last. */
static ALWAYS_INLINE void sum_stepped_block(token_span tokens, const expanded_span *w, intptr_t b,
                                            bool is_apart) {
    _tile_loadd(STEPPED_WEIGHTS, w->groups + b * STEPPED_GROUPS, LINE_BYTES);
    _tile_stream_loadd(STEPPED_LAST_TOKENS, last_tile(tokens) + b * STEPPED_COLS, tokens.stride);
    if (is_apart)
        _tile_dpbsud(STEPPED_LAST_APART, STEPPED_LAST_TOKENS, STEPPED_WEIGHTS);
    else
        _tile_dpbsud(STEPPED_LAST_SUMS, STEPPED_LAST_TOKENS, STEPPED_WEIGHTS);
    if (tokens.n_tokens <= TILE_HEIGHT)
        return;
    _tile_stream_loadd(STEPPED_FIRST_TOKENS, tokens.inputs + b * STEPPED_COLS, tokens.stride);
    if (is_apart)
        _tile_dpbsud(STEPPED_FIRST_APART, STEPPED_FIRST_TOKENS, STEPPED_WEIGHTS);
    else
        _tile_dpbsud(STEPPED_FIRST_SUMS, STEPPED_FIRST_TOKENS, STEPPED_WEIGHTS);
}

/* Finishes the span that is `pending` while the tiles sum this one, which then takes its place. */
static ALWAYS_INLINE void sum_span(summed_span *pending, token_span tokens, const expanded_span *w,
                                   bool is_whole, bool folded) {
    const bool has_first = tokens.n_tokens > TILE_HEIGHT, has_apart = is_whole && !folded;
    _tile_zero(STEPPED_LAST_SUMS);
    _tile_zero(STEPPED_FIRST_SUMS);
    _tile_zero(STEPPED_LAST_APART);
    _tile_zero(STEPPED_FIRST_APART);
    sum_stepped_block(tokens, w, 0, false);
    if (is_whole)
        sum_stepped_block(tokens, w, 1, has_apart);
    finish_tokens(pending, folded);

    const intptr_t first_row = 2 * TILE_HEIGHT - tokens.n_tokens; /* where the two overlap, they agree */
    _tile_stored(STEPPED_LAST_SUMS, pending->sums + TILE_HEIGHT, LINE_BYTES);
    if (has_first)
        _tile_stored(STEPPED_FIRST_SUMS, pending->sums + first_row, LINE_BYTES);
    if (has_apart)
        _tile_stored(STEPPED_LAST_APART, pending->apart + TILE_HEIGHT, LINE_BYTES);
    if (has_apart && has_first)
        _tile_stored(STEPPED_FIRST_APART, pending->apart + first_row, LINE_BYTES);
    pending->tokens = tokens;
    pending->weights = w;
    pending->has_apart = has_apart;
}

static void gemm_stepped_tiles(float *sums, const panel_layout *layout, const void *expanded,
                               const input_row *inputs, int32_t n_tokens, int32_t first_block,
                               int32_t n_blocks) {
    const bool folded = is_folded(&block_shapes[layout->id]);
    token_span rest = span_tokens(sums, inputs, n_tokens, span_offset(first_block));
    summed_span pending;
    pending.tokens = (token_span){0};
    disturb(expanded);
    while (rest.n_tokens > 0) {
        token_span tokens = take_tokens(&rest, 2 * TILE_HEIGHT);
        const expanded_span *w = expanded;
        for (int32_t b = 0; b < n_blocks; b += SPAN_BLOCKS, tokens.inputs += sizeof(stepped_input))
            sum_span(&pending, tokens, w++, n_blocks - b >= SPAN_BLOCKS, folded);
    }
    finish_tokens(&pending, folded);
}

static const matmul_kernel stepped_tiles = {.name = "stepped_q8_amx",
                                            .input_cols = SPAN_COLS,
                                            .input_bytes = sizeof(stepped_input),
                                            .chunk_cols = INTEGER_CHUNK_COLS,
                                            .min_tokens = TILE_HEIGHT,
                                            .needs_even_inputs = true,
                                            .expand = expand_stepped,
                                            .gemm = gemm_stepped_tiles,
                                            .begin = begin_full_tiles,
                                            .end = return_tiles};
