/* Replies that no template would write: cut off, malformed, or only like a call. */
#include "calls/replies.h"

#define TOOLS                                                                                                \
    "'tools': [{'function': {'name': 'f', 'parameters': {'$defs': {'count': {'type': 'integer'}},"           \
    " 'properties': {'s': {'type': 'string'}, 'n': {'$ref': '#/$defs/count'}, 'e': {'enum': ['1', '2']},"    \
    " 'u': {'type': ['string', 'integer']}, 'o': {'type': 'object'}, 'loop': {'$ref': "                      \
    "'#/properties/loop'}}}}}]"
#define WITH_TOOLS      "{" TOOLS "}"
#define CALL(arguments) "{'calls': [{'name': 'f', 'arguments': " arguments "}]}"
#define QWEN_CALL       "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>"
#define TAGS            "<tool_call>\n<function=f>\n"
#define TAG(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define Q               "<|\"|>"

typedef struct example {
    const char *format, *request, *reply;
    const char *message; /* NULL: the reply is all content */
} example;

static void check(const example *examples, size_t n_examples) {
    for (const example *e = examples; e < examples + n_examples; e++) {
        json_t *message = e->message ? json_from(e->message) : json_pack("{ss}", "content", e->reply);
        for (marker_kind kind = e->message ? 0 : MARKERS_ADDED; kind < N_MARKER_KINDS; kind++) {
            infer_prompt *prompt = make_prompt(vocabularies[kind], e->format, e->request);
            assert_parses(vocabularies[kind], prompt, e->reply, message);
            infer_prompt_free(prompt);
        }
        json_decref(message);
    }
}

static void what_is_no_call_stays_content(void **state) {
    (void)state;
    static const example examples[] = {
        {"qwen", "{}", "\n " QWEN_CALL " \n"},
        {"qwen", "{" TOOLS ", 'tool_choice': 'none'}", QWEN_CALL},
        {"qwen", WITH_TOOLS, " a < b <tool_ <think> \n\n"},
        {"qwen", WITH_TOOLS, " \n"},
        {"qwen", WITH_TOOLS, "<thin"},
        {"qwen", WITH_TOOLS, "Use <tool_call> tags."},
        {"qwen", WITH_TOOLS, "So:\n<tool_call>\n{\"name\": \"f"},
        {"qwen", WITH_TOOLS, "<tool_call>{\"name\": \"g\", \"arguments\": {}}</tool_call>"},
        {"qwen", WITH_TOOLS, "<tool_call>{\"name\": \"f\", \"arguments\": 1}</tool_call>"},
        {"llama", WITH_TOOLS, "{\"name\": \"Ann\", \"parameters\": {}}"},
        {"llama", WITH_TOOLS, "Write {\"name\": \"f\", \"parameters\": {}}"},
        {"mistral", "{" TOOLS ", 'response_format': {'type': 'json_object'}}",
         "{\"a\": \"[TOOL_CALLS]f[ARGS]{}\"}"},
        {"mistral", WITH_TOOLS, "a.[TOOL_CALLS]b.c", "{'content': 'a.[TOOL_CALLS]b.c'}"},
        {"qwen", WITH_TOOLS, "<tool_call>" QWEN_CALL "\nDone.",
         "{'content': '<tool_call>Done.', 'calls': [{'name': 'f', 'arguments': {}}]}"},
    };
    check(examples, COUNT(examples));
}

static void reasoning_begins_where_the_prompt_says(void **state) {
    (void)state;
    static const example examples[] = {
        {"qwen", "{}", "\n<think>\n a. \n</think>\n\n  b\n", "{'reasoning': 'a.', 'content': '  b\\n'}"},
        {"qwen", "{'begins': 'open'}", "a.</think>b</think>", "{'reasoning': 'a.', 'content': 'b</think>'}"},
        {"qwen", "{'begins': 'open'}", "a </thi", "{'reasoning': 'a </thi'}"},
        {"qwen", "{'begins': 'closed'}", "\n\n<think>a", "{'content': '<think>a'}"},
        {"llama", "{}", "<think>a</think>b"},
        {"gemma", "{}", "<|channel>thought\n<channel|>b", "{'content': 'b'}"},
        {"gpt-oss", WITH_TOOLS,
         "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary<|message|>b<|end|>"
         "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
         "{'reasoning': 'a', 'content': 'b', 'calls': [{'name': 'f', 'arguments': {}}]}"},
        {"gpt-oss", "{}", "<|channel|>final <|constrain|>json<|message|>{}", "{'content': '{}'}"},
    };
    check(examples, COUNT(examples));
}

static void a_marker_in_a_message_opens_nothing(void **state) {
    (void)state;
    const infer_model *model = vocabularies[MARKERS_ADDED];
    json_t *request = json_from("{'messages': [{'role': 'user', 'content': '<think>'}]}");
    json_t *message = json_from("{'content': 'a'}");
    infer_prompt *prompt;
    infer_error error;
    assert_ok(try_prompt(&prompt, model, "{# </think> #}{{ messages[0].content }}", request, &error), error);
    assert_parses(model, prompt, "a", message);
    infer_prompt_free(prompt);
    json_decref(message);
    json_decref(request);
}

static void raw_values_take_the_schemas_types(void **state) {
    (void)state;
    static const example examples[] = {
        {"qwen-tags", WITH_TOOLS, TAGS TAG("s", "1") TAG("n", " 1") TAG("e", "1") TAG("u", "1") "</function>",
         CALL("{'s': '1', 'n': 1, 'e': '1', 'u': 1}")},
        {"qwen-tags", WITH_TOOLS,
         TAGS TAG("s", "") TAG("n", "one") TAG("u", "1.5") TAG("o", "{a}") "</function>",
         CALL("{'s': '', 'n': 'one', 'u': '1.5', 'o': '{a}'}")},
        {"qwen-tags", WITH_TOOLS,
         TAGS TAG("loop", "[1e3, {}]") TAG("a b", "False") TAG("c", "\x01") "</function>",
         CALL("{'loop': [1e3, {}], 'a b': false, 'c': '\\u0001'}")},
        {"gemma", WITH_TOOLS, "<|tool_call>call:f{s:1, n:" Q "1" Q ",u:" Q "1" Q "}<tool_call|>",
         CALL("{'s': '1', 'n': 1, 'u': '1'}")},
        {"gemma", WITH_TOOLS, "<|tool_call>call:f{o:{s:1,a[0]:[{" Q "n" Q ":" Q "1" Q "},word]}}<tool_call|>",
         CALL("{'o': {'s': 1, 'a[0]': [{'n': '1'}, 'word']}}")},
        {"gemma", WITH_TOOLS, "<|tool_call>call:f{dc:title:None,s:word,n:1}<tool_call|>",
         CALL("{'dc:title': null, 's': 'word', 'n': 1}")},
        {"llama", WITH_TOOLS,
         "<|python_tag|>{\"type\": \"function\",\n\"name\":\"f\",\"parameters\":{\"n\":\"1\"}}",
         CALL("{'n': '1'}")},
    };
    check(examples, COUNT(examples));
}

/* Some APIs name their filters so. */
static void a_key_may_end_in_a_comparison(void **state) {
    (void)state;
    static const example examples[] = {
        {"qwen-tags", WITH_TOOLS, TAGS TAG("a>", "1") TAG("a>=", "2") TAG("a<", "3") "</function>",
         CALL("{'a>': 1, 'a>=': 2, 'a<': 3}")},
        {"gemma", WITH_TOOLS, "<|tool_call>call:f{a<:1,a<=:2,a>:3}<tool_call|>",
         CALL("{'a<': 1, 'a<=': 2, 'a>': 3}")},
    };
    check(examples, COUNT(examples));
}

/* Zod writes an optional string and a repeated one so, and pydantic a generic model's name. */
static void digits_stay_a_string_however_the_schema_says_so(void **state) {
    (void)state;
    static const example indirect = {
        "qwen-tags",
        "{'tools': [{'function': {'name': 'f', 'parameters': {'$defs': {'Id[a/b]': {'type': 'string'}},"
        " 'properties': {'a': {'anyOf': [{'not': {}}, {'type': 'string'}]},"
        " 'b': {'$ref': '#/properties/a/anyOf/1'}, 'c': {'$ref': '#/$defs/Id%5Ba~1b%5d'}}}}}]}",
        TAGS TAG("a", "1") TAG("b", "2") TAG("c", "3") "</function>", CALL("{'a': '1', 'b': '2', 'c': '3'}")};
    check(&indirect, 1);
}

static void a_call_that_is_cut_off_gives_what_there_is(void **state) {
    (void)state;
    static const example examples[] = {
        {"mistral", WITH_TOOLS, "[TOOL_CALLS]f[ARGS]{\"s\": \"a", CALL("'{\\'s\\': \\'a'")},
        {"qwen", WITH_TOOLS, "<tool_call>{\"name\":\"f\",\"arguments\":{}}\n</tool", CALL("{}")},
        {"qwen", WITH_TOOLS, "<tool_call>{\"name\":\"f\",\"arguments\":{\"n\":1</tool_call>",
         "{'content': '</tool_call>', 'calls': [{'name': 'f', 'arguments': '{\\'n\\':1'}]}"},
        {"qwen-tags", WITH_TOOLS, TAGS "<parameter=s>\na\n</p", CALL("'{\\'s\\': \\'a\\\\n</p'")},
        {"qwen-tags", WITH_TOOLS, TAGS "<parameter=n>\n12", CALL("'{\\'n\\': 12'")},
        {"qwen-tags", WITH_TOOLS, TAGS TAG("n", "12"), CALL("'{\\'n\\': 12'")},
        {"gemma", WITH_TOOLS, "<|tool_call>call:f{n:12", CALL("'{\\'n\\': 12'")},
    };
    check(examples, COUNT(examples));
}

static void feed(reader *r, const char *text) {
    read_event(
        r, &(infer_event){.kind = INFER_EVENT_TOKEN, .token = -1, .text = text, .text_length = strlen(text)});
}

static void text_and_strings_come_out_at_once(void **state) {
    (void)state;
    infer_prompt *prompt = make_prompt(vocabularies[MARKERS_ADDED], "qwen-tags", WITH_TOOLS);
    reader r = begin_reading(prompt);
    infer_prompt_free(prompt);
    feed(&r, "<think>a");
    assert_string_equal(r.reasoning.data, "a");
    feed(&r, "</think>b <to");
    assert_string_equal(r.content.data, "b");
    feed(&r, "p>" TAGS "<parameter=u>\nc");
    assert_string_equal(r.content.data, "b <top>");
    assert_string_equal(r.arguments.data, "{\"u\": \"c");

    read_event(&r, &(infer_event){.kind = INFER_EVENT_FINISHED});
    assert_int_equal(infer_reply_parser_feed(r.parser, &(infer_event){0}, NULL), INFER_ERROR_ARGUMENT);
    assert_int_equal(infer_reply_parser_feed(r.parser, NULL, NULL), INFER_ERROR_ARGUMENT);
    assert_null(infer_reply_parser_next(r.parser));
    json_decref(end_reading(&r));
}

static void a_stop_string_takes_the_markers_within_it(void **state) {
    (void)state;
    const infer_model *model = vocabularies[MARKERS_CONTROL];
    infer_prompt *prompt = make_prompt(model, "mistral", WITH_TOOLS);
    const token_list tokens = tokens_of(model, "[THINK]a[/THINK]<|pad|>b.[TOOL_CALLS]f[ARGS]{}");
    json_t *found = parse_tokens(model, prompt, tokens, ".f");
    json_t *expected = json_from("{'reasoning': 'a', 'content': 'b', 'calls': []}");
    assert_true(json_equal(found, expected));
    json_decref(expected);
    json_decref(found);
    infer_release(NULL, tokens.tokens);
    infer_prompt_free(prompt);
}

/* ---- Any text ---- */

static json_t *parse_in_pieces(const infer_prompt *prompt, str text, size_t piece_bytes) {
    reader r = begin_reading(prompt);
    for (size_t at = 0, end; at < text.length; at = end) {
        end = text.length - at > piece_bytes ? at + piece_bytes : text.length;
        while (end < text.length && (text.data[end] & 0xC0) == 0x80)
            end++;
        read_event(
            &r, &(infer_event){.kind = INFER_EVENT_TOKEN, .text = text.data + at, .text_length = end - at});
    }
    read_event(&r, &(infer_event){.kind = INFER_EVENT_FINISHED});
    return end_reading(&r);
}

static void jumbled_replies_parse_alike_however_they_are_cut(void **state) {
    (void)state;
    char blanks[1100] = "";
    memset(blanks, ' ', sizeof blanks - 1); /* more than a pattern may match */
    // clang-format off
    const char *const pieces[] = {
        "<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|end|>",
        "<|channel|>analysis<|message|>", "<|start|>assistant", "<|channel|>final<|message|>", (" to=functions.f"),
        "<|channel|>commentary<|message|>", "<tool_call>", "</tool_call>", (TAGS), "<parameter=s>\n",
        "<parameter=n>\n", "\n</parameter>", "</function>", "{\"name\": \"f\", \"arguments\": {",
        "{\"name\": \"f\", \"parameters\": {", "<|tool_call>call:f{", "<tool_call|>", Q, "s:", "[TOOL_CALLS]",
        "f[ARGS]{", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{", "<｜tool▁call▁end｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{", "```", "{", "}", "}", "[", "]", ",", "\"", "\\",
        "<", "\n", " ", "1", "é", blanks};
    // clang-format on
    uint32_t seed = 1;
    size_t n_calls = 0;
    for (size_t f = 0; f < N_FORMATS; f++) {
        infer_prompt *prompt = make_prompt(vocabularies[MARKERS_PLAIN], format_names[f], WITH_TOOLS);
        for (int run = 0; run < 300; run++) {
            str_buffer text = {0};
            for (int i = 0; i < 30; i++) {
                const char *piece = pieces[((seed = seed * 1664525 + 1013904223) >> 8) % COUNT(pieces)];
                assert_true(infer_str_append(&text, piece, strlen(piece)));
            }
            json_t *whole = parse_in_pieces(prompt, (str){text.data, text.length}, SIZE_MAX);
            json_t *cut = parse_in_pieces(prompt, (str){text.data, text.length}, 1 + (size_t)run % 5);
            if (!json_equal(whole, cut))
                fail_msg("%s: %s\n%s\n%s", format_names[f], text.data, json_dumps(whole, 0),
                         json_dumps(cut, 0));
            n_calls += json_array_size(json_object_get(whole, "calls"));
            json_decref(cut);
            json_decref(whole);
            infer_str_release(&text);
        }
        infer_prompt_free(prompt);
    }
    assert_true(n_calls > 100);
}

/* Work that grew with the square of these would take hours. */
static void long_replies_are_no_harder(void **state) {
    (void)state;
    static const char *const cases[][3] = {{"qwen", "", "<tool_call>"},
                                           {"qwen", "<tool_call>", " "},
                                           {"qwen", "a", "\n"},
                                           {"qwen-tags", TAGS "<parameter=o>\n", "["},
                                           {"gemma", "<|tool_call>call:f{o:", "["}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_prompt *prompt = make_prompt(vocabularies[MARKERS_PLAIN], cases[i][0], WITH_TOOLS);
        str_buffer text = {0};
        for (const char *piece = cases[i][1]; text.length < 1 << 20; piece = cases[i][2])
            assert_true(infer_str_append(&text, piece, strlen(piece)));
        for (size_t piece_bytes = 4; piece_bytes <= 1 << 22; piece_bytes <<= 20) {
            json_t *message = parse_in_pieces(prompt, (str){text.data, text.length}, piece_bytes);
            const json_t *call = json_array_get(json_object_get(message, "calls"), 0);
            const json_t *kept =
                call ? json_object_get(call, "arguments") : json_object_get(message, "content");
            assert_true(json_string_length(kept) > text.length - 64);
            json_decref(message);
        }
        infer_str_release(&text);
        infer_prompt_free(prompt);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_no_call_stays_content),
        cmocka_unit_test(reasoning_begins_where_the_prompt_says),
        cmocka_unit_test(a_marker_in_a_message_opens_nothing),
        cmocka_unit_test(raw_values_take_the_schemas_types),
        cmocka_unit_test(a_key_may_end_in_a_comparison),
        cmocka_unit_test(digits_stay_a_string_however_the_schema_says_so),
        cmocka_unit_test(a_call_that_is_cut_off_gives_what_there_is),
        cmocka_unit_test(text_and_strings_come_out_at_once),
        cmocka_unit_test(a_stop_string_takes_the_markers_within_it),
        cmocka_unit_test(jumbled_replies_parse_alike_however_they_are_cut),
        cmocka_unit_test(long_replies_are_no_harder),
    };
    return cmocka_run_group_tests(tests, load_vocabularies, free_vocabularies);
}
