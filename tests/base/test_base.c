#include "support/support.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"

static void utf8_round_trips_every_code_point(void **state) {
    (void)state;
    for (int32_t code_point = 0; code_point <= 0x10FFFF; code_point++) {
        char bytes[4];
        int32_t decoded;
        size_t n_bytes = infer_utf8_encode(bytes, code_point);
        size_t n_taken = infer_utf8_decode(&decoded, bytes, n_bytes);
        bool is_surrogate = code_point >= 0xD800 && code_point <= 0xDFFF;
        assert_int_equal(decoded, is_surrogate ? UTF8_INVALID : code_point);
        assert_int_equal(n_taken, is_surrogate ? 1 : n_bytes);
    }
}

static void utf8_faults_take_the_maximal_subpart(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int32_t result;
        size_t n_taken;
    } cases[] = {
        {"\xC0\xAF", UTF8_INVALID, 1},         {"\xE0\x80\xBF", UTF8_INVALID, 1},
        {"\xF4\x90\x80\x80", UTF8_INVALID, 1}, {"\xF1\x80\x80z", UTF8_INVALID, 3},
        {"\xE2\x82", UTF8_INCOMPLETE, 2},      {"\xE2\x82\xAC", 0x20AC, 3},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        int32_t result;
        assert_int_equal(infer_utf8_decode(&result, cases[i].text, strlen(cases[i].text)), cases[i].n_taken);
        assert_int_equal(result, cases[i].result);
    }
}

static void messages_are_one_printable_line(void **state) {
    (void)state;
    infer_error error;
    assert_int_equal(FAIL(&error, INFER_ERROR_FORMAT, "%s", "a\nb\x1B[0m\xFF é"), INFER_ERROR_FORMAT);
    infer_error_prefix(&error, "file %d", 2);
    assert_string_equal(error.message, "file 2: a b [0m? é");
}

static infer_status fill_containers(const infer_allocator *allocator, void *user) {
    (void)user;
    arena pool = {.allocator = allocator};
    str_buffer text = {.allocator = allocator};
    bool ok = true;
    for (size_t i = 0; i < 40 && ok; i++) {
        char *bytes = infer_arena_alloc(&pool, i, 400);
        ok = bytes && infer_str_append(&text, "ab", 2);
        if (ok)
            memset(bytes, 1, i * 400);
    }
    if (ok)
        assert_int_equal(strlen(text.data), 80);
    infer_arena_release(&pool);
    infer_str_release(&text);
    return ok ? INFER_OK : INFER_ERROR_MEMORY;
}

static void containers_survive_failed_allocations(void **state) {
    (void)state;
    sweep_allocation_failures(fill_containers, NULL);
    assert_null(infer_alloc(NULL, SIZE_MAX / 2, 4));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(utf8_round_trips_every_code_point),
        cmocka_unit_test(utf8_faults_take_the_maximal_subpart),
        cmocka_unit_test(messages_are_one_printable_line),
        cmocka_unit_test(containers_survive_failed_allocations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
