#include "logprobs.h"

#include <math.h>

#include "base/utf8.h"

#define IMPOSSIBLE (-9999.0) /* OpenAI's stand-in for minus infinity */

static void put_logprob(writer *w, const char *key, float logprob) {
    put_number(w, key, isfinite(logprob) ? logprob : IMPOSSIBLE);
}

static str piece_of(const infer_model *model, infer_token token) {
    str piece;
    piece.data = infer_token_text(&piece.length, model, token);
    return piece;
}

/* Part of a character is spelled out, as OpenAI does, which keeps such tokens apart where they are keys. */
static void put_token(writer *w, const char *key, const infer_model *model, infer_token token) {
    const str piece = piece_of(model, token);
    if (infer_utf8_is_valid(piece.data, piece.length)) {
        put_string(w, key, piece);
        return;
    }
    put_literal(w, key, "\"bytes:");
    for (size_t i = 0; i < piece.length; i++)
        put_format(w, "\\\\x%02x", (unsigned char)piece.data[i]);
    put_raw(w, str_from("\""));
}

static void open_entry(writer *w, const infer_model *model, infer_logprob entry) {
    put_open(w, NULL, '{');
    put_int(w, "id", entry.token);
    put_token(w, "token", model, entry.token);
    put_logprob(w, "logprob", entry.logprob);
    put_bytes(w, "bytes", piece_of(model, entry.token));
}

size_t logprobs_add_entry(writer *entries, const infer_model *model, const infer_event *event) {
    const size_t n_before = entries->text.length;
    open_entry(entries, model, (infer_logprob){event->token, event->logprob});
    put_open(entries, "top_logprobs", '[');
    for (int32_t i = 0; i < event->n_top; i++) {
        open_entry(entries, model, event->top[i]);
        put_close(entries, "}");
    }
    put_close(entries, "]}");
    return entries->text.length - n_before;
}

/* Two tokens may have one spelling. The likelier comes first, and keeps the key. */
static void put_top_field(writer *w, const infer_model *model, infer_logprob entry,
                          const infer_logprob *earlier, int32_t n_earlier) {
    const str piece = piece_of(model, entry.token);
    for (int32_t i = 0; i < n_earlier; i++)
        if (str_equal(piece, piece_of(model, earlier[i].token)))
            return;
    put_token(w, NULL, model, entry.token);
    put_raw(w, str_from(":"));
    put_logprob(w, NULL, entry.logprob);
}

static size_t count_bytes(const logprob_columns *c) {
    return c->tokens.text.length + c->logprobs.text.length + c->tops.text.length + c->offsets.text.length;
}

size_t logprobs_add_row(logprob_columns *columns, const infer_model *model, infer_token token,
                        const infer_event *event, size_t offset) {
    const size_t n_before = count_bytes(columns);
    put_token(&columns->tokens, NULL, model, token);
    put_int(&columns->offsets, NULL, (int64_t)offset);
    if (!event) {
        put_literal(&columns->logprobs, NULL, "null");
        put_literal(&columns->tops, NULL, "null");
        return count_bytes(columns) - n_before;
    }
    put_logprob(&columns->logprobs, NULL, event->logprob);
    put_open(&columns->tops, NULL, '{');
    for (int32_t i = 0; i <= event->n_top; i++) /* the token itself is always among them */
        put_top_field(&columns->tops, model,
                      i < event->n_top ? event->top[i] : (infer_logprob){token, event->logprob}, event->top,
                      i);
    put_close(&columns->tops, "}");
    return count_bytes(columns) - n_before;
}

void logprobs_put_columns(writer *w, const char *key, logprob_columns *columns) {
    put_open(w, key, '{');
    put_array(w, "tokens", &columns->tokens);
    put_array(w, "token_logprobs", &columns->logprobs);
    put_array(w, "top_logprobs", &columns->tops);
    put_array(w, "text_offset", &columns->offsets);
    put_close(w, "}");
    logprobs_release(columns);
}

void logprobs_release(logprob_columns *columns) {
    writer_release(&columns->tokens);
    writer_release(&columns->logprobs);
    writer_release(&columns->tops);
    writer_release(&columns->offsets);
}
