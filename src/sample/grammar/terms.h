/* Regular sets of strings of code points. Unlike nodes, they can be intersected and negated, which is how a
 * pattern meets a length, or a number two bounds. Brzozowski's derivatives then turn them into nodes. */
#ifndef INFER_SAMPLE_GRAMMAR_TERMS_H
#define INFER_SAMPLE_GRAMMAR_TERMS_H

#include "sample/grammar/builder.h"

typedef int32_t term;

enum {
    TERM_NONE, /* and the result of every call after a failure */
    TERM_EMPTY,
    TERM_ALL,
    TERM_START, /* the empty string, at that end of the whole */
    TERM_END,
    TERM_CHARACTER /* any one */
};

typedef struct term_pool {
    grammar_builder *b;
    interner terms;
} term_pool;

void infer_terms_init(term_pool *pool, grammar_builder *b);
void infer_terms_release(term_pool *pool);

term infer_term_range(term_pool *pool, int32_t first, int32_t last);
term infer_term_text(term_pool *pool, str text);
term infer_term_containing(term_pool *pool, str text);
term infer_term_then(term_pool *pool, term a, term b);
term infer_term_or(term_pool *pool, term a, term b);
term infer_term_and(term_pool *pool, term a, term b);
term infer_term_not(term_pool *pool, term a);
term infer_term_repeat(term_pool *pool, term body, int32_t min, int32_t max);

/* Borrows its texts. Start from {0}. */
typedef struct text_list {
    str *items;
    size_t n_items, capacity;
} text_list;

void infer_text_list_add(term_pool *pool, text_list *list, str text);

/* Any one of them, as a trie: a plain list of alternatives takes quadratic work. Releases the list. */
term infer_text_list_choice(term_pool *pool, text_list *list);

/* The strings whose digits, read as one number, are a multiple. */
term infer_term_multiple(term_pool *pool, int32_t divisor);

/* The strings in which a regular expression of ECMA-262 finds a match. */
term infer_term_pattern(term_pool *pool, str pattern);

bool infer_term_matches(term_pool *pool, term t, str text);

/* A way to write characters, with the nodes that have been made under it. Start from {.spell = ...}. */
typedef struct term_writer {
    /* One character of these ranges, which are in order and apart. NULL: as UTF-8. */
    grammar_node (*spell)(grammar_builder *b, const range *ranges, size_t n_ranges);
    interner states, classes;
} term_writer;

grammar_node infer_term_write(term_writer *writer, term_pool *pool, term t);
void infer_term_writer_release(term_writer *writer);

/* The short strings of a term that has been written. The parser counts them, so this adds no states. */
grammar_node infer_term_limit(grammar_builder *b, grammar_node written, int32_t max_characters);

#endif
