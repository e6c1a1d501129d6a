/* SentencePiece's BPE ("llama"): spaces are spelled U+2581, neighbours merge in the order of their union's
 * score, and a character that is no token becomes byte tokens. */
#include "text/tokenizer/model.h"

static const str space_mark = {"\xE2\x96\x81", 3};

typedef struct sentencepiece {
    const gguf_entry *scores;     /* NULL: all are 0 */
    infer_token byte_tokens[256]; /* -1 where there is none */
    /* Whether some token has this byte before a space mark. Where none has, no merge can cross, so the text
     * is merged word by word with the same result and a far smaller queue. */
    bool joins_space[256];
} sentencepiece;

static bool has_mark_at(str text, size_t at) {
    return text.data[at] == space_mark.data[0] &&
           str_starts_with((str){text.data + at, text.length - at}, space_mark);
}

static infer_status load(void *state, vocabulary *vocab, const gguf_file *file, arena *memory,
                         infer_error *error) {
    (void)memory;
    sentencepiece *self = state;
    vocab->info.bos = 1;
    vocab->info.eos = 2;
    vocab->info.adds_bos = vocab->info.adds_space_prefix = true;
    TRY(infer_gguf_get_bool(&vocab->info.adds_space_prefix, file, "tokenizer.ggml.add_space_prefix", error));
    TRY(infer_vocabulary_get_numbers(&self->scores, vocab, file, "tokenizer.ggml.scores", error));

    for (int byte = 0; byte < 256; byte++)
        self->byte_tokens[byte] = find_plain_token(vocab, (str){&(char){(char)byte}, 1});
    for (infer_token token = 0; token < vocab->info.n_tokens; token++) {
        str spelling = vocab->spellings[token];
        int byte = infer_spelled_byte(spelling);
        if (byte >= 0)
            self->byte_tokens[byte] = token;
        for (size_t at = 1; at < spelling.length; at++)
            if (has_mark_at(spelling, at))
                self->joins_space[(uint8_t)spelling.data[at - 1]] = true;
    }
    return INFER_OK;
}

static size_t decode(char *out, str spelling) {
    size_t length = 0;
    for (size_t at = 0; at < spelling.length; length++) {
        bool is_space = has_mark_at(spelling, at);
        out[length] = is_space ? ' ' : spelling.data[at];
        at += is_space ? space_mark.length : 1;
    }
    return length;
}

static uint32_t rank_by_score(void *user, str pair, size_t n_left) {
    (void)n_left;
    const encoder *encoder = user;
    const sentencepiece *self = encoder->state;
    infer_token token = find_plain_token(encoder->vocab, pair);
    if (token < 0)
        return NO_RANK;
    double stored = 0;
    if (self->scores)
        infer_gguf_item_float(&stored, self->scores, (size_t)token);
    /* A float's bits, rearranged so that they rise as it falls. Adding 0 makes -0 equal to +0. */
    float score = (float)stored + 0.0f;
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? bits : INT32_MAX - bits;
}

static infer_status encode_word(encoder *encoder, str word) {
    const sentencepiece *self = encoder->state;
    if (!infer_merge(&encoder->merger, word, rank_by_score, encoder))
        return FAIL_MEMORY(encoder->error, "tokenizing");
    for (size_t start = 0, end; start < word.length; start = end) {
        end = encoder->merger.symbols[start].end;
        infer_token token = find_plain_token(encoder->vocab, (str){word.data + start, end - start});
        if (token >= 0)
            TRY(emit_token(encoder, token));
        for (size_t at = start; token < 0 && at < end; at++) {
            uint8_t byte = (uint8_t)word.data[at];
            if (self->byte_tokens[byte] < 0)
                return fail_missing_byte(encoder, byte);
            TRY(emit_token(encoder, self->byte_tokens[byte]));
        }
    }
    return INFER_OK;
}

static size_t spell(char *out, char byte) {
    if (byte != ' ') {
        *out = byte;
        return 1;
    }
    memcpy(out, space_mark.data, space_mark.length);
    return space_mark.length;
}

static infer_status encode(encoder *encoder, str text) {
    const sentencepiece *self = encoder->state;
    TRY(reset_buffer(encoder, &encoder->text, (text.length + 1) * space_mark.length));
    char *bytes = encoder->text.data;
    str spelled = {bytes, encoder->vocab->info.adds_space_prefix ? spell(bytes, ' ') : 0};
    for (size_t at = 0; at < text.length; at++)
        spelled.length += spell(bytes + spelled.length, text.data[at]);

    for (size_t start = 0, end = 0; end < spelled.length;) {
        end = character_end(spelled, end);
        if (end < spelled.length &&
            (!has_mark_at(spelled, end) || self->joins_space[(uint8_t)bytes[end - 1]]))
            continue;
        TRY(encode_word(encoder, (str){bytes + start, end - start}));
        start = end;
    }
    return INFER_OK;
}

const tokenizer_model infer_tokenizer_sentencepiece = {
    .name = "llama",
    .state_bytes = sizeof(sentencepiece),
    .load = load,
    .decode = decode,
    .encode = encode,
};
