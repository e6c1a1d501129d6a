/* The little of cmocka's interface that the kernels' suites use, for a cross build, which has no cmocka. */
#ifndef INFER_SMALL_CMOCKA_H
#define INFER_SMALL_CMOCKA_H

#include <stdint.h>
#include <string.h>

struct CMUnitTest {
    const char *name;
    void (*test_func)(void **state);
    int (*setup_func)(void **state), (*teardown_func)(void **state);
    void *initial_state;
};

/* Returns how many failed. */
int small_cmocka_run(const struct CMUnitTest *tests, size_t n_tests);
__attribute__((format(printf, 1, 2))) _Noreturn void fail_msg(const char *format, ...);
_Noreturn void skip(void);

#define cmocka_unit_test(function)                                                                           \
    { #function, function }
#define cmocka_unit_test_setup_teardown(function, setup, teardown)                                           \
    { #function, function, setup, teardown }
#define cmocka_run_group_tests(tests, no_setup, no_teardown)                                                 \
    small_cmocka_run(tests, sizeof(tests) / sizeof *(tests))
#define cmocka_run_group_tests_name(name, ...) cmocka_run_group_tests(__VA_ARGS__)

#define assert_true(condition)        ((condition) ? (void)0 : fail_msg("%s:%d: %s", __FILE__, __LINE__, #condition))
#define assert_false(condition)       assert_true(!(condition))
#define assert_null(pointer)          assert_true((pointer) == NULL)
#define assert_non_null(pointer)      assert_true((pointer) != NULL)
#define assert_ptr_equal(a, b)        assert_true((const void *)(a) == (const void *)(b))
#define assert_int_equal(a, b)        assert_true((uintmax_t)(a) == (uintmax_t)(b))
#define assert_in_range(x, low, high) assert_true((uintmax_t)(x) - (low) <= (uintmax_t)(high) - (low))
#define assert_string_equal(a, b)     assert_true(strcmp(a, b) == 0)
#define assert_memory_equal(a, b, n)  assert_true(memcmp(a, b, n) == 0)

#endif
