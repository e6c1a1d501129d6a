#include "common/import/vocab_pipeline.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/vocabulary.h"

/* Patterns as checkpoints spell them. */
#define CONTRACTION      "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define WORD_LEAD        "[^\\r\\n\\p{L}\\p{N}]?"
#define LINES_AND_SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER(but)       "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" but "]"
#define LOWER(but)       "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" but "]"

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

#define GPT4(number)                                                                                         \
    CONTRACTION "|" WORD_LEAD "\\p{L}+|" number "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" LINES_AND_SPACES

#define QWEN35                                                                                               \
    CONTRACTION "|" WORD_LEAD "[\\p{L}\\p{M}]+|\\p{N}| "                                                     \
                "?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" LINES_AND_SPACES

#define CASED_WORDS(but, end)                                                                                \
    WORD_LEAD UPPER(but) "*" LOWER(but) "+" end "|" WORD_LEAD UPPER(but) "+" LOWER(but) "*" end

#define GPT4O(word_end, number)                                                                              \
    CASED_WORDS("", word_end) "|" number "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" LINES_AND_SPACES

#define KIMI_WORDS CASED_WORDS("&&[^\\p{Han}]", CONTRACTION "?")

const char infer_kimi_pattern[] =
    "[\\p{Han}]+|" KIMI_WORDS "|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" LINES_AND_SPACES;

#define DEEPSEEK_SCRIPTS "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+"

#define DEEPSEEK_V3                                                                                          \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"      \
    "| ?[\\p{P}\\p{S}]+[\\r\\n]*|" LINES_AND_SPACES

#define PUNCTUATION_RUNS "[\\p{P}[:punct:]]+"

static const struct known_splitting {
    const char *pre;
    const char *passes[MAX_PASSES];
    const char *whole_word_pre; /* the name to take instead under `ignore_merges` */
} known_splittings[] = {
    {"gpt-2", {GPT2}},
    {"smollm", {"\\p{N}", GPT2}},
    {"falcon", {PUNCTUATION_RUNS, GPT2, "\\p{N}+", "[0-9][0-9][0-9]"}},
    {"dbrx", {GPT4("\\p{N}{1,3}")}, "llama-bpe"},
    {"qwen2", {GPT4("\\p{N}")}},
    {"qwen35", {QWEN35}},
    {"gpt-4o", {GPT4O(CONTRACTION "?", "\\p{N}{1,3}")}},
    {"tekken", {GPT4O("", "\\p{N}")}},
    {"tekken-num3", {GPT4O("", "\\p{N}{1,3}(?=(?:\\p{N}{3})*(?!\\p{N}))|\\p{N}{1,2}")}},
    {"deepseek-v3", {"\\p{N}{1,3}", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+", DEEPSEEK_V3}},
    {"deepseek-coder", {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_SCRIPTS, "\\p{N}"}},
    {"deepseek-llm",
     {"[\\r\\n]", "\\s?[" DEEPSEEK_LETTERS "]+",
      "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+", "\\s+$", DEEPSEEK_SCRIPTS,
      "\\p{N}"}},
    {"kimi-k2", {infer_kimi_pattern}},
};

/* What the normalizer and the pre-tokenizer do, together. */
typedef struct steps {
    str passes[MAX_PASSES];
    size_t n_passes;
    bool is_byte_level, marks_spaces;
    bool drops_unmatched;
    text_pipeline *pipeline;
} steps;

static bool field_is(const json_t *object, const char *key, const char *text) {
    return str_is(json_text(json_object_get(object, key)), text);
}

static bool add_pass(steps *steps, str pattern) {
    if (steps->n_passes == MAX_PASSES)
        return false;
    steps->passes[steps->n_passes++] = pattern;
    return true;
}

static bool read_split(steps *steps, const json_t *step) {
    const json_t *pattern = json_object_get(step, "pattern");
    if (steps->marks_spaces)
        return field_is(pattern, "String", " "); /* Gemma's: no space is left for it to find */
    bool inverts = json_is_true(json_object_get(step, "invert"));
    bool keeps_only_matches = inverts && field_is(step, "behavior", "Removed");
    steps->drops_unmatched |= keeps_only_matches;
    return (keeps_only_matches || field_is(step, "behavior", "Isolated")) &&
           add_pass(steps, json_text(json_object_get(pattern, "Regex")));
}

/* False for a step that has no equivalent. */
static bool read_step(steps *steps, const json_t *step) {
    str type = json_text(json_object_get(step, "type"));
    if (str_is(type, "NFC")) /* ordinary text is in this form already */
        return true;
    if (str_is(type, "Split"))
        return read_split(steps, step);
    if (str_is(type, "Digits"))
        return add_pass(
            steps, str_from(json_is_true(json_object_get(step, "individual_digits")) ? "\\p{N}" : "\\p{N}+"));
    if (str_is(type, "Punctuation"))
        return field_is(step, "behavior", "Contiguous") && add_pass(steps, str_from(PUNCTUATION_RUNS));
    if (str_is(type, "ByteLevel")) {
        steps->is_byte_level = true;
        return !json_is_true(json_object_get(step, "add_prefix_space")) &&
               (json_is_false(json_object_get(step, "use_regex")) || add_pass(steps, str_from(GPT2)));
    }
    if (str_is(type, "Prepend")) {
        steps->pipeline->adds_space_prefix = true;
        return field_is(step, "prepend", SPACE_MARK);
    }
    if (str_is(type, "Replace")) {
        steps->marks_spaces = true;
        return field_is(json_object_get(step, "pattern"), "String", " ") &&
               field_is(step, "content", SPACE_MARK);
    }
    if (str_is(type, "Metaspace")) {
        steps->marks_spaces = true;
        steps->pipeline->splits_at_spaces = !json_is_false(json_object_get(step, "split"));
        steps->pipeline->adds_space_prefix |= !field_is(step, "prepend_scheme", "never") &&
                                              !json_is_false(json_object_get(step, "add_prefix_space"));
        return field_is(step, "replacement", SPACE_MARK);
    }
    return false;
}

static infer_status refuse_step(const json_t *step, infer_error *error) {
    char text[256] = {0};
    json_dumpb(step, text, sizeof text - 1, JSON_ENCODE_ANY);
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "GGUF has no equivalent of the step %s", text);
}

static infer_status read_steps(steps *steps, const json_t *step, const char *list_key, infer_error *error) {
    if (!step || json_is_null(step))
        return INFER_OK;
    if (field_is(step, "type", "Sequence")) {
        const json_t *list = json_object_get(step, list_key);
        for (size_t i = 0; i < json_array_size(list); i++)
            TRY(read_steps(steps, json_array_get(list, i), list_key, error));
    } else if (!read_step(steps, step)) {
        return refuse_step(step, error);
    }
    return INFER_OK;
}

/* Takes one character off `*pattern`. The escapes \r, \n and \x{HEX} count as what they stand for. */
static int32_t take_character(str *pattern) {
    int32_t character;
    size_t n_bytes = infer_utf8_decode(&character, pattern->data, pattern->length);
    if (str_starts_with(*pattern, str_from("\\r")) || str_starts_with(*pattern, str_from("\\n"))) {
        character = pattern->data[1] == 'r' ? '\r' : '\n';
        n_bytes = 2;
    } else if (str_starts_with(*pattern, str_from("\\x{"))) {
        char *end;
        character = (int32_t)strtol(pattern->data + strlen("\\x{"), &end, 16);
        n_bytes = (size_t)(end - pattern->data) + (*end == '}');
    }
    *pattern = (str){pattern->data + n_bytes, pattern->length - n_bytes};
    return character;
}

/* A NUL follows both. */
static bool is_same_pattern(str a, str b) {
    while (a.length > 0 && b.length > 0)
        if (take_character(&a) != take_character(&b))
            return false;
    return a.length == b.length;
}

static const struct known_splitting *find_splitting(const steps *steps) {
    /* A lone pass matches every character, so there is nothing for it to drop. */
    if (steps->drops_unmatched && steps->n_passes > 1)
        return NULL;
    for (size_t i = 0; i < COUNT(known_splittings); i++) {
        const char *const *passes = known_splittings[i].passes;
        size_t n = 0;
        while (n < steps->n_passes && passes[n] && is_same_pattern(steps->passes[n], str_from(passes[n])))
            n++;
        if (n == steps->n_passes && (n == MAX_PASSES || !passes[n]))
            return &known_splittings[i];
    }
    return NULL;
}

static infer_status read_bpe(text_pipeline *out, const json_t *tokenizer, infer_error *error) {
    const json_t *model = json_object_get(tokenizer, "model");
    if (!json_is_object(json_object_get(model, "vocab")) || !json_is_array(json_object_get(model, "merges")))
        return FAIL(error, INFER_ERROR_FORMAT, "expected an object model.vocab and an array model.merges");
    if (!field_is(model, "continuing_subword_prefix", "") || !field_is(model, "end_of_word_suffix", ""))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "BPE with a subword prefix or a word suffix is not supported");

    steps steps = {.pipeline = out};
    TRY(read_steps(&steps, json_object_get(tokenizer, "normalizer"), "normalizers", error));
    TRY(read_steps(&steps, json_object_get(tokenizer, "pre_tokenizer"), "pretokenizers", error));
    if (steps.marks_spaces && !steps.is_byte_level && steps.n_passes == 0 &&
        json_is_true(json_object_get(model, "byte_fallback"))) {
        out->model = TEXT_PIECE_BPE;
        return INFER_OK;
    }
    if (!steps.is_byte_level || steps.marks_spaces || out->adds_space_prefix)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "this BPE is neither byte-level nor in SentencePiece's style with byte fallback");

    const struct known_splitting *known = find_splitting(&steps);
    if (!known) {
        str last = steps.n_passes > 0 ? steps.passes[steps.n_passes - 1] : str_from("");
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "unknown pre-tokenizer, whose last pattern of %zu is \"%.*s\"", steps.n_passes,
                    STR_ARGS(last));
    }
    bool prefers_whole_words = json_is_true(json_object_get(model, "ignore_merges"));
    out->model = TEXT_BYTE_BPE;
    out->pre = prefers_whole_words && known->whole_word_pre ? known->whole_word_pre : known->pre;
    return INFER_OK;
}

static infer_status read_wordpiece(text_pipeline *out, const json_t *tokenizer, infer_error *error) {
    const json_t *model = json_object_get(tokenizer, "model");
    const json_t *normalizer = json_object_get(tokenizer, "normalizer");
    const json_t *splitter = json_object_get(tokenizer, "pre_tokenizer");
    if (!field_is(model, "continuing_subword_prefix", WORD_CONTINUES))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "WordPiece is supported only with the prefix " WORD_CONTINUES);
    if (!json_is_object(normalizer) || !json_is_object(splitter))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "WordPiece needs a BertNormalizer and a BertPreTokenizer");
    if (!field_is(normalizer, "type", "BertNormalizer") ||
        json_is_false(json_object_get(normalizer, "handle_chinese_chars")))
        return refuse_step(normalizer, error);
    if (!field_is(splitter, "type", "BertPreTokenizer"))
        return refuse_step(splitter, error);

    const json_t *strips_accents = json_object_get(normalizer, "strip_accents");
    out->model = TEXT_WORDPIECE;
    out->lowercases = !json_is_false(json_object_get(normalizer, "lowercase"));
    out->strips_accents = json_is_boolean(strips_accents) ? json_is_true(strips_accents) : out->lowercases;
    return INFER_OK;
}

infer_status infer_import_pipeline(text_pipeline *out, const json_t *tokenizer, infer_error *error) {
    *out = (text_pipeline){.pre = "default"};
    const json_t *model = json_object_get(tokenizer, "model");
    str type = json_text(json_object_get(model, "type"));
    if (type.length == 0) /* older files leave it to be told by the fields */
        type = str_from(json_object_get(model, "max_input_chars_per_word") ? "WordPiece" : "BPE");
    if (str_is(type, "BPE"))
        return read_bpe(out, tokenizer, error);
    if (str_is(type, "WordPiece"))
        return read_wordpiece(out, tokenizer, error);
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "%.*s tokenizers are not supported, only BPE and WordPiece",
                STR_ARGS(type));
}
