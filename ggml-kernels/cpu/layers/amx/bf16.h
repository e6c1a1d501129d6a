/* BF16 panels times BF16 activations. A group of the panel is a tile as it lies, and the sums stay in tiles
 * for a whole chunk. Tiles round otherwise than vdpbf16ps does, so even a lone token takes them. */
#include "cpu/layers/amx/tiles.h"
#include "cpu/layers/bf16.h"

/* Two whole tiles of tokens share each tile of weights, and at the end so does a short one. */
#define BF16_WEIGHTS       0
#define BF16_FIRST_TOKENS  1
#define BF16_FIRST_SUMS    2
#define BF16_SECOND_TOKENS 3
#define BF16_SECOND_SUMS   4
#define BF16_SHORT_TOKENS  5
#define BF16_SHORT_SUMS    6

static void begin_bf16_tiles(host_registers *saved, const panel_layout *layout, int32_t n_tokens) {
    (void)layout;
    tile_config config = {0};
    for (int tile = BF16_WEIGHTS; tile <= BF16_SECOND_SUMS; tile++)
        shape_tile(&config, tile, TILE_HEIGHT, LINE_BYTES);
    if (n_tokens % TILE_HEIGHT) {
        shape_tile(&config, BF16_SHORT_TOKENS, n_tokens % TILE_HEIGHT, BF16_INPUT_BYTES);
        shape_tile(&config, BF16_SHORT_SUMS, n_tokens % TILE_HEIGHT, LINE_BYTES);
    }
    borrow_tiles(saved, &config);
}

/* For fewer than three tiles of tokens. Their inputs are streamed, which leaves the first cache to the panel.
 */
static ALWAYS_INLINE void multiply_bf16_span(token_span span, const uint8_t *group, int32_t n_groups,
                                             bool prefetches) {
    const intptr_t n_whole = span.n_tokens / TILE_HEIGHT;
    const bool has_first = n_whole >= 1, has_second = n_whole >= 2, has_short = span.n_tokens % TILE_HEIGHT;
    const intptr_t sums_step = TILE_HEIGHT * SUMS_STRIDE, inputs_step = TILE_HEIGHT * span.stride;
    disturb(span.sums);
    if (has_first)
        _tile_loadd(BF16_FIRST_SUMS, span.sums, SUMS_STRIDE_BYTES);
    if (has_second)
        _tile_loadd(BF16_SECOND_SUMS, span.sums + sums_step, SUMS_STRIDE_BYTES);
    if (has_short)
        _tile_loadd(BF16_SHORT_SUMS, span.sums + n_whole * sums_step, SUMS_STRIDE_BYTES);

    for (; n_groups > 0; n_groups--, group += BF16_GROUP_BYTES, span.inputs += BF16_INPUT_BYTES) {
        if (prefetches)
            prefetch_ahead(group, BF16_GROUP_BYTES);
        _tile_loadd(BF16_WEIGHTS, group, LINE_BYTES);
        if (has_first) {
            _tile_stream_loadd(BF16_FIRST_TOKENS, span.inputs, span.stride);
            _tile_dpbf16ps(BF16_FIRST_SUMS, BF16_FIRST_TOKENS, BF16_WEIGHTS);
        }
        if (has_second) {
            _tile_stream_loadd(BF16_SECOND_TOKENS, span.inputs + inputs_step, span.stride);
            _tile_dpbf16ps(BF16_SECOND_SUMS, BF16_SECOND_TOKENS, BF16_WEIGHTS);
        }
        if (has_short) {
            _tile_stream_loadd(BF16_SHORT_TOKENS, span.inputs + n_whole * inputs_step, span.stride);
            _tile_dpbf16ps(BF16_SHORT_SUMS, BF16_SHORT_TOKENS, BF16_WEIGHTS);
        }
    }

    if (has_first)
        _tile_stored(BF16_FIRST_SUMS, span.sums, SUMS_STRIDE_BYTES);
    if (has_second)
        _tile_stored(BF16_SECOND_SUMS, span.sums + sums_step, SUMS_STRIDE_BYTES);
    if (has_short)
        _tile_stored(BF16_SHORT_SUMS, span.sums + n_whole * sums_step, SUMS_STRIDE_BYTES);
}

static void gemm_bf16_tiles(float *sums, const panel_layout *layout, const void *blocks,
                            const input_row *inputs, int32_t n_tokens, int32_t first_block,
                            int32_t n_blocks) {
    (void)layout;
    token_span rest = span_tokens(sums, inputs, n_tokens, (size_t)first_block * BF16_INPUT_BYTES);
    while (rest.n_tokens > 0) {
        const bool is_first = rest.n_tokens == n_tokens, is_last = rest.n_tokens < 3 * TILE_HEIGHT;
        multiply_bf16_span(take_tokens(&rest, is_last ? rest.n_tokens : 2 * TILE_HEIGHT), blocks, n_blocks,
                           is_first);
    }
}

static const matmul_kernel bf16_tiles = {.name = "bf16_amx",
                                         .arithmetic = ARITHMETIC_FLOAT,
                                         .input_cols = GROUP_COLS,
                                         .input_bytes = BF16_INPUT_BYTES,
                                         .chunk_cols = BF16_CHUNK_COLS,
                                         .needs_even_inputs = true,
                                         .prepare = prepare_bf16,
                                         .gemm = gemm_bf16_tiles,
                                         .begin = begin_bf16_tiles,
                                         .end = return_tiles};
