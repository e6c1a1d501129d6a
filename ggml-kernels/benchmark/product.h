/* One OP_LINEAR with random weights, timed through the backend table as a model would run it. */
#ifndef INFER_BENCHMARK_PRODUCT_H
#define INFER_BENCHMARK_PRODUCT_H

#include "cost.h"

typedef struct product_shape {
    const char *name;
    int32_t n_cols;
    int32_t n_rows[MAX_OP_VALUES]; /* of each matrix, then 0 */
    bool is_gated;
} product_shape;

/* Runs rotate through enough copies of the weights that they always come from main memory. */
typedef struct timed_product {
    const backend *device;
    run_options options;
    op node;
    op_weight matrices[MAX_OP_VALUES];
    size_t offsets[MAX_OP_VALUES]; /* of each matrix in a copy */
    char *copies;
    size_t copy_bytes, n_copies, next_copy;
} timed_product;

typedef struct product_timing {
    op_cost cost;
    double median_seconds, best_seconds;
} product_timing;

void product_create(timed_product *p, const backend *device, run_options options, const type_info *type,
                    const product_shape *shape);
void product_release(timed_product *p);

/* Runs it for that long, and at least three times. */
product_timing product_time(timed_product *p, int32_t n_tokens, double seconds);

#endif
