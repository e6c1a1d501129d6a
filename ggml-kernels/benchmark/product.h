/* One OP_LINEAR with random weights, timed through the backend table as a model would run it. */
#ifndef INFER_BENCHMARK_PRODUCT_H
#define INFER_BENCHMARK_PRODUCT_H

#include "cost.h"
#include "cpu/cpu.h"

enum {
    ROTATED_BYTES = 256 << 20
};

typedef struct product_shape {
    const char *name;
    int32_t n_cols;
    int32_t n_rows[MAX_OP_VALUES]; /* of each matrix, then 0 */
    bool is_gated;
    bool is_in_pairs; /* a bitmask type then keeps two weights of each four, and not just any */
} product_shape;

/* Its ops rotate through enough copies of the weights that they always come from main memory. */
typedef struct timed_product {
    const backend *device;
    run_options options;
    op *ops;
    op_weight (*matrices)[MAX_OP_VALUES]; /* by op */
    int32_t n_ops, next_op;
    char *copies;
} timed_product;

/* Ready to run on a fixed number of tokens. It points into itself, so it must not be moved. */
typedef struct bound_product {
    timed_product *product;
    value_buffer values[2 + MAX_OP_VALUES];
    program program;
    op_cost cost;
} bound_product;

typedef struct product_timing {
    op_cost cost;
    double median_seconds, best_seconds;
} product_timing;

void product_create(timed_product *p, const backend *device, run_options options, const type_info *type,
                    const product_shape *shape);
void product_release(timed_product *p);

void product_bind(bound_product *b, timed_product *p, int32_t n_tokens);
void product_unbind(bound_product *b);

/* Returns the time of one op. A GPU runs a chain of them, as in a step, since the launch of a lone one would
 * take longer than its work. */
double product_run(bound_product *b);

/* Runs it for that long, and at least three times. */
product_timing product_time(timed_product *p, int32_t n_tokens, double seconds);

/* Memory of the device, full of random numbers of a float type. */
void *random_array(const backend *device, const type_info *type, size_t n);

/* Packed in memory of the device, and all alike. */
op_weight random_matrices(const backend *device, const type_info *type, int32_t n_cols, int32_t n_rows,
                          int32_t n_matrices);

/* A random permutation, in memory of the device. */
op_weight random_column_map(const backend *device, int32_t n_cols);

/* It ends the program if memory runs out. */
host_memory heap_memory(void);

/* That layer, or the next one down if it fails its check. */
backend *open_cpu(const cpu_layer *layer);

static inline double giga_macs(const op_cost *cost) {
    return 1e-9 * (cost->macs[ARITHMETIC_FLOAT] + cost->macs[ARITHMETIC_INTEGER]);
}

/* Sorts the values. */
double median(double *values, size_t n);

/* Ends the program if there is a fault. */
void require_success(device_fault fault);

#endif
