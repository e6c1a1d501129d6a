/* Choosing a column map, and applying it to weights. */
#include <float.h>
#include <string.h>

#include "common/convert/outliers.h"
#include "support/support.h"

enum {
    N_COLS = 5
};

typedef float five_map[COLUMN_MAP_ROWS * N_COLS];

static void assert_map(const float *squares, size_t n_matrices, const five_map expected) {
    infer_error error;
    five_map found;
    assert_ok(infer_outliers_choose_map(found, squares, N_COLS, n_matrices, &error), error);
    assert_memory_equal(found, expected, sizeof found);
}

static void large_inputs_come_first_and_shrink_by_their_root(void **state) {
    (void)state;
    const five_map expected = {3, 1, 0, 4, 2, 0.25f, 0.5f, 1, 1, 2};
    assert_map((const float[]){16, 256, 1, 4096, 16}, 1, expected);
    assert_map((const float[]){0x1p-140f, 0x1p-136f, 0x1p-144f, 0x1p-132f, 0x1p-140f}, 1, expected);
}

static void factors_are_bounded(void **state) {
    (void)state;
    assert_map((const float[]){FLT_TRUE_MIN, 1, FLT_MAX, 1, FLT_MAX}, 1,
               (five_map){2, 4, 1, 3, 0, 0x1p-5f, 0x1p-5f, 1, 1, 2});
}

static void dead_columns_come_last(void **state) {
    (void)state;
    assert_map((const float[]){0, 0, 0, 7, 0}, 1, (five_map){3, 0, 1, 2, 4, 1, 2, 2, 2, 2});
}

static void without_information_nothing_moves(void **state) {
    (void)state;
    const five_map identity = {0, 1, 2, 3, 4, 1, 1, 1, 1, 1};
    assert_map((const float[]){0, 0, 0, 0, 0}, 1, identity);
    assert_map((const float[]){3, 3, 3, 3, 3}, 1, identity);
}

static void experts_that_fired_count_alike(void **state) {
    (void)state;
    const float squares[][N_COLS] = {
        {1, 31, 1, 1, 1}, {0, 0, 0, 0, 0}, {1024, 1024, 1024, 1024, 31 * 1024}, {1, 1, 1, 1, 1}};
    assert_map((const float *)squares, 4, (five_map){1, 4, 0, 2, 3, 0.5f, 0.5f, 1, 1, 1});
}

static void mapped_rows_give_the_same_products(void **state) {
    (void)state;
    const five_map map = {3, 1, 0, 4, 2, 0.25f, -0.5f, 1, 4, 2};
    const float weights[2][N_COLS] = {{1, 2, 3, 4, 5}, {-6, 7, 8, 0, 9}};
    const float x[N_COLS] = {1, 10, 100, 1000, 10000}, products[2] = {54321, 90864};
    float rows[2][N_COLS];
    infer_error error;
    memcpy(rows, weights, sizeof rows);
    assert_ok(infer_outliers_map_rows((float *)rows, 2, N_COLS, map, &error), error);
    for (int row = 0; row < 2; row++) {
        float sum = 0;
        for (int c = 0; c < N_COLS; c++)
            sum += rows[row][c] * x[(int)map[c]] * map[N_COLS + c];
        assert_true(sum == products[row]);
    }
    assert_ok(infer_outliers_unmap_rows((float *)rows, 2, N_COLS, map, &error), error);
    assert_memory_equal(rows, weights, sizeof rows);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(large_inputs_come_first_and_shrink_by_their_root),
        cmocka_unit_test(factors_are_bounded),
        cmocka_unit_test(dead_columns_come_last),
        cmocka_unit_test(without_information_nothing_moves),
        cmocka_unit_test(experts_that_fired_count_alike),
        cmocka_unit_test(mapped_rows_give_the_same_products),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
