/* /v1/chat/completions: the reply is parsed, as it comes, into reasoning, content and tool calls. */
#include "generation.h"
#include "inputs.h"
#include "logprobs.h"
#include "routes.h"

enum {
    CALL_ID_LENGTH = 9 /* Mistral's templates take no other */
};

/* Where the reasoning goes. */
enum {
    REASONING_IN_FIELD = 1 << 0,
    REASONING_IN_CONTENT = 1 << 1
};

typedef struct call {
    writer name, arguments;
} call;

typedef struct choice {
    infer_reply_parser *parser;
    uint32_t places; /* REASONING_* */
    writer content, reasoning, logprobs;
    call *calls;
    size_t n_calls, calls_capacity;
    size_t n_announced; /* the calls whose names have been written */
    bool has_role;      /* likewise */
    bool is_thinking;   /* inside the tags that were put in the content */
} choice;

/* ---- Gathering ---- */

static void set_thinking(choice *c, bool is_thinking) {
    if (c->is_thinking != is_thinking)
        put_raw(&c->content, str_from(is_thinking ? "<think>\n" : "\n</think>\n\n"));
    c->is_thinking = is_thinking;
}

/* False if memory ran out. */
static bool take_delta(choice *c, const infer_delta *delta) {
    const str text = {delta->text, delta->text_length};
    set_thinking(c, delta->kind == INFER_DELTA_REASONING && c->places & REASONING_IN_CONTENT);
    if (delta->kind == INFER_DELTA_CONTENT || c->is_thinking)
        put_raw(&c->content, text);
    if (delta->kind == INFER_DELTA_REASONING && c->places & REASONING_IN_FIELD)
        put_raw(&c->reasoning, text);
    if (delta->kind == INFER_DELTA_CALL) {
        if (!infer_reserve(NULL, &c->calls, &c->calls_capacity, c->n_calls + 1, sizeof *c->calls))
            return false;
        c->n_calls++;
    }
    if (delta->kind == INFER_DELTA_CALL || delta->kind == INFER_DELTA_ARGUMENTS) {
        writer *w =
            delta->kind == INFER_DELTA_CALL ? &c->calls[delta->call].name : &c->calls[delta->call].arguments;
        put_raw(w, text);
        return !w->has_failed;
    }
    return !c->content.has_failed && !c->reasoning.has_failed;
}

static infer_status gather(void *state, generation *g, const infer_prompt *prompt, const infer_event *event,
                           infer_error *error) {
    (void)prompt;
    choice *c = state;
    const service *service = g->exchange->service;
    TRY(infer_reply_parser_feed(c->parser, event, error));
    for (const infer_delta *delta; (delta = infer_reply_parser_next(c->parser));) {
        if (!take_delta(c, delta))
            return FAIL_MEMORY(error, "the reply");
        g->n_gathered_bytes += delta->text_length;
    }
    if (event->kind == INFER_EVENT_TOKEN && g->settings.request.flags & INFER_REQUEST_LOGPROBS)
        g->n_gathered_bytes += logprobs_add_entry(&c->logprobs, service->model, event);
    return INFER_OK;
}

/* ---- Writing ---- */

/* Arguments arrive in the order of their calls, so only the last that was announced can have more. */
static size_t first_call_with_news(const choice *c) {
    return c->n_announced - (c->n_announced > 0 && c->calls[c->n_announced - 1].arguments.text.length > 0);
}

static bool has_news(const void *state) {
    const choice *c = state;
    return !c->has_role || c->content.text.length > 0 || c->reasoning.text.length > 0 ||
           c->logprobs.text.length > 0 || first_call_with_news(c) < c->n_calls;
}

static void put_and_clear(writer *w, const char *key, writer *text) {
    put_string(w, key, written(text));
    writer_clear(text);
}

/* The id is ours, since a model may give its own late or twice. */
static void put_calls(writer *w, choice *c, bool streams) {
    put_open(w, "tool_calls", '[');
    for (size_t i = first_call_with_news(c); i < c->n_calls; i++) {
        put_open(w, NULL, '{');
        if (streams)
            put_int(w, "index", (int64_t)i);
        if (i >= c->n_announced) {
            char id[CALL_ID_LENGTH + 1];
            random_name(id, CALL_ID_LENGTH);
            put_name(w, "id", id);
            put_name(w, "type", "function");
        }
        put_open(w, "function", '{');
        if (i >= c->n_announced)
            put_and_clear(w, "name", &c->calls[i].name);
        put_and_clear(w, "arguments", &c->calls[i].arguments);
        put_close(w, "}}");
    }
    put_close(w, "]");
    c->n_announced = c->n_calls;
}

static void put_choice(writer *w, void *state, const generation *g) {
    choice *c = state;
    const bool streams = g->exchange->streams;
    if (streams && !c->has_role) { /* alone, as OpenAI's client counts a first chunk's logprobs twice */
        put_literal(w, "delta", "{\"role\":\"assistant\",\"content\":\"\"}");
        put_literal(w, "logprobs", "null");
        c->has_role = true;
        return;
    }
    put_open(w, streams ? "delta" : "message", '{');
    if (!streams)
        put_name(w, "role", "assistant");
    if (c->content.text.length > 0 || (!streams && c->n_calls == 0))
        put_and_clear(w, "content", &c->content);
    else if (!streams)
        put_literal(w, "content", "null");
    if (c->reasoning.text.length > 0)
        put_and_clear(w, "reasoning_content", &c->reasoning);
    if (first_call_with_news(c) < c->n_calls)
        put_calls(w, c, streams);
    put_close(w, "}");

    if (g->settings.request.flags & INFER_REQUEST_LOGPROBS && (!streams || c->logprobs.text.length > 0)) {
        put_open(w, "logprobs", '{');
        put_array(w, "content", &c->logprobs);
        put_close(w, "}");
        writer_release(&c->logprobs);
    } else {
        put_literal(w, "logprobs", "null");
    }
}

static const char *stop_reason(const void *state) {
    return ((const choice *)state)->n_calls > 0 ? "tool_calls" : "stop";
}

static void release_choice(void *state) {
    choice *c = state;
    infer_reply_parser_free(c->parser);
    writer_release(&c->content);
    writer_release(&c->reasoning);
    writer_release(&c->logprobs);
    for (size_t i = 0; i < c->n_calls; i++) {
        writer_release(&c->calls[i].name);
        writer_release(&c->calls[i].arguments);
    }
    infer_release(NULL, c->calls);
}

/* ---- Preparing ---- */

static infer_status read_logprobs(infer_request *r, const json_t *request, infer_error *error) {
    bool wants_logprobs = false;
    TRY(field_bool(&wants_logprobs, request, "logprobs", error));
    TRY(field_int(&r->n_top_logprobs, request, "top_logprobs", 0, INFER_MAX_TOP_LOGPROBS, error));
    if (r->n_top_logprobs > 0 && !wants_logprobs)
        return REFUSE(error, "top_logprobs: needs logprobs to be true");
    r->flags |= wants_logprobs ? INFER_REQUEST_LOGPROBS : 0;
    return INFER_OK;
}

static infer_status read_reasoning_format(uint32_t *places, const service *service, const json_t *request,
                                          infer_error *error) {
    str format = str_from(service->reasoning_format ? service->reasoning_format : "auto");
    TRY(field_string(&format, request, "reasoning_format", error));
    *places = str_is(format, "auto") || str_is(format, "deepseek") ? REASONING_IN_FIELD
              : str_is(format, "deepseek-legacy")                  ? REASONING_IN_FIELD | REASONING_IN_CONTENT
              : str_is(format, "none")                             ? REASONING_IN_CONTENT
                                                                   : 0;
    return *places ? INFER_OK : REFUSE(error, "reasoning_format: must be one of " REASONING_FORMATS);
}

static infer_status prepare(exchange *x, const json_t *request, infer_error *error) {
    static const dialect chat = {
        "chatcmpl-", "chat.completion", "chat.completion.chunk", sizeof(choice), gather, has_news,
        put_choice,  stop_reason,       release_choice};
    generation *g;
    TRY(generation_begin(&g, x, &chat, request, -1, error));
    TRY(read_logprobs(&g->settings.request, request, error));
    uint32_t places;
    TRY(read_reasoning_format(&places, x->service, request, error));
    infer_prompt *prompt;
    TRY(inputs_read_chat(&prompt, x, request, x->service->text_flags & INFER_TEXT_MUST_FIT, error));
    x->prompt_field = "messages";
    TRY(blame("messages", exchange_add_prompt(x, prompt, generation_room(g), error), error));
    infer_grammar *grammar;
    TRY(infer_grammar_from_chat(&grammar, prompt, error));
    TRY(settings_add_grammar(&g->settings, grammar, "tools or response_format", error));
    TRY(generation_add_choices(g, x, error));
    for (size_t i = 0; i < g->n_choices; i++) {
        choice *c = generation_choice(g, i);
        c->places = places;
        TRY(infer_reply_parser_create(&c->parser, prompt, error));
    }
    return INFER_OK;
}

const handler chat_handler = {prepare, generation_submit, generation_take, generation_conclude,
                              generation_release};
