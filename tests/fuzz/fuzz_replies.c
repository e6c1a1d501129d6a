/* Reasoning, tool calls and stop strings. An input is a format, a kind of markers, a reply, a stop string and
 * a request. Without a request, a prompt that was made in advance serves. */
#include "fuzz/harness.h"

#include "calls/replies.h"
#include "engine/model.h"
#include "sample/grammar/matcher.h"

typedef struct conversation {
    const infer_model *model;
    infer_prompt *prompt;
    infer_grammar *grammar; /* or NULL */
} conversation;

static str_buffer templates[N_FORMATS];
static conversation usual[N_FORMATS][N_MARKER_KINDS];

static conversation converse(size_t format, marker_kind kind, const json_t *request) {
    conversation c = {vocabularies[kind]};
    infer_error error = {0};
    if (CREATED(c.prompt, try_prompt(&c.prompt, c.model, templates[format].data, request, &error), &error) &&
        !succeeded(infer_grammar_from_chat(&c.grammar, c.prompt, &error), &error))
        assert_null(c.grammar);
    return c;
}

void set_up_target(void) {
    load_vocabularies(NULL);
    json_t *stored = json_load_file(fixture_path("calls/replies.json").text, 0, NULL);
    json_t *request =
        json_pack("{sO sb}", "tools", json_object_get(stored, "tools"), "enable_thinking", true);
    for (size_t format = 0; format < N_FORMATS; format++) {
        templates[format] = read_template(format_names[format]);
        for (marker_kind kind = 0; kind < N_MARKER_KINDS; kind++) {
            usual[format][kind] = converse(format, kind, request);
            assert_non_null(usual[format][kind].grammar);
        }
    }
    json_decref(request);
    json_decref(stored);
}

static void assert_same_message(const json_t *found, const json_t *expected) {
    if (!json_equal(found, expected))
        fail_msg("found %s\nexpected %s", json_dumps(found, 0), json_dumps(expected, 0));
}

static json_t *parse_at_once(const infer_prompt *prompt, const char *reply, const char *stop) {
    const char *end = *stop ? strstr(reply, stop) : NULL;
    const str text = scratch_copy((str){reply, end ? (size_t)(end - reply) : strlen(reply)});
    reader r = begin_reading(prompt);
    read_event(&r,
               &(infer_event){.kind = INFER_EVENT_FINISHED, .text = text.data, .text_length = text.length});
    return end_reading(&r);
}

static bool is_complete_under(const infer_grammar *grammar, token_list tokens) {
    matcher *m;
    infer_error error = {0};
    if (!grammar || !CREATED(m, infer_matcher_create(&m, grammar, &error), &error))
        return false;
    for (size_t i = 0; i < tokens.n_tokens; i++)
        infer_matcher_accept(m, tokens.tokens[i]);
    const bool is_complete = infer_matcher_is_complete(m);
    infer_matcher_free(m);
    return is_complete;
}

/* The reader leaves as a string what Jansson refuses, and that includes large integers and NUL in a key. */
static bool has_whole_arguments(const json_t *call) {
    const json_t *arguments = json_object_get(call, "arguments");
    if (!json_is_string(arguments))
        return json_is_object(arguments);
    json_error_t fault;
    json_t *value = json_loadb(json_string_value(arguments), json_string_length(arguments),
                               JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &fault);
    const bool is_whole = value || json_error_code(&fault) == json_error_null_byte_in_key ||
                          json_error_code(&fault) == json_error_numeric_overflow;
    json_decref(value);
    return is_whole;
}

/* The grammar is slow, so it is asked only about a reply that it ought to refuse. */
static void assert_allowed_calls_are_whole(const conversation *c, token_list tokens, const json_t *message) {
    const json_t *calls = json_object_get(message, "calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        if (has_whole_arguments(json_array_get(calls, i)))
            continue;
        if (is_complete_under(c->grammar, tokens))
            fail_msg("the grammar allows %s", json_dumps(message, 0));
        return;
    }
}

static bool is_all_shown(const infer_model *model, token_list tokens) {
    for (size_t i = 0; i < tokens.n_tokens; i++)
        if (infer_tokenizer_is_silent(model->tokenizer, tokens.tokens[i]))
            return false;
    return true;
}

static void read_reply(const conversation *c, const char *reply, const char *stop) {
    const token_list tokens = tokens_of(c->model, reply);
    json_t *streamed = parse_tokens(c->model, c->prompt, tokens, stop), *other = NULL;
    if (is_all_shown(c->model, tokens) && is_utf8(str_from(reply)))
        other = parse_at_once(c->prompt, reply, stop);
    else if (!*stop && !strchr(reply, '\a'))
        other = parse_tokens(c->model, c->prompt, tokens, "\n\a"); /* which holds each newline back */
    if (other)
        assert_same_message(streamed, other);
    if (!*stop)
        assert_allowed_calls_are_whole(c, tokens, streamed);
    json_decref(other);
    json_decref(streamed);
    infer_release(NULL, tokens.tokens);
}

void fuzz_one(str input) {
    const size_t format = take_byte(&input) % N_FORMATS;
    const marker_kind kind = take_byte(&input) % N_MARKER_KINDS;
    const char *reply = scratch_string(take_part(&input)), *stop = scratch_string(take_part(&input));
    const str source = take_part(&input);
    json_t *request = json_loadb(source.data, source.length, JSON_ALLOW_NUL, NULL);
    const conversation c = request ? converse(format, kind, request) : usual[format][kind];
    if (c.prompt)
        read_reply(&c, reply, is_utf8(str_from(stop)) ? stop : "");
    if (request) {
        infer_grammar_free(c.grammar);
        infer_prompt_free(c.prompt);
    }
    json_decref(request);
}
