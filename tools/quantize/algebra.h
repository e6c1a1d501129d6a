/* The large dense algebra of calibration, on row-major floats. Work is cut into fixed tiles, and OpenBLAS
 * does each on one thread, so no result depends on the number of threads. */
#ifndef INFER_QUANTIZE_ALGEBRA_H
#define INFER_QUANTIZE_ALGEBRA_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* Loads the libraries, unless that is done. Call it from one thread, before any other function here. It may
 * lower OpenMP's default number of threads to 1. */
infer_status infer_algebra_start(infer_error *error);

/* out[n_rows][n_cols] = a bᵀ over the first `depth` columns of both, whose rows are `stride` apart. */
void infer_algebra_multiply(float *out, const float *a, int32_t n_rows, const float *b, int32_t n_cols,
                            int32_t depth, int32_t stride);

/* Multiplies rows[n_rows][n] by the inverse of a lower triangle with a diagonal of 1, or of its transpose. */
void infer_algebra_divide(float *rows, int32_t n_rows, const float *triangle, int32_t n, bool is_transposed);

/* sums[a_cols][b_cols] += aᵀb, where both have `n_rows`. If b is a, only the lower triangle is kept up. */
void infer_algebra_add_products(float *sums, const float *a, int32_t a_cols, const float *b, int32_t b_cols,
                                int32_t n_rows, int32_t n_threads);

/* Replaces the lower triangle of a symmetric matrix by L, where L Lᵀ is the matrix. False, with the matrix
 * spoilt, unless it is positive definite. */
bool infer_algebra_cholesky(float *matrix, int32_t n, int32_t n_threads);

void infer_algebra_transpose(float *matrix, int32_t n, int32_t n_threads);

#endif
