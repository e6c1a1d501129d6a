/* What every cmocka suite needs: cmocka itself, test files, and an allocator that fails on demand. */
#ifndef INFER_TESTS_SUPPORT_H
#define INFER_TESTS_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/str.h"
#include "infer.h"

/* Fails the test, with the error's message, unless `call` returns INFER_OK. */
#define assert_ok(call, error)                                                                               \
    do {                                                                                                     \
        if ((call) != INFER_OK)                                                                              \
            fail_msg("%s", (error).message);                                                                 \
    } while (0)

void assert_contains(const char *text, const char *part);

typedef struct test_path {
    char text[1024];
} test_path;

/* A file of the repository, relative to tests/. */
test_path fixture_path(const char *relative);

/* A file of the public test data: $INFER_TESTDATA, else ../shared/testdata beside the repository. Skips the
 * test if the file is absent. */
test_path testdata_path(const char *relative);

/* A name in a folder that is removed when the program exits. */
test_path scratch_path(const char *name);

/* The whole file, followed by a NUL. Release it with infer_str_release. */
str_buffer read_file(const char *path);
void write_file(const char *path, const void *bytes, size_t n_bytes);

/* An infer_write_fn that appends to a str_buffer, and an infer_read_fn that uses up a str. */
int append_bytes(void *buffer, const void *bytes, size_t n_bytes);
size_t take_bytes(void *user, void *bytes, size_t n_bytes);

/* Joins five parts, of which the second and the fourth are repeated. Release it with infer_str_release. */
str_buffer nest(const char *const parts[5], int depth);

/* Waits for a new thread with the least stack that the library asks for. cmocka's checks fail badly there. */
void run_on_small_stack(void *(*work)(void *), void *user);

/* Counts allocations, and fails the one numbered `fail_at` (from 1), or with `keep_failing` all from it on.
 */
typedef struct counting_allocator {
    infer_allocator hook;
    size_t n_calls, n_live, fail_at;
    bool keep_failing;
} counting_allocator;

void counting_allocator_init(counting_allocator *allocator);

/* Runs `attempt` with each of its allocations failing in turn, once and for good. Every run must end in
 * INFER_OK or INFER_ERROR_MEMORY and leak nothing. */
void sweep_allocation_failures(infer_status (*attempt)(const infer_allocator *allocator, void *user),
                               void *user);

#endif
