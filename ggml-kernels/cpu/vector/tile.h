/* The register tile of all float products: a few rows of floats against a strip of 16 columns. */
#ifndef INFER_CPU_VECTOR_TILE_H
#define INFER_CPU_VECTOR_TILE_H

#include "cpu/vector/registers.h"

typedef struct tile {
    vec sums[TILE_ROWS][STRIP_VECS];
} tile;

/* A strip has the layout of a FLOAT panel, and `id` names its type. PLAIN_8 stands for signed bytes. */
static ALWAYS_INLINE int column_bytes(shape_id id) {
    return block_shapes[id].bits * PANEL_ROWS / 8;
}

static ALWAYS_INLINE vec load_column(const uint8_t *strip, int k, int part, shape_id id) {
    if (id == PLAIN_8)
        return vec_from_ints(vec_load_i8((const int8_t *)strip + k * PANEL_ROWS + part * LANES));
    if (id == FLOAT_B16) {
        const uvec pairs = load_bytes(strip + k / 2 * LINE_BYTES + part * sizeof(uvec));
        return (vec)(k % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    }
    if (id == FLOAT_8) {
        const ivec bytes = vec_load_i8((const int8_t *)strip + k * PANEL_ROWS + part * LANES),
                   bits = bytes & 0x7F;
        return (vec)((ivec)vec_from_e4m3(bits) | (bytes & INT32_MIN) | (bits == 0x7F)); /* that one is NaN */
    }
    const int index = k * PANEL_ROWS + part * LANES;
    return id == FLOAT_16 ? vec_load_f16((const uint16_t *)strip + index)
                          : vec_load((const float *)strip + index);
}

/* One strip, or two that share each load from the rows. Each has a tile of its own. */
typedef struct strip_set {
    const void *first;
    shape_id id;  /* a constant */
    int n_strips; /* likewise */
    intptr_t stride;
} strip_set;

/* Column `k` from `columns` on, which lie in the first strip. */
static ALWAYS_INLINE void accumulate_step(tile *tiles, const float *const *rows, intptr_t offset,
                                          strip_set strips, const uint8_t *columns, int k, int n_rows) {
    vec loaded[TILE_PANELS][STRIP_VECS];
    unrolled_for (int s = 0; s < strips.n_strips; s++)
        unrolled_for (int v = 0; v < STRIP_VECS; v++)
            loaded[s][v] = load_column(columns + s * strips.stride, k, v, strips.id);
    unrolled_for (int r = 0; r < n_rows; r++) {
        vec factor = vec_splat(rows[r][offset + k]);
        unrolled_for (int s = 0; s < strips.n_strips; s++)
            unrolled_for (int v = 0; v < STRIP_VECS; v++)
                tiles[s].sums[r][v] = (vec)pinned((uvec)vec_madd(factor, loaded[s][v], tiles[s].sums[r][v]));
    }
}

/* sums[r][c] += rows[r][offset + k] * strip[k][c], for k from 0 up to `depth`, one after another. Meanwhile
 * it fetches as many bytes from `upcoming` as it reads, at an even pace, since a burst of requests would
 * stall it. `n_rows` is to be a constant, and only F16 may end within a line. */
static ALWAYS_INLINE void accumulate_tiles(tile *tiles, const float *const *rows, intptr_t offset,
                                           strip_set strips, const void *upcoming, intptr_t depth,
                                           int n_rows) {
    const int step_bytes = column_bytes(strips.id), steps_per_line = LINE_BYTES / step_bytes;
    const uint8_t *columns = strips.first;
    intptr_t k = 0;
#pragma GCC unroll 2
    for (; k + steps_per_line <= depth; k += steps_per_line) {
        unrolled_for (int s = 0; s < strips.n_strips; s++)
            __builtin_prefetch((const char *)upcoming + s * strips.stride + k * step_bytes);
        unrolled_for (int i = 0; i < steps_per_line; i++)
            accumulate_step(tiles, rows, offset + k, strips, columns + k * step_bytes, i, n_rows);
    }
    if (k < depth)
        accumulate_step(tiles, rows, offset + k, strips, columns + k * step_bytes, 0, n_rows);
}

static ALWAYS_INLINE void store_tile_row(float *out, const tile *t, int row) {
    unrolled_for (int v = 0; v < STRIP_VECS; v++)
        vec_store(out + v * LANES, t->sums[row][v]);
}

#endif
