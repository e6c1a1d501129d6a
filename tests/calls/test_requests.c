/* What INFER_CHAT_OPENAI checks in a request, and what it rewrites. */
#include "calls/replies.h"

#include "engine/model.h"

#define TOOL  "{'type': 'function', 'function': {'name': 'f'}}"
#define TOOLS "'tools': [" TOOL "]"
#define CALLS                                                                                                \
    "'tool_calls': [{'id': 'call_abcdefghijkl', 'function': {'name': 'f', 'arguments': '{\\'a\\':1}'}}]"

static infer_status try_request(infer_prompt **out, const char *source, const char *request,
                                infer_error *error) {
    json_t *json = json_from(request);
    const infer_status status = try_prompt(out, vocabularies[MARKERS_CONTROL], source, json, error);
    json_decref(json);
    return status;
}

static void assert_writes(const char *source, const char *request, const char *expected) {
    infer_prompt *prompt;
    infer_error error;
    assert_ok(try_request(&prompt, source, request, &error), error);
    assert_string_equal(infer_prompt_text(NULL, prompt), expected);
    infer_prompt_free(prompt);
}

static void a_malformed_field_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'tools': [" TOOL ", 1]}", "tools[1].function must"},
        {"{'tools': [{'type': 'custom'}]}", "tools[0].type"},
        {"{'tools': [{'function': {}}]}", "tools[0].function.name"},
        {"{'tools': [{'function': {'name': 'a b'}}]}", "tools[0].function.name"},
        {"{'tools': [" TOOL ", " TOOL "]}", "tools[1].function.name repeats"},
        {"{'tools': [{'function': {'name': 'f', 'description': 1}}]}", "tools[0].function.description"},
        {"{'tools': [{'function': {'name': 'f', 'parameters': []}}]}", "tools[0].function.parameters"},
        {"{'tools': [{'function': {'name': 'f', 'parameters': {'type': 'string'}}}]}", "function.parameters"},
        {"{'tools': [{'function': {'name': 'f', 'strict': 1}}]}", "tools[0].function.strict"},
        {"{" TOOLS ", 'tool_choice': 'any'}", "tool_choice must"},
        {"{" TOOLS ", 'tool_choice': {'type': 'function', 'function': {'name': 'g'}}}",
         "\"g\", which is not"},
        {"{" TOOLS ", 'tool_choice': {'type': 'allowed_tools'}}", "tool_choice.allowed_tools"},
        {"{'tool_choice': 'required'}", "no tool to call"},
        {"{'parallel_tool_calls': 0}", "parallel_tool_calls"},
        {"{'response_format': 'json'}", "response_format.type"},
        {"{'response_format': {'type': 'json_schema'}}", "response_format.json_schema.schema"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_prompt *prompt;
        infer_error error;
        assert_int_equal(try_request(&prompt, "{% for t in tools %}{{ t.function.name }}{% endfor %}",
                                     cases[i][0], &error),
                         INFER_ERROR_ARGUMENT);
        assert_contains(error.message, cases[i][1]);
        assert_null(prompt);
    }
}

static void check_limit_on_tools(const char *template_name, const char *choice, const char *last_call) {
    json_t *request = json_pack("{s[] ss}", "tools", "tool_choice", choice);
    str_buffer source = read_template(template_name);
    infer_prompt *prompt;
    infer_error error;
    for (int i = 0; i <= 2048; i++) {
        if (i == 2048) {
            assert_ok(try_prompt(&prompt, vocabularies[MARKERS_ADDED], source.data, request, &error), error);
            assert_true(is_allowed(vocabularies[MARKERS_ADDED], prompt, last_call));
            infer_prompt_free(prompt);
        }
        json_array_append_new(json_object_get(request, "tools"),
                              json_pack("{s{so}}", "function", "name", json_sprintf("%d", i)));
    }
    assert_int_equal(try_prompt(&prompt, vocabularies[MARKERS_ADDED], source.data, request, &error),
                     INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "tools may list 2048");
    infer_str_release(&source);
    json_decref(request);
}

static void tools_have_a_limit(void **state) {
    (void)state;
    check_limit_on_tools("qwen", "required", "<tool_call>{\"name\":\"2047\",\"arguments\":{}}</tool_call>");
    check_limit_on_tools("llama", "auto", "{\"name\":\"2047\",\"parameters\":{}}");
}

static void a_template_without_calls_gives_plain_content(void **state) {
    (void)state;
    const char *source = "<tool_call> {{ messages[0].content }}";
    const char *reply = "<tool_call>{\"name\": \"f\", \"arguments\": {}}";
    infer_prompt *prompt;
    infer_error error;
    assert_int_equal(try_request(&prompt, source, "{" TOOLS ", 'tool_choice': 'required'}", &error),
                     INFER_ERROR_UNSUPPORTED);
    assert_contains(error.message, "tool_choice demands a call, but the chat template");

    json_t *request = json_from("{" TOOLS "}"), *message = json_pack("{ss}", "content", reply);
    assert_ok(try_prompt(&prompt, vocabularies[MARKERS_ADDED], source, request, &error), error);
    assert_parses(vocabularies[MARKERS_ADDED], prompt, reply, message);
    infer_grammar *grammar;
    assert_ok(infer_grammar_from_chat(&grammar, prompt, &error), error);
    assert_null(grammar);
    infer_prompt_free(prompt);
    json_decref(message);
    json_decref(request);

    assert_ok(infer_prompt_from_text(&prompt, vocabularies[MARKERS_ADDED], "a", 1, 0, &error), error);
    assert_int_equal(infer_grammar_from_chat(&grammar, prompt, &error), INFER_ERROR_ARGUMENT);
    infer_prompt_free(prompt);
}

#define EACH_CALL(body) "{% for m in messages %}{% for c in m.tool_calls %}" body "{% endfor %}{% endfor %}"

static void a_clients_forms_become_the_templates(void **state) {
    (void)state;
    assert_writes("{{ messages }}|{{ tools }}|{{ seed }}",
                  "{'tools': [], 'seed': null, 'messages': [{'role': 'system', 'content': 'a'},"
                  " {'role': 'developer', 'content': [{'type': 'text', 'text': 'b'}]},"
                  " {'role': 'assistant', 'content': null, 'tool_calls': []}]}",
                  "[{'role': 'system', 'content': 'a\\n\\nb'}, {'role': 'assistant', 'content': ''}]||");
    assert_writes("{{ tools[0].function.description + '' }}{{ tools[0].function.parameters.type }}",
                  "{" TOOLS "}", "object");

    const char *called = "{'messages': [{'role': 'assistant', 'content': 'b', 'reasoning': 'a', " CALLS "}]}";
    assert_writes(EACH_CALL("{{ c.function.arguments | tojson }}"), called, "{\"a\": 1}");
    assert_writes(EACH_CALL("{{ c.function.arguments }}"), called, "{\"a\":1}");
    assert_writes(EACH_CALL("<|channel|>analysis<|message|>{{ m.thinking }}|{{ m.content }}"), called,
                  "<|channel|>analysis<|message|>a\n\nb|");
    assert_writes(EACH_CALL("[THINK]{{ m.content[0].thinking }}|{{ m.content[1].text }}"), called,
                  "[THINK]a|b");
}

static void mistrals_ids_get_nine_characters(void **state) {
    (void)state;
    assert_writes(EACH_CALL("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
                            "{{ c.id | length, c.id.isalnum(), c.id == messages[-1].tool_call_id }}"),
                  "{'messages': [{'role': 'assistant', " CALLS "},"
                  " {'role': 'tool', 'tool_call_id': 'call_abcdefghijkl'}]}",
                  "[TOOL_CALLS]f[ARGS]{\"a\": 1}(9, True, True)");
}

/* ---- Memory ---- */

typedef struct exchange {
    const char *format, *reply;
    const infer_model *model;
    infer_allocator *allocator; /* the model's */
} exchange;

static infer_status parse(const infer_model *model, const infer_prompt *prompt, const char *reply) {
    infer_reply_parser *parser;
    TRY(infer_reply_parser_create(&parser, prompt, NULL));
    const token_list tokens = tokens_of(model, reply);
    infer_status status = INFER_OK;
    size_t n_calls = 0;
    for (size_t i = 0; i < tokens.n_tokens; i++) {
        infer_event event = {.kind = INFER_EVENT_TOKEN, .token = tokens.tokens[i]};
        event.text = infer_token_text(&event.text_length, model, event.token);
        event.text_length *= strncmp(event.text, "<tool_call>", 11) != 0; /* the one control token */
        const infer_status fed = infer_reply_parser_feed(parser, &event, NULL);
        assert_true(status == INFER_OK || fed == status);
        status = fed;
        for (const infer_delta *d; (d = infer_reply_parser_next(parser));)
            n_calls += d->kind == INFER_DELTA_CALL;
    }
    assert_true(status != INFER_OK || n_calls == 1);
    infer_release(NULL, tokens.tokens);
    infer_reply_parser_free(parser);
    return status;
}

static infer_status converse(const infer_allocator *allocator, void *user) {
    const exchange *e = user;
    const infer_model *model = e->model;
    *e->allocator = *allocator;
    json_t *request = json_from("{'tools': [{'function': {'name': 'f', 'parameters':"
                                " {'properties': {'l': {'type': 'array', 'uniqueItems': true}}}}}]}");
    str_buffer source = read_template(e->format);
    infer_prompt *prompt;
    infer_grammar *grammar = NULL;
    infer_status status = try_prompt(&prompt, model, source.data, request, NULL);
    if (status == INFER_OK)
        status = infer_grammar_from_chat(&grammar, prompt, NULL);
    if (status == INFER_OK)
        status = parse(model, prompt, e->reply);
    infer_grammar_free(grammar);
    infer_prompt_free(prompt);
    infer_str_release(&source);
    json_decref(request);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    static exchange exchanges[] = {
        {"qwen-tags", "a <tool_call>\n<function=f>\n<parameter=l>\n[1]\n</parameter>\n</function>"},
        {"gemma", "<|tool_call>call:f{l:[1]}<tool_call|>"},
        {"llama", "{\"name\": \"f\", \"parameters\": {}}"}};
    for (size_t i = 0; i < COUNT(exchanges); i++) {
        counting_allocator lasting;
        counting_allocator_init(&lasting);
        infer_model *model = load_vocabulary(MARKERS_CONTROL, &lasting.hook);
        exchanges[i].model = model;
        exchanges[i].allocator = &model->hook;
        assert_int_equal(converse(&lasting.hook, &exchanges[i]), INFER_OK); /* it keeps its index of tokens */
        sweep_allocation_failures(converse, &exchanges[i]);
        model->hook = lasting.hook;
        infer_model_free(model);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_malformed_field_is_named),
        cmocka_unit_test(tools_have_a_limit),
        cmocka_unit_test(a_template_without_calls_gives_plain_content),
        cmocka_unit_test(a_clients_forms_become_the_templates),
        cmocka_unit_test(mistrals_ids_get_nine_characters),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, load_vocabularies, free_vocabularies);
}
