/* Encodes one block so that each weight makes up for the errors of those rounded before it.
 *
 * Weights are taken in an order that keeps each block and each sub-block together, and every array here is in
 * that order. With the errors e = weight - stored, a row's loss is
 *
 *     the sum over j of  costs[j] * (e[j] + the sum over i < j of pulls[j][i] * e[i])²
 *
 * so weight j aims at its own value plus that inner sum. */
#ifndef INFER_QUANTIZE_FEEDBACK_H
#define INFER_QUANTIZE_FEEDBACK_H

#include "formats/fit.h"

/* One block's part of the order and of the loss. */
typedef struct block_loss {
    const int32_t *columns; /* of the row */
    const float *costs;
    const float *pulls; /* a lower triangle, with a diagonal of 1 */
    size_t stride;      /* of its rows */
} block_loss;

/* `values` holds the weights, and receives their errors. `carried` is what earlier blocks add to the aims.
 * `is_pruned` is NULL, or tells by the row's own columns which weights must become 0; the type then has no
 * offset. For a float type, the block is SPARSE_GROUP_COLS weights, and `e` is unused. */
void infer_feedback_encode(uint8_t *out, float *values, const float *carried, const bool *is_pruned,
                           const type_info *type, const encoder *e, const block_loss *loss);

#endif
