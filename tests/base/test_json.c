/* JSON when libc has no memory, which the allocator's sweeps cannot reach. */
#include "support/support.h"

#include <errno.h>
#include <stdio.h>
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

/* The least limit, to within 2%, under which the text is not refused for lack of memory. */
static size_t find_least_limit(str_buffer text, infer_status expected) {
    for (size_t limit = 0;; limit += limit / 64 + 1) {
        json_t *json;
        n_left_bytes = limit;
        const infer_status status = infer_json_read(&json, (str){text.data, text.length}, NULL);
        json_decref(json);
        assert_int_equal(n_refusals, 0);
        if (status == expected)
            return limit;
        assert_int_equal(status, INFER_ERROR_MEMORY);
    }
}

/* Tables have just doubled at one more than a power of 2. */
static void try_sizes(const char *const shape[5], infer_status expected) {
    for (int n_repeats = 1; n_repeats <= 4096; n_repeats *= 8) {
        n_left_bytes = SIZE_MAX;
        str_buffer text = nest(shape, n_repeats);
        find_least_limit(text, expected);
        infer_str_release(&text);
    }
}

static void jansson_never_meets_a_refusal(void **state) {
    (void)state;
    static const char *const shapes[][5] = {{"\"", "a", "\""},           {"\"", "\\n", "\""},
                                            {"{\"", "a", "\":0}"},       {"0.", "1"},
                                            {"[", "{},", "[]]"},         {"[", "[\"\"],", "0]"},
                                            {"[", "\"\",", "\"\"]"},     {"[", "{\"\":{}},", "0]"},
                                            {"[", "{\"\":\"\"},", "0]"}, {"{", "\"\":\"\",", "\"\":0}"}};
    static const char *const faulty[][5] = {
        {"1\"", ",", "\""}, {"[\"", "a"}, {"[", "a"}, {"{\"", "a", "\"\"", "a", "\""}};
    for (size_t i = 0; i < COUNT(shapes); i++)
        try_sizes(shapes[i], INFER_OK);
    for (size_t i = 0; i < COUNT(faulty); i++)
        try_sizes(faulty[i], INFER_ERROR_ARGUMENT);
}

/* Indented as transformers does it. Its ids are strings, which cost more than numbers. */
static str_buffer write_tokenizer(int n_tokens, int n_merges) {
    n_left_bytes = SIZE_MAX;
    str_buffer text = {0};
    for (int i = 0; i < n_tokens + n_merges; i++) {
        char item[96];
        const char *before = i == 0 ? "{\"vocab\": {" : i == n_tokens ? "}, \"merges\": [" : ",";
        const int length =
            i < n_tokens ? snprintf(item, sizeof item, "%s\n      \"word%d\": \"\"", before, i)
                         : snprintf(item, sizeof item,
                                    "%s\n      [\n        \"word\",\n        \"%d\"\n      ]", before, i);
        assert_true(infer_str_append(&text, item, (size_t)length));
    }
    assert_true(infer_str_append(&text, n_merges ? "]}" : "}}", 2));
    return text;
}

static void a_tokenizer_needs_little_more_room_than_it_takes(void **state) {
    (void)state;
    for (int n_merges = 0; n_merges <= 2000; n_merges += 2000) {
        str_buffer text = write_tokenizer(1025, n_merges);
        const size_t limit = find_least_limit(text, INFER_OK);
        assert_true(n_left_bytes < limit / 3);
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
        cmocka_unit_test(a_tokenizer_needs_little_more_room_than_it_takes),
        cmocka_unit_test(a_refusal_that_comes_anyway_is_no_fault_of_the_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
