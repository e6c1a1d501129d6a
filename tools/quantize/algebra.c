#include "quantize/algebra.h"

#include <cblas.h>
#include <lapacke.h>
#include <stddef.h>

enum {
    TILE = 256
};

static int32_t tile_size(int32_t first, int32_t n) {
    return n - first < TILE ? n - first : TILE;
}

static float *element(float *matrix, int32_t n_cols, int32_t row, int32_t col) {
    return matrix + (size_t)row * (size_t)n_cols + col;
}

void infer_algebra_start(void) {
    openblas_set_num_threads(1);
}

void infer_algebra_add_products(float *sums, const float *a, int32_t a_cols, const float *b, int32_t b_cols,
                                int32_t n_rows, int32_t n_threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(n_threads)
    for (int32_t row = 0; row < a_cols; row += TILE) {
        for (int32_t col = 0; col < b_cols; col += TILE) {
            float *tile = element(sums, b_cols, row, col);
            if (a != b || col < row)
                cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, tile_size(row, a_cols),
                            tile_size(col, b_cols), n_rows, 1, a + row, a_cols, b + col, b_cols, 1, tile,
                            b_cols);
            else if (col == row)
                cblas_ssyrk(CblasRowMajor, CblasLower, CblasTrans, tile_size(row, a_cols), n_rows, 1, a + row,
                            a_cols, 1, tile, b_cols);
        }
    }
}

/* Finishes the column of tiles at `done`, whose top one is factored, and takes it out of the later ones. */
static void eliminate_tiles(float *matrix, int32_t n, int32_t done, int32_t n_threads) {
#pragma omp parallel num_threads(n_threads)
    {
#pragma omp for schedule(dynamic)
        for (int32_t row = done + TILE; row < n; row += TILE)
            cblas_strsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, tile_size(row, n),
                        TILE, 1, element(matrix, n, done, done), n, element(matrix, n, row, done), n);
#pragma omp for collapse(2) schedule(dynamic)
        for (int32_t row = done + TILE; row < n; row += TILE)
            for (int32_t col = done + TILE; col < n; col += TILE)
                if (col <= row)
                    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, tile_size(row, n), tile_size(col, n),
                                TILE, -1, element(matrix, n, row, done), n, element(matrix, n, col, done), n,
                                1, element(matrix, n, row, col), n);
    }
}

bool infer_algebra_cholesky(float *matrix, int32_t n, int32_t n_threads) {
    for (int32_t first = 0; first < n; first += TILE) {
        /* The lower triangle by rows is the upper one by columns, which spares LAPACKE a copy. */
        if (LAPACKE_spotrf(LAPACK_COL_MAJOR, 'U', tile_size(first, n), element(matrix, n, first, first), n))
            return false;
        eliminate_tiles(matrix, n, first, n_threads);
    }
    return true;
}

void infer_algebra_transpose(float *matrix, int32_t n) {
    enum {
        BAND = 16 /* rows; a cache line of each column */
    };
    for (int32_t first = 0; first < n; first += BAND) {
        for (int32_t col = first; col < n; col++) {
            for (int32_t row = first; row < first + BAND && row < col; row++) {
                float above = *element(matrix, n, row, col);
                *element(matrix, n, row, col) = *element(matrix, n, col, row);
                *element(matrix, n, col, row) = above;
            }
        }
    }
}
