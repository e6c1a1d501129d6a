#include "chat/render.h"

#include "base/memory.h"

const chat_format test_format = {.bos_text = {"<s>", 3}, .eos_text = {"</s>", 4}};

infer_chat chat_of(const char *source, const char *request_json) {
    return (infer_chat){.size = sizeof(infer_chat),
                        .request_json = request_json,
                        .request_json_length = request_json ? strlen(request_json) : 0,
                        .template_source = source,
                        .template_source_length = source ? strlen(source) : 0,
                        .unix_time = TEST_TIME};
}

void assert_renders(const chat_format *format, infer_chat chat, const char *expected) {
    rendered_chat prompt;
    infer_error error;
    assert_ok(infer_chat_render(&prompt, format, &chat, NULL, &error), error);
    assert_string_equal(prompt.text, expected);
    assert_int_equal(prompt.length, strlen(expected));
    infer_chat_release(&prompt, NULL);
}

void assert_fails(infer_chat chat, infer_status status, const char *part_of_message) {
    rendered_chat prompt;
    infer_error error = {0};
    infer_status found = infer_chat_render(&prompt, &test_format, &chat, NULL, &error);
    assert_contains(error.message, part_of_message);
    assert_int_equal(found, status);
    assert_int_equal(error.status, status);
    assert_null(prompt.text);
    assert_null(prompt.from_template);
}
