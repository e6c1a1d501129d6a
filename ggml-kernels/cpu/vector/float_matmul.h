/* Products with float activations. Each group of 32 columns is summed from zero and then added to the total,
 * which rounds less than one long chain and lets a lone token overlap its groups. */
#include "cpu/vector/dequantize.h"
#include "cpu/vector/tile.h"

enum {
    FLOAT_PREFETCH_BYTES = 1024, /* a tenth faster on Zen 3 than the 2048 of the other kernels */
    FLOAT_CHUNK_COLS = 256       /* expands to 16 KB of float[columns][16] */
};

#define WITH_FLOAT_ID(id, function, ...)                                                                     \
    switch (id) {                                                                                            \
    case FLOAT_8: function(__VA_ARGS__, FLOAT_8); break;                                                     \
    case FLOAT_16: function(__VA_ARGS__, FLOAT_16); break;                                                   \
    case FLOAT_B16: function(__VA_ARGS__, FLOAT_B16); break;                                                 \
    default: function(__VA_ARGS__, FLOAT_32); break;                                                         \
    }

/* Pads with zeros to a whole group. */
static float prepare_floats(void *out, const panel_layout *layout, const float *x, int32_t n) {
    (void)layout;
    size_t n_bytes = (size_t)n * sizeof *x;
    memcpy(out, x, n_bytes);
    memset((char *)out + n_bytes, 0, align_up(n_bytes, GROUP_COLS * sizeof *x) - n_bytes);
    return 1;
}

static ALWAYS_INLINE void add_tile_row(float *sums, const tile *t, int row) {
    unrolled_for (int v = 0; v < STRIP_VECS; v++)
        vec_store(sums + v * LANES, t->sums[row][v] + vec_load(sums + v * LANES));
}

/* ---- A few tokens ---- */

static ALWAYS_INLINE void float_thin_tile(float *sums, const uint8_t *panels, const input_row *inputs,
                                          intptr_t first_group, intptr_t n_groups, int n_panels, int n_tokens,
                                          shape_id id) {
    const int lead_bytes = PREFETCHES_FAR ? FAR_PREFETCH_BYTES / n_panels : FLOAT_PREFETCH_BYTES;
    const float *rows[MAX_GEMV_TOKENS];
    unrolled_for (int t = 0; t < n_tokens; t++)
        rows[t] = (const float *)inputs[t].blocks + first_group * GROUP_COLS;
    for (intptr_t g = 0; g < n_groups; g++) {
#pragma GCC unroll 1
        for (int panel = 0; panel < n_panels; panel++) {
            const uint8_t *weights = panels + (panel * n_groups + g) * group_bytes(&block_shapes[id]);
            tile group = {0};
            accumulate_tiles(&group, rows, g * GROUP_COLS, (strip_set){weights, id, 1}, weights + lead_bytes,
                             GROUP_COLS, n_tokens);
            unrolled_for (int t = 0; t < n_tokens; t++)
                add_tile_row(sums + t * SUMS_STRIDE + panel * PANEL_ROWS, &group, t);
        }
    }
}

static ALWAYS_INLINE void float_gemv(float *sums, const uint8_t *blocks, const input_row *inputs,
                                     int32_t n_tokens, int32_t first_group, int32_t n_groups, shape_id id) {
    FOR_EACH_THIN_TILE(
        t, size, n_tokens, TILE_ROWS,
        float_thin_tile(sums + t * SUMS_STRIDE, blocks, inputs + t, first_group, n_groups, 1, size, id))
}

static void gemv_floats(float *sums, const panel_layout *layout, const void *blocks, const input_row *inputs,
                        int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    WITH_FLOAT_ID(layout->id, float_gemv, sums, blocks, inputs, n_tokens, first_block, n_blocks)
}

static void paired_gemv_floats(float *sums, const panel_layout *layout, const void *blocks,
                               const input_row *inputs, int32_t n_tokens, int32_t first_block,
                               int32_t n_blocks) {
    (void)n_tokens;
    WITH_FLOAT_ID(layout->id, float_thin_tile, sums, blocks, inputs, first_block, n_blocks, 2, 1)
}

/* ---- Many tokens ---- */

static ALWAYS_INLINE void widen_floats(float *out, const uint8_t *strip, intptr_t n_cols, shape_id id) {
    const int step_cols = PREFETCH_STEP / column_bytes(id);
    for (; n_cols > 0; n_cols -= step_cols, strip += PREFETCH_STEP, out += step_cols * PANEL_ROWS) {
        prefetch_ahead(strip, PREFETCH_STEP);
        unrolled_for (int k = 0; k < step_cols; k++)
            unrolled_for (int v = 0; v < STRIP_VECS; v++)
                vec_store(out + k * PANEL_ROWS + v * LANES, load_column(strip, k, v, id));
    }
}

static void expand_floats(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                          int32_t n_blocks) {
    WITH_FLOAT_ID(layout->id, widen_floats, expanded, blocks, n_blocks * GROUP_COLS)
}

/* `n_left` counts this tile's tokens and all later ones. The next tile's inputs are fetched meanwhile. */
static ALWAYS_INLINE void float_tile(float *sums, const float *weights, const input_row *inputs,
                                     int32_t n_left, intptr_t first_col, intptr_t n_cols, int n_panels,
                                     int n_tokens) {
    const strip_set strips = {weights, FLOAT_32, n_panels, MAX_EXPANDED_BYTES};
    const int line_cols = LINE_BYTES / sizeof(float);
    const input_row *next = inputs + (n_left >= 2 * n_tokens ? n_tokens : 0);
    const float *rows[TILE_ROWS];
    unrolled_for (int r = 0; r < n_tokens; r++)
        rows[r] = inputs[r].blocks;
    for (intptr_t first = first_col; first < first_col + n_cols; first += GROUP_COLS) {
        tile groups[TILE_PANELS] = {0};
#pragma GCC unroll 1
        for (intptr_t col = first; col < first + GROUP_COLS;
             col += line_cols, weights += line_cols * PANEL_ROWS) {
            unrolled_for (int k = 0; k < line_cols; k++) {
                if (k < n_tokens)
                    __builtin_prefetch((const float *)next[k].blocks + col);
                accumulate_step(groups, rows, col, strips, (const uint8_t *)weights, k, n_tokens);
            }
        }
        disturb(sums); /* or the compiler keeps a second copy of them on the stack */
        unrolled_for (int r = 0; r < n_tokens; r++)
            unrolled_for (int p = 0; p < n_panels; p++)
                add_tile_row(sums + r * SUMS_STRIDE + p * PANEL_ROWS, groups + p, r);
    }
}

static void gemm_floats(float *sums, const panel_layout *layout, const void *expanded,
                        const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    const int32_t first_col = first_block * layout->block_cols, n_cols = n_blocks * layout->block_cols;
    FOR_EACH_TILE(
        t, size, n_tokens, TILE_ROWS,
        float_tile(sums + t * SUMS_STRIDE, expanded, inputs + t, n_tokens - t, first_col, n_cols, 1, size))
}

static void paired_gemm_floats(float *sums, const panel_layout *layout, const void *expanded,
                               const input_row *inputs, int32_t n_tokens, int32_t first_block,
                               int32_t n_blocks) {
    const int32_t first_col = first_block * layout->block_cols, n_cols = n_blocks * layout->block_cols;
    FOR_EACH_TILE(t, size, n_tokens, PAIRED_ROWS,
                  float_tile(sums + t * SUMS_STRIDE, expanded, inputs + t, n_tokens - t, first_col, n_cols,
                             TILE_PANELS, size))
}

static void listed_gemm_floats(float *sums, const panel_layout *layout, const void *expanded,
                               const input_row *inputs, int32_t n_tokens, const int32_t *places,
                               int32_t n_blocks) {
    for (intptr_t b = 0; b < n_blocks; b++)
        gemm_floats(sums, layout, (const float *)expanded + b * GROUP_COLS * PANEL_ROWS, inputs, n_tokens,
                    places[b], 1);
}

static const matmul_kernel float_matmul = {.name = "float_" LAYER_NAME,
                                           .arithmetic = ARITHMETIC_FLOAT,
                                           .input_cols = GROUP_COLS,
                                           .input_bytes = GROUP_COLS * sizeof(float),
                                           .chunk_cols = FLOAT_CHUNK_COLS,
                                           .prepare = prepare_floats,
                                           .gemv = gemv_floats,
                                           .paired_gemv = paired_gemv_floats,
                                           .expand = expand_floats,
                                           .gemm = gemm_floats,
                                           .paired_gemm = TILE_PANELS > 1 ? paired_gemm_floats : NULL};

static const matmul_kernel dequantized_matmul = {.name = "dequantized_" LAYER_NAME,
                                                 .arithmetic = ARITHMETIC_FLOAT,
                                                 .input_cols = GROUP_COLS,
                                                 .input_bytes = GROUP_COLS * sizeof(float),
                                                 .chunk_cols = FLOAT_CHUNK_COLS,
                                                 .prepare = prepare_floats,
                                                 .expand = dequantize_blocks,
                                                 .gemm = gemm_floats,
                                                 .paired_gemm = TILE_PANELS > 1 ? paired_gemm_floats : NULL,
                                                 .listed_gemm = listed_gemm_floats};
