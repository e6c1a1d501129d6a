/* Byte-level BPE ("gpt2"): a pre-tokenizer splits the text into words, each byte is spelled as a printable
 * character, and neighbours merge in the order of the file's list of merges. */
#include "base/utf8.h"
#include "text/tokenizer/merge_list.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/splitter.h"

typedef struct byte_bpe {
    const pre_tokenizer *pre;
    splitter *splitter;
    string_index merges;
} byte_bpe;

/* -1 for a character outside the alphabet. */
static int byte_of(int32_t letter) {
    int byte = letter < 0x100    ? letter
               : letter <= 0x120 ? letter - 0x100
               : letter <= 0x142 ? letter - 0x121 + 0x7F
                                 : 0xAD;
    return letter_of_byte((uint8_t)byte) == letter ? byte : -1;
}

static infer_status load(void *state, vocabulary *vocab, const gguf_file *file, arena *memory,
                         infer_error *error) {
    byte_bpe *self = state;
    str name = str_from("");
    TRY(infer_gguf_get_string(&name, file, "tokenizer.ggml.pre", error));
    self->pre = infer_pre_tokenizer_find(name.length > 0 ? name : str_from("default"));
    if (!self->pre)
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "unknown pre-tokenizer \"%.*s\"; if a known one splits alike, override tokenizer.ggml.pre",
            STR_ARGS(name));
    vocab->info.adds_bos = self->pre->adds_bos;
    vocab->info.adds_sep = self->pre->adds_sep;
    TRY(load_merge_list(&self->merges, file, memory, error));
    return infer_splitter_create(&self->splitter, self->pre->passes, memory->allocator, error);
}

static void release(void *state) {
    infer_splitter_free(((byte_bpe *)state)->splitter);
}

/* A spelling that leaves the alphabet, as some added emoji do, stands for itself. */
static size_t decode(char *out, str spelling) {
    size_t length = 0;
    for (size_t at = 0; at < spelling.length; length++) {
        int32_t letter = (uint8_t)spelling.data[at];
        size_t n_bytes =
            letter < 0x80 ? 1 : infer_utf8_decode(&letter, spelling.data + at, spelling.length - at);
        int byte = byte_of(letter);
        if (byte < 0) {
            memcpy(out, spelling.data, spelling.length);
            return spelling.length;
        }
        out[length] = (char)byte;
        at += n_bytes;
    }
    return length;
}

static uint32_t rank_by_merges(void *user, str pair, size_t n_left) {
    encoder *encoder = user;
    const byte_bpe *self = encoder->state;
    return rank_in_merge_list(&self->merges, encoder, pair, n_left);
}

/* Trained vocabularies lack the bytes that their corpus lacked, such as some control characters, and their
 * own tokenizers skip those. Only a damaged one lacks printable ASCII. */
static infer_status encode_letters(encoder *encoder, str symbol) {
    for (size_t start = 0, end; start < symbol.length; start = end) {
        end = character_end(symbol, start);
        str letter = {symbol.data + start, end - start};
        infer_token token = find_plain_token(encoder->vocab, letter);
        char byte[2] = {0};
        if (token >= 0)
            TRY(emit_token(encoder, token));
        else if (decode(byte, letter) == 1 && byte[0] >= ' ' && byte[0] <= '~')
            return fail_missing_byte(encoder, (uint8_t)byte[0]);
    }
    return INFER_OK;
}

static infer_status encode_word(void *user, str bytes) {
    encoder *encoder = user;
    const byte_bpe *self = encoder->state;
    str_buffer *buffer = &encoder->spelled;
    TRY(reset_buffer(encoder, buffer, 2 * bytes.length + 4));
    for (size_t at = 0; at < bytes.length; at++)
        buffer->length +=
            infer_utf8_encode(buffer->data + buffer->length, letter_of_byte((uint8_t)bytes.data[at]));
    str word = {buffer->data, buffer->length};

    infer_token token = self->pre->prefers_whole_words ? find_plain_token(encoder->vocab, word) : -1;
    if (token >= 0)
        return emit_token(encoder, token);
    TRY(merge_word(encoder, word, rank_by_merges));
    for (size_t start = 0, end; start < word.length; start = end) {
        end = encoder->merger.symbols[start].end;
        str symbol = {word.data + start, end - start};
        token = find_plain_token(encoder->vocab, symbol);
        TRY(token >= 0 ? emit_token(encoder, token) : encode_letters(encoder, symbol));
    }
    return INFER_OK;
}

static infer_status encode(encoder *encoder, str text) {
    const byte_bpe *self = encoder->state;
    return infer_splitter_run(self->splitter, text, encode_word, encoder, encoder->error);
}

const tokenizer_model infer_tokenizer_byte_bpe = {
    .name = "gpt2",
    .state_bytes = sizeof(byte_bpe),
    .needs_valid_text = true,
    .load = load,
    .release = release,
    .decode = decode,
    .encode = encode,
};
