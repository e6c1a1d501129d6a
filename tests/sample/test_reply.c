#include "support/support.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "text/reply.h"

#define BAD UTF8_REPLACEMENT

typedef struct reply_case {
    const char *bytes, *expected;
    bool stops_early;
    const char *stops[3];
} reply_case;

static void append_valid(str_buffer *shown, str text) {
    for (size_t at = 0; at < text.length;) {
        int32_t code_point;
        at += infer_utf8_decode(&code_point, text.data + at, text.length - at);
        assert_true(code_point >= 0);
    }
    assert_true(infer_str_append(shown, text.data, text.length));
}

/* Bit i of `cuts` ends a piece after byte i. */
static void check_split(const reply_case *test, unsigned cuts) {
    size_t length = strlen(test->bytes), n_stops = 0;
    while (test->stops[n_stops])
        n_stops++;
    reply_stream *reply;
    infer_error error;
    assert_ok(infer_reply_create(&reply, test->stops, n_stops, length, NULL, &error), error);
    str_buffer shown = {0};
    str last = str_from("");
    for (size_t start = 0, end = 1; end <= length; end++) {
        if (end < length && !(cuts >> (end - 1) & 1))
            continue;
        append_valid(&shown, last);
        infer_reply_recycle(reply);
        last = infer_reply_push(reply, (str){test->bytes + start, end - start});
        start = end;
    }
    assert_int_equal(infer_reply_stopped(reply), test->stops_early);
    str rest = infer_reply_finish(reply);
    append_valid(&shown, last); /* only now, because finishing must leave it intact */
    append_valid(&shown, rest);
    assert_string_equal(shown.data, test->expected);
    infer_str_release(&shown);
    infer_reply_free(reply);
}

static void test_every_split_gives_the_same_text(void **state) {
    (void)state;
    static const reply_case cases[] = {
        {"aé語🦙", "aé語🦙"},
        {"\xFF\xFF\xFF\xFF", BAD BAD BAD BAD},
        {"\xF0\x9F\xA6z\xE8\xC3\xA9", BAD "z" BAD "é"},
        {"\xC0\xAF\xED\xA0\x80", BAD BAD BAD BAD BAD}, /* an overlong form and a surrogate */
        {"ok\xF0\x9F", "ok" BAD},
        {"one END two", "one ", true, {"END"}},
        {"END", "", true, {"", "END"}},
        {"one EN", "one EN", false, {"END"}},
        {"EN\xE8", "EN" BAD, false, {"END"}},
        {"aaabaabaaac", "aaab", true, {"aabaaac"}},
        {"abababcx", "ab", true, {"ababc"}},
        {"xabcd", "xa", true, {"abcd", "bc"}},
        {"xabcd", "x", true, {"bc", "abc"}},
        {"誤語語。\xFF", "誤語", true, {"語。"}},
        {"\xE8stop", BAD, true, {"stop"}},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        for (unsigned cuts = 0; cuts < 1u << (strlen(cases[i].bytes) - 1); cuts++)
            check_split(&cases[i], cuts);
}

static void test_only_uncertain_text_is_held(void **state) {
    (void)state;
    reply_stream *reply;
    infer_error error;
    assert_ok(infer_reply_create(&reply, (const char *[]){"</s>"}, 1, 8, NULL, &error), error);
    assert_true(str_is(infer_reply_push(reply, str_from("a </")), "a "));
    assert_true(str_is(infer_reply_push(reply, str_from("")), ""));
    assert_true(str_is(infer_reply_push(reply, str_from("b>\xC3")), "</b>"));
    assert_true(str_is(infer_reply_push(reply, str_from("\xA9<<")), "é<"));
    assert_true(str_is(infer_reply_finish(reply), "<"));
    infer_reply_free(reply);
}

static void test_an_invalid_stop_is_refused(void **state) {
    (void)state;
    reply_stream *reply;
    infer_error error;
    assert_int_equal(infer_reply_create(&reply, (const char *[]){"caf\xE9"}, 1, 8, NULL, &error),
                     INFER_ERROR_ARGUMENT);
    assert_null(reply);
    assert_contains(error.message, "\"caf?\" is not valid UTF-8");
}

static infer_status attempt_create(const infer_allocator *allocator, void *stop) {
    reply_stream *reply;
    infer_status status = infer_reply_create(&reply, (const char *[]){"a", stop}, 2, 8, allocator, NULL);
    infer_reply_free(reply);
    return status;
}

static void test_allocation_failures(void **state) {
    (void)state;
    static char long_stop[40000];
    sweep_allocation_failures(attempt_create, memset(long_stop, 'x', sizeof long_stop - 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_split_gives_the_same_text),
        cmocka_unit_test(test_only_uncertain_text_is_held),
        cmocka_unit_test(test_an_invalid_stop_is_refused),
        cmocka_unit_test(test_allocation_failures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
