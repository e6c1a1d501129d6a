/* Products with an adapter's strips. As in float_matmul.h, each group of 32 columns is summed from zero. */
#include "cpu/vector/tile.h"

enum {
    STRIP_PREFETCH_BYTES = 4096 /* at rank 16, what a tile reads of B: so this fetches the next tile's */
};

static ALWAYS_INLINE void multiply_strips_tile(const strip_product *job, int32_t first, int n_tokens) {
    const float *inputs[MAX_GEMV_TOKENS];
    unrolled_for (int t = 0; t < n_tokens; t++)
        inputs[t] = job->inputs[first + t];
    const uint16_t *weights = job->strips;
    for (intptr_t row = 0; row < (intptr_t)job->n_strips * PANEL_ROWS; row += PANEL_ROWS)
        for (int32_t col = 0, n; col < job->n_cols; col += n, weights += (intptr_t)n * PANEL_ROWS) {
            n = min_i32(GROUP_COLS, job->n_cols - col);
            tile group = {0};
            accumulate_tiles(&group, inputs, col, (strip_set){weights, FLOAT_16, 1},
                             (const char *)weights + STRIP_PREFETCH_BYTES, n, n_tokens);
            unrolled_for (int t = 0; t < n_tokens; t++)
                add_tile_row(job->sums[first + t] + row, &group, t);
        }
}

static void multiply_strips(const strip_product *job) {
    FOR_EACH_THIN_TILE(t, size, job->n_tokens, TILE_ROWS, multiply_strips_tile(job, t, size))
}
