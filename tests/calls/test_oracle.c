/* Compares with what real templates write under transformers, as make_replies.py stored it. */
#include "calls/replies.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static json_t *answers;

static const char *text_at(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static infer_prompt *prompt_for(const infer_model *model, const char *source, json_t *request) {
    json_object_set(request, "tools", json_object_get(answers, "tools"));
    infer_prompt *prompt;
    infer_error error;
    assert_ok(try_prompt(&prompt, model, source, request, &error), error);
    json_decref(request);
    return prompt;
}

static void check_reply(const infer_model *model, const char *source, const json_t *row) {
    const json_t *message = json_object_get(row, "message"), *variables = json_object_get(row, "variables");
    const char *reply = text_at(row, "reply");
    infer_prompt *prompt = prompt_for(model, source, json_deep_copy(variables));
    assert_parses(model, prompt, reply, message);
    if (!is_allowed(model, prompt, reply))
        fail_msg("the grammar refuses %s", reply);
    infer_prompt_free(prompt);

    json_t *request = json_deep_copy(variables);
    json_object_set_new(request, "tool_choice", json_string("required"));
    prompt = prompt_for(model, source, request);
    if (is_allowed(model, prompt, reply) != !text_at(message, "content")[0])
        fail_msg("the grammar of a forced call misjudges %s", reply);
    infer_prompt_free(prompt);
}

static void check_replies(const char *source, const json_t *model) {
    const json_t *rows = json_object_get(model, "replies");
    assert_true(json_array_size(rows) >= 2);
    for (size_t i = 0; i < json_array_size(rows); i++)
        for (marker_kind kind = 0; kind < N_MARKER_KINDS; kind++)
            check_reply(vocabularies[kind], source, json_array_get(rows, i));
}

static void real_replies_parse_and_are_allowed(void **state) {
    (void)state;
    const json_t *models = json_object_get(answers, "models");
    assert_true(json_array_size(models) >= N_FORMATS);
    for (size_t i = 0; i < json_array_size(models); i++) {
        str_buffer source = read_template(text_at(json_array_get(models, i), "format"));
        check_replies(source.data, json_array_get(models, i));
        infer_str_release(&source);
    }
}

/* The test data has nine of them. */
static void for_each_real_template(void (*check)(const char *source, const json_t *model)) {
    const test_path folder = testdata_path("chat-templates");
    const json_t *models = json_object_get(answers, "models");
    size_t n_found = 0;
    for (size_t i = 0; i < json_array_size(models); i++) {
        char path[2 * sizeof folder.text];
        snprintf(path, sizeof path, "%s/%s.jinja", folder.text,
                 text_at(json_array_get(models, i), "template"));
        if (access(path, R_OK) != 0)
            continue;
        str_buffer source = read_file(path);
        check(source.data, json_array_get(models, i));
        infer_str_release(&source);
        n_found++;
    }
    assert_true(n_found >= 9);
}

static void real_templates_are_recognized(void **state) {
    (void)state;
    for_each_real_template(check_replies);
}

static void check_prompt(const char *source, const json_t *model) {
    json_t *request =
        json_pack("{sO sn}", "messages", json_object_get(answers, "as_sent"), "reasoning_effort");
    infer_prompt *prompt = prompt_for(vocabularies[MARKERS_CONTROL], source, request);
    const char *text = infer_prompt_text(NULL, prompt);
    uint32_t hash = 0x811C9DC5; /* FNV-1a */
    for (const char *c = text; *c; c++)
        hash = (hash ^ (uint8_t)*c) * 0x01000193;
    if (hash != strtoul(text_at(model, "prompt"), NULL, 16))
        fail_msg("%s wrote %s", text_at(model, "template"), text);
    infer_prompt_free(prompt);
}

static void a_clients_messages_give_the_makers_prompt(void **state) {
    (void)state;
    for_each_real_template(check_prompt);
}

int main(void) {
    setenv("TZ", "UTC0", 1);
    tzset();
    answers = json_load_file(fixture_path("calls/replies.json").text, 0, NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(real_replies_parse_and_are_allowed),
        cmocka_unit_test(real_templates_are_recognized),
        cmocka_unit_test(a_clients_messages_give_the_makers_prompt),
    };
    const int n_failed = cmocka_run_group_tests(tests, load_vocabularies, free_vocabularies);
    json_decref(answers);
    return n_failed;
}
