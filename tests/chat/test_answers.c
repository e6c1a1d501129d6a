/* Compares with what jinja2 renders, as make_answers.py stored it. */
#include "chat/render.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static json_t *load(const char *name) {
    json_t *answers = json_load_file(fixture_path(name).text, JSON_ALLOW_NUL, NULL);
    assert_non_null(answers);
    return answers;
}

/* The text is NULL if the template failed, and the error says why. */
static rendered_chat render(const char *source, const json_t *request, infer_error *error) {
    char *request_json = json_dumps(request, 0);
    infer_chat chat = chat_of(source, request_json);
    rendered_chat prompt;
    infer_status status = infer_chat_render(&prompt, &test_format, &chat, NULL, error);
    assert_int_equal(status, prompt.text ? INFER_OK : INFER_ERROR_TEMPLATE);
    free(request_json);
    return prompt;
}

static void the_language_matches_jinja2(void **state) {
    (void)state;
    json_t *answers = load("chat/language.json"), *outputs = json_object_get(answers, "outputs"), *output;
    assert_true(json_object_size(outputs) > 0);
    size_t n_wrong = 0;
    const char *source;
    json_object_foreach(outputs, source, output) {
        infer_error error;
        rendered_chat prompt = render(source, json_object_get(answers, "variables"), &error);
        str expected = {json_string_value(output), json_string_length(output)};
        bool matches = prompt.text && expected.data ? str_equal((str){prompt.text, prompt.length}, expected)
                                                    : !prompt.text && !expected.data;
        if (!matches) {
            print_error("%s\n  expected: %s\n  found:    %s\n", source,
                        expected.data ? expected.data : "an error",
                        prompt.text ? prompt.text : error.message);
            n_wrong++;
        }
        infer_chat_release(&prompt, NULL);
    }
    json_decref(answers);
    assert_int_equal(n_wrong, 0);
}

static bool has_fingerprint(const rendered_chat *prompt, const char *expected) {
    if (!prompt->text || !expected)
        return !prompt->text && !expected;
    uint32_t hash = 0x811C9DC5; /* FNV-1a */
    for (size_t i = 0; i < prompt->length; i++)
        hash = (hash ^ (uint8_t)prompt->text[i]) * 0x01000193;
    return hash == strtoul(expected, NULL, 16);
}

static size_t count_wrong_prompts(const char *name, json_t *requests, const json_t *fingerprints) {
    char relative[256];
    snprintf(relative, sizeof relative, "chat-templates/%s", name);
    str_buffer source = read_file(testdata_path(relative).text);
    assert_int_equal(json_array_size(fingerprints), json_object_size(requests));
    size_t index = 0, n_wrong = 0;
    const char *title;
    json_t *request;
    json_object_foreach(requests, title, request) {
        infer_error error;
        rendered_chat prompt = render(source.data, request, &error);
        if (!has_fingerprint(&prompt, json_string_value(json_array_get(fingerprints, index++)))) {
            print_error("%s differs on \"%s\":\n%s\n", name, title,
                        prompt.text ? prompt.text : error.message);
            n_wrong++;
        }
        infer_chat_release(&prompt, NULL);
    }
    infer_str_release(&source);
    return n_wrong;
}

static void real_templates_match_jinja2(void **state) {
    (void)state;
    testdata_path("chat-templates");
    json_t *answers = load("chat/templates.json"), *table = json_object_get(answers, "fingerprints"), *row;
    assert_int_equal(json_object_size(table), 12);
    size_t n_wrong = 0;
    const char *name;
    json_object_foreach(table, name, row) {
        n_wrong += count_wrong_prompts(name, json_object_get(answers, "requests"), row);
    }
    json_decref(answers);
    assert_int_equal(n_wrong, 0);
}

int main(void) {
    setenv("TZ", "UTC0", 1);
    tzset();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_language_matches_jinja2),
        cmocka_unit_test(real_templates_match_jinja2),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
