/* Random weights of any type, kept both as the backend sees them and as plain floats. */
#ifndef INFER_KERNEL_TESTS_WEIGHTS_H
#define INFER_KERNEL_TESTS_WEIGHTS_H

#include "formats/half.h"
#include "rig.h"

typedef struct weight {
    op_weight base;
    float *floats; /* [matrix][row][column], from infer_decode_row */
    /* The same shape: the most that the parts of a weight can add up to. A kernel may multiply the scale and
     * the offset apart, so its rounding errors follow these and not the weights, in which parts may cancel.
     */
    float *reach;
    float *largest_reach; /* by row */
    float *stored; /* `floats`, or if the type is rotated, the weights that it stores. `reach` is of these */
    void *packed;
    struct weight *next;
    bool is_extreme;
} weight;

static inline const weight *weight_of(const op_weight *base) {
    return (const weight *)base;
}

enum {
    N_EXTREME_ROWS = 24 /* that it takes to show every combination */
};

/* Fields left 0 mean one matrix of consecutive rows. */
typedef struct matrix_spec {
    const type_info *type;
    int32_t n_rows, n_cols, n_matrices;
    int32_t run_rows, period_rows;
    /* Each row has only its lowest or highest code, sub-scale and sub-offset, and a scale that is the
     * largest, zero or the smallest. */
    bool is_extreme;
    bool is_table;
    int32_t n_zero_cols; /* at the start of each row, unless it is rotated; whole blocks */
    /* The tiles of a sparse type have masks of all densities, some with more bits than there is room for.
     * With this, all but the second have two bits at most in each four. */
    bool is_in_pairs;
    weight_skips skips;
} matrix_spec;

/* The supported types that $INFER_TEST_TYPE allows, in turn, from and to NULL. */
const type_info *next_type(const type_info *type);

/* Steps through them without end, so that neighbouring products differ. */
static inline const type_info *cycle(const type_info **type) {
    *type = next_type(*type) ? next_type(*type) : next_type(NULL);
    return *type;
}

/* Its data is at an odd address. Weights are about as large as keeps a product near the size of its input. */
const op_weight *add_matrix(rig *r, matrix_spec spec);

/* The dense form of a sparse matrix. */
const op_weight *add_twin(rig *r, const op_weight *sparse);

/* WEIGHT_FLOATS */
const op_weight *add_floats(rig *r, int32_t n_rows, int32_t n_cols, float low, float high);
const op_weight *add_given_floats(rig *r, const float *data, int32_t n_rows, int32_t n_cols);

/* A random column_map. */
const op_weight *add_map(rig *r, int32_t n_cols);

/* An RMS norm, or a layer norm with a bias. */
norm_step add_norm(rig *r, int32_t length, bool is_layer_norm);

/* Returns whether the scenario has any matrix that can go unpacked, which none on a GPU can. */
bool use_packed_matrices(rig *r, bool is_packed);

#endif
