#include "text/calls/grammar.h"

#include "text/calls/argument_grammar.h"

enum {
    MAX_GAP_INDENT = 8
};

/* ---- Patterns ---- */

/* Bounded, so that a model cannot put off a forced call for ever. */
static grammar_node write_gap(grammar_builder *b) {
    const grammar_node space = LITERAL(b, " "), lines = infer_grammar_repeat(b, LITERAL(b, "\n"), 1, 2);
    return CHOICE(b, GRAMMAR_EMPTY, space,
                  SEQUENCE(b, lines, infer_grammar_repeat(b, space, 0, MAX_GAP_INDENT)));
}

static grammar_node write_id(grammar_builder *b) {
    static const range digits[] = {{'0', '9'}, {'A', 'Z'}, {'a', 'z'}};
    return infer_grammar_repeat(b, infer_grammar_characters(b, digits, COUNT(digits), false), CALL_ID_LENGTH,
                                CALL_ID_LENGTH);
}

static grammar_node write_pieces(grammar_builder *b, str pattern, grammar_node name);

static grammar_node write_piece(grammar_builder *b, pattern_piece piece, grammar_node name) {
    switch (piece.kind) {
    case PIECE_TEXT:
    case PIECE_SPACE: return infer_grammar_text(b, piece.text);
    case PIECE_MARKER: return infer_grammar_marker(b, piece.text);
    case PIECE_NAME: return name;
    case PIECE_ID: return write_id(b);
    case PIECE_GAP: return write_gap(b);
    case PIECE_OPTIONS: break;
    }
    node_list options = {0};
    for (str option; infer_pattern_take_option(&option, &piece.text);)
        infer_node_list_add(b, &options, write_pieces(b, option, name));
    return infer_node_list_choice(b, &options);
}

static grammar_node write_pieces(grammar_builder *b, str pattern, grammar_node name) {
    node_list pieces = {0};
    for (pattern_piece piece; infer_pattern_take_piece(&piece, &pattern);)
        infer_node_list_add(b, &pieces, write_piece(b, piece, name));
    return infer_node_list_sequence(b, &pieces);
}

static grammar_node write_pattern(grammar_builder *b, const char *pattern) {
    return write_pieces(b, str_from(pattern), GRAMMAR_NOTHING);
}

static term blanks_term(term_pool *pool) {
    term blank = TERM_NONE;
    for (const char *c = " \n\t\r"; *c; c++)
        blank = infer_term_or(pool, blank, infer_term_range(pool, *c, *c));
    return infer_term_repeat(pool, blank, 0, UNBOUNDED);
}

/* All that the parser would match, which is more than is written. */
static term pattern_term(term_pool *pool, str pattern, term name) {
    term whole = TERM_EMPTY;
    for (pattern_piece piece; infer_pattern_take_piece(&piece, &pattern);) {
        term part = TERM_NONE;
        if (piece.kind == PIECE_OPTIONS)
            for (str option; infer_pattern_take_option(&option, &piece.text);)
                part = infer_term_or(pool, part, pattern_term(pool, option, name));
        else if (piece.kind == PIECE_SPACE || piece.kind == PIECE_GAP)
            part = blanks_term(pool);
        else
            part = piece.kind == PIECE_NAME ? name : infer_term_text(pool, piece.text);
        whole = infer_term_then(pool, whole, part);
    }
    return whole;
}

/* ---- Calls ---- */

static void blame(grammar_builder *b, bool had_failed, const char *field) {
    if (!had_failed && has_failed(b))
        infer_error_prefix(infer_grammar_error(b), "%s", field);
}

static grammar_node write_call_of(argument_writer *w, const reply_rules *rules, str name, size_t index) {
    grammar_builder *b = w->b;
    const json_t *function = infer_rules_find_function(rules, name);
    const bool is_strict = rules->needs_call || json_is_true(json_object_get(function, "strict"));
    const grammar_node head = write_pieces(b, str_from(rules->format->head), infer_grammar_text(b, name));
    const bool had_failed = has_failed(b);
    const grammar_node arguments = infer_arguments_write(w, parameters_of(function), is_strict);
    char field[64] = "";
    infer_text_append(field, sizeof field, "tools[%zu].function.parameters", index);
    blame(b, had_failed, field);
    return SEQUENCE(b, head, arguments);
}

/* From after the marker to the reply's end. */
static grammar_node write_calls(grammar_builder *b, const reply_rules *rules) {
    const call_format *format = rules->format;
    if (!format || json_object_size(rules->callable) == 0)
        return GRAMMAR_NOTHING;
    node_list tools = {0};
    argument_writer writer = {b, format->syntax};
    FOR_EACH_ENTRY(entry, rules->callable) {
        const size_t index = (size_t)json_integer_value(json_object_iter_value(entry));
        infer_node_list_add(b, &tools, write_call_of(&writer, rules, key_of(entry), index));
    }
    infer_argument_writer_release(&writer);
    const grammar_node call = SEQUENCE(b, infer_node_list_choice(b, &tools), write_pattern(b, format->tail));
    const grammar_node more =
        format->between && !rules->is_one_call
            ? infer_grammar_repeat(b, SEQUENCE(b, write_pattern(b, format->between), call), 0, UNBOUNDED)
            : GRAMMAR_EMPTY;
    return SEQUENCE(b, write_pattern(b, format->open), call, more, write_pattern(b, format->close),
                    write_gap(b));
}

/* ---- Content ---- */

static bool has_messages(const reply_rules *rules) {
    return rules->style && rules->style->resume;
}

/* Up to the first piece that starts with `sign`, and `n_bytes` from there; or else all of it. */
static str pattern_through(const char *pattern, char sign, size_t n_bytes) {
    str rest = str_from(pattern);
    for (pattern_piece piece; *rest.data != sign;)
        if (!infer_pattern_take_piece(&piece, &rest))
            return str_from(pattern);
    return (str){pattern, (size_t)(rest.data - pattern) + n_bytes};
}

/* Where a call has no marker, content may not begin as one does: up to the name of a tool, or if none may be
 * called, up to the brace. Nor may it open the reasoning, after which the parser would take a call. */
static grammar_node write_text_unlike_a_call(grammar_builder *b, const reply_rules *rules) {
    term_pool pool;
    term_writer writer = {0};
    infer_terms_init(&pool, b);
    text_list names = {0};
    for (size_t i = 0; i < json_array_size(rules->tools); i++)
        infer_text_list_add(&pool, &names, tool_name(json_array_get(rules->tools, i)));
    const term name = infer_text_list_choice(&pool, &names);
    const char *head = rules->format->head;
    const str telling =
        json_object_size(rules->callable) ? pattern_through(head, '$', 2) : pattern_through(head, '{', 1);
    const term open = pattern_term(&pool, str_from(rules->format->open), name);
    term start = infer_term_then(&pool, open, pattern_term(&pool, telling, name));
    if (rules->reasoning == REASONING_MAY_OPEN)
        start = infer_term_or(&pool, start, pattern_term(&pool, str_from(rules->style->open), name));
    const term forbidden =
        infer_term_then(&pool, blanks_term(&pool), infer_term_then(&pool, start, TERM_ALL));
    const grammar_node text = infer_term_write(&writer, &pool, infer_term_not(&pool, forbidden));
    infer_term_writer_release(&writer);
    infer_terms_release(&pool);
    return text;
}

/* Free text, until the reply ends, its calls begin, or its message closes and `next_message` follows. */
static grammar_node write_text(grammar_builder *b, const reply_rules *rules, grammar_node calls,
                               grammar_node next_message) {
    text_exit exits[2];
    size_t n_exits = 0;
    if (has_messages(rules))
        exits[n_exits++] = (text_exit){str_from(rules->style->close), next_message};
    if (rules->format->marker)
        exits[n_exits++] = (text_exit){str_from(rules->format->marker), calls};
    return n_exits > 0 ? infer_grammar_free_text(b, exits, n_exits, true)
                       : write_text_unlike_a_call(b, rules);
}

static grammar_node write_json_answer(grammar_builder *b, const reply_rules *rules) {
    const bool had_failed = has_failed(b);
    const grammar_node value = infer_grammar_schema(b, rules->answer_schema, rules->answer_schema, NULL);
    blame(b, had_failed, "response_format");
    return SEQUENCE(b, write_gap(b), value, write_gap(b));
}

/* ---- The whole reply ---- */

/* All that follows the reasoning. */
static grammar_node write_body(grammar_builder *b, const reply_rules *rules) {
    const grammar_node calls = write_calls(b, rules);
    const grammar_node gap = has_messages(rules) ? GRAMMAR_EMPTY : write_gap(b);
    const char *marker = rules->format && rules->format->marker ? rules->format->marker : "";
    const grammar_node calls_at_once = SEQUENCE(b, gap, write_pattern(b, marker), calls);
    if (rules->needs_call)
        return calls_at_once;
    const grammar_node opening = write_pattern(b, has_messages(rules) ? rules->style->answer : "");
    if (rules->answer_schema || !rules->format)
        return CHOICE(b, calls_at_once, SEQUENCE(b, opening, write_json_answer(b, rules)));

    const grammar_node answer = SEQUENCE(b, opening, write_text(b, rules, calls, GRAMMAR_NOTHING));
    const grammar_node last = marker[0] ? answer : CHOICE(b, calls_at_once, answer);
    if (!has_messages(rules))
        return last;
    const grammar_node then_last = SEQUENCE(b, write_pattern(b, rules->style->resume), last);
    return CHOICE(b, last,
                  SEQUENCE(b, write_pattern(b, rules->style->aside), write_text(b, rules, calls, then_last)));
}

grammar_node infer_grammar_reply(grammar_builder *b, const reply_rules *rules) {
    const grammar_node body = write_body(b, rules);
    if (rules->reasoning == REASONING_CLOSED)
        return body;
    const reasoning_style *style = rules->style;
    const text_exit exit = {str_from(style->close),
                            SEQUENCE(b, write_pattern(b, style->resume ? style->resume : ""), body)};
    const bool may_end = !rules->needs_call && !rules->answer_schema;
    const grammar_node reasoned = infer_grammar_free_text(b, &exit, 1, may_end);
    if (rules->reasoning == REASONING_OPEN)
        return reasoned;
    const grammar_node gap = style->resume ? GRAMMAR_EMPTY : write_gap(b);
    return CHOICE(b, body, SEQUENCE(b, gap, write_pattern(b, style->open), reasoned));
}
