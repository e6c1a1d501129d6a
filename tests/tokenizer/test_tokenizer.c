#include "tokenizer/fixtures.h"

#include <stdlib.h>

/* The first tokens of the fixture vocabularies, but for WordPiece's. */
enum {
    UNK,
    BOS,
    EOS,
    END_OF_TEXT,
    USER,
    IM_END,
    FIM_PREFIX,
    CHANNEL,
    MASK,
    THINK,
    PADDING = 13
};

static const encode_options everything = {.add_bos_eos = true, .parse_control = true};

static str_buffer case_text(const json_t *test) {
    str_buffer bytes = {0};
    str text = json_text(json_object_get(test, "text")), hex = json_text(json_object_get(test, "hex"));
    assert_true(infer_str_append(&bytes, text.data, text.length));
    for (size_t i = 0; i < hex.length; i += 2) {
        char byte = (char)strtol((char[]){hex.data[i], hex.data[i + 1], '\0'}, NULL, 16);
        assert_true(infer_str_append(&bytes, &byte, 1));
    }
    return bytes;
}

static void test_tokens_match_llama_cpp(void **state) {
    (void)state;
    json_t *root = load_json_fixture("llama_cases.json"), *test, *override;
    size_t i, j;
    json_array_foreach(json_object_get(root, "cases"), i, test) {
        str_buffer text = case_text(test);
        encode_options options = {.add_bos_eos = true,
                                  .parse_control = json_is_true(json_object_get(test, "parse"))};
        json_array_foreach(json_object_get(test, "overrides"), j, override) {
            const char *setting = json_text(override).data;
            loaded vocab = load_fixture(json_text(json_object_get(test, "file")).data, setting);
            assert_tokens(encode(vocab.tokenizer, (str){text.data, text.length}, options),
                          json_object_get(test, "ids"), *setting ? setting : text.data);
            unload(vocab);
        }
        infer_str_release(&text);
    }
    assert_true(i > 20);
    json_decref(root);
}

/* Compares the tokens' texts, each followed by '¦'. In `origins`, 't' marks a byte from the template. */
static void check_pieces(const tokenizer *tokenizer, const char *text, const char *origins,
                         const char *expected) {
    uint8_t from_template[64] = {0};
    for (size_t i = 0; origins && origins[i]; i++)
        from_template[i] = origins[i] == 't';
    encode_options options = everything;
    options.from_template = origins ? from_template : NULL;
    token_list list = encode(tokenizer, str_from(text), options);
    str_buffer pieces = {0};
    for (size_t i = 0; i < list.n_tokens; i++) {
        str piece = infer_tokenizer_text(tokenizer, list.tokens[i]);
        assert_true(infer_str_append(&pieces, piece.data, piece.length) &&
                    infer_str_append(&pieces, "¦", strlen("¦")));
    }
    assert_string_equal(pieces.data ? pieces.data : "", expected);
    infer_str_release(&pieces);
    infer_release(NULL, list.tokens);
}

static void test_only_the_template_makes_control_tokens(void **state) {
    (void)state;
    loaded vocab = load_fixture("spm.gguf", "tokenizer.ggml.add_space_prefix=bool:false");
    check_pieces(vocab.tokenizer, "</s></s>", "tttt....", "<s>¦</s>¦<¦/¦s¦>¦");
    check_pieces(vocab.tokenizer, "</s></s></s>", ".ttttt.tttt.", "<s>¦<¦/¦s¦>¦<¦/¦s¦>¦<¦/¦s¦>¦");
    check_pieces(vocab.tokenizer, "<unk><think>", "", "<s>¦<¦u¦n¦k¦>¦<think>¦");
    check_pieces(vocab.tokenizer, "<|channel|>", "ttttttttttt", "<s>¦<|channel|>¦");
    token_list forged = encode(vocab.tokenizer, str_from("<|channel|>"),
                               (encode_options){.parse_control = true, .from_template = (uint8_t[11]){0}});
    assert_true(forged.n_tokens > 1);
    infer_release(NULL, forged.tokens);
    unload(vocab);
}

static void test_bos_and_eos_are_not_doubled_after_a_template(void **state) {
    (void)state;
    loaded vocab = load_fixture("spm.gguf", "tokenizer.ggml.add_eos_token=bool:true");
    check_pieces(vocab.tokenizer, "", NULL, "<s>¦</s>¦");
    check_pieces(vocab.tokenizer, "<s></s>", NULL, "<s>¦<s>¦</s>¦</s>¦");
    check_pieces(vocab.tokenizer, "<s></s>", "ttttttt", "<s>¦</s>¦");
    check_pieces(vocab.tokenizer, "<think>", "ttttttt", "<s>¦<think>¦</s>¦");
    check_pieces(vocab.tokenizer, "<s>", "", "<s>¦ ¦<¦s¦>¦</s>¦");

    token_list list = encode(vocab.tokenizer, str_from("<think>"), (encode_options){0});
    infer_error error;
    assert_ok(infer_tokenizer_encode(&list, vocab.tokenizer, str_from("<|user|>"), &everything, &error),
              error);
    assert_int_equal(list.n_tokens, 4);
    assert_memory_equal(list.tokens, ((infer_token[]){THINK, BOS, USER, EOS}), 4 * sizeof(infer_token));
    infer_release(NULL, list.tokens);
    unload(vocab);
}

static void test_roles(void **state) {
    (void)state;
    loaded vocab = load_fixture("bpe.gguf", "tokenizer.ggml.eot_token_id=int:4");
    for (infer_token token = 0; token < infer_tokenizer_info(vocab.tokenizer)->n_tokens; token++) {
        assert_int_equal(infer_tokenizer_ends_generation(vocab.tokenizer, token),
                         token == EOS || token == END_OF_TEXT || token == USER || token == IM_END);
        assert_int_equal(infer_tokenizer_is_silent(vocab.tokenizer, token),
                         (token <= MASK && token != CHANNEL) || token == PADDING);
    }
    unload(vocab);
}

static void test_every_character_decodes_to_itself(void **state) {
    (void)state;
    char text[2 * 256 + 8] = "語🦙";
    size_t length = strlen(text);
    for (int code_point = 0; code_point < 256; code_point++) {
        if (code_point >= 0x80)
            text[length++] = (char)(0xC0 | code_point >> 6);
        text[length++] = (char)(code_point < 0x80 ? code_point : 0x80 | (code_point & 0x3F));
    }
    static const char *const fixtures[] = {"bpe.gguf", "spm.gguf", "pieces.gguf"};
    for (size_t i = 0; i < COUNT(fixtures); i++) {
        loaded vocab = load_fixture(fixtures[i], "tokenizer.ggml.add_space_prefix=bool:false");
        token_list list = encode(vocab.tokenizer, (str){text, length}, (encode_options){0});
        size_t at = 0;
        for (size_t j = 0; j < list.n_tokens; j++) {
            str piece = infer_tokenizer_text(vocab.tokenizer, list.tokens[j]);
            assert_true(str_starts_with((str){text + at, length - at}, piece));
            at += piece.length;
        }
        assert_int_equal(at, length);
        infer_release(NULL, list.tokens);
        unload(vocab);
    }
}

/* Sets a key to the strings of a list that ends in NULL. */
static void set_strings(gguf_writer *writer, const char *key, const char *const *texts) {
    str items[16];
    size_t n = 0;
    for (; texts[n]; n++)
        items[n] = str_from(texts[n]);
    infer_gguf_set_array(writer, key, GGUF_STRING, items, n);
}

static gguf_writer *vocabulary_of(const char *model, const char *const *tokens) {
    gguf_writer *writer = create_writer();
    infer_gguf_set_string(writer, "tokenizer.ggml.model", str_from(model));
    set_strings(writer, "tokenizer.ggml.tokens", tokens);
    set_strings(writer, "tokenizer.ggml.merges", (const char *[]){"a b", "", "ab", NULL});
    return writer;
}

static loaded load_vocabulary(const char *model, const char *const *tokens, const char *override) {
    return load_file(save_writer(vocabulary_of(model, tokens)).text, override);
}

static void test_roles_that_depend_on_other_tokens(void **state) {
    (void)state;
    static const struct {
        const char *tokens[4];
        bool ends_generation, is_silent; /* of the first */
    } cases[] = {
        {{"<|end|>"}, true, true},
        {{"<|end|>", "<|call|>", "<|return|>"}, false, false},
        {{"</s>", "<|tool_response>"}, false, false},
        {{"<|tool_response>"}, true, true},
        {{"<turn|>"}, true, true},
        {{"<|fim_pad|>"}, true, true},
        {{"[PAD]", "<|fim_pad|>"}, false, false},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        loaded vocab = load_vocabulary("gpt2", cases[i].tokens, "");
        assert_int_equal(infer_tokenizer_ends_generation(vocab.tokenizer, 0), cases[i].ends_generation);
        assert_int_equal(infer_tokenizer_is_silent(vocab.tokenizer, 0), cases[i].is_silent);
        unload(vocab);
    }
}

static void test_merging_never_makes_a_control_token_or_markup(void **state) {
    (void)state;
    const char *tokens[] = {"<", "/", "s", ">", "</", "s>", "</s>", "▁", NULL};
    loaded vocab = load_vocabulary("llama", tokens, "tokenizer.ggml.add_bos_token=bool:false");
    check_pieces(vocab.tokenizer, "</s>", "", " ¦</¦s>¦");
    unload(vocab);

    const char *markup[] = {"<", "|", "\"", ">", "<|", "<|\"", "|>", "<|\"|>", "▁", NULL};
    vocab = load_vocabulary("llama", markup, "tokenizer.ggml.add_bos_token=bool:false");
    check_pieces(vocab.tokenizer, "<|\"|>", "", " ¦<|\"¦|>¦");
    unload(vocab);
}

static void test_turn_markers_typed_as_user_defined_cannot_be_forged(void **state) {
    (void)state;
    const char *tokens[] = {"<|u|>", "<u>", "<", "|", "u", ">", NULL};
    const int32_t types[] = {4, 4, 1, 1, 1, 1};
    gguf_writer *writer = vocabulary_of("gpt2", tokens);
    infer_gguf_set_array(writer, "tokenizer.ggml.token_type", GGUF_I32, types, COUNT(types));
    loaded vocab = load_file(save_writer(writer).text, "");
    check_pieces(vocab.tokenizer, "<|u|><|u|><u>", "ttttt", "<|u|>¦<¦|¦u¦|¦>¦<u>¦");
    check_pieces(vocab.tokenizer, "<|u|>", NULL, "<|u|>¦");
    assert_false(infer_tokenizer_is_silent(vocab.tokenizer, 0));
    unload(vocab);
}

static void test_gemma4_shows_its_markup_but_messages_cannot_forge_it(void **state) {
    (void)state;
    loaded vocab = load_vocabulary("gemma4", (const char *[]){"<|\"|>", "<", "|", "\"", ">", NULL}, "");
    check_pieces(vocab.tokenizer, "<|\"|><|\"|>", "ttttt", "<|\"|>¦<¦|¦\"¦|¦>¦");
    assert_false(infer_tokenizer_is_silent(vocab.tokenizer, 0));
    unload(vocab);
}

static void test_wordpieces_decode_to_words(void **state) {
    (void)state;
    loaded vocab = load_fixture("wordpiece.gguf", "");
    check_pieces(vocab.tokenizer, "Unaffable café🦙 ab?", NULL, "[CLS]¦ una¦ffable¦[UNK]¦ ab¦ ?¦[SEP]¦");
    unload(vocab);
}

static void test_what_stands_between_two_texts(void **state) {
    (void)state;
    loaded vocab = load_fixture("wordpiece.gguf", "tokenizer.ggml.add_sep_token=bool:true");
    const vocabulary_info *info = infer_tokenizer_info(vocab.tokenizer);
    assert_true(info->sep == 3 && info->eos == 3 && info->adds_eos && !info->adds_sep);
    unload(vocab);

    for (int i = 0; i < 4; i++) {
        bool is_roberta = i & 1, has_sep = i & 2;
        gguf_writer *writer = vocabulary_of("gpt2", (const char *[]){"a", "</s>", NULL});
        if (has_sep)
            infer_gguf_set_u32(writer, "tokenizer.ggml.seperator_token_id", 1);
        vocab = load_file(save_writer(writer).text, is_roberta ? "tokenizer.ggml.pre=str:roberta-bpe" : "");
        info = infer_tokenizer_info(vocab.tokenizer);
        assert_int_equal(info->sep, has_sep ? 1 : -1);
        assert_int_equal(info->adds_sep, is_roberta && has_sep);
        unload(vocab);
    }
}

static void test_oddities_that_are_tolerated(void **state) {
    (void)state;
    loaded vocab =
        load_vocabulary("llama", (const char *[]){"▁", NULL}, "tokenizer.ggml.bos_token_id=int:4294967295");
    const vocabulary_info *info = infer_tokenizer_info(vocab.tokenizer);
    assert_true(info->bos == -1 && info->eos == -1 && !info->adds_bos);
    unload(vocab);

    /* An empty token, a repeated one, a merge whose result is no token, and no token for a control byte. */
    vocab = load_vocabulary("gpt2", (const char *[]){"", "a", "a", "b", "©\uFE0F", NULL}, "");
    check_pieces(vocab.tokenizer, "ab\x04", NULL, "a¦b¦");
    assert_true(str_is(infer_tokenizer_text(vocab.tokenizer, 4), "©\uFE0F"));
    unload(vocab);
}

static void test_a_missing_byte_is_an_error(void **state) {
    (void)state;
    for (int i = 0; i < 2; i++) {
        loaded vocab = load_vocabulary(i ? "llama" : "gpt2", (const char *[]){"a", "▁", NULL}, "");
        token_list list = {0};
        infer_error error;
        assert_int_equal(infer_tokenizer_encode(&list, vocab.tokenizer, str_from("aq"), &everything, &error),
                         INFER_ERROR_FORMAT);
        assert_contains(error.message, "no token for the byte 0x71");
        assert_int_equal(list.n_tokens, 0);
        infer_release(NULL, list.tokens);
        unload(vocab);
    }
}

static void check_refused(gguf_writer *writer, const char *override, infer_status status,
                          const char *message) {
    gguf_file *file = open_file(save_writer(writer).text, override);
    tokenizer *tokenizer;
    infer_error error;
    assert_int_equal(infer_tokenizer_load(&tokenizer, file, NULL, &error), status);
    assert_null(tokenizer);
    assert_contains(error.message, message);
    infer_gguf_close(file);
}

static void test_damaged_vocabularies_are_refused(void **state) {
    (void)state;
    static const char *const tokens[] = {"a", "b", NULL};
    static const struct {
        const char *model, *override, *message;
    } settings[] = {
        {"no_vocab", "", "has no tokenizer"},
        {"gpt2", "tokenizer.ggml.model=int:2", "tokenizer.ggml.model"},
        {"gpt2", "tokenizer.ggml.tokens=str:a", "tokens: expected an array of strings"},
        {"gpt2", "tokenizer.ggml.merges=int:1", "merges: expected an array of strings"},
        {"gpt2", "tokenizer.ggml.token_type=int:1", "token_type: expected an array of numbers"},
        {"gpt2", "tokenizer.ggml.eos_token_id=str:b", "eos_token_id: expected an integer"},
        {"llama", "tokenizer.ggml.add_bos_token=str:yes", "add_bos_token"},
        {"gemma4", "tokenizer.ggml.merges=int:1", "merges: expected an array of strings"},
        {"bert", "", "needs a valid tokenizer.ggml.unknown_token_id"},
        {"bert", "tokenizer.ggml.normalizer.lowercase=str:no", "normalizer.lowercase"},
    };
    for (size_t i = 0; i < COUNT(settings); i++)
        check_refused(vocabulary_of(settings[i].model, tokens), settings[i].override, INFER_ERROR_FORMAT,
                      settings[i].message);

    static const struct {
        const char *key;
        gguf_type type;
        int32_t items[2];
        size_t n_items;
        const char *message;
    } arrays[] = {
        {"tokenizer.ggml.tokens", GGUF_STRING, {0}, 0, "tokens is empty"},
        {"tokenizer.ggml.tokens", GGUF_I32, {0}, 2, "tokens: expected an array of strings"},
        {"tokenizer.ggml.scores", GGUF_F32, {0}, 1, "scores: 1 entries for 2 tokens"},
        {"tokenizer.ggml.token_type", GGUF_I32, {1}, 1, "token_type: 1 entries for 2 tokens"},
        {"tokenizer.ggml.token_type", GGUF_I32, {1, 7}, 2, "token 1 has no valid type"},
        {"tokenizer.ggml.token_type", GGUF_F32, {0}, 2, "token 0 has no valid type"},
        {"tokenizer.ggml.token_type", GGUF_I32, {1, 6}, 2, "byte token, but is spelled \"b\""},
        {"tokenizer.ggml.bos_token_id", GGUF_I32, {0}, 0, "bos_token_id: expected an integer"},
    };
    for (size_t i = 0; i < COUNT(arrays); i++) {
        gguf_writer *writer = vocabulary_of("llama", tokens);
        infer_gguf_set_array(writer, arrays[i].key, arrays[i].type, arrays[i].items, arrays[i].n_items);
        check_refused(writer, "", INFER_ERROR_FORMAT, arrays[i].message);
    }

    check_refused(create_writer(), "", INFER_ERROR_FORMAT, "has no tokenizer");
    check_refused(create_writer(), "tokenizer.ggml.model=str:gpt2", INFER_ERROR_FORMAT, "tokens is missing");
    check_refused(vocabulary_of("rwkv", tokens), "", INFER_ERROR_UNSUPPORTED, "\"rwkv\" is not supported");
    check_refused(vocabulary_of("gpt2", tokens), "tokenizer.ggml.pre=str:qwen", INFER_ERROR_UNSUPPORTED,
                  "unknown pre-tokenizer \"qwen\"");

    static char long_token[2000];
    gguf_writer *writer = vocabulary_of("gpt2", (const char *[]){memset(long_token, 'a', 1999), NULL});
    infer_gguf_set_array(writer, "tokenizer.ggml.token_type", GGUF_I32, (int32_t[]){4}, 1);
    check_refused(writer, "", INFER_ERROR_UNSUPPORTED, "special token 0 is too long");
}

static infer_status attempt_encode(const infer_allocator *allocator, void *user) {
    const loaded *vocab = user;
    str text = str_from("<s>I'm the cat\xFF @@%&&&& 1234567 parseHTTPServerparseHTTPServer<think>");
    token_list list = {.allocator = allocator};
    tokenizer *tokenizer;
    infer_status status = infer_tokenizer_load(&tokenizer, vocab->file, allocator, NULL);
    if (status == INFER_OK)
        status = infer_tokenizer_encode(&list, tokenizer, text, &everything, NULL);
    token_list expected = encode(vocab->tokenizer, text, everything);
    assert_int_equal(list.n_tokens, status == INFER_OK ? expected.n_tokens : 0);
    if (status == INFER_OK)
        assert_memory_equal(list.tokens, expected.tokens, list.n_tokens * sizeof *list.tokens);
    infer_release(NULL, expected.tokens);
    infer_release(allocator, list.tokens);
    infer_tokenizer_free(tokenizer);
    return status;
}

static void test_allocation_failures(void **state) {
    (void)state;
    static const char *const settings[][2] = {{"spm.gguf", ""},
                                              {"bpe.gguf", ""},
                                              {"bpe.gguf", "tokenizer.ggml.pre=str:tekken"},
                                              {"pieces.gguf", ""},
                                              {"wordpiece.gguf", ""}};
    for (size_t i = 0; i < COUNT(settings); i++) {
        loaded vocab = load_fixture(settings[i][0], settings[i][1]);
        sweep_allocation_failures(attempt_encode, &vocab);
        unload(vocab);
    }
}

static void test_limit_on_tokens(void **state) {
    (void)state;
    static const char *const files[] = {"bpe.gguf", "spm.gguf", "pieces.gguf", "wordpiece.gguf"};
    for (size_t i = 0; i < COUNT(files); i++) {
        loaded vocab = load_fixture(files[i], "");
        for (int is_one_word = 0; is_one_word < 2; is_one_word++) {
            str_buffer text = {0};
            while (text.length < 30000)
                assert_true(infer_str_append(&text, is_one_word ? "語" : " ab", 3));
            const str all = {text.data, text.length};
            token_list whole = encode(vocab.tokenizer, all, (encode_options){0}), list = {0};
            const size_t limits[] = {10, whole.n_tokens - 1, whole.n_tokens};
            for (size_t k = 0; k < COUNT(limits); k++) {
                const encode_options options = {.max_tokens = limits[k]};
                assert_int_equal(infer_tokenizer_encode(&list, vocab.tokenizer, all, &options, NULL),
                                 limits[k] < whole.n_tokens ? INFER_ERROR_CONTEXT : INFER_OK);
                assert_true(list.capacity <= 2 * limits[k]);
            }
            infer_release(NULL, whole.tokens);
            infer_release(NULL, list.tokens);
            infer_str_release(&text);
        }
        unload(vocab);
    }
}

static void test_limit_on_bytes(void **state) {
    (void)state;
    loaded vocab = load_fixture("bpe.gguf", "");
    const str unread = {"", (512 << 20) + 1};
    infer_error error;
    assert_int_equal(
        infer_tokenizer_encode(&(token_list){0}, vocab.tokenizer, unread, &(encode_options){0}, &error),
        INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "at most 536870912");
    unload(vocab);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_tokens_match_llama_cpp),
        cmocka_unit_test(test_only_the_template_makes_control_tokens),
        cmocka_unit_test(test_bos_and_eos_are_not_doubled_after_a_template),
        cmocka_unit_test(test_roles),
        cmocka_unit_test(test_every_character_decodes_to_itself),
        cmocka_unit_test(test_roles_that_depend_on_other_tokens),
        cmocka_unit_test(test_merging_never_makes_a_control_token_or_markup),
        cmocka_unit_test(test_turn_markers_typed_as_user_defined_cannot_be_forged),
        cmocka_unit_test(test_gemma4_shows_its_markup_but_messages_cannot_forge_it),
        cmocka_unit_test(test_wordpieces_decode_to_words),
        cmocka_unit_test(test_what_stands_between_two_texts),
        cmocka_unit_test(test_oddities_that_are_tolerated),
        cmocka_unit_test(test_a_missing_byte_is_an_error),
        cmocka_unit_test(test_damaged_vocabularies_are_refused),
        cmocka_unit_test(test_limit_on_tokens),
        cmocka_unit_test(test_limit_on_bytes),
        cmocka_unit_test(test_allocation_failures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
