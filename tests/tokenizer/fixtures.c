#include "tokenizer/fixtures.h"

#include <stdio.h>

gguf_file *open_file(const char *path, const char *override) {
    gguf_file *file;
    infer_error error;
    gguf_options options = {.overrides = &override, .n_overrides = *override != '\0'};
    assert_ok(infer_gguf_open(&file, path, &options, &error), error);
    return file;
}

loaded load_file(const char *path, const char *override) {
    loaded result = {open_file(path, override)};
    infer_error error;
    assert_ok(infer_tokenizer_load(&result.tokenizer, result.file, NULL, &error), error);
    return result;
}

static test_path path_of(const char *name) {
    char relative[256];
    snprintf(relative, sizeof relative, "tokenizer/fixtures/%s", name);
    return fixture_path(relative);
}

loaded load_fixture(const char *name, const char *override) {
    return load_file(path_of(name).text, override);
}

void unload(loaded loaded) {
    infer_tokenizer_free(loaded.tokenizer);
    infer_gguf_close(loaded.file);
}

json_t *load_json_fixture(const char *name) {
    json_t *root;
    infer_error error;
    assert_ok(infer_json_file_load(&root, NULL, path_of(name).text, FILE_REQUIRED, &error), error);
    return root;
}

gguf_writer *create_writer(void) {
    gguf_writer *writer;
    infer_error error;
    assert_ok(infer_gguf_writer_create(&writer, NULL, &error), error);
    return writer;
}

test_path save_writer(gguf_writer *writer) {
    str_buffer bytes = {0};
    infer_error error;
    assert_ok(infer_gguf_write_header(writer, infer_gguf_sink_buffer, &bytes, &error), error);
    test_path path = scratch_path("vocabulary.gguf");
    write_file(path.text, bytes.data, bytes.length);
    infer_str_release(&bytes);
    infer_gguf_writer_free(writer);
    return path;
}

token_list encode(const tokenizer *tokenizer, str text, encode_options options) {
    token_list list = {0};
    infer_error error;
    assert_ok(infer_tokenizer_encode(&list, tokenizer, text, &options, &error), error);
    return list;
}

void assert_tokens(token_list actual, const json_t *expected, const char *label) {
    for (size_t i = 0; i < actual.n_tokens || i < json_array_size(expected); i++) {
        long long found = i < actual.n_tokens ? actual.tokens[i] : -1;
        long long wanted =
            i < json_array_size(expected) ? json_integer_value(json_array_get(expected, i)) : -1;
        if (found != wanted)
            fail_msg("%s: token %zu is %lld, expected %lld", label, i, found, wanted);
    }
    infer_release(NULL, actual.tokens);
}
