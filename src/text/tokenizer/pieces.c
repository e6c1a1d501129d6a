#include "text/tokenizer/pieces.h"

void infer_pieces_index(piece_table *table, const vocabulary *vocab) {
    for (int byte = 0; byte < 256; byte++)
        table->byte_tokens[byte] = find_plain_token(vocab, (str){&(char){(char)byte}, 1});
    for (infer_token token = 0; token < vocab->info.n_tokens; token++) {
        str spelling = vocab->spellings[token];
        int byte = infer_spelled_byte(spelling);
        if (byte >= 0)
            table->byte_tokens[byte] = token;
        for (size_t at = 1; at < spelling.length; at++)
            if (has_mark_at(spelling, at))
                table->joins_space[(uint8_t)spelling.data[at - 1]] = true;
    }
}

size_t infer_pieces_decode(char *out, str spelling) {
    size_t length = 0;
    for (size_t at = 0; at < spelling.length; length++) {
        bool is_space = has_mark_at(spelling, at);
        out[length] = is_space ? ' ' : spelling.data[at];
        at += is_space ? SPACE_MARK_BYTES : 1;
    }
    return length;
}

static infer_status encode_word(encoder *encoder, const piece_table *table, str word, pair_rank_fn *rank) {
    TRY(merge_word(encoder, word, rank));
    for (size_t start = 0, end; start < word.length; start = end) {
        end = encoder->merger.symbols[start].end;
        infer_token token = find_plain_token(encoder->vocab, (str){word.data + start, end - start});
        if (token >= 0)
            TRY(emit_token(encoder, token));
        for (size_t at = start; token < 0 && at < end; at++) {
            uint8_t byte = (uint8_t)word.data[at];
            if (table->byte_tokens[byte] < 0)
                return fail_missing_byte(encoder, byte);
            TRY(emit_token(encoder, table->byte_tokens[byte]));
        }
    }
    return INFER_OK;
}

static size_t spell(char *out, char byte) {
    if (byte != ' ') {
        *out = byte;
        return 1;
    }
    memcpy(out, SPACE_MARK, SPACE_MARK_BYTES);
    return SPACE_MARK_BYTES;
}

infer_status infer_pieces_encode(encoder *encoder, const piece_table *table, str text, pair_rank_fn *rank) {
    TRY(reset_buffer(encoder, &encoder->spelled, (text.length + 1) * SPACE_MARK_BYTES));
    char *bytes = encoder->spelled.data;
    str spelled = {bytes, encoder->vocab->info.adds_space_prefix ? spell(bytes, ' ') : 0};
    for (size_t at = 0; at < text.length; at++)
        spelled.length += spell(bytes + spelled.length, text.data[at]);

    for (size_t start = 0, end = 0; end < spelled.length;) {
        end = character_end(spelled, end);
        if (end < spelled.length &&
            (!has_mark_at(spelled, end) || table->joins_space[(uint8_t)bytes[end - 1]]))
            continue;
        TRY(encode_word(encoder, table, (str){bytes + start, end - start}, rank));
        start = end;
    }
    return INFER_OK;
}
