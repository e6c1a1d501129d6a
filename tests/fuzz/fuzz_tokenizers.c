/* Vocabularies, and the texts that they meet. An input is a byte of flags, a choice of fixture, a text, an
 * override, and a vocabulary to use in the fixture's place. */
#include "fuzz/recipe.h"

#include "base/utf8.h"
#include "common/text_file.h"
#include "sample/grammar/matcher.h"

enum {
    TEXT_FLAGS = INFER_TEXT_NO_BOS | INFER_TEXT_PARSE_CONTROL,
    MAKES_A_PAIR = 1 << 2,
    MAKES_A_CHAT = 1 << 3,
    MAKES_A_MASK = 1 << 4,
    READS_A_FILE = 1 << 5
};

static struct fixture {
    const char *path;
    bool is_lossless;
    infer_model *model;
} fixtures[] = {{"tokenizer/fixtures/bpe.gguf", true},
                {"tokenizer/fixtures/spm.gguf", true},
                {"tokenizer/fixtures/pieces.gguf", true},
                {"tokenizer/fixtures/wordpiece.gguf", false}};

static infer_model *load(test_path path, const char *override) {
    const infer_model_options options = {sizeof options,         fuzz_allocator,
                                         .overrides = &override, .n_overrides = *override != 0,
                                         .n_threads = 1,         .flags = INFER_MODEL_VOCABULARY_ONLY};
    infer_model *model;
    infer_error error = {0};
    return CREATED(model, infer_model_load(&model, path.text, &options, &error), &error) ? model : NULL;
}

void set_up_target(void) {
    for (size_t i = 0; i < COUNT(fixtures); i++)
        assert_non_null(fixtures[i].model = load(fixture_path(fixtures[i].path), ""));
}

/* Detokenizing refuses a token outside the vocabulary. Frees the prompt. */
static str detokenized(const infer_model *model, infer_prompt *prompt) {
    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, prompt);
    infer_prompt *spelled;
    infer_error error;
    assert_ok(infer_prompt_from_tokens(&spelled, model, tokens, n_tokens, 0, &error), error);
    str text;
    text.data = infer_prompt_text(&text.length, spelled);
    text = scratch_copy(text);
    infer_prompt_free(spelled);
    infer_prompt_free(prompt);
    return text;
}

static void tokenize(const infer_model *model, str text, uint8_t flags, bool is_lossless) {
    const infer_chat chat = {sizeof chat, .messages = &(infer_message){"user", text.data, text.length},
                             .n_messages = 1, .unix_time = 1};
    const uint32_t text_flags = flags & TEXT_FLAGS;
    infer_prompt *prompt;
    infer_error error = {0};
    const infer_status status =
        flags & MAKES_A_PAIR ? infer_prompt_from_pair(&prompt, model, text.data, text.length / 2, text.data,
                                                      text.length, text_flags, &error)
        : flags & MAKES_A_CHAT
            ? infer_prompt_from_chat(&prompt, model, &chat, &error)
            : infer_prompt_from_text(&prompt, model, text.data, text.length, text_flags, &error);
    if (!CREATED(prompt, status, &error))
        return;
    const str spelled = detokenized(model, prompt);
    const bool is_bare = (flags & (MAKES_A_PAIR | MAKES_A_CHAT | INFER_TEXT_NO_BOS)) == INFER_TEXT_NO_BOS;
    if (is_lossless && is_bare && is_utf8(text) && !memmem(text.data, text.length, "▁", strlen("▁")))
        assert_same_text(spelled, text);
}

static void check_mask(const infer_model *model) {
    const str source = str_from("root ::= [^a] [ -~]*");
    infer_grammar *grammar;
    matcher *m;
    infer_error error;
    assert_ok(infer_grammar_from_gbnf(&grammar, model, source.data, source.length, 0, &error), error);
    assert_ok(infer_matcher_create(&m, grammar, &error), error);
    const uint32_t *mask = infer_matcher_mask(m);
    for (infer_token token = 0; token < infer_model_get_info(model)->n_vocab; token++)
        assert_int_equal(set_has(mask, token), infer_matcher_allows(m, token));
    infer_matcher_free(m);
    infer_grammar_free(grammar);
}

/* ---- Text files ---- */

/* Its data is NULL if the file is refused. */
static str read_as_text(str contents) {
    str_buffer read = {0};
    infer_error error = {0};
    assert_true(infer_str_append(&read, contents.data, contents.length));
    const bool is_read = succeeded(infer_input_decode(&read, "the text", &error), &error);
    const str text = is_read ? scratch_copy((str){read.data, read.length}) : (str){0};
    infer_str_release(&read);
    return text;
}

static str as_utf16(str text) {
    uint16_t *units = scratch_memory(text.length, sizeof *units), *end = units;
    for (size_t at = 0; at < text.length;) {
        int32_t c;
        at += infer_utf8_decode(&c, text.data + at, text.length - at);
        if (c > 0xFFFF)
            *end++ = (uint16_t)(0xD7C0 + (c >> 10));
        *end++ = (uint16_t)(c > 0xFFFF ? 0xDC00 + (c & 0x3FF) : c);
    }
    return (str){(const char *)units, (size_t)(end - units) * sizeof *units};
}

/* After a single byte-order mark, the encoding makes no difference. */
static void check_file(str contents) {
    const str text = read_as_text(contents);
    if (text.data && is_utf8(contents) && str_starts_with(contents, str_from("\uFEFF")) &&
        !str_starts_with(contents, str_from("\uFEFF\uFEFF")) && !memchr(contents.data, 0, contents.length))
        assert_same_text(read_as_text(as_utf16(contents)), text);
}

void fuzz_one(str input) {
    const uint8_t flags = take_byte(&input);
    const struct fixture *fixture = &fixtures[take_byte(&input) % COUNT(fixtures)];
    const str text = take_part(&input);
    const char *override = scratch_string(take_part(&input));
    if (flags & READS_A_FILE)
        check_file(text);
    if (input.length == 0 && !*override) {
        tokenize(fixture->model, text, flags, fixture->is_lossless);
        return;
    }
    infer_model *model = load(
        input.length > 0 ? cook_file("vocabulary.gguf", input, 0) : fixture_path(fixture->path), override);
    if (model)
        tokenize(model, text, flags, false);
    if (model && flags & MAKES_A_MASK)
        check_mask(model);
    infer_model_free(model);
}
