/* Tokens in SentencePiece's spelling: raw UTF-8 with U+2581 for a space, and <0xXX> for a lone byte. */
#ifndef INFER_TOKENIZER_PIECES_H
#define INFER_TOKENIZER_PIECES_H

#include "text/tokenizer/model.h"

enum {
    SPACE_MARK_BYTES = sizeof SPACE_MARK - 1
};

static inline bool has_mark_at(str text, size_t at) {
    return text.data[at] == SPACE_MARK[0] &&
           str_starts_with((str){text.data + at, text.length - at}, str_from(SPACE_MARK));
}

typedef struct piece_table {
    infer_token byte_tokens[256]; /* -1 where there is none */
    /* Whether some token has this byte before a space mark. Where none has, no merge can cross, so the text
     * is merged word by word with the same result and a far smaller queue. */
    bool joins_space[256];
} piece_table;

/* Fills the zeroed `table`. */
void infer_pieces_index(piece_table *table, const vocabulary *vocab);

/* A model's `decode`. */
size_t infer_pieces_decode(char *out, str spelling);

/* Merges `text` by `rank`, whose user is the encoder, and appends its tokens. A character that is no token
 * becomes byte tokens. */
infer_status infer_pieces_encode(encoder *encoder, const piece_table *table, str text, pair_rank_fn *rank);

#endif
