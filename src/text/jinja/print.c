/* Values as Python's str and repr spell them. */
#include <inttypes.h>
#include <stdio.h>

#include "text/jinja/value.h"

static void append_quoted(jinja *j, string *out, string s) {
    str bytes = bytes_of(s);
    bool wants_double = memchr(bytes.data, '\'', s.length) && !memchr(bytes.data, '"', s.length);
    const char *quote = wants_double ? "\"" : "'";
    punctuate(j, out, quote);
    for (size_t at = 0; at < s.length;) {
        size_t start = at;
        int32_t c = infer_jinja_next_code_point(s, &at);
        char escape[12] = "";
        if (c == '\\' || c == quote[0])
            snprintf(escape, sizeof escape, "\\%c", c);
        else if (c == '\n' || c == '\r' || c == '\t')
            snprintf(escape, sizeof escape, "\\%c", c == '\n' ? 'n' : c == '\r' ? 'r' : 't');
        else if (c >= 0 && !infer_jinja_is_in_class(c, CLASS_PRINTABLE))
            snprintf(escape, sizeof escape, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
        if (escape[0])
            infer_jinja_append_text(j, out, escape, origins_of(s)[start]);
        else
            infer_jinja_append(j, out, substring(s, start, at));
    }
    punctuate(j, out, quote);
}

static void append_integer(jinja *j, string *out, value v) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, v.integer);
    infer_jinja_append_text(j, out, text, scalar_origin(v));
}

static void append_items(jinja *j, string *out, const list *items, const char *open, const char *close) {
    punctuate(j, out, open);
    for (size_t i = 0; i < items->length; i++) {
        punctuate(j, out, i > 0 ? ", " : "");
        infer_jinja_append_repr(j, out, list_at(items, i));
    }
    punctuate(j, out, close);
}

static void append_entries(jinja *j, string *out, const dict *d, const char *open, const char *close) {
    punctuate(j, out, open);
    for (size_t i = 0; i < d->length; i++) {
        punctuate(j, out, i > 0 ? ", " : "");
        infer_jinja_append_repr(j, out, d->entries[i].key);
        punctuate(j, out, ": ");
        infer_jinja_append_repr(j, out, d->entries[i].item);
    }
    punctuate(j, out, close);
}

void infer_jinja_append_repr(jinja *j, string *out, value v) {
    static const char *const views[] = {
        [VIEW_KEYS] = "dict_keys([", [VIEW_VALUES] = "dict_values([", [VIEW_ITEMS] = "dict_items(["};
    descend(j);
    switch (v.kind) {
    case VALUE_UNDEFINED: punctuate(j, out, "Undefined"); break;
    case VALUE_NONE: infer_jinja_append_text(j, out, "None", scalar_origin(v)); break;
    case VALUE_BOOLEAN:
        infer_jinja_append_text(j, out, v.integer ? "True" : "False", scalar_origin(v));
        break;
    case VALUE_INTEGER: append_integer(j, out, v); break;
    case VALUE_FLOAT: infer_jinja_append_float(j, out, v.real, scalar_origin(v)); break;
    case VALUE_STRING:
        punctuate(j, out, v.is_markup ? "Markup(" : "");
        append_quoted(j, out, v.string);
        punctuate(j, out, v.is_markup ? ")" : "");
        break;
    case VALUE_LIST: append_items(j, out, v.list, "[", "]"); break;
    case VALUE_TUPLE: append_items(j, out, v.list, "(", v.list->length == 1 ? ",)" : ")"); break;
    case VALUE_VIEW: append_items(j, out, v.list, views[v.view_part], "])"); break;
    case VALUE_DICT: append_entries(j, out, v.dict, "{", "}"); break;
    case VALUE_NAMESPACE: append_entries(j, out, v.dict, "<Namespace {", "}>"); break;
    default: infer_jinja_unsupported(j, "printing %s", infer_jinja_kind_name(v));
    }
    ascend(j);
}

string infer_jinja_repr(jinja *j, value v) {
    string out = {0};
    infer_jinja_append_repr(j, &out, v);
    return out;
}

string infer_jinja_to_string(jinja *j, value v) {
    if (v.kind == VALUE_STRING)
        return v.string;
    return v.kind == VALUE_UNDEFINED ? (string){0} : infer_jinja_repr(j, v);
}

value infer_jinja_escape_html(jinja *j, value v) {
    static const char *const entities[128] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;"};
    if (v.is_markup)
        return v;
    string s = infer_jinja_to_string(j, v), out = {0};
    for (size_t at = 0; at < s.length; at++) {
        uint8_t byte = (uint8_t)bytes_of(s).data[at];
        if (byte < COUNT(entities) && entities[byte])
            infer_jinja_append_text(j, &out, entities[byte], origins_of(s)[at]);
        else
            infer_jinja_append(j, &out, substring(s, at, at + 1));
    }
    return (value){.kind = VALUE_STRING, .is_markup = true, .string = out};
}
