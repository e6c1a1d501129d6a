/* What progress prints when stderr is not a terminal. */
#include <fcntl.h>
#include <unistd.h>

#include "common/progress.h"
#include "support/support.h"

/* Reports a quarter of the work as done after this many seconds, and again a second later. */
static void assert_prints(const char *expected, progress_bar bar, double seconds) {
    const test_path path = scratch_path("stderr");
    const int saved = dup(STDERR_FILENO), file = open(path.text, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    assert_int_equal(dup2(file, STDERR_FILENO), STDERR_FILENO);
    infer_progress_callback(&bar, 0);
    bar.started_at -= seconds;
    bar.logged_at -= seconds;
    for (int i = 0; i < 2; i++) {
        bar.updated_at -= 1;
        infer_progress_callback(&bar, 0.25f);
    }
    infer_progress_end(&bar);
    dup2(saved, STDERR_FILENO);
    close(saved);
    close(file);

    /* The clock runs on meanwhile, so the seconds are left open. */
    str_buffer printed = read_file(path.text);
    assert_int_equal(printed.length, strlen(expected));
    for (size_t i = 0; i < printed.length; i++)
        assert_true(expected[i] == '?' || expected[i] == printed.data[i]);
    infer_str_release(&printed);
}

static void a_long_phase_logs_the_time_left(void **state) {
    (void)state;
    assert_prints("scoring  25%  5:?? left\n", (progress_bar){"scoring", .logs = true}, 100);
    assert_prints("scoring  25%  1:30:?? left\n", (progress_bar){"scoring", .logs = true}, 1800);
}

static void others_are_silent(void **state) {
    (void)state;
    assert_prints("", (progress_bar){"scoring", .logs = true}, 5);
    assert_prints("", (progress_bar){"scoring"}, 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_phase_logs_the_time_left),
        cmocka_unit_test(others_are_silent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
