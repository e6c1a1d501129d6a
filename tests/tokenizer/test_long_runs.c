/* A megabyte of one repeated unit must meet no limit of PCRE2's and decode to itself. Quadratic time would
 * not end. */
#include "tokenizer/fixtures.h"

#include "base/utf8.h"

static str_buffer repeat(const char *unit, size_t n_times) {
    str_buffer text = {0};
    for (size_t i = 0; i < n_times; i++)
        assert_true(infer_str_append(&text, unit, strlen(unit)));
    assert_true(infer_str_append(&text, "1", 1)); /* some patterns give up on a run that is not at the end */
    return text;
}

static void check_runs(const char *fixture, const char *override, const char *invalid_becomes) {
    static const char *const units[] = {"a", "A", " ", "\n", "7", "!", "語", "\xFF", "<|user|>", "@"};
    loaded vocab = load_fixture(fixture, override);
    for (size_t i = 0; i < COUNT(units); i++) {
        size_t n_times = ((size_t)1 << 20) / strlen(units[i]);
        str_buffer text = repeat(units[i], n_times), decoded = {0};
        str_buffer expected = repeat(units[i][0] == '\xFF' ? invalid_becomes : units[i], n_times);
        token_list list =
            encode(vocab.tokenizer, (str){text.data, text.length}, (encode_options){.parse_control = true});
        for (size_t j = 0; j < list.n_tokens; j++) {
            str piece = infer_tokenizer_text(vocab.tokenizer, list.tokens[j]);
            assert_true(infer_str_append(&decoded, piece.data, piece.length));
        }
        if (!str_equal((str){decoded.data, decoded.length}, (str){expected.data, expected.length}))
            fail_msg("%s: the run of unit %zu does not decode to itself", override, i);
        infer_release(NULL, list.tokens);
        infer_str_release(&text);
        infer_str_release(&decoded);
        infer_str_release(&expected);
    }
    unload(vocab);
}

static void test_sentencepiece(void **state) {
    (void)state;
    check_runs("spm.gguf", "tokenizer.ggml.add_space_prefix=bool:false", "\xFF");
}

static void test_gemma4(void **state) {
    (void)state;
    check_runs("pieces.gguf", "", UTF8_REPLACEMENT);
}

/* WordPiece loses text, so the tokens are counted instead. The "1" after the run is unknown. */
static void test_wordpiece(void **state) {
    (void)state;
    static const struct {
        const char *unit;
        size_t n_tokens; /* of one unit */
    } runs[] = {{"a", 0},    {"É", 0}, {"\u0301", 0}, {" ", 0},
                {"\xFF", 0}, {"?", 1}, {"語", 1},     {"unaffable ", 2}};
    loaded vocab = load_fixture("wordpiece.gguf", "");
    for (size_t i = 0; i < COUNT(runs); i++) {
        size_t n_times = ((size_t)1 << 20) / strlen(runs[i].unit);
        str_buffer text = repeat(runs[i].unit, n_times);
        token_list list = encode(vocab.tokenizer, (str){text.data, text.length}, (encode_options){0});
        assert_int_equal(list.n_tokens, n_times * runs[i].n_tokens + 1);
        infer_release(NULL, list.tokens);
        infer_str_release(&text);
    }
    unload(vocab);
}

/* The first cases are one for each group of pre-tokenizers that split alike. */
static void test_every_splitting(void **state) {
    (void)state;
    json_t *root = load_json_fixture("llama_cases.json"), *cases = json_object_get(root, "cases");
    const json_t *text = json_object_get(json_array_get(cases, 0), "text");
    size_t n = 0;
    for (; json_equal(json_object_get(json_array_get(cases, n), "text"), text); n++) {
        const json_t *overrides = json_object_get(json_array_get(cases, n), "overrides");
        check_runs("bpe.gguf", json_text(json_array_get(overrides, 0)).data, UTF8_REPLACEMENT);
    }
    assert_true(n >= 15);
    json_decref(root);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_sentencepiece), cmocka_unit_test(test_gemma4),
                                       cmocka_unit_test(test_wordpiece),
                                       cmocka_unit_test(test_every_splitting)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
