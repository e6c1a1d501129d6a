/* Building a grammar from parts. A node stands for a set of replies, and may be used any number of times.
 *
 * The builder keeps its first error for infer_grammar_finish. After one, every call gives GRAMMAR_NOTHING. */
#ifndef INFER_SAMPLE_GRAMMAR_H
#define INFER_SAMPLE_GRAMMAR_H

#include "base/memory.h"
#include "sample/grammar/token_table.h"

typedef struct grammar_builder grammar_builder;
typedef int32_t grammar_node;

enum {
    GRAMMAR_NOTHING = 0, /* matches no reply, so a choice passes over it */
    GRAMMAR_EMPTY = 1,   /* matches the empty reply */
    UNBOUNDED = INT32_MAX,
    MAX_CODE_POINT = 0x10FFFF,
    MAX_GRAMMAR_SOURCE_BYTES = 4 << 20
};

/* The table must outlive the builder and its grammar. */
infer_status infer_grammar_begin(grammar_builder **out, const token_table *tokens,
                                 const infer_allocator *allocator, infer_error *error);

/* Frees the builder in every case. Fails if the root matches nothing. */
infer_status infer_grammar_finish(infer_grammar **out, grammar_builder *b, grammar_node root,
                                  infer_error *error);

/* Makes the build fail, unless it already has. */
grammar_node infer_grammar_fail(grammar_builder *b, infer_status status, const char *format, ...)
    PRINTF_LIKE(3);

/* The first error, to which a caller may add context; NULL if there is none. */
infer_error *infer_grammar_error(grammar_builder *b);

/* Between these, a sound builder tries something that it can do without, on a part of the steps that are
 * left. The second returns whether that failed and another way should be taken: the error is then forgotten,
 * and the attempt's nodes are of no use. Lack of memory is not forgotten. */
void infer_grammar_begin_attempt(grammar_builder *b);
bool infer_grammar_end_attempt(grammar_builder *b);

/* ---- Terminals ---- */

typedef struct range {
    int32_t first, last;
} range;

grammar_node infer_grammar_text(grammar_builder *b, str text);

/* One character, as valid UTF-8, that is in one of the ranges of code points, or else in none. */
grammar_node infer_grammar_characters(grammar_builder *b, const range *ranges, size_t n_ranges,
                                      bool is_negated);

/* One whole token. A token that any such node names no longer matches as text, anywhere in the grammar. A
 * negated set holds no control token. One that ends generation is allowed only as the grammar's last. */
grammar_node infer_grammar_tokens(grammar_builder *b, const range *ranges, size_t n_ranges, bool is_negated);

/* The control or added token with this spelling, or the plain text if the vocabulary has none. */
grammar_node infer_grammar_marker(grammar_builder *b, str spelling);

/* ---- Combinations ---- */

grammar_node infer_grammar_sequence(grammar_builder *b, const grammar_node *parts, size_t n_parts);
grammar_node infer_grammar_choice(grammar_builder *b, const grammar_node *parts, size_t n_parts);

/* Costs the same for any counts. `max` may be UNBOUNDED. */
grammar_node infer_grammar_repeat(grammar_builder *b, grammar_node body, int32_t min, int32_t max);

#define NODE_LIST(...)    (const grammar_node[]){__VA_ARGS__}, COUNT(((const grammar_node[]){__VA_ARGS__}))
#define SEQUENCE(b, ...)  infer_grammar_sequence(b, NODE_LIST(__VA_ARGS__))
#define CHOICE(b, ...)    infer_grammar_choice(b, NODE_LIST(__VA_ARGS__))
#define OPTIONAL(b, body) infer_grammar_repeat(b, body, 0, 1)
#define LITERAL(b, text)  infer_grammar_text(b, str_from(text))

/* For recursion: a node that may be used before it is defined, and matches nothing until then. */
grammar_node infer_grammar_declare(grammar_builder *b);
void infer_grammar_define(grammar_builder *b, grammar_node declared, grammar_node body);

/* ---- Larger parts ---- */

typedef struct text_exit {
    str delimiter; /* as for infer_grammar_marker */
    grammar_node then;
} text_exit;

/* Any text up to the first of the delimiters, then that delimiter and what follows it. With `may_end`, also
 * any text that has none of them. */
grammar_node infer_grammar_free_text(grammar_builder *b, const text_exit *exits, size_t n_exits,
                                     bool may_end);

/* The rule `root` of a GBNF text. Its names are its own. */
grammar_node infer_grammar_gbnf(grammar_builder *b, str source);

/* Zeroed, it is JSON. */
typedef struct json_dialect {
    str quote;          /* a marker on each side of a string, which then has no escapes; empty: JSON's */
    bool has_bare_keys; /* written without quotes */
    bool is_compact;    /* no whitespace */
    bool allows_python_constants; /* None, True and False too */
    /* If these are set, the value is an object without braces or commas, and each of its properties is
     * key_open NAME key_close VALUE value_close "\n". A VALUE that is a string has no quotes or escapes.
     * Within an array or object, it is plain JSON. */
    struct {
        str key_open, key_close, value_close;
    } tags;
} json_dialect;

struct json_t;

/* A value that is valid under `schema`, with no whitespace around it. References are resolved in `document`,
 * which is the schema or holds it. What cannot be enforced is INFER_ERROR_UNSUPPORTED, with its keyword and
 * path, and a schema without values is INFER_ERROR_ARGUMENT. `dialect` may be NULL. */
grammar_node infer_grammar_schema(grammar_builder *b, const struct json_t *document,
                                  const struct json_t *schema, const json_dialect *dialect);

/* The same for several schemas, which then share the work on their numbers, formats and patterns. A compiler
 * is NULL if the build has failed, and must not be used after an attempt that failed. */
typedef struct schema_compiler schema_compiler;

schema_compiler *infer_schema_compiler_create(grammar_builder *b, const json_dialect *dialect);
grammar_node infer_schema_compile(schema_compiler *c, const struct json_t *document,
                                  const struct json_t *schema);
void infer_schema_compiler_free(schema_compiler *c);

#endif
