/* Text that runs up to a delimiter. It is an automaton with a state for each start of one, so it stays in one
 * state, with one mask, nearly all the time. */
#include "sample/grammar/terms.h"

static bool is_token(const grammar_builder *b, grammar_node marker) {
    return !has_failed(b) && shape_of(b->grammar, marker)->kind == NODE_TOKEN;
}

grammar_node infer_grammar_free_text(grammar_builder *b, const text_exit *exits, size_t n_exits,
                                     bool may_end) {
    term_pool pool;
    term_writer writer = {0};
    infer_terms_init(&pool, b);
    term has_delimiter =
        TERM_NONE; /* a token's spelling counts too, and so cannot be put together from others */
    for (size_t i = 0; i < n_exits; i++)
        has_delimiter = infer_term_or(&pool, has_delimiter, infer_term_containing(&pool, exits[i].delimiter));
    const term open = infer_term_not(&pool, has_delimiter);

    node_list ways = {0};
    for (size_t i = 0; i < n_exits; i++) {
        const grammar_node marker = infer_grammar_marker(b, exits[i].delimiter);
        grammar_node through;
        if (is_token(b, marker)) {
            through = SEQUENCE(b, infer_term_write(&writer, &pool, open), marker);
        } else {
            const term ends_so = infer_term_then(&pool, TERM_ALL, infer_term_text(&pool, exits[i].delimiter));
            const term is_first = infer_term_then(&pool, open, TERM_CHARACTER);
            through = infer_term_write(&writer, &pool, infer_term_and(&pool, ends_so, is_first));
        }
        infer_node_list_add(b, &ways, SEQUENCE(b, through, exits[i].then));
    }
    if (may_end)
        infer_node_list_add(b, &ways, infer_term_write(&writer, &pool, open));
    infer_term_writer_release(&writer);
    infer_terms_release(&pool);
    return infer_node_list_choice(b, &ways);
}
