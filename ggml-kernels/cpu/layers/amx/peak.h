/* Tile products with nothing around them: the compute limit that a profile compares with. */
#include "cpu/layers/amx/tiles.h"

/* Two tiles of tokens times two of weights, into four of sums. */
static int64_t peak_integer_tiles(int32_t n_rounds) {
    host_registers saved;
    borrow_full_tiles(&saved);
    for (int32_t round = 0; round < n_rounds; round++) {
        _tile_dpbssd(4, 0, 2);
        _tile_dpbssd(5, 0, 3);
        _tile_dpbssd(6, 1, 2);
        _tile_dpbssd(7, 1, 3);
    }
    return_tiles(&saved);
    return (int64_t)n_rounds * 4 * TILE_HEIGHT * PANEL_ROWS * LINE_BYTES;
}
