/* A grammar is a graph of a few kinds of node, and matching walks that graph as it is. */
#ifndef INFER_SAMPLE_GRAMMAR_NODES_H
#define INFER_SAMPLE_GRAMMAR_NODES_H

#include <stdatomic.h>

#include "sample/grammar/grammar.h"
#include "sample/grammar/interner.h"

typedef enum node_kind {
    NODE_BYTE,     /* parts: a set of 256 bits */
    NODE_TOKEN,    /* parts: ranges, in order and apart; min: whether they are negated */
    NODE_SEQUENCE, /* parts: nodes, as in the rest */
    NODE_CHOICE,   /* a declared node is a choice of one, and its `min` makes it unique */
    NODE_REPEAT,
    /* An automaton's states are declared choices of steps, and their `max` is the fewest steps to its end. */
    NODE_STEP, /* parts: a character, and the next state */
    NODE_LIMIT /* parts: a state, from which at most `max` steps may be taken */
} node_kind;

typedef struct node_shape {
    int32_t kind, min, max, n_parts;
    int32_t parts[];
} node_shape;

enum {
    MATCHES_SOMETHING = 1 << 0,
    MATCHES_EMPTY = 1 << 1
};

struct infer_grammar {
    atomic_size_t n_owners;
    const infer_allocator *allocator;
    const token_table *tokens;
    interner nodes; /* of node_shape; a value holds MATCHES_* */
    grammar_node root;
    uint32_t *named; /* the set of tokens that nodes name; NULL if there are none */
};

static inline const node_shape *shape_of(const infer_grammar *grammar, grammar_node node) {
    return grammar->nodes.records[node].data;
}

static inline bool node_has(const infer_grammar *grammar, grammar_node node, int32_t trait) {
    return grammar->nodes.records[node].value & trait;
}

static inline bool is_terminal(const node_shape *shape) {
    return shape->kind <= NODE_TOKEN;
}

/* Sets of bytes and of tokens have a bit for each. */
static inline size_t count_set_words(int32_t n_members) {
    return ((size_t)n_members + 31) / 32;
}

static inline bool set_has(const uint32_t *set, int32_t member) {
    return set[member >> 5] >> (member & 31) & 1;
}

static inline void set_add(uint32_t *set, int32_t member) {
    set[member >> 5] |= 1u << (member & 31);
}

/* These fill in the traits of the nodes from `first` on, and the named tokens. False if memory ran out. */
bool infer_grammar_find_traits(infer_grammar *grammar, grammar_node first);
bool infer_grammar_find_named_tokens(infer_grammar *grammar);

/* Adds an owner, who calls infer_grammar_free. Any thread may. */
infer_grammar *infer_grammar_retain(const infer_grammar *grammar);

#endif
