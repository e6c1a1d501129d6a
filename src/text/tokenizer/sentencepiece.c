/* SentencePiece's BPE ("llama"): spaces are spelled U+2581, neighbours merge in the order of their union's
 * score, and a character that is no token becomes byte tokens. */
#include "text/tokenizer/pieces.h"

typedef struct sentencepiece {
    const gguf_entry *scores; /* NULL: all are 0 */
    piece_table pieces;
} sentencepiece;

static infer_status load(void *state, vocabulary *vocab, const gguf_file *file, arena *memory,
                         infer_error *error) {
    (void)memory;
    sentencepiece *self = state;
    vocab->info.bos = 1;
    vocab->info.eos = 2;
    vocab->info.adds_bos = vocab->info.adds_space_prefix = true;
    TRY(infer_gguf_get_bool(&vocab->info.adds_space_prefix, file, "tokenizer.ggml.add_space_prefix", error));
    infer_pieces_index(&self->pieces, vocab);
    return infer_vocabulary_get_numbers(&self->scores, vocab, file, "tokenizer.ggml.scores", error);
}

static uint32_t rank_by_score(void *user, str pair, size_t n_left) {
    (void)n_left;
    const encoder *encoder = user;
    const sentencepiece *self = encoder->state;
    infer_token token = find_plain_token(encoder->vocab, pair);
    if (token < 0)
        return NO_MERGE;
    double stored = 0;
    if (self->scores)
        infer_gguf_item_float(&stored, self->scores, (size_t)token);
    /* A float's bits, rearranged so that they rise as it falls. Adding 0 makes -0 equal to +0. */
    float score = (float)stored + 0.0f;
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? bits : INT32_MAX - bits;
}

static infer_status encode(encoder *encoder, str text) {
    const sentencepiece *self = encoder->state;
    return infer_pieces_encode(encoder, &self->pieces, text, rank_by_score);
}

const tokenizer_model infer_tokenizer_sentencepiece = {
    .name = "llama",
    .state_bytes = sizeof(sentencepiece),
    .load = load,
    .decode = infer_pieces_decode,
    .encode = encode,
};
