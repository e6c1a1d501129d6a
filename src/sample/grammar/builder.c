/* The builder and the combinations. Equal nodes are one node, so parts that recur cost nothing. */
#include "sample/grammar/builder.h"

#include <stdarg.h>
#include <stdio.h>

enum {
    MAX_BUILD_STEPS = 1 << 24,
    KEPT_STEPS = MAX_BUILD_STEPS / 4, /* from all attempts, for what replaces them */
    RECORD_STEPS = 16                 /* what a new record costs, besides a step for each word */
};

grammar_node infer_grammar_fail(grammar_builder *b, infer_status status, const char *format, ...) {
    if (has_failed(b))
        return GRAMMAR_NOTHING;
    char message[sizeof b->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    infer_error_set(&b->error, status, "%s", message);
    return GRAMMAR_NOTHING;
}

infer_error *infer_grammar_error(grammar_builder *b) {
    return has_failed(b) ? &b->error : NULL;
}

void infer_grammar_begin_attempt(grammar_builder *b) {
    const size_t limit = MAX_BUILD_STEPS - KEPT_STEPS;
    b->max_steps = b->n_steps < limit ? (b->n_steps + limit) / 2 : 0;
}

bool infer_grammar_end_attempt(grammar_builder *b) {
    b->max_steps = MAX_BUILD_STEPS;
    if (!has_failed(b) || b->error.status == INFER_ERROR_MEMORY)
        return false;
    b->error.status = INFER_OK;
    return true;
}

static void fail_for_memory(grammar_builder *b) {
    infer_grammar_fail(b, INFER_ERROR_MEMORY, "out of memory for the grammar");
}

bool infer_grammar_spend(grammar_builder *b, size_t n_steps) {
    b->n_steps += n_steps;
    if (b->n_steps > b->max_steps)
        infer_grammar_fail(b, INFER_ERROR_UNSUPPORTED, "the grammar takes more than %d steps to compile",
                           MAX_BUILD_STEPS);
    return !has_failed(b);
}

bool infer_grammar_reserve(grammar_builder *b, void *items, size_t *capacity, size_t needed,
                           size_t item_bytes) {
    if (!has_failed(b) && !infer_reserve(b->allocator, items, capacity, needed, item_bytes))
        fail_for_memory(b);
    return !has_failed(b);
}

int32_t infer_grammar_intern(grammar_builder *b, interner *set, const void *bytes, size_t n_bytes) {
    if (has_failed(b))
        return -1;
    const size_t n_before = set->n_records;
    const int32_t id = infer_intern(set, bytes, n_bytes);
    if (id < 0)
        fail_for_memory(b);
    return infer_grammar_spend(b, set->n_records > n_before ? RECORD_STEPS + n_bytes / 4 : 1 + n_bytes / 64)
               ? id
               : -1;
}

grammar_node infer_grammar_add_node(grammar_builder *b, node_kind kind, int32_t min, int32_t max,
                                    const void *parts, size_t n_parts) {
    const size_t n_bytes = sizeof *b->draft + n_parts * sizeof(int32_t);
    if (!infer_grammar_reserve(b, &b->draft, &b->draft_capacity, n_bytes, 1))
        return GRAMMAR_NOTHING;
    *b->draft = (node_shape){kind, min, max, (int32_t)n_parts};
    if (n_parts > 0)
        memcpy(b->draft->parts, parts, n_parts * sizeof(int32_t));
    const grammar_node node = infer_grammar_intern(b, &b->grammar->nodes, b->draft, n_bytes);
    return node < 0 ? GRAMMAR_NOTHING : node;
}

infer_status infer_grammar_begin(grammar_builder **out, const token_table *tokens,
                                 const infer_allocator *allocator, infer_error *error) {
    *out = NULL;
    grammar_builder *b = infer_alloc(allocator, 1, sizeof *b);
    infer_grammar *grammar = b ? infer_alloc(allocator, 1, sizeof *grammar) : NULL;
    if (!grammar) {
        infer_release(allocator, b);
        return FAIL_MEMORY(error, "the grammar");
    }
    atomic_init(&grammar->n_owners, 1);
    grammar->tokens = tokens;
    b->allocator = grammar->allocator = grammar->nodes.memory.allocator = allocator;
    b->grammar = grammar;
    b->max_steps = MAX_BUILD_STEPS;
    infer_grammar_add_node(b, NODE_CHOICE, 0, 0, NULL, 0);   /* GRAMMAR_NOTHING */
    infer_grammar_add_node(b, NODE_SEQUENCE, 0, 0, NULL, 0); /* GRAMMAR_EMPTY */
    *out = b;
    return INFER_OK;
}

bool infer_grammar_can_match(grammar_builder *b, grammar_node node) {
    if (!has_failed(b) && !infer_grammar_find_traits(b->grammar, b->n_analyzed))
        fail_for_memory(b);
    if (has_failed(b))
        return false;
    b->n_analyzed = (grammar_node)b->grammar->nodes.n_records;
    return node_has(b->grammar, node, MATCHES_SOMETHING);
}

infer_status infer_grammar_finish(infer_grammar **out, grammar_builder *b, grammar_node root,
                                  infer_error *error) {
    infer_grammar *grammar = b->grammar;
    grammar->root = root;
    b->n_analyzed = 0; /* an analyzed node may have been defined since */
    if (!infer_grammar_can_match(b, root))
        infer_grammar_fail(b, INFER_ERROR_ARGUMENT, "no reply can satisfy the grammar or schema");
    if (!has_failed(b) && !infer_grammar_find_named_tokens(grammar))
        fail_for_memory(b);
    const infer_status status = b->error.status;
    if (status != INFER_OK && error)
        *error = b->error;
    infer_release(b->allocator, b->draft);
    infer_release(b->allocator, b);
    if (status != INFER_OK)
        infer_grammar_free(grammar);
    *out = status == INFER_OK ? grammar : NULL;
    return status;
}

infer_grammar *infer_grammar_retain(const infer_grammar *grammar) {
    infer_grammar *shared = (infer_grammar *)grammar; /* the count is all that ever changes */
    atomic_fetch_add(&shared->n_owners, 1);
    return shared;
}

void infer_grammar_free(infer_grammar *grammar) {
    if (!grammar || atomic_fetch_sub(&grammar->n_owners, 1) > 1)
        return;
    infer_interner_release(&grammar->nodes);
    infer_release(grammar->allocator, grammar->named);
    infer_release(grammar->allocator, grammar);
}

/* ---- Combinations ---- */

static grammar_node combine(grammar_builder *b, node_kind kind, const grammar_node *parts, size_t n_parts) {
    if (has_failed(b))
        return GRAMMAR_NOTHING;
    return n_parts == 1 ? parts[0] : infer_grammar_add_node(b, kind, 0, 0, parts, n_parts);
}

grammar_node infer_grammar_sequence(grammar_builder *b, const grammar_node *parts, size_t n_parts) {
    return combine(b, NODE_SEQUENCE, parts, n_parts);
}

grammar_node infer_grammar_choice(grammar_builder *b, const grammar_node *parts, size_t n_parts) {
    return combine(b, NODE_CHOICE, parts, n_parts);
}

grammar_node infer_grammar_repeat(grammar_builder *b, grammar_node body, int32_t min, int32_t max) {
    if (min > max)
        return GRAMMAR_NOTHING;
    if (max == 1) /* a choice leaves nothing to return to */
        return min == 1 ? SEQUENCE(b, body) : CHOICE(b, body, GRAMMAR_EMPTY);
    return infer_grammar_add_node(b, NODE_REPEAT, min, max, &body, 1);
}

grammar_node infer_grammar_declare(grammar_builder *b) {
    const int32_t serial = (int32_t)b->grammar->nodes.n_records;
    return infer_grammar_add_node(b, NODE_CHOICE, serial, 0, NODE_LIST(GRAMMAR_NOTHING));
}

void infer_grammar_define(grammar_builder *b, grammar_node declared, grammar_node body) {
    if (!has_failed(b))
        declared_shape(b, declared)->parts[0] = body;
}

void infer_node_list_add(grammar_builder *b, node_list *list, grammar_node node) {
    if (infer_grammar_reserve(b, &list->items, &list->capacity, list->n_items + 1, sizeof node))
        list->items[list->n_items++] = node;
}

static grammar_node combine_list(grammar_builder *b, node_kind kind, node_list *list) {
    const grammar_node node = combine(b, kind, list->items, list->n_items);
    infer_release(b->allocator, list->items);
    *list = (node_list){0};
    return node;
}

grammar_node infer_node_list_sequence(grammar_builder *b, node_list *list) {
    return combine_list(b, NODE_SEQUENCE, list);
}

grammar_node infer_node_list_choice(grammar_builder *b, node_list *list) {
    return combine_list(b, NODE_CHOICE, list);
}
