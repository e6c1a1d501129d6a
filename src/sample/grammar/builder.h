/* What the compilers of GBNF, patterns and schemas need of the builder, beyond grammar.h. */
#ifndef INFER_SAMPLE_GRAMMAR_BUILDER_H
#define INFER_SAMPLE_GRAMMAR_BUILDER_H

#include "sample/grammar/nodes.h"

enum {
    MAX_GRAMMAR_DEPTH = 128 /* of parentheses */
};

struct grammar_builder {
    infer_grammar *grammar;
    const infer_allocator *allocator;
    infer_error error;
    size_t n_steps, max_steps;
    grammar_node n_analyzed;
    node_shape *draft; /* of the node that is being made */
    size_t draft_capacity;
};

static inline bool has_failed(const grammar_builder *b) {
    return b->error.status != INFER_OK;
}

/* These fail the build if they must, and then give false, or -1. All work that might outgrow the source's
 * length is spent, which bounds a build's time and memory. */
bool infer_grammar_spend(grammar_builder *b, size_t n_steps);
bool infer_grammar_reserve(grammar_builder *b, void *items, size_t *capacity, size_t needed,
                           size_t item_bytes);
int32_t infer_grammar_intern(grammar_builder *b, interner *set, const void *bytes, size_t n_bytes);

/* Whether the node matches anything. All the nodes that it leads to must be defined. */
bool infer_grammar_can_match(grammar_builder *b, grammar_node node);

/* `parts` are 32-bit words. */
grammar_node infer_grammar_add_node(grammar_builder *b, node_kind kind, int32_t min, int32_t max,
                                    const void *parts, size_t n_parts);

/* Only a declared node may change. */
static inline node_shape *declared_shape(grammar_builder *b, grammar_node declared) {
    return b->grammar->nodes.records[declared].data;
}

/* Start from zero. */
typedef struct node_list {
    grammar_node *items;
    size_t n_items, capacity;
} node_list;

void infer_node_list_add(grammar_builder *b, node_list *list, grammar_node node);

/* These release the list. */
grammar_node infer_node_list_sequence(grammar_builder *b, node_list *list);
grammar_node infer_node_list_choice(grammar_builder *b, node_list *list);

/* Start from zero, and release the items with infer_release. */
typedef struct range_list {
    range *items;
    size_t n_items, capacity;
} range_list;

void infer_range_list_add(grammar_builder *b, range_list *list, range added);

/* Puts the ranges in order and joins those that touch. With `is_negated`, keeps the other code points. */
void infer_range_list_settle(grammar_builder *b, range_list *list, bool is_negated);

/* A settled copy. */
range_list infer_range_list_from(grammar_builder *b, const range *ranges, size_t n_ranges, bool is_negated);

#endif
