/* Values from JSON and to JSON, as Python's json module reads and writes them. */
#ifndef INFER_TEXT_JINJA_JSON_H
#define INFER_TEXT_JINJA_JSON_H

#include "text/jinja/value.h"

/* ABSENT, with the fault and its place, if the text is not JSON. */
value infer_jinja_from_json(jinja *j, str text, origin from, infer_error *fault);

typedef struct json_style {
    bool ascii_only, sorts_keys, breaks_lines;
    string indent, item_separator, key_separator;
} json_style;

string infer_jinja_to_json(jinja *j, value v, const json_style *style);

#endif
