/* Products with float activations. Each group of 32 columns is summed from zero and then added to the total,
 * which rounds less than one long chain and lets a lone token overlap its groups. */
#include "cpu/vector/tile.h"

enum {
    FLOAT_CHUNK_COLS = 256, /* expands to 16 KB of float[columns][16] */
    GROUP_WEIGHTS = GROUP_COLS * PANEL_ROWS
};

static ALWAYS_INLINE void multiply_groups(float *sums, const char *weights, const input_row *inputs,
                                          int32_t first_col, int32_t n_cols, int n_tokens, tensor_type type) {
    const int32_t group_bytes = GROUP_WEIGHTS * (type == TYPE_F32 ? 4 : 2);
    const float *rows[TILE_ROWS];
    unrolled_for (int r = 0; r < n_tokens; r++)
        rows[r] = inputs[r].blocks;
    for (int32_t col = first_col; col < first_col + n_cols; col += GROUP_COLS, weights += group_bytes) {

        tile group = {0};
        accumulate_tile(&group, rows, col, weights, weights + (n_tokens == 1 ? PREFETCH_BYTES : 0),
                        GROUP_COLS, n_tokens, type);
        unrolled_for (int r = 0; r < n_tokens; r++) {
            unrolled_for (int v = 0; v < STRIP_VECS; v++)
                group.sums[r][v] += vec_load(sums + r * SUMS_STRIDE + v * LANES);
            store_tile_row(sums + r * SUMS_STRIDE, &group, r);
        }
    }
}

static void gemv_floats(float *sums, const panel_layout *layout, const uint8_t *panel, const void *input,
                        int32_t n_blocks) {
    const input_row row = {input};
    const char *weights = (const char *)panel;
    memset(sums, 0, PANEL_ROWS * sizeof *sums);
    switch (layout->type->type) {
    case TYPE_F16: multiply_groups(sums, weights, &row, 0, n_blocks * GROUP_COLS, 1, TYPE_F16); break;
    case TYPE_BF16: multiply_groups(sums, weights, &row, 0, n_blocks * GROUP_COLS, 1, TYPE_BF16); break;
    default: multiply_groups(sums, weights, &row, 0, n_blocks * GROUP_COLS, 1, TYPE_F32); break;
    }
}

static void expand_floats(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                          int32_t n_blocks) {
    const tensor_type type = layout->type->type;
    for (int32_t i = 0; i < n_blocks * GROUP_WEIGHTS; i += LANES) {
        __builtin_prefetch(blocks + i * layout->type->block_bytes + PREFETCH_BYTES);
        vec_store((float *)expanded + i, load_element(blocks, i, type));
    }
}

static void gemm_floats(float *sums, const panel_layout *layout, const void *expanded,
                        const input_row *inputs, int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    int32_t first_col = first_block * layout->block_cols, n_cols = n_blocks * layout->block_cols, t = 0;
    for (; n_tokens - t >= TILE_ROWS; t += TILE_ROWS)
        multiply_groups(sums + t * SUMS_STRIDE, expanded, inputs + t, first_col, n_cols, TILE_ROWS, TYPE_F32);
    for (; n_tokens - t >= 2; t += 2)
        multiply_groups(sums + t * SUMS_STRIDE, expanded, inputs + t, first_col, n_cols, 2, TYPE_F32);
    if (t < n_tokens)
        multiply_groups(sums + t * SUMS_STRIDE, expanded, inputs + t, first_col, n_cols, 1, TYPE_F32);
}
