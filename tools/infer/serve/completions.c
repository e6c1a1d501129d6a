/* /v1/completions: text is continued as it is, and may be echoed and scored. */
#include "base/utf8.h"
#include "generation.h"
#include "inputs.h"
#include "logprobs.h"
#include "routes.h"

enum {
    USUAL_MAX_TOKENS = 16 /* OpenAI's */
};

typedef struct choice {
    writer text;
    logprob_columns columns;
    bool has_begun;
    size_t n_prompt_bytes; /* that its tokens so far account for */
    size_t offset;         /* of the next token, in characters from the start of the prompt */
} choice;

static size_t count_characters(str text) {
    size_t n = 0;
    for (size_t i = 0; i < text.length; i++)
        n += !utf8_is_continuation(text.data[i]);
    return n;
}

static str text_of(const infer_prompt *prompt) {
    str text;
    text.data = infer_prompt_text(&text.length, prompt);
    return text;
}

/* The tokenizer may have added a token that the text lacks, such as BOS, or a space before one. */
static void pass_prompt_token(choice *c, str prompt, str piece) {
    const str rest = {prompt.data + c->n_prompt_bytes, prompt.length - c->n_prompt_bytes};
    if (!str_starts_with(rest, piece) && *piece.data == ' ')
        piece = (str){piece.data + 1, piece.length - 1};
    if (str_starts_with(rest, piece)) {
        c->n_prompt_bytes += piece.length;
        c->offset += count_characters(piece);
    }
}

static void add_row(choice *c, generation *g, str prompt, infer_token token, const infer_event *event) {
    const infer_model *model = g->exchange->service->model;
    str piece;
    piece.data = infer_token_text(&piece.length, model, token);
    const bool is_generated = event && event->kind == INFER_EVENT_TOKEN;
    if (is_generated && event->n_generated_tokens == 1)
        c->offset = count_characters(prompt);
    g->n_gathered_bytes += logprobs_add_row(&c->columns, model, token, event, c->offset);
    if (is_generated)
        c->offset += count_characters(piece);
    else
        pass_prompt_token(c, prompt, piece);
}

static bool wants_logprobs(const generation *g) {
    return g->settings.request.flags & INFER_REQUEST_LOGPROBS;
}

static infer_status gather(void *state, generation *g, const infer_prompt *prompt, const infer_event *event,
                           infer_error *error) {
    choice *c = state;
    const size_t n_before = c->text.text.length;
    if (g->echoes && !c->has_begun) {
        put_raw(&c->text, text_of(prompt));
        if (wants_logprobs(g))
            add_row(c, g, text_of(prompt), infer_prompt_tokens(NULL, prompt)[0], NULL);
    }
    c->has_begun = true;
    put_raw(&c->text, (str){event->text, event->text_length});
    g->n_gathered_bytes += c->text.text.length - n_before;
    if (wants_logprobs(g) && event->kind != INFER_EVENT_FINISHED && event->token >= 0)
        add_row(c, g, text_of(prompt), event->token, event);
    return c->text.has_failed ? FAIL_MEMORY(error, "the reply") : INFER_OK;
}

static bool has_news(const void *state) {
    const choice *c = state;
    return c->text.text.length > 0 || c->columns.tokens.text.length > 0;
}

static void put_choice(writer *w, void *state, const generation *g) {
    choice *c = state;
    put_string(w, "text", written(&c->text));
    writer_release(&c->text);
    if (wants_logprobs(g))
        logprobs_put_columns(w, "logprobs", &c->columns);
    else
        put_literal(w, "logprobs", "null");
}

static void release_choice(void *state) {
    choice *c = state;
    writer_release(&c->text);
    logprobs_release(&c->columns);
}

static infer_status prepare(exchange *x, const json_t *request, infer_error *error) {
    static const dialect completion = {"cmpl-",       "text_completion", "text_completion", sizeof(choice),
                                       gather,        has_news,          put_choice,        NULL,
                                       release_choice};
    TRY(fields_refuse(
        request, (unsupported_field[]){{"suffix", "\"\""}, {"add_special_tokens", "true"}, {NULL}}, error));
    generation *g;
    TRY(generation_begin(&g, x, &completion, request, USUAL_MAX_TOKENS, error));
    infer_request *r = &g->settings.request;
    TRY(field_bool(&g->echoes, request, "echo", error));
    TRY(field_int(&r->n_top_logprobs, request, "logprobs", 0, INFER_MAX_TOP_LOGPROBS, error));
    if (field_get(request, "logprobs"))
        r->flags |= INFER_REQUEST_LOGPROBS | (g->echoes ? INFER_REQUEST_PROMPT_LOGITS : 0);
    TRY(settings_read_response_format(&g->settings, x->service, request, error));
    TRY(inputs_add_prompts(x, request, "prompt", generation_room(g), error));
    return generation_add_choices(g, x, error);
}

const handler completion_handler = {prepare, generation_submit, generation_take, generation_conclude,
                                    generation_release};
