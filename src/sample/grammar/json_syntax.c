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

static void init_syntax(json_syntax *s, term_pool *pool, json_dialect dialect) {
    grammar_builder *b = pool->b;
    *s = (json_syntax){b, pool, dialect, s, s, .escaped = {spell_escaped}};
    const grammar_node blank = dialect.is_compact ? GRAMMAR_EMPTY : OPTIONAL(b, LITERAL(b, " "));
    const grammar_node line =
        SEQUENCE(b, LITERAL(b, "\n"), infer_grammar_repeat(b, one_of(b, " \t"), 0, MAX_INDENT));
    s->space = dialect.is_compact ? GRAMMAR_EMPTY : CHOICE(b, blank, line);
    s->comma = SEQUENCE(b, LITERAL(b, ","), s->space);
    s->before_key = s->after_value = GRAMMAR_EMPTY;
    s->after_key = SEQUENCE(b, LITERAL(b, ":"), blank);
    s->has_escapes = dialect.quote.length == 0;
    s->quote = s->has_escapes ? LITERAL(b, "\"") : infer_grammar_marker(b, dialect.quote);
    s->writable =
        s->has_escapes ? TERM_ALL : infer_term_not(pool, infer_term_containing(pool, dialect.quote));
    s->character = any_character(b);
}

static void make_tagged(json_syntax *s) {
    s->is_tagged = s->dialect.has_bare_keys = true;
    s->comma = GRAMMAR_EMPTY;
    s->before_key = infer_grammar_text(s->b, s->dialect.tags.key_open);
    s->after_key = infer_grammar_text(s->b, s->dialect.tags.key_close);
    s->after_value =
        SEQUENCE(s->b, infer_grammar_text(s->b, s->dialect.tags.value_close), LITERAL(s->b, "\n"));
}

/* A newline that begins the closing tag may be the one that ends the opening tag. */
static void make_raw(json_syntax *s) {
    const str closer = s->dialect.tags.value_close;
    const size_t n_shared = str_starts_with(closer, str_from("\n"));
    const term early = infer_term_text(s->pool, (str){closer.data + n_shared, closer.length - n_shared});
    const term closes = infer_term_or(s->pool, infer_term_containing(s->pool, closer),
                                      infer_term_then(s->pool, early, TERM_ALL));
    s->has_escapes = false;
    s->quote = GRAMMAR_EMPTY;
    s->writable = infer_term_not(s->pool, closes);
}

void infer_syntaxes_init(json_syntaxes *all, term_pool *pool, const json_dialect *dialect) {
    json_syntax *outer = &all->at[0], *raw = &all->at[1], *nested = &all->at[2];
    *all = (json_syntaxes){0};
    init_syntax(outer, pool, dialect ? *dialect : (json_dialect){0});
    if (outer->dialect.tags.value_close.length == 0)
        return;
    init_syntax(raw, pool, outer->dialect);
    init_syntax(nested, pool, (json_dialect){0});
    make_tagged(outer);
    make_raw(raw);
    outer->inner = raw;
    raw->containers = nested;
}

void infer_syntaxes_release(json_syntaxes *all) {
    for (json_syntax *s = all->at; s < all->at + COUNT(all->at); s++) {
        infer_term_writer_release(&s->plain);
        infer_term_writer_release(&s->escaped);
    }
}

grammar_node infer_syntax_string(json_syntax *s, term content, range length) {
    content = infer_term_and(s->pool, content, s->writable);
    if (content == TERM_ALL)
        return SEQUENCE(s->b, s->quote, infer_grammar_repeat(s->b, s->character, length.first, length.last),
                        s->quote);
    content =
        infer_term_and(s->pool, content, infer_term_repeat(s->pool, TERM_CHARACTER, length.first, UNBOUNDED));
    const grammar_node inside = infer_term_write(s->has_escapes ? &s->escaped : &s->plain, s->pool, content);
    return SEQUENCE(s->b, s->quote, infer_term_limit(s->b, inside, length.last), s->quote);
}

static grammar_node exact_string(json_syntax *s, str text) {
    if (!s->has_escapes)
        return infer_term_matches(s->pool, s->writable, text)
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
    const grammar_node key =
        s->dialect.has_bare_keys ? infer_grammar_text(s->b, name) : exact_string(s, name);
    return SEQUENCE(s->b, s->before_key, key, s->after_key);
}

static grammar_node any_bare_key(json_syntax *s, term names) {
    const term bare = infer_term_pattern(s->pool, str_from("^[^\\s\\0-\\x1F:,{}[\\]<>\"]+$"));
    return infer_term_write(&s->plain, s->pool, infer_term_and(s->pool, names, bare));
}

grammar_node infer_syntax_any_key(json_syntax *s, term names) {
    const grammar_node key = s->dialect.has_bare_keys ? any_bare_key(s, names)
                                                      : infer_syntax_string(s, names, (range){0, UNBOUNDED});
    return SEQUENCE(s->b, s->before_key, key, s->after_key);
}

grammar_node infer_syntax_enclose(json_syntax *s, const char *brackets, grammar_node inside,
                                  bool may_be_empty) {
    grammar_builder *b = s->b;
    if (s->is_tagged)
        return infer_grammar_repeat(b, inside, !may_be_empty, 1);
    return SEQUENCE(b, infer_grammar_text(b, (str){brackets, 1}), s->space,
                    infer_grammar_repeat(b, SEQUENCE(b, inside, s->space), !may_be_empty, 1),
                    infer_grammar_text(b, (str){brackets + 1, 1}));
}

static grammar_node exact_container(json_syntax *s, const json_t *value) {
    node_list parts = {0};
    for (size_t i = 0; i < json_array_size(value); i++) {
        infer_node_list_add(s->b, &parts, i > 0 ? s->comma : GRAMMAR_EMPTY);
        infer_node_list_add(s->b, &parts, infer_syntax_constant(s->inner, json_array_get(value, i)));
    }
    FOR_EACH_ENTRY(entry, value) {
        infer_node_list_add(s->b, &parts, parts.n_items > 0 ? s->comma : GRAMMAR_EMPTY);
        infer_node_list_add(s->b, &parts, infer_syntax_key(s, key_of(entry)));
        infer_node_list_add(s->b, &parts, infer_syntax_constant(s->inner, json_object_iter_value(entry)));
        infer_node_list_add(s->b, &parts, s->after_value);
    }
    const bool is_empty = parts.n_items == 0;
    const grammar_node inside = infer_node_list_sequence(s->b, &parts);
    return infer_syntax_enclose(s, json_is_array(value) ? "[]" : "{}", is_empty ? GRAMMAR_NOTHING : inside,
                                is_empty);
}

static grammar_node word(json_syntax *s, const char *usual, const char *in_python) {
    const grammar_node node = LITERAL(s->b, usual);
    return s->dialect.allows_python_constants ? CHOICE(s->b, node, LITERAL(s->b, in_python)) : node;
}

grammar_node infer_syntax_constant(json_syntax *s, const json_t *value) {
    if (s->is_tagged && !json_is_object(value))
        return GRAMMAR_NOTHING;
    if (json_is_string(value))
        return exact_string(s, string_of(value));
    if (json_is_number(value))
        return infer_number_constant(s->b, value);
    if (json_is_array(value) || json_is_object(value))
        return exact_container(s->containers, value);
    return json_is_null(value)   ? word(s, "null", "None")
           : json_is_true(value) ? word(s, "true", "True")
                                 : word(s, "false", "False");
}
