/* Finds which nodes match anything, and which match the empty reply. Matching never enters a node that
 * matches nothing, so whatever it allows can be completed. */
#include "sample/grammar/nodes.h"

/* A link from a node to one that has it as a part. */
typedef struct use {
    grammar_node user;
    int32_t next; /* of the same part; 0 ends the list */
} use;

typedef struct analysis {
    infer_grammar *grammar;
    int32_t n_nodes;
    use *uses;
    int32_t *first_use, *n_missing; /* [n_nodes] */
    grammar_node *found;            /* [n_nodes] */
} analysis;

static int32_t count_children(const node_shape *shape) {
    return is_terminal(shape) ? 0 : shape->n_parts;
}

/* How many of its parts must have the trait before the node has it. */
static int32_t count_needed(const node_shape *shape, int32_t trait) {
    if (is_terminal(shape))
        return trait == MATCHES_EMPTY;
    return shape->kind == NODE_CHOICE ? 1 : shape->kind == NODE_REPEAT ? shape->min > 0 : shape->n_parts;
}

static void spread(analysis *a, int32_t trait) {
    int32_t n_found = 0;
    for (grammar_node node = 0; node < a->n_nodes; node++) {
        a->n_missing[node] = count_needed(shape_of(a->grammar, node), trait);
        if (a->n_missing[node] == 0)
            a->found[n_found++] = node;
    }
    for (int32_t i = 0; i < n_found; i++) {
        a->grammar->nodes.records[a->found[i]].value |= trait;
        for (int32_t at = a->first_use[a->found[i]]; at; at = a->uses[at].next)
            if (--a->n_missing[a->uses[at].user] == 0)
                a->found[n_found++] = a->uses[at].user;
    }
}

static void find_traits(analysis *a) {
    int32_t n_uses = 0;
    for (grammar_node node = 0; node < a->n_nodes; node++) {
        const node_shape *shape = shape_of(a->grammar, node);
        a->grammar->nodes.records[node].value = 0;
        for (int32_t i = 0; i < count_children(shape); i++) {
            a->uses[++n_uses] = (use){node, a->first_use[shape->parts[i]]};
            a->first_use[shape->parts[i]] = n_uses;
        }
    }
    spread(a, MATCHES_SOMETHING);
    spread(a, MATCHES_EMPTY);
}

static bool find_named_tokens(infer_grammar *grammar) {
    for (grammar_node node = 0; node < (grammar_node)grammar->nodes.n_records; node++) {
        const node_shape *shape = shape_of(grammar, node);
        if (shape->kind != NODE_TOKEN)
            continue;
        if (!grammar->named)
            grammar->named =
                infer_alloc(grammar->allocator, count_set_words(grammar->tokens->n_tokens), sizeof(uint32_t));
        if (!grammar->named)
            return false;
        for (int32_t i = 0; i < shape->n_parts; i += 2)
            for (infer_token token = shape->parts[i]; token <= shape->parts[i + 1]; token++)
                set_add(grammar->named, token);
    }
    return true;
}

bool infer_grammar_analyze(infer_grammar *grammar) {
    const size_t n_nodes = grammar->nodes.n_records;
    size_t n_uses = 0;
    for (grammar_node node = 0; node < (grammar_node)n_nodes; node++)
        n_uses += (size_t)count_children(shape_of(grammar, node));
    arena memory = {grammar->allocator};
    analysis a = {grammar, (int32_t)n_nodes, infer_arena_alloc(&memory, n_uses + 1, sizeof *a.uses)};
    a.first_use = infer_arena_alloc(&memory, n_nodes, sizeof *a.first_use);
    a.n_missing = infer_arena_alloc(&memory, n_nodes, sizeof *a.n_missing);
    a.found = infer_arena_alloc(&memory, n_nodes, sizeof *a.found);
    const bool has_memory = a.uses && a.first_use && a.n_missing && a.found;
    if (has_memory)
        find_traits(&a);
    infer_arena_release(&memory);
    return has_memory && find_named_tokens(grammar);
}
