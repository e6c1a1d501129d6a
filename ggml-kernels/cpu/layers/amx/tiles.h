/* The eight tile registers, each of up to 16 rows of up to 64 bytes. A product is
 *
 *     sums[token][16 panel rows] += tokens[token][words] · weights[words][16 panel rows]
 *
 * where a word is four bytes or two BF16. So a tile of weights is just some lines of a panel.
 *
 * The kernels name their registers with macros, since gcc pastes the number into the instruction. */
#ifndef INFER_CPU_LAYERS_AMX_TILES_H
#define INFER_CPU_LAYERS_AMX_TILES_H

enum {
    N_TILES = 8,
    TILE_HEIGHT = 16,
    SUMS_STRIDE_BYTES = SUMS_STRIDE * sizeof(float)
};

/* ---- Configuration ---- */

/* As ldtilecfg reads it. A register left at 0 may not be used, and palette 0 releases them all. */
typedef struct tile_config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t n_rows[16];
} tile_config;

_Static_assert(sizeof(tile_config) == 64 && sizeof(host_registers) == 64, "the size is the processor's");

static inline void shape_tile(tile_config *config, int tile, int n_rows, int row_bytes) {
    config->n_rows[tile] = (uint8_t)n_rows;
    config->row_bytes[tile] = (uint16_t)row_bytes;
}

/* gcc 12 believes that a configuration has 8 bytes, and that loading a tile reads no memory at all. Unless it
 * is disturbed, it drops or delays the stores that they depend on. */
static inline void load_config(const void *config) {
    disturb(config);
    _tile_loadconfig(config);
    disturb(config);
}

/* Tiles need not survive a call, but a program that uses them too may configure each thread only once. */
static inline void borrow_tiles(host_registers *saved, tile_config *config) {
    _tile_storeconfig(saved);
    disturb(saved);
    config->palette = 1;
    load_config(config);
}

static inline void borrow_full_tiles(host_registers *saved) {
    tile_config config = {0};
    for (int tile = 0; tile < N_TILES; tile++)
        shape_tile(&config, tile, TILE_HEIGHT, LINE_BYTES);
    borrow_tiles(saved, &config);
}

static void begin_full_tiles(host_registers *saved, const panel_layout *layout, int32_t n_tokens) {
    (void)layout, (void)n_tokens;
    borrow_full_tiles(saved);
}

/* If the host had none, this releases them, and the system no longer has to save 8 KB for the thread. */
static void return_tiles(const host_registers *saved) {
    load_config(saved);
}

/* ---- Tokens ---- */

/* Some consecutive tokens of a product. */
typedef struct token_span {
    float *sums;
    const int8_t *inputs;
    intptr_t stride; /* from one token's input to the next */
    int32_t n_tokens;
} token_span;

/* All of them, from `offset` bytes into each row. */
static inline token_span span_tokens(float *sums, const input_row *inputs, int32_t n_tokens, size_t offset) {
    const int8_t *first = inputs[0].blocks;
    const intptr_t stride = n_tokens > 1 ? (const int8_t *)inputs[1].blocks - first : 0;
    return (token_span){sums, first + offset, stride, n_tokens};
}

/* Takes up to `most` tokens off the front. */
static inline token_span take_tokens(token_span *rest, int32_t most) {
    token_span taken = *rest;
    taken.n_tokens = rest->n_tokens < most ? rest->n_tokens : most;
    rest->n_tokens -= taken.n_tokens;
    if (rest->n_tokens > 0) {
        rest->sums += most * SUMS_STRIDE;
        rest->inputs += most * rest->stride;
    }
    return taken;
}

/* The inputs of the whole tile that ends with the span. If the span is shorter, that tile reaches back over
 * tokens that are already done, and their results are dropped. So ragged counts need no second configuration
 * and read no row that does not exist, provided that the product has a tile of tokens in all. */
static inline const int8_t *last_tile(token_span span) {
    return span.inputs + (span.n_tokens - TILE_HEIGHT) * span.stride;
}

#endif
