/* How JSON, or a dialect of it, is written: punctuation, strings and constants, as nodes. */
#ifndef INFER_SAMPLE_GRAMMAR_JSON_SYNTAX_H
#define INFER_SAMPLE_GRAMMAR_JSON_SYNTAX_H

#include <jansson.h>

#include "sample/grammar/terms.h"

typedef struct json_syntax {
    grammar_builder *b;
    term_pool *pool;
    json_dialect dialect;
    term_writer plain, escaped;
    grammar_node space, comma, colon, quote, character;
} json_syntax;

void infer_syntax_init(json_syntax *syntax, term_pool *pool, const json_dialect *dialect);
void infer_syntax_release(json_syntax *syntax);

/* A string whose value is in `content` and has so many characters. */
grammar_node infer_syntax_string(json_syntax *syntax, term content, range length);

/* A key with its colon. */
grammar_node infer_syntax_key(json_syntax *syntax, str name);
grammar_node infer_syntax_any_key(json_syntax *syntax, term names);

/* `inside` between "{}" or "[]". */
grammar_node infer_syntax_enclose(json_syntax *syntax, const char *brackets, grammar_node inside,
                                  bool may_be_empty);

grammar_node infer_syntax_constant(json_syntax *syntax, const json_t *value);

static inline str string_of(const json_t *string) {
    return (str){json_string_value(string), json_string_length(string)};
}

/* Jansson iterates only over objects that it could change. `object` may be NULL, or no object. */
#define FOR_EACH_ENTRY(entry, object)                                                                        \
    for (void *entry = json_object_iter((json_t *)(object)); entry;                                          \
         (entry) = json_object_iter_next((json_t *)(object), entry))

static inline str key_of(void *entry) {
    return str_from(json_object_iter_key(entry));
}

#endif
