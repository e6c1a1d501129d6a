/* /tokenize, /detokenize and /apply-template, in llama.cpp's formats. They need no engine. */
#include "base/utf8.h"
#include "inputs.h"
#include "routes.h"

static void put_token_with_piece(writer *w, const infer_model *model, infer_token token) {
    str piece;
    piece.data = infer_token_text(&piece.length, model, token);
    put_open(w, NULL, '{');
    put_int(w, "id", token);
    if (infer_utf8_is_valid(piece.data, piece.length))
        put_string(w, "piece", piece);
    else
        put_bytes(w, "piece", piece);
    put_close(w, "}");
}

static infer_status tokenize(exchange *x, const json_t *request, infer_error *error) {
    const char *field = field_spelling(request, (const char *[]){"content", "prompt", NULL});
    str text = {0};
    bool adds_special = false, parses_special = true, shows_pieces = false;
    TRY(field_require(request, field, error));
    TRY(field_string(&text, request, field, error));
    TRY(field_bool(&adds_special, request, "add_special", error));
    TRY(field_bool(&parses_special, request, "parse_special", error));
    TRY(field_bool(&shows_pieces, request, "with_pieces", error));
    const uint32_t flags =
        (adds_special ? 0 : INFER_TEXT_NO_BOS) | (parses_special ? INFER_TEXT_PARSE_CONTROL : 0);
    const infer_model *model = x->service->model;
    infer_prompt *prompt;
    TRY(blame(field, infer_prompt_from_text(&prompt, model, text.data, text.length, flags, error), error));

    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, prompt);
    writer *w = &x->reply.bytes;
    put_open(w, NULL, '{');
    put_open(w, "tokens", '[');
    for (size_t i = 0; i < n_tokens && w->text.length <= MAX_REPLY_BYTES; i++)
        if (shows_pieces)
            put_token_with_piece(w, model, tokens[i]);
        else
            put_int(w, NULL, tokens[i]);
    put_close(w, "]}");
    infer_prompt_free(prompt);
    return exchange_reserve_reply(x, w->text.length, field, error);
}

/* Frees the prompt. */
static void reply_with_text(exchange *x, const char *key, infer_prompt *prompt) {
    str text;
    text.data = infer_prompt_text(&text.length, prompt);
    put_open(&x->reply.bytes, NULL, '{');
    put_string(&x->reply.bytes, key, text);
    put_close(&x->reply.bytes, "}");
    infer_prompt_free(prompt);
}

static infer_status detokenize(exchange *x, const json_t *request, infer_error *error) {
    infer_prompt *prompt;
    TRY(blame("tokens", inputs_read_tokens(&prompt, x->service, field_get(request, "tokens"), error), error));
    reply_with_text(x, "content", prompt);
    return exchange_reserve_reply(x, x->reply.bytes.text.length, "tokens", error);
}

static infer_status apply_template(exchange *x, const json_t *request, infer_error *error) {
    infer_prompt *prompt;
    TRY(inputs_read_chat(&prompt, x, request, false, error));
    reply_with_text(x, "prompt", prompt);
    return exchange_reserve_reply(x, x->reply.bytes.text.length, "messages", error);
}

const handler tokenize_handler = {tokenize}, detokenize_handler = {detokenize},
              template_handler = {apply_template};
