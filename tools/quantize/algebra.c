#include "quantize/algebra.h"

#include <cblas.h>
#include <dlfcn.h>
#include <lapacke.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/features.h"

enum {
    TILE = 256
};

/* ---- Loading ---- */

/* OpenBLAS starts a pool of threads and picks its kernels as it is loaded, by the environment. So it is
 * loaded only when it is needed, and after that has been set. */
static struct {
    __typeof__(cblas_sgemm) *sgemm;
    __typeof__(cblas_ssyrk) *ssyrk;
    __typeof__(cblas_strsm) *strsm;
    __typeof__(LAPACKE_spotrf) *spotrf;
} blas;

static infer_status load(void *function, const char *file, const char *name, infer_error *error) {
    void *library = dlopen(file, RTLD_NOW | RTLD_GLOBAL), *address = library ? dlsym(library, name) : NULL;
    if (!address)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "calibration needs OpenBLAS and LAPACKE: %s", dlerror());
    memcpy(function, &address, sizeof address);
    return INFER_OK;
}

infer_status infer_algebra_start(infer_error *error) {
    if (blas.spotrf)
        return INFER_OK;
    setenv("OPENBLAS_NUM_THREADS", "1", true);
    /* Left alone, it takes a processor that is newer than itself for one with SSE3. */
    const uint32_t features = infer_cpu_features();
    if (features & CPU_AVX2)
        setenv("OPENBLAS_CORETYPE", features & CPU_AVX512 ? "SkylakeX" : "Haswell", false);
    void (*set_threads)(int); /* its OpenMP build ignores the variable */
    TRY(load((void *)&set_threads, "libopenblas.so.0", "openblas_set_num_threads", error));
    set_threads(1);
    TRY(load((void *)&blas.sgemm, "libopenblas.so.0", "cblas_sgemm", error));
    TRY(load((void *)&blas.ssyrk, "libopenblas.so.0", "cblas_ssyrk", error));
    TRY(load((void *)&blas.strsm, "libopenblas.so.0", "cblas_strsm", error));
    return load((void *)&blas.spotrf, "liblapacke.so.3", "LAPACKE_spotrf", error);
}

/* ---- On the calling thread ---- */

void infer_algebra_multiply(float *out, const float *a, int32_t n_rows, const float *b, int32_t n_cols,
                            int32_t depth, int32_t stride) {
    blas.sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, n_rows, n_cols, depth, 1, a, stride, b, stride, 0,
               out, n_cols);
}

void infer_algebra_divide(float *rows, int32_t n_rows, const float *triangle, int32_t n, bool is_transposed) {
    blas.strsm(CblasRowMajor, CblasRight, CblasLower, is_transposed ? CblasTrans : CblasNoTrans, CblasUnit,
               n_rows, n, 1, triangle, n, rows, n);
}

/* ---- In tiles ---- */

static int32_t tile_size(int32_t first, int32_t n) {
    return n - first < TILE ? n - first : TILE;
}

static float *element(float *matrix, int32_t n_cols, int32_t row, int32_t col) {
    return matrix + (size_t)row * (size_t)n_cols + col;
}

void infer_algebra_add_products(float *sums, const float *a, int32_t a_cols, const float *b, int32_t b_cols,
                                int32_t n_rows, int32_t n_threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(n_threads)
    for (int32_t row = 0; row < a_cols; row += TILE) {
        for (int32_t col = 0; col < b_cols; col += TILE) {
            float *tile = element(sums, b_cols, row, col);
            if (a != b || col < row)
                blas.sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, tile_size(row, a_cols),
                           tile_size(col, b_cols), n_rows, 1, a + row, a_cols, b + col, b_cols, 1, tile,
                           b_cols);
            else if (col == row)
                blas.ssyrk(CblasRowMajor, CblasLower, CblasTrans, tile_size(row, a_cols), n_rows, 1, a + row,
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
            blas.strsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, tile_size(row, n),
                       TILE, 1, element(matrix, n, done, done), n, element(matrix, n, row, done), n);
#pragma omp for collapse(2) schedule(dynamic)
        for (int32_t row = done + TILE; row < n; row += TILE)
            for (int32_t col = done + TILE; col < n; col += TILE)
                if (col <= row)
                    blas.sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, tile_size(row, n), tile_size(col, n),
                               TILE, -1, element(matrix, n, row, done), n, element(matrix, n, col, done), n,
                               1, element(matrix, n, row, col), n);
    }
}

bool infer_algebra_cholesky(float *matrix, int32_t n, int32_t n_threads) {
    for (int32_t first = 0; first < n; first += TILE) {
        /* The lower triangle by rows is the upper one by columns, which spares LAPACKE a copy. */
        if (blas.spotrf(LAPACK_COL_MAJOR, 'U', tile_size(first, n), element(matrix, n, first, first), n))
            return false;
        eliminate_tiles(matrix, n, first, n_threads);
    }
    return true;
}

void infer_algebra_transpose(float *matrix, int32_t n, int32_t n_threads) {
    enum {
        BAND = 16 /* rows; a cache line of each column */
    };
#pragma omp parallel for schedule(dynamic) num_threads(n_threads)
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
