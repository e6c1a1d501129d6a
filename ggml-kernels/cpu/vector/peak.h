/* The inner loops of the products with nothing around them: the compute limits that a profile compares with.
 */
#include "cpu/vector/chains.h"
#include "cpu/vector/tile.h"

static int64_t peak_integer(int32_t n_rounds) {
    expanded_group group = {0};
    int8_t activations[TILE_TOKENS][GROUP_COLS] = {0};
    const int8_t *rows[TILE_TOKENS];
    unrolled_for (int t = 0; t < TILE_TOKENS; t++)
        rows[t] = activations[t];
    for (int32_t round = 0; round < n_rounds; round++) {
        disturb(&group);
        disturb(activations);
        chain_tile chains;
        run_chains(&chains, (group_source){true, &group}, rows, 0, 0, 0, TILE_TOKENS, &block_shapes[SUPER_4]);
        uvec results[TILE_TOKENS][STRIP_VECS];
        unrolled_for (int t = 0; t < TILE_TOKENS; t++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                results[t][part] = chains.of[0][t][part];
        disturb(results);
    }
    return (int64_t)n_rounds * TILE_TOKENS * GROUP_COLS * PANEL_ROWS;
}

static int64_t peak_float(int32_t n_rounds) {
    _Alignas(64) float strip[GROUP_COLS * PANEL_ROWS] = {0};
    const float *rows[TILE_ROWS];
    unrolled_for (int r = 0; r < TILE_ROWS; r++)
        rows[r] = strip + r * GROUP_COLS;
    tile sums = {0};
    for (int32_t round = 0; round < n_rounds; round++) {
        disturb(strip);
        accumulate_tile(&sums, rows, 0, strip, strip, GROUP_COLS, TILE_ROWS, FLOAT_32);
    }
    unrolled_for (int r = 0; r < TILE_ROWS; r++)
        store_tile_row(strip + r * PANEL_ROWS, &sums, r);
    disturb(strip);
    return (int64_t)n_rounds * TILE_ROWS * GROUP_COLS * PANEL_ROWS;
}
