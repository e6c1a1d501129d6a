/* What adapters add to an op. Each row's input is first reduced by A, while the op prepares it. Each tile of
 * outputs then expands those few values by its own rows of B. Rows with the same adapters go in bundles,
 * which read the weights once. */
#ifndef INFER_CPU_ADAPTERS_H
#define INFER_CPU_ADAPTERS_H

#include "cpu/matmul.h"

typedef struct adapted_row {
    const struct adapter_mix *mix;
    int32_t row;
    int32_t n_bundled; /* in a bundle's first row, how many it has */
} adapted_row;

typedef struct adapted_op {
    const op *node;
    const product *products;
    adapted_row *rows; /* bundle by bundle; the thread's own */
    int32_t n_rows;
    int32_t rank;   /* total_rank */
    float *reduced; /* [products][the op's rows][rank], with the scales applied */
} adapted_op;

/* Reduces this thread's share of the inputs, and links the products to `out`. Returns whether any row has
 * adapters: the phase must then end before a tile is finished. */
bool infer_cpu_reduce_inputs(adapted_op *out, worker *w, const op *node, product *products);

/* Adds to the sums of a tile, [n_tokens][SUMS_STRIDE], for a product that was linked. */
void infer_cpu_adapt_tile(const worker *w, float *sums, const product *p, const tile_range *range);

/* Adds to one row of an OP_EMBED. */
void infer_cpu_adapt_embedding(const worker *w, const op *node, int32_t row);

#endif
