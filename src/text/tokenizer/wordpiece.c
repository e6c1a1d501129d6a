/* WordPiece ("bert"): the text is normalized and cut into words, and a word takes the longest token that
 * fits, again and again. Where checkpoints put ## before a token that continues a word, GGUF puts a space
 * mark before one that starts it. The rules are those of the `tokenizers` library. */
#include <utf8proc.h>

#include "base/utf8.h"
#include "text/tokenizer/pieces.h"

enum {
    MAX_WORD_CHARACTERS = 100, /* a longer word is unknown, which also keeps the time linear */
    MAX_DECOMPOSED = 4         /* the longest canonical decomposition of a character */
};

typedef struct wordpiece {
    bool lowercases, strips_accents;
    infer_token unknown;
} wordpiece;

static infer_status load(void *state, vocabulary *vocab, const gguf_file *file, arena *memory,
                         infer_error *error) {
    (void)memory;
    wordpiece *self = state;
    self->lowercases = true;
    TRY(infer_gguf_get_bool(&self->lowercases, file, "tokenizer.ggml.normalizer.lowercase", error));
    self->strips_accents = self->lowercases;
    TRY(infer_gguf_get_bool(&self->strips_accents, file, "tokenizer.ggml.normalizer.strip_accents", error));

    /* The ids of BERT's own vocabulary. */
    self->unknown = 100;
    vocab->info.bos = 101;
    vocab->info.sep = 102;
    TRY(infer_vocabulary_get_token(&vocab->info.bos, vocab, file, "tokenizer.ggml.cls_token_id", error));
    TRY(infer_vocabulary_get_token(&self->unknown, vocab, file, "tokenizer.ggml.unknown_token_id", error));
    if (self->unknown < 0)
        return FAIL(error, INFER_ERROR_FORMAT, "WordPiece needs a valid tokenizer.ggml.unknown_token_id");

    vocab->info.adds_space_prefix = true;
    return INFER_OK;
}

/* Converters have written these flags in several ways, but every text is [CLS] ... [SEP]. */
static void overrule(vocabulary_info *info) {
    info->eos = info->sep;
    info->adds_bos = info->adds_eos = true;
    info->adds_sep = false;
}

/* The word so far, after a space mark. */
typedef struct word {
    size_t n_characters; /* may exceed those that `bytes` keeps */
    size_t length;
    char bytes[SPACE_MARK_BYTES + 4 * MAX_WORD_CHARACTERS];
} word;

/* The longest token at `*at`, which moves past it; or -1. */
static infer_token take_longest(const encoder *encoder, str text, size_t *at) {
    const size_t max_bytes = encoder->vocab->max_spelling_bytes;
    size_t start = *at, min_end = start == 0 ? SPACE_MARK_BYTES + 1 : start + 1;
    if (start > 0 && has_mark_at(text, start))
        return -1; /* the text's own U+2581 must not pass for the start of a word */
    size_t end = text.length - start < max_bytes ? text.length : start + max_bytes;
    for (; end >= min_end; end--) {
        bool splits_character = end < text.length && utf8_is_continuation(text.data[end]);
        infer_token token =
            splits_character ? -1 : find_plain_token(encoder->vocab, (str){text.data + start, end - start});
        if (token >= 0) {
            *at = end;
            return token;
        }
    }
    return -1;
}

/* A word that tokens cannot spell to its end is one unknown token. */
static infer_status encode_word(encoder *encoder, const word *word) {
    const wordpiece *self = encoder->state;
    if (word->n_characters > MAX_WORD_CHARACTERS)
        return emit_token(encoder, self->unknown);
    size_t n_before = encoder->out->n_tokens;
    for (size_t at = 0; at < word->length;) {
        infer_token token = take_longest(encoder, (str){word->bytes, word->length}, &at);
        if (token < 0) {
            encoder->out->n_tokens = n_before;
            return emit_token(encoder, self->unknown);
        }
        TRY(emit_token(encoder, token));
    }
    return INFER_OK;
}

static infer_status end_word(encoder *encoder, word *word) {
    if (word->n_characters > 0)
        TRY(encode_word(encoder, word));
    word->n_characters = 0;
    word->length = SPACE_MARK_BYTES;
    return INFER_OK;
}

static void extend_word(word *word, int32_t c) {
    if (++word->n_characters <= MAX_WORD_CHARACTERS)
        word->length += infer_utf8_encode(word->bytes + word->length, c);
}

/* BERT's list. The `tokenizers` library starts extension E at 2B920 rather than 2B820. */
static bool is_ideograph(int32_t c) {
    static const int32_t ranges[][2] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},
                                        {0x20000, 0x2A6DF}, {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF},
                                        {0x2F800, 0x2FA1F}};
    for (size_t i = 0; i < COUNT(ranges) && c >= ranges[i][0]; i++)
        if (c <= ranges[i][1])
            return true;
    return false;
}

typedef enum character_kind {
    CHARACTER_IN_WORD,
    CHARACTER_ALONE,
    CHARACTER_SPACE,
    CHARACTER_ACCENT,
    CHARACTER_DROPPED /* without ending the word */
} character_kind;

static character_kind kind_of(int32_t c) {
    switch (utf8proc_category(c)) {
    case UTF8PROC_CATEGORY_CC:
        return c == '\t' || c == '\n' || c == '\r' ? CHARACTER_SPACE : CHARACTER_DROPPED;
    case UTF8PROC_CATEGORY_CF:
    case UTF8PROC_CATEGORY_CO: return CHARACTER_DROPPED;
    case UTF8PROC_CATEGORY_ZS:
    case UTF8PROC_CATEGORY_ZL:
    case UTF8PROC_CATEGORY_ZP: return CHARACTER_SPACE;
    case UTF8PROC_CATEGORY_MN: return CHARACTER_ACCENT;
    case UTF8PROC_CATEGORY_PC:
    case UTF8PROC_CATEGORY_PD:
    case UTF8PROC_CATEGORY_PS:
    case UTF8PROC_CATEGORY_PE:
    case UTF8PROC_CATEGORY_PI:
    case UTF8PROC_CATEGORY_PF:
    case UTF8PROC_CATEGORY_PO: return CHARACTER_ALONE;
    case UTF8PROC_CATEGORY_SM:
    case UTF8PROC_CATEGORY_SC:
    case UTF8PROC_CATEGORY_SK: return c < 0x80 ? CHARACTER_ALONE : CHARACTER_IN_WORD;
    default: return c == 0xFFFD ? CHARACTER_DROPPED : is_ideograph(c) ? CHARACTER_ALONE : CHARACTER_IN_WORD;
    }
}

static infer_status add_character(encoder *encoder, word *word, int32_t c) {
    const wordpiece *self = encoder->state;
    character_kind kind = kind_of(c);
    if (kind == CHARACTER_DROPPED || (kind == CHARACTER_ACCENT && self->strips_accents))
        return INFER_OK;
    if (kind == CHARACTER_SPACE)
        return end_word(encoder, word);
    if (kind == CHARACTER_ALONE)
        TRY(end_word(encoder, word));
    extend_word(word, self->lowercases ? utf8proc_tolower(c) : c);
    if (self->lowercases && c == 0x130) /* İ, the one capital whose small form is two characters */
        extend_word(word, 0x307);
    return kind == CHARACTER_ALONE ? end_word(encoder, word) : INFER_OK;
}

static infer_status encode(encoder *encoder, str text) {
    const wordpiece *self = encoder->state;
    word word = {.length = SPACE_MARK_BYTES, .bytes = SPACE_MARK};
    for (size_t at = 0; at < text.length;) {
        int32_t c;
        at += infer_utf8_decode(&c, text.data + at, text.length - at);
        int32_t parts[MAX_DECOMPOSED] = {c};
        ptrdiff_t n_parts = 1;
        if (self->strips_accents && c >= 0x80)
            n_parts = utf8proc_decompose_char(c, parts, MAX_DECOMPOSED, UTF8PROC_DECOMPOSE, NULL);
        for (ptrdiff_t i = 0; i < n_parts && i < MAX_DECOMPOSED; i++)
            TRY(add_character(encoder, &word, parts[i]));
    }
    return end_word(encoder, &word);
}

const tokenizer_model infer_tokenizer_wordpiece = {
    .name = "bert",
    .state_bytes = sizeof(wordpiece),
    .needs_valid_text = true,
    .load = load,
    .overrule = overrule,
    .decode = infer_pieces_decode,
    .encode = encode,
};
