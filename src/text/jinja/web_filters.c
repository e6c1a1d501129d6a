/* Filters that Jinja has for web pages. */
#include <math.h>
#include <stdio.h>

#include "text/jinja/builtins.h"

/* ---- striptags ---- */

static string without_tags(jinja *j, string s) {
    string out = {0};
    for (size_t open; (open = infer_jinja_find(j, s, str_from("<"), 0)) != NOT_FOUND;) {
        bool is_comment = str_starts_with(bytes_of(substring(s, open, s.length)), str_from("<!--"));
        str closer = str_from(is_comment ? "-->" : ">");
        size_t close = infer_jinja_find(j, s, closer, open + (is_comment ? 4 : 1));
        if (close == NOT_FOUND)
            break;
        infer_jinja_append(j, &out, substring(s, 0, open));
        s = substring(s, close + closer.length, s.length);
    }
    infer_jinja_append(j, &out, s);
    return out;
}

/* The character of &name; or 0. HTML has two thousand more names, and remaps the numbers left out here. */
static int32_t entity_character(jinja *j, string name) {
    static const struct {
        const char *name;
        int32_t character;
    } entities[] = {{"amp", '&'}, {"apos", '\''}, {"gt", '>'}, {"lt", '<'}, {"nbsp", 0xA0}, {"quot", '"'}};
    for (size_t i = 0; i < COUNT(entities); i++)
        if (str_is(bytes_of(name), entities[i].name))
            return entities[i].character;
    if (bytes_of(name).data[0] != '#' || name.length > 8)
        return 0;
    bool is_hex = is_one_of(bytes_of(name).data[1], "xX");
    value number = infer_jinja_parse_integer(j, substring(name, 1 + is_hex, name.length), is_hex ? 16 : 10);
    int32_t c = (int32_t)number.integer;
    return c == '\t' || c == '\n' || c == 0xA0 || infer_jinja_is_in_class(c, CLASS_PRINTABLE) ? c : 0;
}

static bool is_in_entity_name(char c) {
    return c == '#' || ((uint8_t)c < 0x80 && infer_jinja_is_in_class(c, CLASS_ALPHANUMERIC));
}

static string without_entities(jinja *j, string s) {
    string out = {0};
    for (size_t at; (at = infer_jinja_find(j, s, str_from("&"), 0)) != NOT_FOUND;) {
        size_t end = at + 1;
        while (is_in_entity_name(byte_at(s, end)))
            end++;
        string name = substring(s, at + 1, end);
        if (name.length < 2) {
            infer_jinja_append(j, &out, substring(s, 0, end));
        } else {
            int32_t c = end < s.length && bytes_of(s).data[end++] == ';' ? entity_character(j, name) : 0;
            if (!c)
                infer_jinja_unsupported(j, "the entity '&%.*s'", STR_ARGS(bytes_of(name)));
            infer_jinja_append(j, &out, substring(s, 0, at));
            infer_jinja_append_code_point(j, &out, c, infer_jinja_origin(j, substring(s, at, end)));
        }
        s = substring(s, end, s.length);
    }
    infer_jinja_append(j, &out, s);
    return out;
}

static value filter_striptags(jinja *j, const invocation *call) {
    string text = without_tags(j, infer_jinja_to_string(j, call->self)), out = {0};
    list words = infer_jinja_split(j, string_value(text), ABSENT, -1, LEFT_SIDE);
    for (size_t i = 0; i < words.length; i++) {
        punctuate(j, &out, i > 0 ? " " : "");
        infer_jinja_append(j, &out, list_at(&words, i).string);
    }
    return string_value(without_entities(j, out));
}

/* ---- urlencode and xmlattr ---- */

static void append_url_part(jinja *j, string *out, value v, bool is_query) {
    string s = infer_jinja_to_string(j, v);
    for (size_t at = 0; at < s.length; at++) {
        char c = bytes_of(s).data[at], spelling[4] = {c};
        if (c == ' ' && is_query)
            spelling[0] = '+';
        else if (!is_one_of(c, is_query ? ".-~" : ".-~/") &&
                 !((uint8_t)c < 0x80 && infer_jinja_is_in_class(c, CLASS_WORD)))
            snprintf(spelling, sizeof spelling, "%%%02X", (uint8_t)c);
        spend(j, 2);
        infer_jinja_append_text(j, out, spelling, origins_of(s)[at]);
    }
}

static value filter_urlencode(jinja *j, const invocation *call) {
    string out = {0};
    if (call->self.kind != VALUE_DICT && call->self.kind != VALUE_GENERATOR && !has_list(call->self)) {
        append_url_part(j, &out, call->self, false);
        return string_value(out);
    }
    dict fields = infer_jinja_entries(j, call->self);
    for (size_t i = 0; i < fields.length; i++) {
        punctuate(j, &out, i > 0 ? "&" : "");
        append_url_part(j, &out, fields.entries[i].key, true);
        punctuate(j, &out, "=");
        append_url_part(j, &out, fields.entries[i].item, true);
    }
    return string_value(out);
}

static void check_attribute_name(jinja *j, str name) {
    spend(j, name.length);
    for (size_t at = 0; at < name.length; at++)
        if (is_one_of(name.data[at], " \t\n\v\f\r/>="))
            infer_jinja_fail(j, "'%.*s' cannot name an XML attribute", STR_ARGS(name));
}

static value filter_xmlattr(jinja *j, const invocation *call) {
    const dict *attributes = infer_jinja_as_dict(j, call->self);
    string out = {0};
    spend(j, attributes->length);
    for (size_t i = 0; i < attributes->length; i++) {
        const entry *attribute = &attributes->entries[i];
        if (attribute->item.kind == VALUE_NONE || attribute->item.kind == VALUE_UNDEFINED)
            continue;
        check_attribute_name(j, bytes_of(infer_jinja_as_string(j, attribute->key)));
        punctuate(j, &out, out.length > 0 || is_true_by_default(call->args[0]) ? " " : "");
        infer_jinja_append(j, &out, infer_jinja_escape_html(j, attribute->key).string);
        punctuate(j, &out, "=\"");
        infer_jinja_append(j, &out, infer_jinja_escape_html(j, attribute->item).string);
        punctuate(j, &out, "\"");
    }
    return string_value(out);
}

/* ---- filesizeformat ---- */

static value filter_filesizeformat(jinja *j, const invocation *call) {
    static const char prefixes[] = "KMGTPEZY";
    value size = infer_jinja_to_float(j, call->self);
    if (size.kind == VALUE_ABSENT)
        infer_jinja_fail_kind(j, call->self, "a number");
    bool is_binary = infer_jinja_is_true(call->args[0]);
    double base = is_binary ? 1024 : 1000;
    string out = {0};
    if (size.real < base) {
        infer_jinja_append_repr(j, &out, infer_jinja_truncate(j, size));
        punctuate(j, &out, size.real == 1 ? " Byte" : " Bytes");
        return string_value(out);
    }
    int power = 1;
    while (prefixes[power] && !(size.real < pow(base, power + 1)))
        power++;
    infer_jinja_append_rounded(j, &out, base * size.real / pow(base, power + 1), 'f', 1, scalar_origin(size));
    punctuate(j, &out, power == 1 && !is_binary ? " k" : (char[]){' ', prefixes[power - 1], '\0'});
    punctuate(j, &out, is_binary ? "iB" : "B");
    return string_value(out);
}

const builtin infer_jinja_web_filters[] = {
    {"filesizeformat", filter_filesizeformat, "binary?"},
    {"striptags", filter_striptags, ""},
    {"urlencode", filter_urlencode, ""},
    {"urlize"},
    {"xmlattr", filter_xmlattr, "autospace?"},
    {0},
};
