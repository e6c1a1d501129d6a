#include "text/calls/arguments.h"

#include <stdio.h>

#include "base/memory.h"

static void write_json(argument_reader *r, str text) {
    infer_deltas_add(r->out, INFER_DELTA_ARGUMENTS, text);
}

static void write_mark(argument_reader *r, const char *mark) {
    write_json(r, str_from(mark));
}

static void write_escaped(argument_reader *r, str text) {
    static const char letters[] = {['"'] = '"', ['\\'] = '\\', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    size_t start = 0;
    for (size_t at = 0; at < text.length; at++) {
        const unsigned char c = (unsigned char)text.data[at];
        if (c >= ' ' && c != '"' && c != '\\')
            continue;
        char escape[8] = {'\\', letters[c]};
        if (!letters[c])
            snprintf(escape, sizeof escape, "\\u%04x", c);
        write_json(r, (str){text.data + start, at - start});
        write_mark(r, escape);
        start = at + 1;
    }
    write_json(r, str_after(text, start));
}

static void write_string(argument_reader *r, str text) {
    write_mark(r, "\"");
    write_escaped(r, text);
    write_mark(r, "\"");
}

static void write_key(argument_reader *r, str key) {
    write_string(r, key);
    write_mark(r, ": ");
}

/* ---- Raw values, whose type the schema must settle ---- */

/* Templates print a past call's constants as Python does, and models follow them. */
static str without_python(str text) {
    static const char *const spellings[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT(spellings); i++)
        if (str_is(text, spellings[i][0]))
            return str_from(spellings[i][1]);
    return text;
}

static void write_value(argument_reader *r, str raw, int types) {
    const str json = without_python(str_trim(raw));
    const int type = infer_type_of_json(json);
    if (types & TYPE_BIT_STRING ? type & types & ~TYPE_BIT_STRING : type)
        write_json(r, json);
    else
        write_string(r, raw);
}

static bool must_be_string(char first, int types) {
    const int others = is_blank(first)                ? ~TYPE_BIT_STRING
                       : strchr("nN", first)          ? TYPE_BIT_NULL
                       : strchr("tTfF", first)        ? TYPE_BIT_BOOLEAN
                       : strchr("-0123456789", first) ? TYPE_BITS_NUMBER
                       : first == '['                 ? TYPE_BIT_ARRAY
                       : first == '{'                 ? TYPE_BIT_OBJECT
                                                      : 0;
    return types & TYPE_BIT_STRING && !(types & others);
}

static void add_to_value(argument_reader *r, str text) {
    if (!r->is_streaming && r->held.length == 0 && text.length > 0 &&
        must_be_string(text.data[0], r->types)) {
        write_mark(r, "\"");
        r->is_streaming = true;
    }
    if (r->is_streaming)
        write_escaped(r, text);
    else
        infer_deltas_hold(r->out, &r->held, text);
}

static size_t read_value(argument_reader *r, str text, const char *close) {
    const size_t n_before = infer_find_marker(text, close, NULL);
    add_to_value(r, (str){text.data, n_before});
    if (!str_starts_with(str_after(text, n_before), str_from(close)))
        return n_before;
    if (r->is_streaming)
        write_mark(r, "\"");
    else
        write_value(r, contents_of(&r->held), r->types);
    r->held.length = 0;
    r->is_in_value = r->is_streaming = false;
    return n_before + strlen(close);
}

/* What does not belong ends the arguments. */
static size_t wait_or_end(argument_reader *r, const match *m) {
    r->is_done = m->verdict != UNDECIDED;
    return 0;
}

/* ---- JSON, which passes through ---- */

static size_t read_json(argument_reader *r, str text) {
    size_t n = 0;
    while (n < text.length && !r->is_done) {
        const char c = text.data[n++];
        if (r->is_in_value) {
            r->is_in_value = r->is_escaped || c != '"';
            r->is_escaped = !r->is_escaped && c == '\\';
        } else if (c == '<' || c == '`') { /* the call's end has come too early */
            r->is_done = true;
            n--;
        } else if (c == '}' || c == ']') {
            r->is_done = --r->depth == 0;
        } else {
            r->depth += c == '{' || c == '[';
            r->is_in_value = c == '"';
        }
    }
    write_json(r, (str){text.data, n});
    return n;
}

/* ---- Tags ---- */

/* A key may have a > of its own, as "date>=" does, unless another tag follows on its line. */
static bool match_tagged_key(match *m, str *key) {
    const size_t start = m->length;
    if (!infer_match_until(m, key, ">\n") || !infer_match_until(m, key, "<\n") ||
        !infer_match_text(m, str_from("\n")))
        return false;
    *key = (str){m->text.data + start, m->length - start};
    if (!str_take_suffix(key, TAG_KEY_CLOSE))
        m->verdict = MISMATCHED;
    return m->verdict == MATCHED;
}

static size_t read_tags(argument_reader *r, str text) {
    if (r->is_in_value)
        return read_value(r, text, TAG_VALUE_CLOSE);
    match m = {text};
    str key;
    const bool has_tag = infer_match(&m, "~" TAG_KEY_OPEN);
    if (!has_tag || !match_tagged_key(&m, &key)) {
        write_mark(r, m.verdict == MISMATCHED ? "}" : "");
        r->is_done = m.verdict == MISMATCHED;
        return r->is_done && !has_tag ? m.length : 0;
    }
    write_mark(r, r->has_members ? ", " : "");
    write_key(r, key);
    r->types = infer_parameter_types(r->parameters, key, NULL);
    r->has_members = r->is_in_value = true;
    return m.length;
}

/* ---- Bare keys. Only a parameter's own value yields to the schema: within it, quotes tell the type. ---- */

static size_t read_bare_punctuation(argument_reader *r, str text) {
    const char c = text.data[0];
    if (c == '{' || c == '[')
        infer_deltas_hold(r->out, &r->brackets, (str){&c, 1});
    else if (c == '}' || c == ']')
        r->brackets.length--;
    write_json(r, (str){&c, 1});
    write_mark(r, c == ',' || c == ':' ? " " : "");
    r->is_done = r->brackets.length == 0;
    r->expects_key = !r->is_done && (c == '{' || c == ',') && r->brackets.data[r->brackets.length - 1] == '{';
    r->types = TYPE_BITS_ALL;
    return 1;
}

/* A key may have colons of its own, as "dc:title" does. It ends at the first that a value follows, or if a
 * mere word follows, at the first of all. A < is a marker's, unless the key ends with it as a comparison. */
static match match_bare_key(str text) {
    match first = {text};
    if (!infer_match_until(&first, &(str){0}, ":<") || !infer_match(&first, "(<=;<;):"))
        return first;
    for (match colon = first;;) {
        match value = colon;
        if (infer_match(&value, "~(<;{;[;-;0;1;2;3;4;5;6;7;8;9;true;false;null;True;False;None)"))
            return colon;
        if (value.verdict == UNDECIDED)
            return value;
        if (!infer_match_until(&colon, &(str){0}, ":<,}") || !infer_match(&colon, ":"))
            return colon.verdict == UNDECIDED ? colon : first;
    }
}

static size_t read_bare_key(argument_reader *r, str text) {
    const match m = match_bare_key(text);
    if (m.verdict != MATCHED)
        return wait_or_end(r, &m);
    const str key = str_trim((str){text.data, m.length - 1});
    write_key(r, key);
    r->types = r->brackets.length == 1 ? infer_parameter_types(r->parameters, key, NULL) : TYPE_BITS_ALL;
    r->expects_key = false;
    return m.length;
}

static size_t read_bare(argument_reader *r, str text) {
    if (r->is_in_value)
        return read_value(r, text, BARE_QUOTE);
    if (is_blank(text.data[0]))
        return count_leading_blanks(text);
    match m = {text};
    if (text.data[0] == '<') {
        if (!infer_match(&m, BARE_QUOTE))
            return wait_or_end(r, &m);
        r->types = r->types & TYPE_BIT_STRING ? TYPE_BIT_STRING : r->types;
        r->is_in_value = true;
        r->expects_key = false;
        return m.length;
    }
    if (r->expects_key && text.data[0] != '}')
        return read_bare_key(r, text);
    if (text.data[0] && strchr("{}[],:", text.data[0]))
        return read_bare_punctuation(r, text);
    str word;
    if (!infer_match_until(&m, &word, ",}]<"))
        return wait_or_end(r, &m);
    write_value(r, str_trim(word),
                r->types == TYPE_BIT_STRING ? TYPE_BIT_STRING | TYPE_BIT_NULL : TYPE_BITS_ALL);
    return m.length;
}

/* ---- Any syntax ---- */

void infer_arguments_begin(argument_reader *r, delta_queue *out, argument_syntax syntax,
                           const json_t *parameters) {
    infer_arguments_release(r);
    const infer_allocator *allocator = out->text.allocator;
    *r = (argument_reader){out, syntax, parameters, .brackets = {allocator}, .held = {allocator}};
    write_mark(r, syntax == SYNTAX_TAGS ? "{" : "");
}

size_t infer_arguments_read(argument_reader *r, str text) {
    return r->syntax == SYNTAX_JSON   ? read_json(r, text)
           : r->syntax == SYNTAX_TAGS ? read_tags(r, text)
                                      : read_bare(r, text);
}

void infer_arguments_cut_off(argument_reader *r, str unread) {
    if (!r->is_in_value) {
        write_json(r, r->syntax == SYNTAX_BARE ? unread : (str){0});
        return;
    }
    if (r->syntax == SYNTAX_JSON)
        return;
    add_to_value(r, unread);
    if (r->is_streaming)
        return;
    if (r->types & TYPE_BIT_STRING) {
        write_mark(r, "\"");
        write_escaped(r, contents_of(&r->held));
    } else {
        write_json(r, contents_of(&r->held));
    }
}

void infer_arguments_release(argument_reader *r) {
    infer_str_release(&r->brackets);
    infer_str_release(&r->held);
}
