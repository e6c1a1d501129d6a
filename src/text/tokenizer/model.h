/* A tokenizer model, as tokenizer.ggml.model names it: how plain text becomes tokens, and how a token spells
 * its bytes. Special tokens, BOS and EOS are dealt with before it is called. A new model is one file and a
 * line in tokenizer.c. */
#ifndef INFER_TOKENIZER_MODEL_H
#define INFER_TOKENIZER_MODEL_H

#include "base/error.h"
#include "text/tokenizer/merge.h"
#include "text/tokenizer/vocabulary.h"

/* The output and the scratch space of one call to infer_tokenizer_encode. */
typedef struct encoder {
    token_list *out;
    const vocabulary *vocab;
    const void *state; /* the model's */
    infer_error *error;
    size_t max_tokens; /* of `out` */
    merger merger;
    str_buffer valid;   /* a copy of text that had faulty bytes */
    str_buffer spelled; /* the text or one word, as tokens spell it */
    str_buffer key;     /* room to look a pair up */
} encoder;

typedef struct tokenizer_model {
    const char *name;
    size_t state_bytes;
    bool needs_valid_text; /* `encode` then gets U+FFFD for each faulty byte */
    /* Fills the zeroed `state`, and puts the model's defaults in vocab->info. */
    infer_status (*load)(void *state, vocabulary *vocab, const gguf_file *file, arena *memory,
                         infer_error *error);
    /* Optional. Sets what holds whatever the file's ids and flags say. */
    void (*overrule)(vocabulary_info *info);
    /* Optional. Also called after a failed load. */
    void (*release)(void *state);
    /* Writes the bytes of a normal token, which are no more than its spelling's, and counts them. */
    size_t (*decode)(char *out, str spelling);
    /* Appends the tokens of the text between two special tokens. It is not empty. */
    infer_status (*encode)(encoder *encoder, str text);
} tokenizer_model;

extern const tokenizer_model infer_tokenizer_sentencepiece, infer_tokenizer_byte_bpe,
    infer_tokenizer_piece_bpe, infer_tokenizer_wordpiece;

static inline infer_status require_room(const encoder *encoder, size_t n_tokens) {
    if (encoder->out->n_tokens + n_tokens > encoder->max_tokens)
        return FAIL(encoder->error, INFER_ERROR_CONTEXT, "the text has more than %zu tokens",
                    encoder->max_tokens);
    return INFER_OK;
}

static inline infer_status emit_token(encoder *encoder, infer_token token) {
    token_list *out = encoder->out;
    TRY(require_room(encoder, 1));
    if (!infer_reserve(out->allocator, &out->tokens, &out->capacity, out->n_tokens + 1, sizeof token))
        return FAIL_MEMORY(encoder->error, "the tokens");
    out->tokens[out->n_tokens++] = token;
    return INFER_OK;
}

/* Empties a scratch buffer and makes room for `n_bytes` in it. */
static inline infer_status reset_buffer(encoder *encoder, str_buffer *buffer, size_t n_bytes) {
    buffer->length = 0;
    if (!infer_reserve(buffer->allocator, &buffer->data, &buffer->capacity, n_bytes, 1))
        return FAIL_MEMORY(encoder->error, "tokenizing");
    return INFER_OK;
}

/* Leaves the word's symbols in encoder->merger. `rank` gets the encoder as its user. */
static inline infer_status merge_word(encoder *encoder, str word, pair_rank_fn *rank) {
    if (word.length > encoder->vocab->max_spelling_bytes)
        TRY(require_room(encoder, word.length / encoder->vocab->max_spelling_bytes));
    TRY(reset_buffer(encoder, &encoder->key, word.length + 1));
    if (!infer_merge(&encoder->merger, word, rank, encoder))
        return FAIL_MEMORY(encoder->error, "tokenizing");
    return INFER_OK;
}

static inline infer_status fail_missing_byte(encoder *encoder, uint8_t byte) {
    return FAIL(encoder->error, INFER_ERROR_FORMAT,
                "the vocabulary has no token for the byte 0x%02X in the text", byte);
}

#endif
