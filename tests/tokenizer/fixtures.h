/* What the tokenizer suites share. make_fixtures.py writes the files under fixtures/. */
#ifndef INFER_TESTS_TOKENIZER_FIXTURES_H
#define INFER_TESTS_TOKENIZER_FIXTURES_H

#include "support/support.h"

#include "base/memory.h"
#include "common/json_file.h"
#include "gguf/writer.h"
#include "text/tokenizer.h"

typedef struct loaded {
    gguf_file *file;
    tokenizer *tokenizer;
} loaded;

/* `override` is "KEY=TYPE:VALUE", or empty. */
gguf_file *open_file(const char *path, const char *override);
loaded load_file(const char *path, const char *override);
loaded load_fixture(const char *name, const char *override);
void unload(loaded loaded);

json_t *load_json_fixture(const char *name);

gguf_writer *create_writer(void);

/* Writes the keys to a scratch file and frees the writer. */
test_path save_writer(gguf_writer *writer);

token_list encode(const tokenizer *tokenizer, str text, encode_options options);

/* Frees `actual`. `expected` is a JSON array, and `label` names the case if it fails. */
void assert_tokens(token_list actual, const json_t *expected, const char *label);

#endif
