/* Finds which nodes match anything, and which match the empty reply. Matching never enters a node that
 * matches nothing, so whatever it allows can be completed. */
#include "sample/grammar/nodes.h"

/* A link from a node to one that has it as a part. */
typedef struct use {
    grammar_node user;
    int32_t next; /* of the same part; 0 ends the list */
} use;

/* Of the nodes from `first` to `end`. Earlier ones have their traits already. */
typedef struct analysis {
    infer_grammar *grammar;
    grammar_node first, end;
    use *uses;
    int32_t *first_use, *n_missing; /* [end - first] */
    grammar_node *found;            /* [end - first] */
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
    for (grammar_node node = a->first; node < a->end; node++) {
        const node_shape *shape = shape_of(a->grammar, node);
        int32_t n_missing = count_needed(shape, trait);
        for (int32_t i = 0; i < count_children(shape); i++)
            n_missing -= shape->parts[i] < a->first && node_has(a->grammar, shape->parts[i], trait);
        a->n_missing[node - a->first] = n_missing;
        if (n_missing <= 0)
            a->found[n_found++] = node;
    }
    for (int32_t i = 0; i < n_found; i++) {
        a->grammar->nodes.records[a->found[i]].value |= trait;
        for (int32_t at = a->first_use[a->found[i] - a->first]; at; at = a->uses[at].next)
            if (--a->n_missing[a->uses[at].user - a->first] == 0)
                a->found[n_found++] = a->uses[at].user;
    }
}

static void find_traits(analysis *a) {
    int32_t n_uses = 0;
    for (grammar_node node = a->first; node < a->end; node++) {
        const node_shape *shape = shape_of(a->grammar, node);
        a->grammar->nodes.records[node].value = 0;
        for (int32_t i = 0; i < count_children(shape); i++) {
            if (shape->parts[i] < a->first)
                continue;
            int32_t *first_use = &a->first_use[shape->parts[i] - a->first];
            a->uses[++n_uses] = (use){node, *first_use};
            *first_use = n_uses;
        }
    }
    spread(a, MATCHES_SOMETHING);
    spread(a, MATCHES_EMPTY);
}

bool infer_grammar_find_traits(infer_grammar *grammar, grammar_node first) {
    const grammar_node end = (grammar_node)grammar->nodes.n_records;
    const size_t n_nodes = (size_t)(end - first);
    size_t n_uses = 0;
    for (grammar_node node = first; node < end; node++)
        n_uses += (size_t)count_children(shape_of(grammar, node));
    arena memory = {grammar->allocator};
    analysis a = {grammar, first, end, infer_arena_alloc(&memory, n_uses + 1, sizeof *a.uses)};
    a.first_use = infer_arena_alloc(&memory, n_nodes, sizeof *a.first_use);
    a.n_missing = infer_arena_alloc(&memory, n_nodes, sizeof *a.n_missing);
    a.found = infer_arena_alloc(&memory, n_nodes, sizeof *a.found);
    const bool has_memory = a.uses && a.first_use && a.n_missing && a.found;
    if (has_memory)
        find_traits(&a);
    infer_arena_release(&memory);
    return has_memory;
}

bool infer_grammar_find_named_tokens(infer_grammar *grammar) {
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
