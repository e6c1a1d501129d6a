/* How JSON, or a dialect of it, is written: punctuation, strings and constants, as nodes. */
#ifndef INFER_SAMPLE_GRAMMAR_JSON_SYNTAX_H
#define INFER_SAMPLE_GRAMMAR_JSON_SYNTAX_H

#include <jansson.h>

#include "base/json.h"
#include "sample/grammar/terms.h"

/* The syntax at one place in a value. Only a dialect with tags has more than one. */
typedef struct json_syntax {
    grammar_builder *b;
    term_pool *pool;
    json_dialect dialect;
    struct json_syntax *containers; /* that of an array or object which stands here */
    struct json_syntax *inner;      /* that of their members */
    term_writer plain, escaped;
    bool has_escapes, is_tagged;
    term writable; /* what a string can hold without ending */
    grammar_node space, comma, before_key, after_key, after_value, quote, character;
} json_syntax;

/* The outermost comes first. They must not move. */
typedef struct json_syntaxes {
    json_syntax at[3];
} json_syntaxes;

void infer_syntaxes_init(json_syntaxes *all, term_pool *pool, const json_dialect *dialect);
void infer_syntaxes_release(json_syntaxes *all);

/* A string whose value is in `content` and has so many characters. */
grammar_node infer_syntax_string(json_syntax *syntax, term content, range length);

/* A key, with all that stands between it and its value. */
grammar_node infer_syntax_key(json_syntax *syntax, str name);
grammar_node infer_syntax_any_key(json_syntax *syntax, term names);

/* `inside` between "{}" or "[]". */
grammar_node infer_syntax_enclose(json_syntax *syntax, const char *brackets, grammar_node inside,
                                  bool may_be_empty);

grammar_node infer_syntax_constant(json_syntax *syntax, const json_t *value);

/* Jansson iterates only over objects that it could change. `object` may be NULL, or no object. */
#define FOR_EACH_ENTRY(entry, object)                                                                        \
    for (void *(entry) = json_object_iter((json_t *)(object)); entry;                                        \
         (entry) = json_object_iter_next((json_t *)(object), entry))

static inline str key_of(void *entry) {
    return str_from(json_object_iter_key(entry));
}

#endif
