/* What each request allows, and that all of it parses to valid calls. */
#include "calls/replies.h"

#include "engine/host.h"
#include "sample/grammar/matcher.h"

#define TOOLS                                                                                                \
    "'tools': [{'function': {'name': 'g'}}, {'function': {'name': 'f', 'parameters': {'type': 'object',"     \
    " 'required': ['s', 'n'], 'properties': {'s': {'type': 'string', 'maxLength': 6},"                       \
    " 'n': {'type': 'integer', 'minimum': 1, 'maximum': 99}, 'e': {'enum': ['1', 'true', 'a b']},"           \
    " 'u': {'type': ['string', 'null'], 'maxLength': 4}, 'b': {'type': 'boolean'},"                          \
    " 'l': {'type': 'array', 'maxItems': 2, 'items': {'type': 'string', 'maxLength': 2}}}}}}]"
#define CHOOSE(choice) "{" TOOLS ", 'tool_choice': " choice "}"
#define NAMED(name)    "{'type': 'function', 'function': {'name': '" name "'}}"
#define ALLOWED(mode)                                                                                        \
    "{'type': 'allowed_tools', 'allowed_tools': {'mode': '" mode "', 'tools': [" NAMED("g") "]}}"
#define IN_JSON "'response_format': {'type': 'json_schema', 'json_schema': {'schema': {'enum': [[7]]}}}"
#define F       "[TOOL_CALLS]f[ARGS]{\"s\": \"\", \"n\": 1}"
#define G       "[TOOL_CALLS]g[ARGS]{}"

typedef struct example {
    const char *format, *request;
    const char *allowed[4], *refused[5];
} example;

static void check(const example *examples, size_t n_examples) {
    for (const example *e = examples; e < examples + n_examples; e++) {
        for (marker_kind kind = 0; kind < N_MARKER_KINDS; kind++) {
            infer_prompt *prompt = make_prompt(vocabularies[kind], e->format, e->request);
            for (size_t i = 0; i < COUNT(e->allowed) && e->allowed[i]; i++)
                if (!is_allowed(vocabularies[kind], prompt, e->allowed[i]))
                    fail_msg("%s is refused under %s", e->allowed[i], e->request);
            for (size_t i = 0; i < COUNT(e->refused) && e->refused[i]; i++)
                if (is_allowed(vocabularies[kind], prompt, e->refused[i]))
                    fail_msg("%s is allowed under %s", e->refused[i], e->request);
            infer_prompt_free(prompt);
        }
    }
}

static void tool_choice_decides_what_may_be_called(void **state) {
    (void)state;
    static const example examples[] = {
        {"mistral",
         CHOOSE("'auto'"),
         {"", "a [b]", "a" F G, "[THINK]a"},
         {"a[TOOL_CALLS]", (G "a"), "[TOOL_CALLS]h[ARGS]{}", "[TOOL_CALLS]f[ARGS]{}",
          "[TOOL_CALLS]g[ARGS]{\"a\": 1}"}},
        {"mistral", CHOOSE("'none'"), {"a", "[THINK]a[/THINK]b"}, {G, "a" G}},
        {"mistral", CHOOSE("'required'"), {F, G F, "[THINK]a[/THINK]" G}, {"", "a", "a" G, "[THINK]a"}},
        {"mistral", CHOOSE(NAMED("f")), {F}, {G, F F, "a"}},
        {"mistral", CHOOSE(ALLOWED("auto")), {"a", G G}, {F}},
        {"mistral", CHOOSE(ALLOWED("required")), {G G}, {"a", F}},
        {"mistral", "{" TOOLS ", 'parallel_tool_calls': false}", {"a", F}, {F G}},
        {"llama",
         CHOOSE("'auto'"),
         {"{\"name\": \"fox\"}", "<|python_tag|>{\"name\":\"g\",\"parameters\":{}}"},
         {"\t{\"name\": \"f\", \"parameters\": {}}", "{\"name\": \"g\"}"}},
        {"llama", CHOOSE("'none'"), {"a {}"}, {" {}"}},
        {"gpt-oss",
         CHOOSE("'auto'"),
         {"<|channel|>commentary<|message|>a<|end|><|start|>assistant"
          "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}"},
         {"a", "<|channel|>commentary to=functions.h<|message|>{}"}},
    };
    check(examples, COUNT(examples));
}

static void reasoning_is_free_before_a_constrained_answer(void **state) {
    (void)state;
    static const example examples[] = {
        {"qwen", "{" IN_JSON "}", {"[7]", "<think>\na\n</think>\n\n[7]"}, {"[8]", "<think>a", "a[7]"}},
        {"qwen", "{" IN_JSON ", 'begins': 'open'}", {"a</think>[7]"}, {"[7]", "a</think>"}},
        {"qwen", "{" IN_JSON ", 'begins': 'closed'}", {"[7]"}, {"<think>a</think>[7]"}},
        {"llama",
         "{'response_format': {'type': 'json_object'}}",
         {"{\"a\": [1]}"},
         {"[1]", "<think></think>{}"}},
        {"mistral", "{" IN_JSON ", " TOOLS "}", {"[7]", G}, {"a", "[7]" G}},
        {"gpt-oss",
         "{" IN_JSON "}",
         {"<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>[7]"},
         {"[7]", "<|channel|>final<|message|>a"}},
    };
    check(examples, COUNT(examples));
}

#define WITH_U(value)                                                                                        \
    "<tool_call>\n<function=f>\n<parameter=u>\n" value "\n</parameter>\n</function>\n</tool_call>"

static void a_raw_string_cannot_pass_for_an_invalid_value(void **state) {
    (void)state;
    static const example mixed = {
        "qwen-tags",
        "{'tools': [{'function': {'name': 'f', 'parameters': {'properties': {'u': {'anyOf': [{'type': "
        "'string'},"
        " {'type': 'integer', 'minimum': 10}, {'type': 'array', 'items': {'type': 'string'}},"
        " {'type': 'object', 'required': ['a']}]}}}}}]}",
        {WITH_U("12"), WITH_U("2024-01-02"), WITH_U("[a] b"), WITH_U("[\"a\"]")},
        {WITH_U("3"), WITH_U(" [1]\n"), WITH_U("{}")}};
    check(&mixed, 1);
}

static void assert_refused(infer_prompt *prompt, infer_status status, const char *message) {
    infer_grammar *grammar;
    infer_error error;
    assert_int_equal(infer_grammar_from_chat(&grammar, prompt, &error), status);
    assert_contains(error.message, message);
    infer_prompt_free(prompt);
}

#define UNIQUE(strict)                                                                                       \
    "'tools': [{'function': {'name': 'g'}}, {'function': {'name': 'f', 'strict': " strict ", 'parameters':"  \
    " {'required': ['l'], 'properties': {'l': {'type': 'array', 'uniqueItems': true}}}}}]"

static void only_a_lax_tool_falls_back_to_its_outline(void **state) {
    (void)state;
    static const example lax = {"mistral",
                                "{" UNIQUE("false") "}",
                                {"[TOOL_CALLS]f[ARGS]{\"l\": [1, 1]}", G},
                                {"[TOOL_CALLS]f[ARGS]{}", "[TOOL_CALLS]f[ARGS]{\"l\": 1}"}};
    check(&lax, 1);
    static const char *const refusals[][2] = {
        {"{" UNIQUE("true") "}", "tools[1].function.parameters: \"uniqueItems\" at #/properties/l"},
        {"{" UNIQUE("false") ", 'tool_choice': 'required'}", "tools[1].function.parameters: \"uniqueItems\""},
        {"{" UNIQUE("false") ", 'response_format': {'type': 'json_object', 'schema': {'if': {}}}}",
         "response_format: \"if\""}};
    for (size_t i = 0; i < COUNT(refusals); i++)
        assert_refused(make_prompt(vocabularies[MARKERS_CONTROL], "mistral", refusals[i][0]),
                       INFER_ERROR_UNSUPPORTED, refusals[i][1]);
}

#define TOOL_F(strict, parameters)                                                                           \
    "{'tools': [{'function': {'name': 'g'}}, {'function': {'name': 'f', 'strict': " strict ","               \
    " 'parameters': {" parameters "}}}]}"
#define SLOW_PATTERN "'properties': {'s': {'type': 'string', 'pattern': 'a[ab]{40}$'}}"
#define NO_VALUE     "'properties': {'s': {'type': 'string'}}, 'required': ['t'], 'additionalProperties': false"

static void assert_allows_only(infer_prompt *prompt, const char *allowed, const char *refused) {
    assert_true(is_allowed(vocabularies[MARKERS_CONTROL], prompt, allowed));
    assert_false(is_allowed(vocabularies[MARKERS_CONTROL], prompt, refused));
    infer_prompt_free(prompt);
}

static void a_lax_tool_that_is_too_large_spoils_no_request(void **state) {
    (void)state;
    const infer_model *model = vocabularies[MARKERS_CONTROL];
    assert_allows_only(make_prompt(model, "mistral", TOOL_F("false", SLOW_PATTERN)),
                       G "[TOOL_CALLS]f[ARGS]{\"s\": \"c\"}", "[TOOL_CALLS]f[ARGS]{\"s\": 1}");
    assert_refused(make_prompt(model, "mistral", TOOL_F("true", SLOW_PATTERN)), INFER_ERROR_UNSUPPORTED,
                   "tools[1].function.parameters: \"pattern\" at #/properties/s");
}

/* Else a model that meant to call it would be steered to another tool. */
static void no_tool_is_left_out_for_a_schema_without_values(void **state) {
    (void)state;
    const infer_model *model = vocabularies[MARKERS_CONTROL];
    assert_allows_only(make_prompt(model, "mistral", TOOL_F("false", NO_VALUE)),
                       "[TOOL_CALLS]f[ARGS]{\"s\": \"\"}", "[TOOL_CALLS]f[ARGS]{\"s\": 1}");
    assert_refused(make_prompt(model, "mistral", TOOL_F("true", NO_VALUE)), INFER_ERROR_ARGUMENT,
                   "tools[1].function.parameters: no value");
    assert_refused(make_prompt(model, "mistral",
                               "{" TOOLS ", 'response_format': {'type': 'json_object', 'schema': {" NO_VALUE
                               "}}}"),
                   INFER_ERROR_ARGUMENT, "response_format: no value");
}

/* A format's template, with each `old` text overwritten by one as long. */
static str_buffer variant_of(const char *format, const char *old, const char *replacement) {
    str_buffer source = read_template(format);
    for (char *at; (at = strstr(source.data, old));)
        for (const char *c = replacement; *c; c++)
            *at++ = *c;
    return source;
}

#define TO(name, arguments) " to=functions." name "<|channel|>commentary<|message|>" arguments

static void calls_without_a_marker_are_enforced_under_any_style_of_reasoning(void **state) {
    (void)state;
    const infer_model *model = vocabularies[MARKERS_PLAIN];
    infer_prompt *prompt =
        make_prompt_under(model, variant_of("llama", "The least", "</think> "), CHOOSE("'auto'"));
    assert_true(is_allowed(model, prompt, "<think>a</think>{\"name\": \"g\", \"parameters\": {}}"));
    assert_false(is_allowed(model, prompt, "<think>a</think>{\"name\": \"f\", \"parameters\": {}}"));
    infer_prompt_free(prompt);

    prompt = make_prompt_under(model, variant_of("gpt-oss", "analysis", "--------"), CHOOSE("'auto'"));
    assert_true(is_allowed(model, prompt, "a") && is_allowed(model, prompt, TO("g", "{}")));
    assert_false(is_allowed(model, prompt, TO("f", "{}")));
    infer_prompt_free(prompt);
}

/* Of the tools f0, f1 and so on. Takes the parameters over. */
static infer_prompt *prompt_with_tools(int n_tools, json_t *parameters, bool is_strict) {
    json_t *tools = json_array(), *request = json_pack("{so}", "tools", tools);
    for (int i = 0; i < n_tools; i++)
        json_array_append_new(tools, json_pack("{s{so sO sb}}", "function", "name", json_sprintf("f%d", i),
                                               "parameters", parameters, "strict", is_strict));
    str_buffer source = read_template("mistral");
    infer_prompt *prompt;
    infer_error error;
    assert_ok(try_prompt(&prompt, vocabularies[MARKERS_CONTROL], source.data, request, &error), error);
    infer_str_release(&source);
    json_decref(request);
    json_decref(parameters);
    return prompt;
}

#define NUMBERS "'n': {'type': 'number'}, 'i': {'type': 'integer'}, 'any': {}"
#define LAST(s) "[TOOL_CALLS]f2047[ARGS]{\"n\": 1.5, \"s\": " s "}"

static void the_most_tools_fit_in_one_grammar(void **state) {
    (void)state;
    json_t *usual = json_from("{'properties': {" NUMBERS ", 's': {'format': 'date-time'}}}");
    assert_allows_only(prompt_with_tools(2048, usual, true), LAST("\"2024-02-29T12:00:00Z\""), LAST("\"\""));
    json_t *slow = json_from("{'properties': {" NUMBERS ", 's': {'type': 'string', 'pattern': 'a.{40}$'}}}");
    assert_allows_only(prompt_with_tools(2048, slow, false), LAST("\"\""), LAST("1"));
}

/* Each parameter leads to the same long list, many times over. */
static void finding_an_outline_takes_bounded_work(void **state) {
    (void)state;
    json_t *parameters = json_from("{'if': {}, 'properties': {}, 'e': {'enum': []}, 'u': {'anyOf': []}}");
    for (int i = 0; i < 5000; i++) {
        char name[16] = "";
        infer_text_append(name, sizeof name, "p%d", i);
        json_object_set_new(json_object_get(parameters, "properties"), name, json_from("{'$ref': '#/u'}"));
        json_array_append_new(json_object_get(json_object_get(parameters, "e"), "enum"), json_integer(i));
        if (i < 100)
            json_array_append_new(json_object_get(json_object_get(parameters, "u"), "anyOf"),
                                  json_from("{'$ref': '#/e'}"));
    }
    assert_refused(prompt_with_tools(1, parameters, false), INFER_ERROR_UNSUPPORTED, "steps to compile");
}

/* ---- Random replies ---- */

static bool is_short_string(const json_t *value, size_t max_characters) {
    size_t n = 0;
    for (size_t i = 0; i < json_string_length(value); i++)
        n += (json_string_value(value)[i] & 0xC0) != 0x80;
    return json_is_string(value) && n <= max_characters;
}

/* The schemas of TOOLS, checked apart from the grammar. */
static bool is_valid_call(json_t *call) {
    const char *name, *e = "1";
    json_t *arguments, *s, *u = json_null(), *l = NULL;
    int n, b;
    if (json_unpack(call, "{ss so}", "name", &name, "arguments", &arguments))
        return false;
    if (strcmp(name, "g") == 0)
        return json_unpack(arguments, "{!}") == 0;
    if (json_unpack(arguments, "{so si s?s s?o s?b s?o !}", "s", &s, "n", &n, "e", &e, "u", &u, "b", &b, "l",
                    &l))
        return false;
    for (size_t i = 0; i < json_array_size(l); i++)
        if (!is_short_string(json_array_get(l, i), 2))
            return false;
    return strcmp(name, "f") == 0 && is_short_string(s, 6) && n >= 1 && n <= 99 &&
           (!strcmp(e, "1") || !strcmp(e, "true") || !strcmp(e, "a b")) &&
           (json_is_null(u) || is_short_string(u, 4)) &&
           (!l || (json_is_array(l) && json_array_size(l) <= 2));
}

static size_t count_valid_calls(json_t *message) {
    const json_t *calls = json_object_get(message, "calls");
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!is_valid_call(json_array_get(calls, i)))
            fail_msg("an invalid call in %s", json_dumps(message, 0));
    return json_array_size(calls);
}

/* Tokens of several bytes are as likely as all the rest, so that markers come up. Returns whether the reply
 * ended. */
static bool walk(token_list *reply, const infer_model *model, const infer_grammar *grammar, uint32_t *seed) {
    const infer_model_info *info = infer_model_get_info(model);
    matcher *m;
    infer_error error;
    assert_ok(infer_matcher_create(&m, grammar, &error), error);
    infer_token token = -1;
    while (token != info->eos_token && reply->n_tokens < reply->capacity) {
        const uint32_t *mask = infer_matcher_mask(m);
        const bool wants_word = (*seed = *seed * 1664525 + 1013904223) >> 31;
        uint32_t best = 0;
        for (infer_token t = 0; t < info->n_vocab; t++) {
            size_t length;
            const char *text = infer_token_text(&length, model, t);
            if (!set_has(mask, t) ||
                (t != info->eos_token && (!strncmp(text, "<|ret", 5) || !strncmp(text, "<|call", 6))))
                continue;
            const uint32_t score =
                1 + ((*seed = *seed * 1664525 + 1013904223) >> 8) + ((wants_word && length > 1) << 24);
            if (score > best)
                best = score, token = t;
        }
        assert_true(best > 0); /* no dead end */
        infer_matcher_accept(m, reply->tokens[reply->n_tokens++] = token);
    }
    infer_matcher_free(m);
    return token == info->eos_token;
}

static void walk_often(const infer_model *model, const char *format, const char *request, bool needs_call) {
    infer_prompt *prompt = make_prompt(model, format, request);
    infer_grammar *grammar;
    infer_error error;
    assert_ok(infer_grammar_from_chat(&grammar, prompt, &error), error);
    static uint32_t seed = 1;
    size_t n_ended = 0;
    for (int run = 0; run < 30; run++) {
        infer_token tokens[600];
        token_list reply = {NULL, tokens, 0, COUNT(tokens)};
        if (!walk(&reply, model, grammar, &seed))
            continue;
        json_t *message = parse_tokens(model, prompt, reply, "");
        const size_t n_calls = count_valid_calls(message);
        if (needs_call && (n_calls == 0 || json_string_length(json_object_get(message, "content")) > 0))
            fail_msg("%s: a forced call gave %s", format, json_dumps(message, 0));
        n_ended++;
        json_decref(message);
    }
    assert_true(n_ended >= 10);
    infer_grammar_free(grammar);
    infer_prompt_free(prompt);
}

static void all_that_is_allowed_parses_to_valid_calls(void **state) {
    (void)state;
    for (size_t f = 0; f < N_FORMATS; f++) {
        for (marker_kind kind = 0; kind < N_MARKER_KINDS; kind++) {
            walk_often(vocabularies[kind], format_names[f], CHOOSE("'required'"), true);
            walk_often(vocabularies[kind], format_names[f], CHOOSE("'auto'"), false);
        }
    }
}

/* ---- Through an engine ---- */

static void run(infer_engine *engine, infer_request request, void (*see)(void *, const infer_event *),
                void *user) {
    submit(engine, &request);
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        step(engine);
        for (const infer_event *event; (event = infer_engine_next_event(engine));)
            see(user, event);
    }
}

static void pass_on(void *r, const infer_event *event) {
    read_event(r, event);
}

static void a_model_of_random_weights_makes_valid_calls(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("llama");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    for (size_t f = 0; f < N_FORMATS; f++) {
        infer_prompt *prompt = make_prompt(model, format_names[f],
                                           "{" TOOLS ", 'begins': 'closed', 'tool_choice': " NAMED("f") "}");
        infer_grammar *grammar;
        infer_error error;
        assert_ok(infer_grammar_from_chat(&grammar, prompt, &error), error);
        /* It would never close gpt-oss's reasoning, which no prompt can forbid. */
        const infer_logit_bias to_the_call = {' ', 100};
        const infer_sampling sampling = {sizeof sampling, .seed = f, .temperature = 1,
                                         .logit_biases = &to_the_call,
                                         .n_logit_biases = strcmp(format_names[f], "gpt-oss") == 0};
        infer_request request = {sizeof request, .sampling = &sampling, .grammar = grammar};
        request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
        reader r = begin_reading(prompt);
        run(engine, request, pass_on, &r);
        json_t *message = end_reading(&r);
        assert_int_equal(count_valid_calls(message), 1);
        json_decref(message);
        infer_grammar_free(grammar);
        infer_prompt_free(prompt);
    }
    infer_engine_free(engine);
    infer_model_free(model);
}

static void note_held_bytes(void *digits, const infer_event *event) {
    infer_text_append(digits, 8, "%zu", event->n_held_bytes);
}

static void events_count_what_a_stop_string_holds_back(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("llama");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    const char *source = "root ::= \"a\" <|im_start|> \"bd\"";
    infer_grammar *grammar;
    infer_error error;
    assert_ok(infer_grammar_from_gbnf(&grammar, model, source, strlen(source), 0, &error), error);
    const infer_logit_bias bytes[] = {{'a', 100}, {'b', 100}, {'d', 100}};
    const infer_sampling sampling = {sizeof sampling, .logit_biases = bytes, .n_logit_biases = COUNT(bytes)};
    infer_request request = make_request(0, 4, 4);
    request.sampling = &sampling;
    request.grammar = grammar;
    request.stops = (const char *const[]){"abc"};
    request.n_stops = 1;
    char digits[8] = "";
    run(engine, request, note_held_bytes, digits);
    assert_string_equal(digits, "11200");
    infer_grammar_free(grammar);
    infer_engine_free(engine);
    infer_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tool_choice_decides_what_may_be_called),
        cmocka_unit_test(reasoning_is_free_before_a_constrained_answer),
        cmocka_unit_test(a_raw_string_cannot_pass_for_an_invalid_value),
        cmocka_unit_test(only_a_lax_tool_falls_back_to_its_outline),
        cmocka_unit_test(a_lax_tool_that_is_too_large_spoils_no_request),
        cmocka_unit_test(no_tool_is_left_out_for_a_schema_without_values),
        cmocka_unit_test(calls_without_a_marker_are_enforced_under_any_style_of_reasoning),
        cmocka_unit_test(the_most_tools_fit_in_one_grammar),
        cmocka_unit_test(finding_an_outline_takes_bounded_work),
        cmocka_unit_test(all_that_is_allowed_parses_to_valid_calls),
        cmocka_unit_test(a_model_of_random_weights_makes_valid_calls),
        cmocka_unit_test(events_count_what_a_stop_string_holds_back),
    };
    return cmocka_run_group_tests(tests, load_vocabularies, free_vocabularies);
}
