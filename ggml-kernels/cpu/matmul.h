/* The one driver of all products with weights. It owns blocking and edges; kernels see whole panels. */
#ifndef INFER_CPU_MATMUL_H
#define INFER_CPU_MATMUL_H

#include "cpu/worker.h"

enum {
    MAX_TILE_TOKENS = 256, /* their activations, a chunk at a time, and their sums stay in the second cache */
    TOKEN_MULTIPLE = 16    /* fills the tiles of AMX, and those of most other kernels */
};

/* How a matrix is packed. */
typedef enum matrix_order {
    IN_PANELS,
    BY_ROW,
    BY_COLUMN,
    AS_LIST, /* these two in the panels of sparse_panel.h */
    AS_BITMASK
} matrix_order;

static inline matrix_order order_of(const op_weight *matrix, const panel_layout *layout) {
    if (type_is_sparse(matrix->rows.type))
        return matrix->rows.type->sparse.kind == SPARSE_BLOCKS ? AS_LIST : AS_BITMASK;
    if (matrix->skips == SKIPS_NOTHING || !is_skipping_shape(layout->id))
        return IN_PANELS;
    return matrix->skips == SKIPS_ROWS ? BY_ROW : BY_COLUMN;
}

/* A product_step with its kernel. */
typedef struct product {
    const product_step *step;
    const tensor_rows *rows;
    panel_layout layout;
    const matmul_kernel *kernel, *batch_kernel; /* the second may be NULL */
    matrix_order order;                         /* IN_PANELS if it has no packed copy */
    const cpu_kernels *table;
    const struct adapted_op *adapted; /* NULL unless adapters act on its op */
} product;

/* It may take some of the thread's scratch. */
product infer_cpu_product(worker *w, const product_step *step);

static inline size_t prepared_bytes(const matmul_kernel *kernel, int32_t n_cols) {
    return (size_t)divide_up(n_cols, kernel->input_cols) * (size_t)kernel->input_bytes;
}

/* An odd number of cache lines, or the rows of a tile would compete for the same sets. */
static inline size_t input_stride(const matmul_kernel *kernel, int32_t n_cols) {
    return align_up(prepared_bytes(kernel, n_cols), BACKEND_ALIGNMENT) | BACKEND_ALIGNMENT;
}

/* Rows of activations, prepared for each of some products. Those of one shape and map share theirs. */
typedef struct input_set {
    const product *products;
    int32_t n_products;
    input_row *rows[MAX_OP_VALUES];
    char *blocks[MAX_OP_VALUES]; /* NULL for a product that reads an earlier one's */
    float *seen;                 /* the thread's room for a row after its map and rotation */
} input_set;

input_set infer_cpu_take_inputs(worker *w, scratch *memory, const product *products, int32_t n_products,
                                size_t n_rows);
void infer_cpu_prepare_input(const worker *w, const input_set *inputs, int64_t row, const float *x);

/* Prepares every row of a value, normalized first if `norm` has a gain. All threads call it, and it may end
 * the phase. */
input_set infer_cpu_prepare_value(worker *w, const product *products, int32_t n_products, int32_t id,
                                  const norm_step *norm);

/* A thread's room for one tile. */
typedef struct tile_scratch {
    float *sums; /* [tokens][SUMS_STRIDE] */
    void *expanded;
    uint8_t *panel; /* for a weight that is not kept in panels */
    char *gathered; /* a chunk of each input, for a kernel that needs them evenly spaced */
} tile_scratch;

tile_scratch infer_cpu_take_tile(worker *w, const product *products, int32_t n_products);

/* Some consecutive rows of one matrix, times some tokens. */
typedef struct tile_range {
    int32_t matrix;
    int32_t first_row, n_rows; /* from the start of a panel; at most MAX_TILE_PANELS panels */
    const input_row *inputs;
    int32_t n_tokens;           /* at most MAX_TILE_TOKENS */
    const int32_t *listed_rows; /* for infer_cpu_finish_tile alone, these may take the place of first_row */
    int32_t first_token;        /* among the op's rows; only adapters need it */
} tile_range;

/* Leaves the finished outputs, with bias, adapters and activation, in memory->sums. */
void infer_cpu_multiply_tile(const worker *w, const tile_scratch *memory, const product *p,
                             const tile_range *range);

/* Its last part: turns the sums, [n_tokens][SUMS_STRIDE], into outputs. */
void infer_cpu_finish_tile(const worker *w, float *sums, const product *p, const tile_range *range);

/* Rows per tile when `n_panels`, counted once per block of tokens, are to be spread over the threads. */
int32_t infer_cpu_tile_rows(const worker *w, int64_t n_panels);

#endif
