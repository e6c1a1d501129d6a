/* The ops in plain double precision. Each result carries a bound on the error of a float kernel, which
 * follows from the inputs by the usual first-order analysis. Arrays are scenario memory. */
#ifndef INFER_KERNEL_TESTS_REFERENCE_H
#define INFER_KERNEL_TESTS_REFERENCE_H

#include "weights.h"

#define ROUNDOFF 0x1p-24 /* the relative error of one float operation */

/* A kernel's result must lie within `error` of `value`. */
typedef struct estimate {
    double value, error;
} estimate;

static inline estimate exactly(double value) {
    return (estimate){value, 0};
}

/* After `n` more float operations. */
static inline estimate rounded(estimate x, double n) {
    return (estimate){x.value, x.error + n * ROUNDOFF * (fabs(x.value) + x.error)};
}

static inline estimate plus(estimate a, estimate b) {
    return rounded((estimate){a.value + b.value, a.error + b.error}, 1);
}

static inline estimate minus(estimate a, estimate b) {
    return plus(a, (estimate){-b.value, b.error});
}

static inline estimate times(estimate a, estimate b) {
    double error = fabs(a.value) * b.error + a.error * (fabs(b.value) + b.error);
    return rounded((estimate){a.value * b.value, error}, 1);
}

/* The sum of a[i] * b[i * b_stride], in any order. */
estimate dot(const estimate *a, const estimate *b, int32_t b_stride, int32_t n);

estimate inverse_root(estimate x);
estimate activated(estimate x, activation function);

/* A value's floats, [max_rows][width], as they are now. */
estimate *read_value(rig *r, int32_t id);

/* In place. They do nothing without a gain, or without pairs. */
void normalize(estimate *x, const norm_step *norm, int32_t width);
void rotate(estimate *x, const rope_step *rope, const float *angles, int32_t width);

typedef enum input_kind {
    INPUT_ANY,
    INPUT_LOSSLESS /* rounding it to bytes or BF16 changes nothing, so the bound does not allow for that */
} input_kind;

void multiply(estimate *out, const rig *r, const product_step *step, int32_t matrix, const estimate *x,
              input_kind kind);

void expect_row(const rig *r, int32_t id, int32_t row, const estimate *expected);

/* Runs an OP_LINEAR on all rows and checks its outputs. */
void check_linear(rig *r, const op *node, input_kind kind);

#endif
