/* The tiled algebra against plain loops in double precision. */
#include <math.h>
#include <stdlib.h>

#include "quantize/algebra.h"
#include "support/support.h"

enum {
    N = 832,       /* three tiles and a part */
    N_OTHER = 300, /* one and a part */
    N_ROWS = 40,
    STEP = 7 /* between the rows that are checked */
};

static float a[N_ROWS][N], b[N_ROWS][N_OTHER], results[2][N][N], symmetric[N][N];
static const int32_t thread_counts[] = {1, 3};

static void fill(float *values, size_t n, uint32_t seed) {
    for (size_t i = 0; i < n; i++) {
        seed = seed * 1664525u + 1013904223u;
        values[i] = (float)(seed >> 8) * 0x1p-23f - 1;
    }
}

static int start(void **state) {
    (void)state;
    fill((float *)a, sizeof a / sizeof(float), 1);
    fill((float *)b, sizeof b / sizeof(float), 2);
    fill((float *)symmetric, sizeof symmetric / sizeof(float), 3);
    for (int row = 0; row < N; row++) {
        for (int col = 0; col < row; col++)
            symmetric[col][row] = symmetric[row][col];
        symmetric[row][row] = 50; /* the other eigenvalues lie within 2 sqrt(N / 3) of this */
    }
    infer_error error;
    return infer_algebra_start(&error) != INFER_OK;
}

static void check_products(const float *other, int32_t n_cols) {
    for (int i = 0; i < 2; i++) {
        memset(results[i], 0, sizeof results[i]);
        for (int pass = 0; pass < 2; pass++)
            infer_algebra_add_products((float *)results[i], (float *)a, N, other, n_cols, N_ROWS,
                                       thread_counts[i]);
    }
    assert_memory_equal(results[0], results[1], sizeof results[0]);
    for (int row = 0; row < N; row += STEP) {
        for (int col = 0; col < (other == (float *)a ? row + 1 : n_cols); col++) {
            double sum = 0;
            for (int k = 0; k < N_ROWS; k++)
                sum += (double)a[k][row] * other[k * n_cols + col];
            assert_true(fabs(((float *)results[0])[row * n_cols + col] - 2 * sum) < 1e-4);
        }
    }
}

static void test_products_add_up(void **state) {
    (void)state;
    check_products((float *)b, N_OTHER);
    check_products((float *)a, N);
}

static void test_the_factor_gives_the_matrix_back(void **state) {
    (void)state;
    for (int i = 0; i < 2; i++) {
        memcpy(results[i], symmetric, sizeof symmetric);
        assert_true(infer_algebra_cholesky((float *)results[i], N, thread_counts[i]));
    }
    assert_memory_equal(results[0], results[1], sizeof results[0]);
    for (int row = 0; row < N; row += STEP) {
        for (int col = 0; col <= row; col++) {
            double sum = 0;
            for (int k = 0; k <= col; k++)
                sum += (double)results[0][row][k] * results[0][col][k];
            assert_true(fabs(sum - symmetric[row][col]) < 1e-4);
        }
    }
}

static void test_a_matrix_that_is_not_definite_has_no_factor(void **state) {
    (void)state;
    memcpy(results[0], symmetric, sizeof symmetric);
    results[0][N - 1][N - 1] = 0;
    assert_false(infer_algebra_cholesky((float *)results[0], N, 3));
}

static void test_transposing(void **state) {
    (void)state;
    const int n = N - 3;
    float *before = (float *)results[0], *after = (float *)results[1];
    fill(before, (size_t)n * n, 4);
    memcpy(after, before, sizeof results[0]);
    infer_algebra_transpose(after, n, 3);
    for (int i = 0; i < n * n; i++)
        assert_true(after[i] == before[i % n * n + i / n]);
}

int main(void) {
    setenv("OMP_DYNAMIC", "false", 0); /* run every thread asked for */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_products_add_up),
        cmocka_unit_test(test_the_factor_gives_the_matrix_back),
        cmocka_unit_test(test_a_matrix_that_is_not_definite_has_no_factor),
        cmocka_unit_test(test_transposing),
    };
    return cmocka_run_group_tests(tests, start, NULL);
}
