/* The vocabulary tests that llama.cpp publishes: real vocabularies, texts, and their own tokenizers' ids. */
#include "tokenizer/fixtures.h"

#include <stdio.h>
#include <stdlib.h>

static test_path path_of(const char *name, const char *suffix) {
    char relative[256];
    snprintf(relative, sizeof relative, "vocab/ggml-vocab-%s.gguf%s", name, suffix);
    return testdata_path(relative);
}

static void test_vocabulary(void **state) {
    test_path model = path_of(*state, ""), inputs = path_of(*state, ".inp"),
              outputs = path_of(*state, ".out");
    loaded vocab = load_file(model.text, "");
    str_buffer texts = read_file(inputs.text), answers = read_file(outputs.text);
    const char *separator = "\n__ggml_vocab_test__\n";
    char *text = texts.data, *answer = answers.data;
    size_t n_cases = 0;
    for (char *end; (end = strstr(text, separator)); text = end + strlen(separator), answer++, n_cases++) {
        json_t *expected = json_array();
        while (*answer == ' ')
            json_array_append_new(expected, json_integer(strtol(answer, &answer, 10)));
        assert_int_equal(*answer, '\n');
        *end = '\0';
        assert_tokens(encode(vocab.tokenizer, str_from(text), (encode_options){0}), expected, text);
        json_decref(expected);
    }
    assert_true(n_cases > 40 && *answer == '\0');
    infer_str_release(&texts);
    infer_str_release(&answers);
    unload(vocab);
}

int main(void) {
    static char *names[] = {"bert-bge",  "deepseek-coder", "falcon",   "gpt-2",
                            "llama-spm", "phi-3",          "starcoder"};
    struct CMUnitTest tests[COUNT(names)];
    for (size_t i = 0; i < COUNT(names); i++)
        tests[i] =
            (struct CMUnitTest){.name = names[i], .test_func = test_vocabulary, .initial_state = names[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
