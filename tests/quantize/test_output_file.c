/* Files that appear whole or not at all. */
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "common/output_file.h"
#include "common/process.h"
#include "support/support.h"

static output_file *start(const char *name, const char *text) {
    output_file *file;
    infer_error error;
    assert_ok(infer_output_open(&file, scratch_path(name).text, &error), error);
    assert_ok(infer_output_write(file, text, strlen(text), &error), error);
    return file;
}

static void finish(output_file *file) {
    infer_error error;
    assert_ok(infer_output_commit(file, &error), error);
    infer_output_close(file);
}

static void assert_holds(const char *name, const char *text) {
    str_buffer contents = read_file(scratch_path(name).text);
    assert_string_equal(contents.data, text);
    infer_str_release(&contents);
}

static size_t count_files(const char *pattern) {
    glob_t found = {0};
    glob(scratch_path(pattern).text, 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void replaces_only_on_commit(void **state) {
    (void)state;
    finish(start("a", "old"));
    assert_int_equal(chmod(scratch_path("a").text, 0640), 0);
    output_file *abandoned = start("a", "abandoned"), *kept = start("a", "new");
    infer_output_close(abandoned);
    assert_holds("a", "old");
    finish(kept);
    assert_holds("a", "new");
    assert_int_equal(count_files("a*"), 1);
    struct stat status;
    assert_int_equal(stat(scratch_path("a").text, &status), 0);
    assert_int_equal(status.st_mode & 0777, 0640);
}

static void follows_links_and_takes_the_longest_name(void **state) {
    (void)state;
    assert_int_equal(symlink("target", scratch_path("link").text), 0);
    finish(start("link", "text"));
    assert_holds("target", "text");
    assert_true(infer_same_file(scratch_path("link").text, scratch_path("target").text));
    char name[256] = "";
    memset(name, 'n', sizeof name - 1);
    finish(start(name, "long"));
    assert_holds(name, "long");
}

static void a_failed_write_cannot_be_committed(void **state) {
    (void)state;
    static const char large[1 << 17];
    struct rlimit old;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &old), 0);
    output_file *file = start("limited", "");
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, old.rlim_max});
    infer_status status = infer_output_write(file, large, sizeof large, NULL);
    setrlimit(RLIMIT_FSIZE, &old);
    assert_int_equal(status, INFER_ERROR_IO);
    assert_int_equal(infer_output_commit(file, NULL), INFER_ERROR_IO);
    infer_output_close(file);
    assert_int_equal(count_files("limited*"), 0);
}

static void signals_remove_every_temporary(void **state) {
    (void)state;
    const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    finish(start("kept", "old"));
    for (size_t i = 0; i < COUNT(signals); i++) {
        pid_t child = fork();
        if (child == 0) {
            signal(signals[i], SIG_DFL);
            start("kept", "new");
            start("kept too", "new");
            raise(signals[i]);
            _exit(0);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_true(WIFSIGNALED(status) && WTERMSIG(status) == signals[i]);
        assert_int_equal(count_files("kept*"), 1);
        assert_holds("kept", "old");
    }
}

static void leaves_the_programs_signal_handling_as_it_was(void **state) {
    (void)state;
    signal(SIGHUP, SIG_IGN); /* as under nohup */
    signal(SIGTERM, SIG_DFL);
    output_file *file = start("nohup", "text");
    raise(SIGHUP);
    finish(file);
    assert_true(signal(SIGHUP, SIG_DFL) == SIG_IGN);
    assert_true(signal(SIGTERM, SIG_DFL) == SIG_DFL);
}

static void only_orphans_are_removed(void **state) {
    (void)state;
    const char *const others[] = {"b.1-0.partial.txt", "b.partial", "b.x-0.partial", "bb.1-0.partial"};
    for (size_t i = 0; i < COUNT(others); i++)
        finish(start(others[i], "the user's"));
    output_file *busy = start("b", "busy");
    finish(start("b.1-0.partial", "as a killed process leaves it"));
    finish(start("b", "first"));
    finish(busy);
    assert_holds("b", "busy");
    for (size_t i = 0; i < COUNT(others); i++)
        assert_holds(others[i], "the user's");
    assert_int_equal(count_files("b*"), COUNT(others) + 1);
}

int main(void) {
    infer_process_start();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(replaces_only_on_commit),
        cmocka_unit_test(follows_links_and_takes_the_longest_name),
        cmocka_unit_test(a_failed_write_cannot_be_committed),
        cmocka_unit_test(signals_remove_every_temporary),
        cmocka_unit_test(only_orphans_are_removed),
        cmocka_unit_test(leaves_the_programs_signal_handling_as_it_was),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
