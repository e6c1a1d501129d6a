/* GBNF, the grammar notation of llama.cpp. docs/grammars.md describes it. */
#include "base/utf8.h"
#include "sample/grammar/cursor.h"

typedef struct rule {
    grammar_node node;
    const char *first_use; /* in the source */
    bool is_defined;
} rule;

typedef struct reader {
    cursor in;
    int depth; /* of parentheses */
    interner names;
    rule *rules; /* by name */
    size_t rules_capacity;
} reader;

static void skip_space(reader *r, bool crosses_lines) {
    while (sees(&r->in, crosses_lines ? " \t#\r\n" : " \t#"))
        if (*r->in.at++ == '#')
            while (has_more(&r->in) && !sees(&r->in, "\r\n"))
                r->in.at++;
}

static str read_name(reader *r) {
    const char *start = r->in.at;
    while (sees(&r->in, "abcdefghijklmnopqrstuvwxyz-_ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"))
        r->in.at++;
    return (str){start, (size_t)(r->in.at - start)};
}

/* Its index, or -1 after a failure. */
static int32_t find_rule(reader *r, str name) {
    const int32_t id = infer_grammar_intern(r->in.b, &r->names, name.data, name.length);
    if (!infer_grammar_reserve(r->in.b, &r->rules, &r->rules_capacity, r->names.n_records, sizeof *r->rules))
        return -1;
    if (!r->rules[id].first_use)
        r->rules[id] = (rule){infer_grammar_declare(r->in.b), name.data};
    return id;
}

/* ---- Terminals ---- */

/* After the backslash. -1 if it is none. */
static int32_t read_escape(reader *r) {
    if (sees(&r->in, "xuU")) {
        const char letter = *r->in.at++;
        return take_code_point(&r->in, letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
    }
    if (sees(&r->in, "\\\"[]-^"))
        return *r->in.at++;
    return take(&r->in, "n") ? '\n' : take(&r->in, "r") ? '\r' : take(&r->in, "t") ? '\t' : -1;
}

static int32_t read_character(reader *r, const char *closer) {
    if (r->in.at == r->in.end)
        return expected(&r->in, closer);
    const char *start = r->in.at;
    int32_t c;
    if (take(&r->in, "\\"))
        c = read_escape(r);
    else
        r->in.at += infer_utf8_decode(&c, r->in.at, (size_t)(r->in.end - r->in.at));
    if (c >= 0)
        return c;
    r->in.at = start;
    return expected(&r->in, *start == '\\' ? "an escape such as \\n, \\\", \\x41 or \\u00E9" : "valid UTF-8");
}

static grammar_node read_literal(reader *r) {
    node_list characters = {0};
    while (!has_failed(r->in.b) && !take(&r->in, "\"")) {
        const int32_t c = read_character(r, "a closing quote");
        infer_node_list_add(r->in.b, &characters,
                            infer_grammar_characters(r->in.b, &(range){c, c}, 1, false));
    }
    return infer_node_list_sequence(r->in.b, &characters);
}

static grammar_node read_class(reader *r) {
    const bool is_negated = take(&r->in, "^");
    range_list ranges = {0};
    while (!has_failed(r->in.b) && !take(&r->in, "]")) {
        const int32_t first = read_character(r, "]");
        const bool is_range = r->in.end - r->in.at >= 2 && r->in.at[1] != ']' && take(&r->in, "-");
        const int32_t last = is_range ? read_character(r, "]") : first;
        if (last < first)
            expected(&r->in, "a range from low to high");
        infer_range_list_add(r->in.b, &ranges, (range){first, last});
    }
    const grammar_node node = infer_grammar_characters(r->in.b, ranges.items, ranges.n_items, is_negated);
    infer_release(r->in.b->allocator, ranges.items);
    return node;
}

static int32_t read_count(reader *r) {
    skip_space(r, r->depth > 0);
    const int32_t count = take_count(&r->in);
    if (count < 0)
        return expected(&r->in, "a number below 2147483647");
    skip_space(r, r->depth > 0);
    return count;
}

static void read_token_ids(reader *r, range_list *ranges) {
    do {
        const int32_t first = read_count(r), last = take(&r->in, "-") ? read_count(r) : first;
        if (last < first)
            expected(&r->in, "a range from low to high");
        infer_range_list_add(r->in.b, ranges, (range){first, last});
    } while (take(&r->in, ","));
    if (!take(&r->in, "]>"))
        expected(&r->in, "]>");
}

static void read_token_spelling(reader *r, range_list *ranges) {
    const char *closer = sees(&r->in, "<") ? memchr(r->in.at, '>', (size_t)(r->in.end - r->in.at)) : NULL;
    if (!closer) {
        expected(&r->in, "a token, such as <think> or <[1000]>");
        return;
    }
    const str spelling = {r->in.at, (size_t)(closer + 1 - r->in.at)};
    const infer_token token = infer_token_table_find(r->in.b->grammar->tokens, spelling);
    if (token < 0)
        infer_grammar_fail(r->in.b, INFER_ERROR_ARGUMENT, "the vocabulary has no token %.*s",
                           STR_ARGS(spelling));
    else
        r->in.at = closer + 1;
    infer_range_list_add(r->in.b, ranges, (range){token, token});
}

static grammar_node read_tokens(reader *r) {
    const bool is_negated = take(&r->in, "!");
    range_list ranges = {0};
    if (take(&r->in, "<["))
        read_token_ids(r, &ranges);
    else
        read_token_spelling(r, &ranges);
    const grammar_node node = infer_grammar_tokens(r->in.b, ranges.items, ranges.n_items, is_negated);
    infer_release(r->in.b->allocator, ranges.items);
    return node;
}

/* ---- Rules ---- */

static grammar_node read_alternatives(reader *r);

static grammar_node read_group(reader *r) {
    if (++r->depth > MAX_GRAMMAR_DEPTH)
        return infer_grammar_fail(r->in.b, INFER_ERROR_UNSUPPORTED, "parentheses nest more than %d deep",
                                  MAX_GRAMMAR_DEPTH);
    const grammar_node node = read_alternatives(r);
    r->depth--;
    return take(&r->in, ")") ? node : expected(&r->in, ")");
}

static grammar_node read_primary(reader *r) {
    if (take(&r->in, "\""))
        return read_literal(r);
    if (take(&r->in, "["))
        return read_class(r);
    if (take(&r->in, "("))
        return read_group(r);
    if (take(&r->in, "."))
        return infer_grammar_characters(r->in.b, NULL, 0, true);
    if (sees(&r->in, "<!"))
        return read_tokens(r);
    const str name = read_name(r);
    if (name.length == 0)
        return expected(&r->in, "a name, \"text\", [characters], <token> or (group)");
    const int32_t id = find_rule(r, name);
    return id < 0 ? GRAMMAR_NOTHING : r->rules[id].node;
}

static grammar_node read_repetition(reader *r, grammar_node body) {
    const char sign = *r->in.at++;
    if (sign != '{')
        return infer_grammar_repeat(r->in.b, body, sign == '+', sign == '?' ? 1 : UNBOUNDED);
    const int32_t min = read_count(r);
    int32_t max = min;
    if (take(&r->in, ",")) {
        skip_space(r, r->depth > 0);
        max = sees(&r->in, "}") ? UNBOUNDED : read_count(r);
    }
    if (max < min)
        return expected(&r->in, "counts from low to high");
    return take(&r->in, "}") ? infer_grammar_repeat(r->in.b, body, min, max) : expected(&r->in, "}");
}

static grammar_node read_sequence(reader *r) {
    node_list parts = {0};
    while (has_more(&r->in) && !sees(&r->in, "|)\r\n")) {
        grammar_node part = read_primary(r);
        for (skip_space(r, r->depth > 0); sees(&r->in, "*+?{"); skip_space(r, r->depth > 0))
            part = read_repetition(r, part);
        infer_node_list_add(r->in.b, &parts, part);
    }
    return infer_node_list_sequence(r->in.b, &parts);
}

/* A bar may also begin the next line, where no rule could. */
static grammar_node read_alternatives(reader *r) {
    node_list alternatives = {0};
    do {
        skip_space(r, true);
        infer_node_list_add(r->in.b, &alternatives, read_sequence(r));
        skip_space(r, true);
    } while (take(&r->in, "|"));
    return infer_node_list_choice(r->in.b, &alternatives);
}

/* As in llama.cpp, the last definition of a name stands. */
static void read_rule(reader *r) {
    const str name = read_name(r);
    if (name.length == 0)
        expected(&r->in, "the name of a rule");
    skip_space(r, false);
    if (!take(&r->in, "::="))
        expected(&r->in, "::=");
    const int32_t id = find_rule(r, name);
    const grammar_node body = read_alternatives(r);
    if (id < 0)
        return;
    infer_grammar_define(r->in.b, r->rules[id].node, body);
    r->rules[id].is_defined = true;
}

static void check_defined(reader *r) {
    for (size_t i = 0; !has_failed(r->in.b) && i < r->names.n_records; i++) {
        if (r->rules[i].is_defined)
            continue;
        const str name = {r->names.records[i].data, r->names.records[i].n_bytes};
        r->in.at = r->rules[i].first_use;
        infer_grammar_fail(r->in.b, INFER_ERROR_ARGUMENT, "the rule \"%.*s\" is not defined", STR_ARGS(name));
    }
}

static void name_place(infer_error *error, const char *start, const char *at) {
    int line = 1, column = 1;
    for (; start < at; start++) {
        line += *start == '\n';
        column = *start == '\n' ? 1 : column + !utf8_is_continuation(*start);
    }
    infer_error_prefix(error, "line %d, column %d", line, column);
}

static grammar_node find_root(reader *r) {
    const int32_t id = find_rule(r, str_from("root"));
    if (id < 0 || !r->rules[id].is_defined)
        return infer_grammar_fail(r->in.b, INFER_ERROR_ARGUMENT, "the grammar has no rule \"root\"");
    return r->rules[id].node;
}

grammar_node infer_grammar_gbnf(grammar_builder *b, str source) {
    if (has_failed(b))
        return GRAMMAR_NOTHING;
    source = str_without_bom(source);
    reader r = {{b, source.data, source.data + source.length}, .names = {{b->allocator}}};
    skip_space(&r, true);
    while (has_more(&r.in))
        read_rule(&r);
    check_defined(&r);
    if (has_failed(b))
        name_place(&b->error, source.data, r.in.at);
    const grammar_node root = find_root(&r);
    infer_interner_release(&r.names);
    infer_release(b->allocator, r.rules);
    return root;
}
