/* JSON when libc has no memory, which the allocator's sweeps cannot reach. */
#include "support/support.h"

#include <errno.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"

enum {
    BLOCK_OVERHEAD = 24 /* the most that glibc adds to one of 8 bytes or more */
};

static size_t n_left_bytes, n_refusals;

/* The linker gives the library this malloc. Nothing that it takes here is kept. */
void *real_malloc(size_t n_bytes) __asm__("__real_malloc");
void *limited_malloc(size_t n_bytes) __asm__("__wrap_malloc");

void *limited_malloc(size_t n_bytes) {
    return n_bytes <= n_left_bytes ? real_malloc(n_bytes) : NULL;
}

/* At worst, no freed block is of use again. */
static void *allocate_for_jansson(size_t n_bytes) {
    if (n_bytes + BLOCK_OVERHEAD > n_left_bytes) {
        n_refusals++;
        errno = ENOMEM;
        return NULL;
    }
    n_left_bytes -= n_bytes + BLOCK_OVERHEAD;
    return real_malloc(n_bytes);
}

static void jansson_never_meets_a_refusal(void **state) {
    (void)state;
    static const char *const shapes[][5] = {
        {"\"", "a", "\""},   {"{\"", "a", "\":0}"},     {"0.", "1"},
        {"[", "{},", "[]]"}, {"[", "{\"\":{}},", "0]"}, {"{", "\"\":\"\",", "\"\":0}"}};
    for (size_t i = 0; i < COUNT(shapes); i++)
        for (int n_repeats = 1; n_repeats <= 4096; n_repeats *= 8) {
            n_left_bytes = SIZE_MAX;
            str_buffer text = nest(shapes[i], n_repeats);
            json_t *json;
            infer_status status = INFER_ERROR_MEMORY;
            for (size_t limit = 0; status == INFER_ERROR_MEMORY; limit += limit / 64 + 1) {
                n_left_bytes = limit;
                status = infer_json_read(&json, (str){text.data, text.length}, NULL);
            }
            assert_int_equal(status, INFER_OK);
            assert_int_equal(n_refusals, 0);
            json_decref(json);
            infer_str_release(&text);
        }
}

static void *refuse_the_string(size_t n_bytes) {
    errno = ENOMEM;
    return n_bytes == sizeof "\"abc\"" ? NULL : real_malloc(n_bytes);
}

static void a_refusal_that_comes_anyway_is_no_fault_of_the_text(void **state) {
    (void)state;
    n_left_bytes = SIZE_MAX;
    json_set_alloc_funcs(refuse_the_string, free);
    json_t *json;
    assert_int_equal(infer_json_read(&json, str_from("[\"abc\"]"), NULL), INFER_ERROR_MEMORY);
}

int main(void) {
    json_set_alloc_funcs(allocate_for_jansson, free);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(jansson_never_meets_a_refusal),
        cmocka_unit_test(a_refusal_that_comes_anyway_is_no_fault_of_the_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
