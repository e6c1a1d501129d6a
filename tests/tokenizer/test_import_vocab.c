#include "tokenizer/fixtures.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/import/vocab.h"
#include "text/tokenizer/vocabulary.h"

/* Each checkpoint gets a folder of its own. */
static test_path new_folder(void) {
    test_path folder = scratch_path("checkpoint-XXXXXX");
    assert_non_null(mkdtemp(folder.text));
    return folder;
}

static void put(const test_path *folder, const char *name, const char *text) {
    char path[2 * sizeof folder->text];
    snprintf(path, sizeof path, "%s/%s", folder->text, name);
    write_file(path, text, strlen(text));
}

/* Takes JSON with ` in place of ", which keeps the literals readable. */
static void put_json(const test_path *folder, const char *name, const char *text) {
    char json[2048] = {0};
    assert_true(strlen(text) < sizeof json);
    for (size_t i = 0; text[i]; i++)
        json[i] = text[i] == '`' ? '"' : text[i];
    put(folder, name, json);
}

static loaded import(const test_path *folder, int32_t n_rows) {
    gguf_writer *writer = create_writer();
    infer_error error;
    assert_ok(infer_import_vocab(writer, folder->text, n_rows, &error), error);
    return load_file(save_writer(writer).text, "");
}

static void assert_key(const loaded *vocab, const char *key, const char *expected) {
    str value = str_from("(absent)");
    infer_error error;
    assert_ok(infer_gguf_get_string(&value, vocab->file, key, &error), error);
    if (!str_is(value, expected))
        fail_msg("%s is \"%.*s\", expected \"%s\"", key, STR_ARGS(value), expected);
}

static void join_merges(json_t *merges) {
    for (size_t i = 0; i < json_array_size(merges); i++) {
        const json_t *pair = json_array_get(merges, i);
        json_array_set_new(merges, i,
                           json_sprintf("%s %s", json_text(json_array_get(pair, 0)).data,
                                        json_text(json_array_get(pair, 1)).data));
    }
}

static const struct base {
    const char *name, *file, *model;
} bases[] = {{"bpe", "bpe.json", "gpt2"},
             {"spm", "spm.json", "llama"},
             {"pieces", "pieces.json", "gemma4"},
             {"wordpiece", "wordpiece.json", "bert"}};

static const struct base *base_of(const json_t *test) {
    size_t i = 0;
    while (i + 1 < COUNT(bases) && !str_is(json_text(json_object_get(test, "base")), bases[i].name))
        i++;
    return &bases[i];
}

static void check_answer(const loaded *vocab, const json_t *test, const char *label) {
    encode_options options = {.add_bos_eos = true, .parse_control = true};
    assert_tokens(encode(vocab->tokenizer, json_text(json_object_get(test, "text")), options),
                  json_object_get(test, "ids"), label);
}

static void check_case(json_t *test, bool has_string_merges) {
    json_t *base = load_json_fixture(base_of(test)->file);
    if (has_string_merges)
        join_merges(json_object_get(base, "merges"));
    json_t *saved = json_object_get(test, "tokenizer");
    json_object_update(json_object_get(saved, "model"), base);
    char *text = json_dumps(saved, 0);
    test_path folder = new_folder();
    put(&folder, "tokenizer.json", text);

    loaded vocab = import(&folder, 0);
    const char *pre = json_text(json_object_get(test, "pre")).data;
    assert_key(&vocab, "tokenizer.ggml.model", base_of(test)->model);
    assert_key(&vocab, "tokenizer.ggml.pre", pre);
    check_answer(&vocab, test, strcmp(pre, "default") == 0 ? base_of(test)->name : pre);
    unload(vocab);
    free(text);
    json_decref(base);
}

static void test_tokens_match_the_tokenizers_library(void **state) {
    (void)state;
    json_t *root = load_json_fixture("import_cases.json"), *cases = json_object_get(root, "cases");
    assert_true(json_array_size(cases) > 10);
    for (size_t i = 0; i < 2 * json_array_size(cases); i++)
        check_case(json_array_get(cases, i / 2), i % 2);
    json_decref(root);
}

/* The case's tokenizer, as it was saved before there was tokenizer.json. */
static void check_case_as_lines(const json_t *test) {
    json_t *base = load_json_fixture("wordpiece.json"), *vocab = json_object_get(base, "vocab");
    str_buffer lines = {0};
    for (void *at = json_object_iter(vocab); at; at = json_object_iter_next(vocab, at)) {
        const char *token = json_object_iter_key(at);
        assert_true(infer_str_append(&lines, token, strlen(token)) && infer_str_append(&lines, "\r\n", 2));
    }
    test_path folder = new_folder();
    put(&folder, "vocab.txt", lines.data ? lines.data : "");

    char text[128];
    snprintf(text, sizeof text, "{`face`: %zu, `<e1>`: %zu}", json_object_size(vocab),
             json_object_size(vocab) + 1);
    put_json(&folder, "added_tokens.json", text);
    const json_t *normalizer = json_object_get(json_object_get(test, "tokenizer"), "normalizer");
    const json_t *strips = json_object_get(normalizer, "strip_accents");
    snprintf(text, sizeof text, "{`do_lower_case`: %s, `strip_accents`: %s}",
             json_is_true(json_object_get(normalizer, "lowercase")) ? "true" : "false",
             json_is_null(strips)   ? "null"
             : json_is_true(strips) ? "true"
                                    : "false");
    put_json(&folder, "tokenizer_config.json", text);

    loaded imported = import(&folder, 0);
    check_answer(&imported, test, text);
    unload(imported);
    infer_str_release(&lines);
    json_decref(base);
}

static void test_vocab_txt_matches_the_tokenizers_library(void **state) {
    (void)state;
    json_t *root = load_json_fixture("import_cases.json"), *test;
    size_t i, n_checked = 0;
    json_array_foreach(json_object_get(root, "cases"), i, test) {
        if (strcmp(base_of(test)->name, "wordpiece") == 0) {
            check_case_as_lines(test);
            n_checked++;
        }
    }
    assert_int_equal(n_checked, 4);
    json_decref(root);
}

static void test_ranks_match_tiktoken(void **state) {
    (void)state;
    test_path folder = fixture_path("tokenizer/fixtures/kimi");
    json_t *test = load_json_fixture("kimi/answer.json");
    loaded vocab = import(&folder, 0);
    assert_key(&vocab, "tokenizer.ggml.pre", "kimi-k2");
    check_answer(&vocab, test, "kimi");
    unload(vocab);
    json_decref(test);
}

#define BYTE_LEVEL "`pre_tokenizer`: {`type`: `ByteLevel`}"
#define MODEL      "`model`: {`vocab`: {`a`: 0, `b`: 1, `ab`: 2}, `merges`: [`a b`]}"

static void test_types_padding_and_special_ids(void **state) {
    (void)state;
    test_path folder = new_folder();
    put_json(&folder, "tokenizer.json",
             "{" BYTE_LEVEL ", " MODEL ", `added_tokens`: [{`id`: 3, `content`: `[B]`},"
             "{`id`: 4, `content`: `[E]`, `special`: true}, {`id`: 5, `content`: `<|im_end|>`},"
             "{`id`: 7, `content`: `<think>`}, {`id`: 11, `content`: `<image>`}]}");
    put_json(
        &folder, "tokenizer_config.json",
        "\xEF\xBB\xBF{\r\n`model_max_length`: 1000000000000000019884624838656, `x`: [NaN, -Infinity],\r\n"
        "`bos_token`: {`content`: `[B]`}, `pad_token`: null, `add_bos_token`: true,\r\n"
        "`added_tokens_decoder`: {`7`: {`content`: `old`}, `8`: {`content`: `[T]`, `special`: true}}}\r\n");
    put_json(&folder, "special_tokens_map.json", "{`eos_token`: `[E]`}");
    put_json(&folder, "config.json",
             "{`bos_token_id`: 0, `pad_token_id`: -1, `text_config`: {`eos_token_id`: 9}}");
    put_json(&folder, "generation_config.json", "{`eos_token_id`: [4, 5, 9, 8, 99]}");

    loaded vocab = import(&folder, 10);
    static const int32_t types[] = {TOKEN_NORMAL,  TOKEN_NORMAL,  TOKEN_NORMAL, TOKEN_CONTROL,
                                    TOKEN_CONTROL, TOKEN_CONTROL, TOKEN_UNUSED, TOKEN_USER_DEFINED,
                                    TOKEN_CONTROL, TOKEN_UNUSED};
    const vocabulary_info *info = infer_tokenizer_info(vocab.tokenizer);
    assert_true(info->n_tokens == 10 && info->bos == 3 && info->eos == 4 && info->adds_bos &&
                !info->adds_eos);
    assert_memory_equal(infer_gguf_find(vocab.file, "tokenizer.ggml.token_type")->numbers, types,
                        sizeof types);
    assert_true(str_is(infer_tokenizer_text(vocab.tokenizer, 6), "[PAD6]"));
    assert_true(str_is(infer_tokenizer_text(vocab.tokenizer, 7), "<think>"));
    assert_null(infer_gguf_find(vocab.file, "tokenizer.ggml.padding_token_id"));
    for (infer_token token = 0; token < 10; token++)
        assert_int_equal(infer_tokenizer_ends_generation(vocab.tokenizer, token),
                         token == 4 || token == 5 || token >= 8);
    unload(vocab);
}

/* llama.cpp shows Gemma 4's channel markers only if the file types them as user-defined. */
static void test_markup_is_typed_as_user_defined(void **state) {
    (void)state;
    test_path folder = new_folder();
    put_json(&folder, "tokenizer.json",
             "{" BYTE_LEVEL ", " MODEL ", `added_tokens`: [{`id`: 3, `content`: `<|turn>`, `special`: true},"
             "{`id`: 4, `content`: `<|channel>`, `special`: true}]}");
    loaded vocab = import(&folder, 0);
    static const int32_t types[] = {TOKEN_NORMAL, TOKEN_NORMAL, TOKEN_NORMAL, TOKEN_CONTROL,
                                    TOKEN_USER_DEFINED};
    assert_memory_equal(infer_gguf_find(vocab.file, "tokenizer.ggml.token_type")->numbers, types,
                        sizeof types);
    unload(vocab);
}

static void test_nul_is_a_token_like_any_other(void **state) {
    (void)state;
    test_path folder = new_folder();
    put_json(&folder, "tokenizer.json",
             "{`pre_tokenizer`: {`type`: `Metaspace`, `replacement`: `▁`}, `model`: {`byte_fallback`: true,"
             "`vocab`: {`\\u0000` : 0, `\\\\u0000`: 1, `\\` NaN`: 2}, `merges`: []}}");
    loaded vocab = import(&folder, 0);
    assert_true(str_equal(infer_tokenizer_text(vocab.tokenizer, 0), (str){"", 1}));
    assert_true(str_is(infer_tokenizer_text(vocab.tokenizer, 1), "\\u0000"));
    assert_true(str_is(infer_tokenizer_text(vocab.tokenizer, 2), "\" NaN"));
    unload(vocab);
}

static void check_templates(const test_path *folder, const char *plain, const char *tool_use) {
    loaded vocab = import(folder, 0);
    assert_key(&vocab, "tokenizer.chat_template", plain);
    assert_key(&vocab, "tokenizer.chat_template.tool_use", tool_use);
    unload(vocab);
}

static void test_chat_templates_in_order_of_precedence(void **state) {
    (void)state;
    test_path folder = new_folder();
    put_json(&folder, "tokenizer.json", "{" BYTE_LEVEL ", " MODEL "}");
    check_templates(&folder, "(absent)", "(absent)");
    put_json(&folder, "chat_template.json", "{`chat_template`: `one`}");
    check_templates(&folder, "one", "(absent)");
    put_json(&folder, "tokenizer_config.json",
             "{`chat_template`: [{`name`: `default`, `template`: `two`}, {`name`: `tool-use`, `template`: "
             "`three`}]}");
    check_templates(&folder, "two", "three");
    put(&folder, "chat_template.jinja", "\xEF\xBB\xBFline\r\nline\n");
    check_templates(&folder, "line\nline\n", "three");

    char path[2 * sizeof folder.text];
    snprintf(path, sizeof path, "%s/additional_chat_templates", folder.text);
    assert_int_equal(mkdir(path, 0700), 0);
    put(&folder, "additional_chat_templates/tool_use.jinja", "four");
    check_templates(&folder, "line\nline\n", "four");
}

static void check_refused(const test_path *folder, int32_t n_rows, infer_status status, const char *message) {
    gguf_writer *writer = create_writer();
    infer_error error;
    assert_int_equal(infer_import_vocab(writer, folder->text, n_rows, &error), status);
    assert_contains(error.message, message);
    assert_contains(error.message, folder->text);
    infer_gguf_writer_free(writer);
}

#define WORDPIECE  "`model`: {`type`: `WordPiece`, `continuing_subword_prefix`: `##`, `vocab`: {`a`: 0}}"
#define BERT_STEPS "`normalizer`: {`type`: `BertNormalizer`}, `pre_tokenizer`: {`type`: `BertPreTokenizer`}"
#define SPECIAL_A  "{`SpecialToken`: {`id`: `a`}}"
#define FRAMED(items, ids)                                                                                   \
    "{" BYTE_LEVEL ", " MODEL ", `post_processor`: {`single`: [" items                                       \
    "], `special_tokens`: {`a`: {`ids`: [" ids "]}}}}"

static void test_what_cannot_be_imported_is_named(void **state) {
    (void)state;
    static const struct {
        const char *json;
        infer_status status;
        const char *message;
    } cases[] = {
        {NULL, INFER_ERROR_IO, "has no tokenizer.json"},
        {"", INFER_ERROR_FORMAT, "invalid JSON"},
        {"{\n`model`: `cut\\", INFER_ERROR_FORMAT, "invalid JSON: line 2"},
        {"version https://git-lfs.github.com/spec/v1\n", INFER_ERROR_FORMAT, "Git LFS"},
        {"[]", INFER_ERROR_FORMAT, "expected a JSON object"},
        {"{}", INFER_ERROR_FORMAT, "model.vocab"},
        {"{`model`: {`type`: `Unigram`}}", INFER_ERROR_UNSUPPORTED, "Unigram"},
        {"{`model`: {`type`: `WordPiece`}}", INFER_ERROR_UNSUPPORTED, "only with the prefix ##"},
        {"{" WORDPIECE "}", INFER_ERROR_UNSUPPORTED, "needs a BertNormalizer"},
        {"{`normalizer`: {`type`: `NFKC`}, `pre_tokenizer`: {}, " WORDPIECE "}", INFER_ERROR_UNSUPPORTED,
         "NFKC"},
        {"{" BERT_STEPS ", " WORDPIECE "}", INFER_ERROR_UNSUPPORTED, "[CLS] and [SEP]"},
        {"{" MODEL "}", INFER_ERROR_UNSUPPORTED, "neither byte-level"},
        {"{`normalizer`: {`type`: `Lowercase`}, " MODEL "}", INFER_ERROR_UNSUPPORTED, "Lowercase"},
        {"{`pre_tokenizer`: {`type`: `ByteLevel`, `add_prefix_space`: true}, " MODEL "}",
         INFER_ERROR_UNSUPPORTED, "add_prefix_space"},
        {"{`pre_tokenizer`: {`type`: `Sequence`, `pretokenizers`: [{`type`: `Split`, `behavior`: `Isolated`,"
         "`pattern`: {`Regex`: `x+`}}, {`type`: `ByteLevel`, `use_regex`: false}]}, " MODEL "}",
         INFER_ERROR_UNSUPPORTED, "unknown pre-tokenizer, whose last pattern of 1 is \"x+\""},
        {"{" BYTE_LEVEL ", `model`: {`vocab`: {}, `merges`: []}}", INFER_ERROR_FORMAT, "empty"},
        {"{" BYTE_LEVEL ", `model`: {`vocab`: {`a`: -1}, `merges`: []}}", INFER_ERROR_FORMAT, "no valid id"},
        {"{" BYTE_LEVEL ", `model`: {`vocab`: {`a`: 0, `b`: 0}, `merges`: []}}", INFER_ERROR_FORMAT,
         "two tokens"},
        {"{" BYTE_LEVEL ", `model`: {`vocab`: {`a`: 3}, `merges`: []}}", INFER_ERROR_FORMAT,
         "4 tokens do not fit an embedding of 3 rows"},
        {"{" BYTE_LEVEL ", `model`: {`vocab`: {`a`: 0}, `merges`: [`aaa`]}}", INFER_ERROR_FORMAT, "merge 0"},
        {"{" BYTE_LEVEL ", " MODEL ", `added_tokens`: [{`id`: 3}]}", INFER_ERROR_FORMAT, "an added token"},
        {FRAMED(SPECIAL_A ", " SPECIAL_A ", {`Sequence`: {}}", "0"), INFER_ERROR_UNSUPPORTED, "at each end"},
        {FRAMED("{`Sequence`: {}}, " SPECIAL_A, "0, 1"), INFER_ERROR_UNSUPPORTED, "at each end"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        test_path folder = new_folder();
        if (cases[i].json)
            put_json(&folder, "tokenizer.json", cases[i].json);
        check_refused(&folder, 3, cases[i].status, cases[i].message);
    }
}

static const char kimi[] = "{`auto_map`: {`AutoTokenizer`: [`tokenization_kimi.TikTokenTokenizer`, null]}}";

static void test_a_ranked_token_has_at_most_1024_bytes(void **state) {
    (void)state;
    test_path folder = new_folder();
    put_json(&folder, "tokenizer_config.json", kimi);
    /* 341 times 3 bytes, and then 1 or 2. */
    str_buffer lines = nest((const char *[5]){"", "YWFh", "YQ== 0\n", "YWFh", "YWE= 1\n"}, 341);
    put(&folder, "tiktoken.model", lines.data);
    infer_str_release(&lines);
    check_refused(&folder, 0, INFER_ERROR_FORMAT, "line 2: expected a token of at most 1024 bytes");
}

static void test_faults_of_other_files_are_named(void **state) {
    (void)state;
    static const struct {
        const char *name, *text, *config;
        infer_status status;
        const char *message;
    } cases[] = {
        {"vocab.txt", "a\n\xFF\n", "{}", INFER_ERROR_FORMAT, "vocab.txt: line 2 is not valid UTF-8"},
        {"vocab.txt", "[UNK]\n[CLS]", "{}", INFER_ERROR_UNSUPPORTED, "[CLS] and [SEP]"},
        {"vocab.txt", "[CLS]\n[SEP]", "{}", INFER_ERROR_FORMAT, "unk_token"},
        {"vocab.txt", "a", "{`tokenizer_class`: `BertJapaneseTokenizer`}", INFER_ERROR_UNSUPPORTED,
         "Japanese"},
        {"vocab.txt", "a", "{`tokenize_chinese_chars`: false}", INFER_ERROR_UNSUPPORTED, "chinese"},
        {"tiktoken.model", "YQ== 0\n", "{}", INFER_ERROR_UNSUPPORTED, "only Kimi's"},
        {"tiktoken.model", "YQ== 0\nYg== 2\n", kimi, INFER_ERROR_FORMAT, "tiktoken.model: line 2"},
        {"tiktoken.model", "Y!== 0\n", kimi, INFER_ERROR_FORMAT, "line 1"},
        {"tiktoken.model", "YQ==", kimi, INFER_ERROR_FORMAT, "line 1"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        test_path folder = new_folder();
        put(&folder, cases[i].name, cases[i].text);
        put_json(&folder, "tokenizer_config.json", cases[i].config);
        check_refused(&folder, 0, cases[i].status, cases[i].message);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_tokens_match_the_tokenizers_library),
        cmocka_unit_test(test_vocab_txt_matches_the_tokenizers_library),
        cmocka_unit_test(test_ranks_match_tiktoken),
        cmocka_unit_test(test_markup_is_typed_as_user_defined),
        cmocka_unit_test(test_types_padding_and_special_ids),
        cmocka_unit_test(test_nul_is_a_token_like_any_other),
        cmocka_unit_test(test_chat_templates_in_order_of_precedence),
        cmocka_unit_test(test_what_cannot_be_imported_is_named),
        cmocka_unit_test(test_faults_of_other_files_are_named),
        cmocka_unit_test(test_a_ranked_token_has_at_most_1024_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
