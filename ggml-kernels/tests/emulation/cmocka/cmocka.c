#include "cmocka.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

typedef enum outcome {
    PASSED,
    FAILED,
    SKIPPED
} outcome;

static jmp_buf end_of_test;

void fail_msg(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    longjmp(end_of_test, FAILED);
}

void skip(void) {
    longjmp(end_of_test, SKIPPED);
}

static outcome run_test(const struct CMUnitTest *test, void **state) {
    switch (setjmp(end_of_test)) {
    case FAILED: return FAILED;
    case SKIPPED: return SKIPPED;
    default: break;
    }
    assert_true(!test->setup_func || test->setup_func(state) == 0);
    test->test_func(state);
    return PASSED;
}

int small_cmocka_run(const struct CMUnitTest *tests, size_t n_tests) {
    static const char *const words[] = {[PASSED] = "ok", [FAILED] = "FAILED", [SKIPPED] = "skipped"};
    int n_failed = 0;
    for (const struct CMUnitTest *test = tests; test < tests + n_tests; test++) {
        void *state = test->initial_state;
        outcome result = run_test(test, &state);
        if (test->teardown_func && test->teardown_func(&state) != 0)
            result = FAILED;
        printf("%s: %s\n", test->name, words[result]);
        fflush(stdout);
        n_failed += result == FAILED;
    }
    return n_failed;
}
