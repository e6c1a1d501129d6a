/* The ops in plain double precision. Each result carries a bound on the error of a float kernel, which
 * follows from the inputs by the usual first-order analysis. Arrays are scenario memory. */
#ifndef INFER_KERNEL_TESTS_REFERENCE_H
#define INFER_KERNEL_TESTS_REFERENCE_H

#include "weights.h"

#define ROUNDOFF      0x1p-24 /* the relative error of one float operation */
#define F16_ROUNDOFF  0x1p-11
#define F16_UNDERFLOW 0x1p-25 /* half a step of the subnormals */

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

/* The error of a sum of `n` products on tensor cores, in roundoffs of the sum of their sizes. Eight or more
 * products and the sum so far are cut off below 25 bits of the largest, and then their sum below 24. */
static inline double tensor_roundings(int32_t n) {
    return (9 + 2) * ceil(n / 8.0);
}

enum {
    N_ACTIVATIONS = ACTIVATION_CLAMPED_PLUS_ONE + 1
};

estimate inverse_root(estimate x);
estimate activated(estimate x, activation function);

/* A value's floats, [max_rows][width], as they are now. */
estimate *read_value(rig *r, int32_t id);

/* In place. They do nothing without a gain, or without pairs. */
void normalize(estimate *x, const norm_step *norm, int32_t width);
void rotate(estimate *x, const rope_step *rope, const float *angles, int32_t width);

typedef enum input_kind {
    INPUT_ANY,
    INPUT_LOSSLESS /* rounding it to bytes, F16 or BF16 changes nothing, so the bound does not allow for that
                    */
} input_kind;

void multiply(estimate *out, const rig *r, const product_step *step, int32_t matrix, const estimate *x,
              input_kind kind);

enum {
    TOKEN_PERIOD = 7
};

/* Makes a value's rows repeat with that period, so that check_linear need only multiply the first few. */
void repeat_rows(const rig *r, int32_t id);

/* Runs an OP_LINEAR on all rows and checks its outputs. */
void check_linear(rig *r, const op *node, input_kind kind);

#endif
