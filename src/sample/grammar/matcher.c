#include "sample/grammar/matcher.h"

#include "sample/grammar/parser.h"

enum {
    N_KEPT_MASKS = 32
};

typedef struct kept_mask {
    parser_state state; /* STATE_DEAD: none */
    uint64_t last_use;
    uint32_t *tokens;
} kept_mask;

struct matcher {
    infer_grammar *grammar;
    parser parser;
    parser_state state;
    kept_mask masks[N_KEPT_MASKS];
    uint64_t n_uses;
};

infer_status infer_matcher_status(const matcher *m, infer_error *error) {
    if (m->parser.status == INFER_ERROR_MEMORY)
        return FAIL_MEMORY(error, "following the grammar");
    if (m->parser.status != INFER_OK)
        return FAIL(
            error, m->parser.status,
            "the grammar is too ambiguous or too wide to follow: this reply could go on in too many ways");
    return INFER_OK;
}

infer_status infer_matcher_create(matcher **out, const infer_grammar *grammar, infer_error *error) {
    matcher *m = *out = infer_alloc(grammar->allocator, 1, sizeof *m);
    if (!m)
        return FAIL_MEMORY(error, "following the grammar");
    m->parser.grammar = m->grammar = infer_grammar_retain(grammar);
    m->state = infer_parser_start(&m->parser);
    const infer_status status = infer_matcher_status(m, error);
    if (status != INFER_OK) {
        infer_matcher_free(m);
        *out = NULL;
    }
    return status;
}

void infer_matcher_free(matcher *m) {
    if (!m)
        return;
    infer_grammar *grammar = m->grammar;
    infer_parser_release(&m->parser);
    for (size_t i = 0; i < N_KEPT_MASKS; i++)
        infer_release(grammar->allocator, m->masks[i].tokens);
    infer_release(grammar->allocator, m);
    infer_grammar_free(grammar);
}

bool infer_matcher_is_complete(const matcher *m) {
    return m->parser.status == INFER_OK && parser_may_end(&m->parser, m->state);
}

/* ---- One token ---- */

static parser_state state_after_text(matcher *m, str text) {
    parser_state state = m->state;
    for (size_t i = 0; i < text.length && state != STATE_DEAD; i++)
        state = parser_take_byte(&m->parser, state, (uint8_t)text.data[i]);
    return state;
}

static parser_state state_after(matcher *m, infer_token token) {
    const infer_grammar *grammar = m->grammar;
    if (m->parser.status != INFER_OK || token < 0 || token >= grammar->tokens->n_tokens)
        return STATE_DEAD;
    const token_entry entry = grammar->tokens->entries[token];
    const bool is_named = grammar->named && set_has(grammar->named, token);
    parser_state next = is_text_token(entry) && !is_named ? state_after_text(m, entry.text) : STATE_DEAD;
    if (grammar->named)
        next = infer_parser_take_token(&m->parser, m->state, token, next);
    if (entry.role != ROLE_END || parser_may_end(&m->parser, next))
        return next;
    return parser_may_end(&m->parser, m->state) ? m->state : STATE_DEAD;
}

bool infer_matcher_allows(matcher *m, infer_token token) {
    return state_after(m, token) != STATE_DEAD;
}

void infer_matcher_accept(matcher *m, infer_token token) {
    m->state = state_after(m, token);
    m->parser.n_steps -= m->parser.n_steps < STEPS_PER_TOKEN ? m->parser.n_steps : STEPS_PER_TOKEN;
    if (infer_parser_collect(&m->parser, &m->state))
        for (size_t i = 0; i < N_KEPT_MASKS; i++)
            m->masks[i].state = STATE_DEAD;
}

/* ---- All tokens ---- */

static void mark_texts(uint32_t *mask, matcher *m) {
    const token_table *table = m->grammar->tokens;
    parser_state path[MAX_TOKEN_BYTES + 1]; /* by depth */
    path[0] = m->state;
    for (uint32_t at = 0; at < table->n_trie_nodes;) {
        const trie_node node = table->trie[at];
        const parser_state next = parser_take_byte(&m->parser, path[node.depth], node.byte);
        if (next == STATE_DEAD) {
            at = node.end;
            continue;
        }
        if (node.token >= 0)
            set_add(mask, node.token);
        path[node.depth + 1] = next;
        at++;
    }
}

static void mark_whole_tokens(uint32_t *mask, matcher *m, const node_shape *shape) {
    const range *listed = (const range *)shape->parts, all = {0, m->grammar->tokens->n_tokens - 1};
    const range *first = shape->min ? &all : listed, *end = first + (shape->min ? 1 : shape->n_parts / 2);
    for (const range *r = first; r < end && parser_spend(&m->parser, (size_t)(r->last - r->first) / 4); r++)
        for (infer_token token = r->first; token <= r->last; token++)
            if (m->grammar->tokens->entries[token].role != ROLE_END &&
                infer_node_matches_token(m->grammar, shape, token))
                set_add(mask, token);
}

static void fill_mask(uint32_t *mask, matcher *m) {
    const infer_grammar *grammar = m->grammar;
    const token_table *table = grammar->tokens;
    const size_t n_words = count_set_words(table->n_tokens);
    memset(mask, 0, n_words * sizeof *mask);
    mark_texts(mask, m);
    for (size_t i = 0; grammar->named && i < n_words; i++)
        mask[i] &= ~grammar->named[i];

    const item_span set = items_of(&m->parser, m->state);
    for (size_t i = 0; i < set.n_items; i++) {
        const node_shape *shape = shape_of(grammar, set.items[i].awaited);
        if (shape->kind == NODE_TOKEN && (i == 0 || set.items[i - 1].awaited != set.items[i].awaited))
            mark_whole_tokens(mask, m, shape);
    }
    for (int32_t i = 0; i < table->n_ends; i++)
        if (infer_matcher_allows(m, table->ends[i]))
            set_add(mask, table->ends[i]);
}

const uint32_t *infer_matcher_mask(matcher *m) {
    if (m->parser.status != INFER_OK)
        return NULL;
    kept_mask *kept = m->masks;
    for (kept_mask *other = kept + 1; other < m->masks + N_KEPT_MASKS && kept->state != m->state; other++)
        if (other->state == m->state || other->last_use < kept->last_use)
            kept = other;
    kept->last_use = ++m->n_uses;
    if (kept->state == m->state && m->state != STATE_DEAD)
        return kept->tokens;
    if (!kept->tokens)
        kept->tokens = infer_alloc(m->grammar->allocator, count_set_words(m->grammar->tokens->n_tokens),
                                   sizeof *kept->tokens);
    if (kept->tokens)
        fill_mask(kept->tokens, m);
    else
        m->parser.status = INFER_ERROR_MEMORY;
    kept->state = m->state;
    return m->parser.status == INFER_OK ? kept->tokens : NULL;
}
