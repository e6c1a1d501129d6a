/* The register tile of all float products: a few rows of floats against a strip of 16 columns. */
#ifndef INFER_CPU_VECTOR_TILE_H
#define INFER_CPU_VECTOR_TILE_H

typedef struct tile {
    vec sums[TILE_ROWS][STRIP_VECS];
} tile;

static ALWAYS_INLINE vec load_element(const void *strip, intptr_t index, tensor_type type) {
    const uint16_t *halves = strip;
    return type == TYPE_F16    ? vec_load_f16(halves + index)
           : type == TYPE_BF16 ? vec_load_bf16(halves + index)
                               : vec_load((const float *)strip + index);
}

static ALWAYS_INLINE void accumulate_step(tile *t, const float *const *rows, intptr_t offset,
                                          const void *strip, intptr_t k, int n_rows, tensor_type type) {
    vec columns[STRIP_VECS];
    unrolled_for (int v = 0; v < STRIP_VECS; v++)
        columns[v] = load_element(strip, k * 16 + v * LANES, type);
    unrolled_for (int r = 0; r < n_rows; r++) {
        vec factor = vec_splat(rows[r][offset + k]);
        unrolled_for (int v = 0; v < STRIP_VECS; v++)
            t->sums[r][v] = vec_madd(factor, columns[v], t->sums[r][v]);
    }
}

/* sums[r][c] += rows[r][offset + k] * strip[k][c], for k from 0 up to `depth`, one after another. Meanwhile
 * it fetches as many bytes from `upcoming` as it reads, at an even pace, since a burst of requests would
 * stall it. `n_rows` and `type` are to be constants. */
static ALWAYS_INLINE void accumulate_tile(tile *t, const float *const *rows, intptr_t offset,
                                          const void *strip, const void *upcoming, intptr_t depth, int n_rows,
                                          tensor_type type) {
    const intptr_t steps_per_line = type == TYPE_F32 ? 1 : 2;
    intptr_t k = 0;
#pragma GCC unroll 2
    for (; k + steps_per_line <= depth; k += steps_per_line) {
        __builtin_prefetch((const char *)upcoming + k * (64 / steps_per_line));
        unrolled_for (intptr_t i = 0; i < steps_per_line; i++)
            accumulate_step(t, rows, offset, strip, k + i, n_rows, type);
    }
    if (k < depth)
        accumulate_step(t, rows, offset, strip, k, n_rows, type);
}

static ALWAYS_INLINE void store_tile_row(float *out, const tile *t, int row) {
    unrolled_for (int v = 0; v < STRIP_VECS; v++)
        vec_store(out + v * LANES, t->sums[row][v]);
}

#endif
