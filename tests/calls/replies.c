#include "calls/replies.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "engine/model.h"
#include "gguf/writer.h"
#include "sample/grammar/matcher.h"
#include "text/reply.h"

infer_model *vocabularies[N_MARKER_KINDS];

const char *const format_names[N_FORMATS] = {"qwen",    "qwen-tags",   "llama",
                                             "gemma",   "gpt-oss",     "mistral-nemo",
                                             "mistral", "deepseek-r1", "deepseek-v3.1"};

infer_model *load_vocabulary(marker_kind kind, const infer_allocator *allocator) {
    enum {
        NORMAL = 1,
        CONTROL = 3,
        USER_DEFINED = 4,
        BYTE = 6
    };
    static const char *const controls[] = {"<unk>", "<s>", "</s>", "<|return|>", "<|call|>", "<|pad|>"};
    static const char *const words[] = {"▁", "\n</parameter>\n", "\"}", "\",", "null", "True"};
    static const char *const markers[] = {"<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "<|python_tag|>",
                                          "<|channel>",
                                          "<channel|>",
                                          "<|tool_call>",
                                          "<tool_call|>",
                                          "<|\"|>",
                                          "<|start|>",
                                          "<|channel|>",
                                          "<|constrain|>",
                                          "<|message|>",
                                          "<|end|>",
                                          "[THINK]",
                                          "[/THINK]",
                                          "[TOOL_CALLS]",
                                          "[CALL_ID]",
                                          "[ARGS]",
                                          "<｜tool▁sep｜>",
                                          "<｜tool▁call▁begin｜>",
                                          "<｜tool▁call▁end｜>",
                                          "<｜tool▁calls▁begin｜>",
                                          "<｜tool▁calls▁end｜>"};
    char bytes[256][8];
    str tokens[COUNT(controls) + COUNT(bytes) + COUNT(words) + COUNT(markers)];
    int32_t types[COUNT(tokens)];
    size_t n = 0;
    for (size_t i = 0; i < COUNT(controls); i++, n++)
        tokens[n] = str_from(controls[i]), types[n] = CONTROL;
    for (size_t i = 0; i < COUNT(bytes); i++, n++) {
        snprintf(bytes[i], sizeof bytes[i], "<0x%02X>", (unsigned)i);
        tokens[n] = str_from(bytes[i]), types[n] = BYTE;
    }
    for (size_t i = 0; i < COUNT(words); i++, n++)
        tokens[n] = str_from(words[i]), types[n] = NORMAL;
    for (size_t i = 0; i < COUNT(markers); i++, n++)
        tokens[n] = str_from(markers[i]), types[n] = (const int32_t[]){CONTROL, USER_DEFINED, NORMAL}[kind];

    gguf_writer *writer;
    infer_error error;
    assert_ok(infer_gguf_writer_create(&writer, NULL, &error), error);
    infer_gguf_set_string(writer, "general.architecture", str_from("llama"));
    infer_gguf_set_string(writer, "tokenizer.ggml.model", str_from("llama"));
    infer_gguf_set_bool(writer, "tokenizer.ggml.add_space_prefix", false);
    infer_gguf_set_array(writer, "tokenizer.ggml.tokens", GGUF_STRING, tokens, n);
    infer_gguf_set_array(writer, "tokenizer.ggml.token_type", GGUF_I32, types, n);
    str_buffer file = {0};
    assert_ok(infer_gguf_write_header(writer, infer_gguf_sink_buffer, &file, &error), error);
    infer_gguf_writer_free(writer);
    const test_path path = scratch_path("vocabulary.gguf");
    remove(path.text); /* an earlier model may still map it */
    write_file(path.text, file.data, file.length);
    infer_str_release(&file);

    infer_model *model;
    const infer_model_options options = {sizeof options, allocator, .flags = INFER_MODEL_VOCABULARY_ONLY};
    assert_ok(infer_model_load(&model, path.text, &options, &error), error);
    return model;
}

int load_vocabularies(void **state) {
    (void)state;
    for (marker_kind kind = 0; kind < N_MARKER_KINDS; kind++)
        vocabularies[kind] = load_vocabulary(kind, NULL);
    return 0;
}

int free_vocabularies(void **state) {
    (void)state;
    for (marker_kind kind = 0; kind < N_MARKER_KINDS; kind++)
        infer_model_free(vocabularies[kind]);
    return 0;
}

/* ---- Prompts ---- */

str_buffer read_template(const char *format_name) {
    char relative[128];
    snprintf(relative, sizeof relative, "calls/templates/%s.jinja", format_name);
    return read_file(fixture_path(relative).text);
}

json_t *json_from(const char *text) {
    char *copy = strdup(text);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_error_t fault;
    json_t *json = json_loads(copy, JSON_ALLOW_NUL, &fault);
    free(copy);
    if (!json)
        fail_msg("%s in %s", fault.text, text);
    return json;
}

infer_status try_prompt(infer_prompt **out, const infer_model *model, const char *source,
                        const json_t *request, infer_error *error) {
    char *text = json_dumps(request, 0);
    const infer_chat chat = {.size = sizeof chat,
                             .request_json = text,
                             .request_json_length = strlen(text),
                             .messages = &(infer_message){"user", "Go.", 3},
                             .n_messages = !json_object_get(request, "messages"),
                             .template_source = source,
                             .template_source_length = strlen(source),
                             .unix_time = 1709622489, /* as in chat/oracle.py */
                             .flags = INFER_CHAT_OPENAI};
    const infer_status status = infer_prompt_from_chat(out, model, &chat, error);
    free(text);
    return status;
}

infer_prompt *make_prompt_under(const infer_model *model, str_buffer source, const char *request) {
    json_t *json = json_from(request);
    infer_prompt *prompt;
    infer_error error;
    assert_ok(try_prompt(&prompt, model, source.data, json, &error), error);
    json_decref(json);
    infer_str_release(&source);
    return prompt;
}

infer_prompt *make_prompt(const infer_model *model, const char *format_name, const char *request) {
    return make_prompt_under(model, read_template(format_name), request);
}

/* Bytes, but for control and added tokens. The encoder would take the ▁ of a plain marker for a space. */
token_list tokens_of(const infer_model *model, const char *reply) {
    enum {
        FIRST_BYTE = 6
    };
    token_list list = {NULL, infer_alloc(NULL, strlen(reply), sizeof *list.tokens)};
    for (str rest = str_from(reply); rest.length > 0;) {
        infer_token token = FIRST_BYTE + (unsigned char)rest.data[0];
        for (infer_token t = 0; strchr("<[", rest.data[0]) && t < model->info.n_vocab; t++)
            if (infer_tokenizer_is_silent(model->tokenizer, t) ||
                infer_tokenizer_is_added(model->tokenizer, t))
                token = str_starts_with(rest, infer_tokenizer_text(model->tokenizer, t)) ? t : token;
        const size_t n_bytes = infer_tokenizer_text(model->tokenizer, token).length;
        list.tokens[list.n_tokens++] = token;
        rest = (str){rest.data + n_bytes, rest.length - n_bytes};
    }
    return list;
}

/* ---- Parsing ---- */

reader begin_reading(const infer_prompt *prompt) {
    reader r = {.calls = json_array()};
    infer_error error;
    assert_ok(infer_reply_parser_create(&r.parser, prompt, &error), error);
    return r;
}

static json_t *string_from(const char *text, size_t length) {
    json_t *string = json_stringn(text ? text : "", length);
    assert_non_null(string); /* it is valid UTF-8 */
    return string;
}

static json_t *take_string(str_buffer *buffer) {
    json_t *string = string_from(buffer->data, buffer->length);
    infer_str_release(buffer);
    return string;
}

static json_t *last_call(const reader *r) {
    return json_array_get(r->calls, json_array_size(r->calls) - 1);
}

static void end_call(reader *r) {
    json_t *text = take_string(&r->arguments);
    json_t *parsed = json_loadb(json_string_value(text), json_string_length(text), JSON_ALLOW_NUL, NULL);
    json_object_set(last_call(r), "arguments", parsed ? parsed : text);
    json_decref(parsed);
    json_decref(text);
}

void read_event(reader *r, const infer_event *event) {
    infer_error error;
    assert_ok(infer_reply_parser_feed(r->parser, event, &error), error);
    for (const infer_delta *d; (d = infer_reply_parser_next(r->parser));) {
        assert_true(d->text_length > 0);
        json_t *text = string_from(d->text, d->text_length);
        if (d->kind == INFER_DELTA_CALL) {
            end_call(r);
            json_array_append_new(r->calls, json_pack("{sO}", "name", text));
        } else if (d->kind == INFER_DELTA_CALL_ID) {
            json_object_set(last_call(r), "id", text);
        } else {
            str_buffer *to = d->kind == INFER_DELTA_CONTENT     ? &r->content
                             : d->kind == INFER_DELTA_REASONING ? &r->reasoning
                                                                : &r->arguments;
            assert_true(infer_str_append(to, d->text, d->text_length));
        }
        assert_int_equal(d->call, d->kind >= INFER_DELTA_CALL ? (int32_t)json_array_size(r->calls) - 1 : -1);
        json_decref(text);
    }
}

json_t *end_reading(reader *r) {
    end_call(r);
    infer_reply_parser_free(r->parser);
    return json_pack("{so so so}", "reasoning", take_string(&r->reasoning), "content",
                     take_string(&r->content), "calls", r->calls);
}

static infer_event event_of(infer_event_kind kind, infer_token token, str text) {
    return (infer_event){.kind = kind, .token = token, .text = text.data, .text_length = text.length};
}

json_t *parse_tokens(const infer_model *model, const infer_prompt *prompt, token_list tokens,
                     const char *stop) {
    reader r = begin_reading(prompt);
    reply_stream *stream;
    infer_error error;
    assert_ok(infer_reply_create(&stream, &stop, 1, model->max_token_bytes, NULL, &error), error);
    for (size_t i = 0; i < tokens.n_tokens && !infer_reply_stopped(stream); i++) {
        const infer_token token = tokens.tokens[i];
        const bool is_silent = infer_tokenizer_is_silent(model->tokenizer, token);
        const str piece = is_silent ? (str){0} : infer_tokenizer_text(model->tokenizer, token);
        infer_event event = event_of(INFER_EVENT_TOKEN, token, infer_reply_push(stream, piece));
        event.n_held_bytes = infer_reply_count_held(stream);
        read_event(&r, &event);
        infer_reply_recycle(stream);
    }
    const infer_event last = event_of(INFER_EVENT_FINISHED, -1, infer_reply_finish(stream));
    read_event(&r, &last);
    infer_reply_free(stream);
    return end_reading(&r);
}

static void assert_same_message(json_t *found, const json_t *message, const char *reply) {
    json_t *expected = json_from("{'reasoning': '', 'content': '', 'calls': []}");
    json_object_update(expected, (json_t *)message);
    if (!json_equal(found, expected))
        fail_msg("%s\n  gave     %s\n  expected %s", reply, json_dumps(found, 0), json_dumps(expected, 0));
    json_decref(expected);
    json_decref(found);
}

void assert_parses(const infer_model *model, const infer_prompt *prompt, const char *reply,
                   const json_t *message) {
    const token_list tokens = tokens_of(model, reply);
    assert_same_message(parse_tokens(model, prompt, tokens, ""), message, reply);
    assert_same_message(parse_tokens(model, prompt, tokens, ".\a"), message, reply); /* holds each "." back */
    infer_release(NULL, tokens.tokens);

    const size_t length = model == vocabularies[MARKERS_PLAIN] ? strlen(reply) : 0;
    for (size_t cut = 0; cut < length; cut += infer_utf8_decode(&(int32_t){0}, reply + cut, length - cut)) {
        reader r = begin_reading(prompt);
        const infer_event events[] = {event_of(INFER_EVENT_TOKEN, -1, (str){reply, cut}),
                                      event_of(INFER_EVENT_FINISHED, -1, str_from(reply + cut))};
        read_event(&r, &events[0]);
        read_event(&r, &events[1]);
        assert_same_message(end_reading(&r), message, reply);
    }
}

bool is_allowed(const infer_model *model, const infer_prompt *prompt, const char *reply) {
    infer_grammar *grammar;
    matcher *m;
    infer_error error;
    assert_ok(infer_grammar_from_chat(&grammar, prompt, &error), error);
    assert_non_null(grammar);
    assert_ok(infer_matcher_create(&m, grammar, &error), error);
    const token_list tokens = tokens_of(model, reply);
    for (size_t i = 0; i < tokens.n_tokens; i++)
        infer_matcher_accept(m, tokens.tokens[i]);
    const bool is_complete = infer_matcher_is_complete(m);
    assert_ok(infer_matcher_status(m, &error), error);
    infer_release(NULL, tokens.tokens);
    infer_matcher_free(m);
    infer_grammar_free(grammar);
    return is_complete;
}
