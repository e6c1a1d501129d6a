/* The large dense algebra of calibration, on row-major floats. Work is cut into fixed tiles, and OpenBLAS
 * does each on one thread, so no result depends on the number of threads. */
#ifndef INFER_QUANTIZE_ALGEBRA_H
#define INFER_QUANTIZE_ALGEBRA_H

#include <stdbool.h>
#include <stdint.h>

/* Call it once, before any use of OpenBLAS. */
void infer_algebra_start(void);

/* sums[a_cols][b_cols] += aᵀb, where both have `n_rows`. If b is a, only the lower triangle is kept up. */
void infer_algebra_add_products(float *sums, const float *a, int32_t a_cols, const float *b, int32_t b_cols,
                                int32_t n_rows, int32_t n_threads);

/* Replaces the lower triangle of a symmetric matrix by L, where L Lᵀ is the matrix. False, with the matrix
 * spoilt, unless it is positive definite. */
bool infer_algebra_cholesky(float *matrix, int32_t n, int32_t n_threads);

void infer_algebra_transpose(float *matrix, int32_t n);

#endif
