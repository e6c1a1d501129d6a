/* Text to tokens and back. A tokenizer is immutable, so threads may share it. */
#ifndef INFER_TEXT_TOKENIZER_H
#define INFER_TEXT_TOKENIZER_H

#include "base/str.h"
#include "gguf/gguf.h"

typedef struct tokenizer tokenizer;

/* The tokenizer borrows from the file, which must outlive it. */
infer_status infer_tokenizer_load(tokenizer **out, const gguf_file *file, const infer_allocator *allocator,
                                  infer_error *error);
void infer_tokenizer_free(tokenizer *tokenizer);

/* A pair of texts is BOS first EOS SEP second EOS, each of the three if it is added. In WordPiece, BOS is
 * [CLS] and EOS is [SEP], which is thus not added again. */
typedef struct vocabulary_info {
    int32_t n_tokens;
    infer_token bos, eos, sep; /* -1 if absent */
    bool adds_bos, adds_eos, adds_sep;
    bool adds_space_prefix; /* encoding puts a space before the text */
} vocabulary_info;

const vocabulary_info *infer_tokenizer_info(const tokenizer *tokenizer);

/* These take a token of the vocabulary. The text of a control token is its spelling. */
str infer_tokenizer_text(const tokenizer *tokenizer, infer_token token);
bool infer_tokenizer_is_silent(const tokenizer *tokenizer, infer_token token); /* control, unknown, unused */
bool infer_tokenizer_is_added(const tokenizer *tokenizer, infer_token token);  /* user-defined */
bool infer_tokenizer_ends_generation(const tokenizer *tokenizer, infer_token token);

/* Start from {.allocator = ...}, and free `tokens` with infer_release. */
typedef struct token_list {
    const infer_allocator *allocator;
    infer_token *tokens;
    size_t n_tokens, capacity;
} token_list;

typedef struct encode_options {
    bool add_bos_eos;   /* as far as the vocabulary asks for them */
    bool parse_control; /* a control token spelled in the text becomes that token */
    /* Optional, one per byte of text. With it, a control token is parsed only if all its bytes are nonzero
     * here, and a BOS or EOS that the text itself supplies is not added again. */
    const uint8_t *from_template;
    /* Optional. Encoding gives up with INFER_ERROR_CONTEXT once the list is sure to outgrow this. WordPiece
     * takes a word's tokens back if it proves unknown, so it may give up as much as a word too soon. */
    size_t max_tokens;
} encode_options;

/* Appends the tokens of `text`, which may be invalid UTF-8. On failure, none are appended. */
infer_status infer_tokenizer_encode(token_list *out, const tokenizer *tokenizer, str text,
                                    const encode_options *options, infer_error *error);

#endif
