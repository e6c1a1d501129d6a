#include "text/calls/value_types.h"

#include "base/memory.h"
#include "sample/grammar/pointer.h"

enum {
    MAX_SCHEMAS_VISITED = 256, /* for one parameter, which also ends cycles of references */
    MAX_WALK_STEPS = 1 << 16   /* likewise: a step is a listed value, or a byte of a reference */
};

json_t *infer_type_names(int types) {
    json_t *names = json_array();
    for (size_t i = 0; i < N_SCHEMA_TYPES; i++) {
        if ((types & infer_schema_named_types[i].bits) == infer_schema_named_types[i].bits &&
            json_array_append_new(names, json_string(infer_schema_named_types[i].name))) {
            json_decref(names);
            return NULL;
        }
    }
    return names;
}

/* ---- From a schema ---- */

typedef struct schema_walk {
    const json_t *document;
    size_t n_visited, n_steps;
} schema_walk;

static bool afford(schema_walk *w, size_t n_steps) {
    if (n_steps > MAX_WALK_STEPS - w->n_steps)
        return false;
    w->n_steps += n_steps;
    return true;
}

static int type_named(const json_t *name) {
    const int bits = infer_schema_type_named(name);
    return bits ? bits : TYPE_BITS_ALL;
}

static int types_named(const json_t *type) {
    int types = 0;
    for (size_t i = 0; i < json_array_size(type) && i < N_SCHEMA_TYPES; i++)
        types |= type_named(json_array_get(type, i));
    return types ? types : type_named(type);
}

static int type_of_value(const json_t *value) {
    return !value ? TYPE_BITS_ALL : json_is_real(value) ? TYPE_BITS_NUMBER : infer_schema_type_of(value);
}

static int own_types(schema_walk *w, const json_t *schema) {
    if (infer_schema_forbids_all(schema))
        return 0;
    const json_t *values = json_object_get(schema, "enum");
    int listed = json_array_size(values) > 0 && afford(w, json_array_size(values)) ? 0 : TYPE_BITS_ALL;
    for (size_t i = 0; i < json_array_size(values) && listed != TYPE_BITS_ALL; i++)
        listed |= type_of_value(json_array_get(values, i));
    return listed & types_named(json_object_get(schema, "type")) &
           type_of_value(json_object_get(schema, "const"));
}

static int allowed_types(schema_walk *w, const json_t *schema, const str *key);

/* A branch that does not list the key allows nothing, since a model writes only what is listed. */
static int types_of_any(schema_walk *w, const json_t *branches, const str *key) {
    int types = 0;
    for (size_t i = 0; i < json_array_size(branches); i++) {
        if (w->n_visited >= MAX_SCHEMAS_VISITED)
            return TYPE_BITS_ALL;
        types |= allowed_types(w, json_array_get(branches, i), key);
    }
    return types;
}

static int both(int types, int others) {
    return types && others ? types & others : types | others;
}

/* Of the schema's property `key`, or without one of its own value. 0 if it does not say. */
static int allowed_types(schema_walk *w, const json_t *schema, const str *key) {
    if (!schema || ++w->n_visited > MAX_SCHEMAS_VISITED)
        return 0;
    const json_t *property =
        key ? json_object_getn(json_object_get(schema, "properties"), key->data, key->length) : NULL;
    if (key && !property && !json_is_false(json_object_get(schema, "additionalProperties")))
        property = json_object_get(schema, "additionalProperties");
    int types = key ? allowed_types(w, property, NULL) : own_types(w, schema);

    const str reference = string_of(json_object_get(schema, "$ref"));
    if (afford(w, reference.length))
        types = both(types, allowed_types(w, infer_pointer_follow(w->document, reference), key));
    types = both(types, types_of_any(w, json_object_get(schema, "anyOf"), key));
    types = both(types, types_of_any(w, json_object_get(schema, "oneOf"), key));
    const json_t *parts = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(parts) && w->n_visited < MAX_SCHEMAS_VISITED; i++)
        types = both(types, allowed_types(w, json_array_get(parts, i), key));
    return types;
}

int infer_parameter_types(const json_t *parameters, str key, grammar_builder *b) {
    schema_walk w = {parameters};
    const int types = b && has_failed(b) ? 0 : allowed_types(&w, parameters, &key);
    if (b)
        infer_grammar_spend(b, w.n_steps + w.n_visited * (8 + key.length / 16));
    return types ? types : TYPE_BITS_ALL;
}

/* ---- From a text. Jansson would refuse large numbers, and allocate behind the hook's back. ---- */

static bool take(str *text, const char *word) {
    if (!str_starts_with(*text, str_from(word)))
        return false;
    *text = str_after(*text, strlen(word));
    return true;
}

static bool take_one_of(str *text, const char *bytes) {
    if (text->length == 0 || !text->data[0] || !strchr(bytes, text->data[0]))
        return false;
    *text = str_after(*text, 1);
    return true;
}

static bool take_all_of(str *text, const char *bytes) {
    const size_t n_before = text->length;
    while (take_one_of(text, bytes))
        continue;
    return text->length < n_before;
}

static bool take_punctuation(str *text, const char *mark) {
    *text = str_trim_start(*text);
    return take(text, mark);
}

static int take_number(str *text) {
    static const char digits[] = "0123456789";
    take(text, "-");
    if (!take(text, "0") && !take_all_of(text, digits))
        return 0;
    const bool has_point = take(text, ".");
    if (has_point && !take_all_of(text, digits))
        return 0;
    if (!take_one_of(text, "eE"))
        return has_point ? TYPE_BIT_FRACTION : TYPE_BIT_INTEGER;
    take_one_of(text, "+-");
    return take_all_of(text, digits) ? TYPE_BIT_FRACTION : 0;
}

static bool take_escape(str *text) {
    if (!take(text, "u"))
        return take_one_of(text, "\"\\/bfnrt");
    for (int i = 0; i < 4; i++)
        if (!take_one_of(text, "0123456789abcdefABCDEF"))
            return false;
    return true;
}

static bool take_rest_of_string(str *text) {
    while (text->length > 0 && (unsigned char)text->data[0] >= ' ') {
        const char c = text->data[0];
        *text = str_after(*text, 1);
        if (c == '"' || (c == '\\' && !take_escape(text)))
            return c == '"';
    }
    return false;
}

static int take_value(str *text, int depth);

static bool take_rest_of_container(str *text, bool has_keys, int depth) {
    const char *close = has_keys ? "}" : "]";
    if (take_punctuation(text, close))
        return true;
    do {
        if (has_keys && (take_value(text, depth) != TYPE_BIT_STRING || !take_punctuation(text, ":")))
            return false;
        if (!take_value(text, depth))
            return false;
    } while (take_punctuation(text, ","));
    return take(text, close);
}

static int take_value(str *text, int depth) {
    if (depth > MAX_JSON_DEPTH)
        return 0;
    if (take_punctuation(text, "\""))
        return take_rest_of_string(text) ? TYPE_BIT_STRING : 0;
    if (take(text, "["))
        return take_rest_of_container(text, false, depth + 1) ? TYPE_BIT_ARRAY : 0;
    if (take(text, "{"))
        return take_rest_of_container(text, true, depth + 1) ? TYPE_BIT_OBJECT : 0;
    if (take(text, "true") || take(text, "false"))
        return TYPE_BIT_BOOLEAN;
    return take(text, "null") ? TYPE_BIT_NULL : take_number(text);
}

int infer_type_of_json(str text) {
    const int type = take_value(&text, 0);
    return count_leading_blanks(text) == text.length ? type : 0;
}
