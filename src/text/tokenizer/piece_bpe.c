/* BPE over SentencePiece's spelling ("gemma4"): neighbours merge in the order of the file's list of merges,
 * within a line or within a run of line feeds. */
#include "text/tokenizer/merge_list.h"
#include "text/tokenizer/pieces.h"

typedef struct piece_bpe {
    string_index merges;
    piece_table pieces;
} piece_bpe;

static infer_status load(void *state, vocabulary *vocab, const gguf_file *file, arena *memory,
                         infer_error *error) {
    piece_bpe *self = state;
    infer_pieces_index(&self->pieces, vocab);
    return load_merge_list(&self->merges, file, memory, error);
}

/* Early files deny that they need BOS, and answer badly without it. */
static void overrule(vocabulary_info *info) {
    info->adds_bos = true;
}

static uint32_t rank_by_merges(void *user, str pair, size_t n_left) {
    encoder *encoder = user;
    const piece_bpe *self = encoder->state;
    return rank_in_merge_list(&self->merges, encoder, pair, n_left);
}

static infer_status encode(encoder *encoder, str text) {
    const piece_bpe *self = encoder->state;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        bool is_line_feeds = text.data[start] == '\n';
        while (end < text.length && (text.data[end] == '\n') == is_line_feeds)
            end++;
        str run = {text.data + start, end - start};
        infer_token whole = is_line_feeds ? find_plain_token(encoder->vocab, run) : -1;
        TRY(whole >= 0 ? emit_token(encoder, whole)
                       : infer_pieces_encode(encoder, &self->pieces, run, rank_by_merges));
    }
    return INFER_OK;
}

const tokenizer_model infer_tokenizer_piece_bpe = {
    .name = "gemma4",
    .state_bytes = sizeof(piece_bpe),
    .needs_valid_text = true,
    .load = load,
    .overrule = overrule,
    .decode = infer_pieces_decode,
    .encode = encode,
};
