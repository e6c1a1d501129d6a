/* The inner loops of the products with nothing around them: the compute limits that a profile compares with.
 */
#include "cpu/vector/chains.h"
#include "cpu/vector/tile.h"

static int64_t peak_integer(int32_t n_rounds) {
    const block_shape *shape = &block_shapes[SUPER_4];
    const int n_tokens = tile_tokens(CHAIN_PANELS, shape);
    expanded_group groups[1 + (CHAIN_PANELS - 1) * (MAX_EXPANDED_BYTES / sizeof(expanded_group))] = {0};
    int8_t activations[TILE_TOKENS][GROUP_COLS] = {0};
    const int8_t *rows[TILE_TOKENS];
    unrolled_for (int t = 0; t < n_tokens; t++)
        rows[t] = activations[t];
    for (int32_t round = 0; round < n_rounds; round++) {
        disturb(groups);
        disturb(activations);
        chain_tile chains[CHAIN_PANELS];
        run_chains(chains, expanded_source(groups, CHAIN_PANELS), rows, 0, 0, 0, n_tokens, shape);
        uvec results[CHAIN_PANELS * TILE_TOKENS][STRIP_VECS];
        unrolled_for (int i = 0; i < CHAIN_PANELS * n_tokens; i++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                results[i][part] = chains[i / n_tokens].of[0][i % n_tokens][part];
        disturb(results);
    }
    return (int64_t)n_rounds * CHAIN_PANELS * n_tokens * GROUP_COLS * PANEL_ROWS;
}

static int64_t peak_float(int32_t n_rounds) {
    _Alignas(64) float strip[TILE_PANELS * GROUP_COLS * PANEL_ROWS] = {0};
    const float *rows[TILE_ROWS];
    unrolled_for (int r = 0; r < TILE_ROWS; r++)
        rows[r] = strip + r * GROUP_COLS;
    tile sums[TILE_PANELS] = {0};
    for (int32_t round = 0; round < n_rounds; round++) {
        disturb(strip);
        accumulate_tiles(sums, rows, 0, (strip_set){strip, FLOAT_32, TILE_PANELS, sizeof strip / TILE_PANELS},
                         strip, GROUP_COLS, PAIRED_ROWS);
    }
    unrolled_for (int i = 0; i < TILE_PANELS * PAIRED_ROWS; i++)
        store_tile_row(strip + i * PANEL_ROWS, sums + i / PAIRED_ROWS, i % PAIRED_ROWS);
    disturb(strip);
    return (int64_t)n_rounds * TILE_PANELS * PAIRED_ROWS * GROUP_COLS * PANEL_ROWS;
}
