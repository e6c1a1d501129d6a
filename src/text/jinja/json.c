#include "text/jinja/json.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"

/* ---- Reading ---- */

static value convert(jinja *j, json_t *json, origin from) {
    value v = NONE;
    switch (json_typeof(json)) {
    case JSON_OBJECT:
        v = infer_jinja_dict(j);
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
            value item = convert(j, json_object_iter_value(at), from);
            string key = infer_jinja_string(j, str_from(json_object_iter_key(at)), from);
            infer_jinja_put_new(j, v.dict, string_value(key), item);
        }
        break;
    case JSON_ARRAY:
        v = infer_jinja_list(j, VALUE_LIST, (list){0});
        for (size_t i = 0; i < json_array_size(json); i++)
            infer_jinja_push(j, v.list, convert(j, json_array_get(json, i), from));
        break;
    case JSON_STRING: return string_value(infer_jinja_string(j, string_of(json), from));
    case JSON_INTEGER: v = integer_value(json_integer_value(json)); break;
    case JSON_REAL: v = float_value(json_real_value(json)); break;
    case JSON_TRUE:
    case JSON_FALSE: v = boolean_value(json_is_true(json)); break;
    case JSON_NULL: break;
    }
    v.from_request = from == FROM_REQUEST;
    return v;
}

value infer_jinja_from_json(jinja *j, str text, origin from, infer_error *fault) {
    spend(j, 4 * (uint64_t)text.length);
    const infer_status status = infer_json_read(&j->json, text, fault);
    if (status == INFER_ERROR_MEMORY)
        infer_jinja_escape(j, FAIL_MEMORY(j->error, "JSON"));
    if (status != INFER_OK)
        return ABSENT;
    value v = convert(j, j->json, from);
    json_decref(j->json);
    j->json = NULL;
    return v;
}

/* ---- Writing ---- */

typedef struct json_writer {
    jinja *j;
    const json_style *style;
    string out;
    int level;
} json_writer;

static void write_value(json_writer *w, value v);

static void write_mark(json_writer *w, const char *text) {
    punctuate(w->j, &w->out, text);
}

static void write_escape(json_writer *w, int32_t c, origin from) {
    static const char letters[] = {
        ['"'] = '"', ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    char escape[24];
    if ((size_t)c < sizeof letters && letters[c])
        snprintf(escape, sizeof escape, "\\%c", letters[c]);
    else if (c < 0x10000)
        snprintf(escape, sizeof escape, "\\u%04x", c);
    else
        snprintf(escape, sizeof escape, "\\u%04x\\u%04x", 0xD800 + ((c - 0x10000) >> 10),
                 0xDC00 + (c & 0x3FF));
    infer_jinja_append_text(w->j, &w->out, escape, from);
}

static void write_string(json_writer *w, string s) {
    spend(w->j, s.length / 2);
    write_mark(w, "\"");
    size_t n_written = 0;
    for (size_t at = 0; at < s.length;) {
        size_t start = at;
        int32_t c = infer_jinja_next_code_point(s, &at);
        if (c == '"' || c == '\\' || (c >= 0 && c < ' ') || (c > '~' && w->style->ascii_only)) {
            infer_jinja_append(w->j, &w->out, substring(s, n_written, start));
            write_escape(w, c, origins_of(s)[start]);
            n_written = at;
        }
    }
    infer_jinja_append(w->j, &w->out, substring(s, n_written, s.length));
    write_mark(w, "\"");
}

static void write_scalar(json_writer *w, value v) {
    const char *word = NULL;
    if (v.kind == VALUE_NONE)
        word = "null";
    else if (v.kind == VALUE_BOOLEAN)
        word = v.integer ? "true" : "false";
    else if (v.kind == VALUE_FLOAT && !isfinite(v.real))
        word = isnan(v.real) ? "NaN" : v.real < 0 ? "-Infinity" : "Infinity";
    else if (!is_number(v))
        infer_jinja_fail_kind(w->j, v, "something that JSON can hold");
    if (word)
        infer_jinja_append_text(w->j, &w->out, word, scalar_origin(v));
    else
        infer_jinja_append_repr(w->j, &w->out, v);
}

static void break_line(json_writer *w) {
    if (w->style->breaks_lines) {
        write_mark(w, "\n");
        infer_jinja_append_copies(w->j, &w->out, w->style->indent, w->level);
    }
}

static void open_item(json_writer *w, size_t index) {
    if (index == 0)
        w->level++;
    else
        infer_jinja_append(w->j, &w->out, w->style->item_separator);
    break_line(w);
}

static void close_items(json_writer *w, size_t count, const char *bracket) {
    if (count > 0) {
        w->level--;
        break_line(w);
    }
    write_mark(w, bracket);
}

static void write_array(json_writer *w, const list *items) {
    write_mark(w, "[");
    for (size_t i = 0; i < items->length; i++) {
        open_item(w, i);
        write_value(w, list_at(items, i));
    }
    close_items(w, items->length, "]");
}

static void write_object(json_writer *w, const dict *d) {
    dict sorted = {0};
    if (w->style->sorts_keys) {
        for (size_t i = 0; i < d->length; i++)
            infer_jinja_put_new(w->j, &sorted, d->entries[i].key, d->entries[i].item);
        infer_jinja_sort(w->j, &sorted, false);
        d = &sorted;
    }
    write_mark(w, "{");
    for (size_t i = 0; i < d->length; i++) {
        open_item(w, i);
        if (d->entries[i].key.kind == VALUE_STRING) {
            write_string(w, d->entries[i].key.string);
        } else {
            write_mark(w, "\"");
            write_scalar(w, d->entries[i].key);
            write_mark(w, "\"");
        }
        infer_jinja_append(w->j, &w->out, w->style->key_separator);
        write_value(w, d->entries[i].item);
    }
    close_items(w, d->length, "}");
}

static void write_value(json_writer *w, value v) {
    descend(w->j);
    if (v.kind == VALUE_STRING)
        write_string(w, v.string);
    else if (v.kind == VALUE_LIST || v.kind == VALUE_TUPLE)
        write_array(w, v.list);
    else if (v.kind == VALUE_DICT)
        write_object(w, v.dict);
    else
        write_scalar(w, v);
    ascend(w->j);
}

string infer_jinja_to_json(jinja *j, value v, const json_style *style) {
    json_writer w = {j, style};
    write_value(&w, v);
    return w.out;
}
