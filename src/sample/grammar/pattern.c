/* Regular expressions as JSON Schema has them: those of ECMA-262, over code points. */
#include "base/utf8.h"
#include "sample/grammar/cursor.h"
#include "sample/grammar/terms.h"

typedef struct reader {
    cursor in;
    term_pool *pool;
    int depth; /* of groups */
} reader;

static term refuse(reader *r, const char *what) {
    return infer_grammar_fail(r->in.b, INFER_ERROR_UNSUPPORTED, "%s cannot be enforced", what);
}

/* ---- Characters ---- */

static void add_ranges(reader *r, range_list *out, const range *ranges, size_t n_ranges, bool is_negated) {
    const range_list own = infer_range_list_from(r->in.b, ranges, n_ranges, is_negated);
    for (size_t i = 0; i < own.n_items; i++)
        infer_range_list_add(r->in.b, out, own.items[i]);
    infer_release(r->in.b->allocator, own.items);
}

/* \d, \w, \s and their opposites, after the backslash. */
static bool read_shorthand(reader *r, range_list *out) {
    static const range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const range space[] = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                                  {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                                  {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    const bool is_negated = sees(&r->in, "DWS");
    if (sees(&r->in, "dD"))
        add_ranges(r, out, word, 1, is_negated);
    else if (sees(&r->in, "wW"))
        add_ranges(r, out, word, COUNT(word), is_negated);
    else if (sees(&r->in, "sS"))
        add_ranges(r, out, space, COUNT(space), is_negated);
    else
        return false;
    r->in.at++;
    return true;
}

static int32_t read_plain(reader *r) {
    int32_t c = -1;
    if (has_more(&r->in))
        r->in.at += infer_utf8_decode(&c, r->in.at, (size_t)(r->in.end - r->in.at));
    return c < 0 ? expected(&r->in, "more of the pattern") : c;
}

/* After \u. */
static int32_t read_unicode_escape(cursor *in) {
    if (take(in, "{")) {
        const char *closer = memchr(in->at, '}', (size_t)(in->end - in->at));
        const int32_t c = closer && closer > in->at ? take_code_point(in, (int)(closer - in->at)) : -1;
        return take(in, "}") ? c : -1;
    }
    const int32_t high = take_code_point(in, 4);
    cursor ahead = *in;
    const int32_t low = high >> 10 == 0x36 && take(&ahead, "\\u") ? take_code_point(&ahead, 4) : 0;
    if (low >> 10 != 0x37)
        return high;
    *in = ahead;
    return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
}

/* After the backslash. */
static int32_t read_escape(reader *r) {
    static const char letters[] = "tnvfr"; /* from U+0009 on */
    if (sees(&r->in, letters))
        return '\t' + (int32_t)(strchr(letters, *r->in.at++) - letters);
    if (sees(&r->in, "xu")) {
        const int32_t c = *r->in.at++ == 'x' ? take_code_point(&r->in, 2) : read_unicode_escape(&r->in);
        return c < 0 ? expected(&r->in, "a code point in hexadecimal") : c;
    }
    const int32_t c = read_plain(r);
    if (c == '0' && !sees(&r->in, "0123456789"))
        return 0;
    if ((c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z'))
        return refuse(r, (const char[]){'\\', (char)c, 0});
    return c;
}

/* One character, or else -1 after adding a shorthand's ranges. */
static int32_t read_member(reader *r, range_list *out) {
    if (!take(&r->in, "\\"))
        return read_plain(r);
    return read_shorthand(r, out) ? -1 : read_escape(r);
}

static void read_class(reader *r, range_list *out) {
    const bool is_negated = take(&r->in, "^");
    while (!has_failed(r->in.b) && !take(&r->in, "]")) {
        const int32_t first = read_member(r, out);
        if (first < 0)
            continue;
        const bool is_range = r->in.end - r->in.at >= 2 && r->in.at[1] != ']' && take(&r->in, "-");
        const int32_t last = is_range ? read_member(r, out) : first;
        if (last < 0) /* a dash before a shorthand is itself */
            infer_range_list_add(r->in.b, out, (range){'-', '-'});
        else if (last < first)
            expected(&r->in, "a range from low to high");
        infer_range_list_add(r->in.b, out, (range){first, last < 0 ? first : last});
    }
    infer_range_list_settle(r->in.b, out, is_negated);
}

static term read_character_set(reader *r) {
    static const range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    range_list ranges = {0};
    if (take(&r->in, "[")) {
        read_class(r, &ranges);
    } else if (take(&r->in, ".")) {
        add_ranges(r, &ranges, line_ends, COUNT(line_ends), true);
    } else {
        const int32_t c = read_member(r, &ranges);
        if (c >= 0)
            infer_range_list_add(r->in.b, &ranges, (range){c, c});
    }
    term set = TERM_NONE;
    for (size_t i = 0; i < ranges.n_items; i++)
        set = infer_term_or(r->pool, set,
                            infer_term_range(r->pool, ranges.items[i].first, ranges.items[i].last));
    infer_release(r->in.b->allocator, ranges.items);
    return set;
}

/* ---- Structure ---- */

static term read_alternatives(reader *r, bool is_open_ended);

/* After its opening. */
static term read_group(reader *r, bool is_open_ended) {
    if (++r->depth > MAX_GRAMMAR_DEPTH)
        return refuse(r, "such deep nesting");
    const term inside = read_alternatives(r, is_open_ended);
    r->depth--;
    return take(&r->in, ")") ? inside : expected(&r->in, ")");
}

static term read_atom(reader *r) {
    if (take(&r->in, "^") || take(&r->in, "\\A"))
        return TERM_START;
    if (take(&r->in, "$") || take(&r->in, "\\Z") || take(&r->in, "\\z"))
        return TERM_END;
    if (take(&r->in, "(?=") || take(&r->in, "(?!"))
        return refuse(r, "a lookahead inside a group");
    if (take(&r->in, "(?<=") || take(&r->in, "(?<!"))
        return refuse(r, "a lookbehind");
    if (take(&r->in, "(?<") || take(&r->in, "(?P<")) {
        while (has_more(&r->in) && !take(&r->in, ">"))
            r->in.at++;
        return read_group(r, false);
    }
    if (take(&r->in, "(?:") || take(&r->in, "("))
        return sees(&r->in, "?") ? refuse(r, "a group with flags") : read_group(r, false);
    return sees(&r->in, "*+?") ? expected(&r->in, "something to repeat") : read_character_set(r);
}

static term read_repetition(reader *r, term body) {
    int32_t min, max;
    if (sees(&r->in, "*+?")) {
        min = *r->in.at == '+';
        max = *r->in.at++ == '?' ? 1 : UNBOUNDED;
    } else {
        cursor ahead = r->in;
        if (!take(&ahead, "{") || !sees(&ahead, "0123456789,")) /* any other brace is itself */
            return body;
        r->in = ahead;
        min = take_count(&r->in);
        max = !take(&r->in, ",") ? min : sees(&r->in, "}") ? UNBOUNDED : take_count(&r->in);
        if (min < 0 || max < min || !take(&r->in, "}"))
            return expected(&r->in, "counts such as {2}, {2,} or {2,5}");
    }
    take(&r->in, "?"); /* laziness changes where a match ends, but not whether there is one */
    return infer_term_repeat(r->pool, body, min, max);
}

/* If any text may follow it, all the rest of the string is known here, and a lookahead is an intersection. */
static term read_sequence(reader *r, bool is_open_ended) {
    node_list parts = {0}; /* terms, and a lookahead as ~term */
    while (has_more(&r->in) && !sees(&r->in, "|)")) {
        term part;
        if (is_open_ended && take(&r->in, "(?="))
            part = ~read_group(r, true);
        else if (is_open_ended && take(&r->in, "(?!"))
            part = ~infer_term_not(r->pool, read_group(r, true));
        else
            part = read_repetition(r, read_atom(r));
        infer_node_list_add(r->in.b, &parts, part);
    }
    term rest = is_open_ended ? TERM_ALL : TERM_EMPTY;
    for (size_t i = parts.n_items; i-- > 0;)
        rest = parts.items[i] < 0 ? infer_term_and(r->pool, ~parts.items[i], rest)
                                  : infer_term_then(r->pool, parts.items[i], rest);
    infer_release(r->in.b->allocator, parts.items);
    return rest;
}

static term read_alternatives(reader *r, bool is_open_ended) {
    term any = read_sequence(r, is_open_ended);
    while (take(&r->in, "|"))
        any = infer_term_or(r->pool, any, read_sequence(r, is_open_ended));
    return any;
}

term infer_term_pattern(term_pool *pool, str pattern) {
    if (!infer_grammar_spend(pool->b, pattern.length))
        return TERM_NONE;
    reader r = {{pool->b, pattern.data, pattern.data + pattern.length}, pool};
    const term match = read_alternatives(&r, true);
    return has_more(&r.in) ? expected(&r.in, "( before )") : infer_term_then(pool, TERM_ALL, match);
}
