#include "sample/grammar/json_syntax.h"

#include "sample/grammar/numbers.h"

enum {
    MAX_INDENT = 40
};

static const range unescaped[] = {{' ', '!'}, {'#', '['}, {']', MAX_CODE_POINT}};

static grammar_node one_of(grammar_builder *b, const char *characters) {
    range ranges[32];
    size_t n = 0;
    for (; characters[n]; n++)
        ranges[n] = (range){characters[n], characters[n]};
    return infer_grammar_characters(b, ranges, n, false);
}

/* The usual escape of a quote, a backslash or a control character. */
static grammar_node escape_of(grammar_builder *b, int32_t c) {
    static const char meant[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt", digits[] = "0123456789abcdef";
    const char *found = c ? strchr(meant, c) : NULL;
    if (found)
        return LITERAL(b, ((const char[]){'\\', letters[found - meant], 0}));
    return LITERAL(b, ((const char[]){'\\', 'u', '0', '0', digits[c >> 4], digits[c & 15], 0}));
}

/* Each character has one spelling here, so different spellings are different strings. */
static grammar_node spell_escaped(grammar_builder *b, const range *ranges, size_t n_ranges) {
    node_list forms = {0};
    range_list plain = {0};
    for (const range *r = ranges; r < ranges + n_ranges; r++) {
        for (int32_t c = r->first; c <= r->last && c <= '\\'; c++)
            if (c < ' ' || c == '"' || c == '\\')
                infer_node_list_add(b, &forms, escape_of(b, c));
        for (const range *u = unescaped; u < unescaped + COUNT(unescaped); u++)
            infer_range_list_add(
                b, &plain,
                (range){r->first > u->first ? r->first : u->first, r->last < u->last ? r->last : u->last});
    }
    if (plain.n_items > 0)
        infer_node_list_add(b, &forms, infer_grammar_characters(b, plain.items, plain.n_items, false));
    infer_release(b->allocator, plain.items);
    return infer_node_list_choice(b, &forms);
}

/* Any character in any spelling. Surrogates come only in pairs. */
static grammar_node any_character(grammar_builder *b) {
    const grammar_node hex = one_of(b, "0123456789abcdefABCDEF"), d = one_of(b, "dD");
    const grammar_node single =
        CHOICE(b, SEQUENCE(b, one_of(b, "0123456789abcefABCEF"), hex), SEQUENCE(b, d, one_of(b, "01234567")));
    const grammar_node paired =
        SEQUENCE(b, d, one_of(b, "89abAB"), hex, hex, LITERAL(b, "\\u"), d, one_of(b, "cdefCDEF"));
    const grammar_node code = SEQUENCE(b, LITERAL(b, "u"), CHOICE(b, single, paired), hex, hex);
    return CHOICE(b, infer_grammar_characters(b, unescaped, COUNT(unescaped), false),
                  SEQUENCE(b, LITERAL(b, "\\"), CHOICE(b, one_of(b, "\"\\/bfnrt"), code)));
}

static bool has_escapes(const json_syntax *syntax) {
    return syntax->dialect.quote.length == 0;
}

void infer_syntax_init(json_syntax *s, term_pool *pool, const json_dialect *dialect) {
    grammar_builder *b = pool->b;
    *s = (json_syntax){b, pool, .escaped = {spell_escaped}};
    if (dialect)
        s->dialect = *dialect;
    const grammar_node blank = s->dialect.is_compact ? GRAMMAR_EMPTY : OPTIONAL(b, LITERAL(b, " "));
    const grammar_node line =
        SEQUENCE(b, LITERAL(b, "\n"), infer_grammar_repeat(b, one_of(b, " \t"), 0, MAX_INDENT));
    s->space = s->dialect.is_compact ? GRAMMAR_EMPTY : CHOICE(b, blank, line);
    s->comma = SEQUENCE(b, LITERAL(b, ","), s->space);
    s->colon = SEQUENCE(b, LITERAL(b, ":"), blank);
    s->quote = has_escapes(s) ? LITERAL(b, "\"") : infer_grammar_marker(b, s->dialect.quote);
    s->character = any_character(b);
}

void infer_syntax_release(json_syntax *s) {
    infer_term_writer_release(&s->plain);
    infer_term_writer_release(&s->escaped);
}

/* What a string can hold without ending. */
static term writable(json_syntax *s) {
    return has_escapes(s) ? TERM_ALL
                          : infer_term_not(s->pool, infer_term_containing(s->pool, s->dialect.quote));
}

grammar_node infer_syntax_string(json_syntax *s, term content, range length) {
    grammar_node inside;
    content = infer_term_and(s->pool, content, writable(s));
    if (content == TERM_ALL) { /* a counter, in place of a state for each length */
        inside = infer_grammar_repeat(s->b, s->character, length.first, length.last);
    } else {
        const term sized = infer_term_repeat(s->pool, TERM_CHARACTER, length.first, length.last);
        inside = infer_term_write(has_escapes(s) ? &s->escaped : &s->plain, s->pool,
                                  infer_term_and(s->pool, content, sized));
    }
    return SEQUENCE(s->b, s->quote, inside, s->quote);
}

static grammar_node exact_string(json_syntax *s, str text) {
    if (!has_escapes(s))
        return infer_term_matches(s->pool, writable(s), text)
                   ? SEQUENCE(s->b, s->quote, infer_grammar_text(s->b, text), s->quote)
                   : GRAMMAR_NOTHING;
    node_list parts = {0};
    infer_node_list_add(s->b, &parts, s->quote);
    for (size_t i = 0; i < text.length && !has_failed(s->b); i++) {
        const uint8_t c = (uint8_t)text.data[i];
        infer_node_list_add(s->b, &parts,
                            c < ' ' || c == '"' || c == '\\'
                                ? escape_of(s->b, c)
                                : infer_grammar_text(s->b, (str){text.data + i, 1}));
    }
    infer_node_list_add(s->b, &parts, s->quote);
    return infer_node_list_sequence(s->b, &parts);
}

grammar_node infer_syntax_key(json_syntax *s, str name) {
    return SEQUENCE(s->b, s->dialect.has_bare_keys ? infer_grammar_text(s->b, name) : exact_string(s, name),
                    s->colon);
}

grammar_node infer_syntax_any_key(json_syntax *s, term names) {
    if (!s->dialect.has_bare_keys)
        return SEQUENCE(s->b, infer_syntax_string(s, names, (range){0, UNBOUNDED}), s->colon);
    const term bare = infer_term_pattern(s->pool, str_from("^[^\\s\\0-\\x1F:,{}[\\]<>\"]+$"));
    return SEQUENCE(s->b, infer_term_write(&s->plain, s->pool, infer_term_and(s->pool, names, bare)),
                    s->colon);
}

grammar_node infer_syntax_enclose(json_syntax *s, const char *brackets, grammar_node inside,
                                  bool may_be_empty) {
    grammar_builder *b = s->b;
    return SEQUENCE(b, infer_grammar_text(b, (str){brackets, 1}), s->space,
                    infer_grammar_repeat(b, SEQUENCE(b, inside, s->space), !may_be_empty, 1),
                    infer_grammar_text(b, (str){brackets + 1, 1}));
}

static grammar_node exact_container(json_syntax *s, const json_t *value) {
    node_list parts = {0};
    for (size_t i = 0; i < json_array_size(value); i++) {
        infer_node_list_add(s->b, &parts, i > 0 ? s->comma : GRAMMAR_EMPTY);
        infer_node_list_add(s->b, &parts, infer_syntax_constant(s, json_array_get(value, i)));
    }
    FOR_EACH_ENTRY(entry, value) {
        infer_node_list_add(s->b, &parts, parts.n_items > 0 ? s->comma : GRAMMAR_EMPTY);
        infer_node_list_add(s->b, &parts, infer_syntax_key(s, key_of(entry)));
        infer_node_list_add(s->b, &parts, infer_syntax_constant(s, json_object_iter_value(entry)));
    }
    const bool is_empty = parts.n_items == 0;
    const grammar_node inside = infer_node_list_sequence(s->b, &parts);
    return infer_syntax_enclose(s, json_is_array(value) ? "[]" : "{}", is_empty ? GRAMMAR_NOTHING : inside,
                                is_empty);
}

grammar_node infer_syntax_constant(json_syntax *s, const json_t *value) {
    if (json_is_string(value))
        return exact_string(s, string_of(value));
    if (json_is_number(value))
        return infer_number_constant(s->b, value);
    if (json_is_array(value) || json_is_object(value))
        return exact_container(s, value);
    return LITERAL(s->b, json_is_null(value) ? "null" : json_is_true(value) ? "true" : "false");
}
