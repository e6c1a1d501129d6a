#include "fields.h"

#include <math.h>

#include "base/memory.h"

/* A parsed value takes up to a hundred times the bytes of its text, so the body's length is not limit enough.
 */
enum {
    MAX_CONTAINERS = 1 << 19,
    MAX_VALUES = 1 << 22
};

static infer_status check_shape(str body, infer_error *error) {
    const json_shape shape = infer_json_measure(body);
    if (shape.depth > MAX_JSON_DEPTH)
        return REFUSE(error, "The body is nested more than %d deep", MAX_JSON_DEPTH);
    if (shape.n_containers > MAX_CONTAINERS)
        return REFUSE(error, "The body has more than %d arrays and objects", MAX_CONTAINERS);
    return shape.n_values > MAX_VALUES ? REFUSE(error, "The body has more than %d values", MAX_VALUES)
                                       : INFER_OK;
}

/* Clients draw seeds from all of uint64_t, and a real would lose their low bits. The largest would then be
 * taken for -1, which asks for a random one, so it shares its neighbour's replies. */
static infer_status restore_seed(json_t *request, str body, infer_error *error) {
    uint64_t seed;
    if (infer_json_read_wide_member(&seed, body, "\"seed\"") &&
        json_object_set_new(request, "seed", json_integer((json_int_t)(seed - (seed == UINT64_MAX)))) != 0)
        return FAIL_MEMORY(error, "the request");
    return INFER_OK;
}

infer_status fields_parse(json_t **out, str body, infer_error *error) {
    body = str_without_bom(body);
    if (body.length == 0)
        return REFUSE(error, "The body is empty, but must be a JSON object");
    TRY(check_shape(body, error));
    const infer_status status = infer_json_read(out, body, error);
    if (status == INFER_ERROR_ARGUMENT)
        infer_error_prefix(error, "The body is not valid JSON");
    TRY(status);
    if (!json_is_object(*out))
        return REFUSE(error, "The body must be a JSON object");
    return json_is_real(json_object_get(*out, "seed")) ? restore_seed(*out, body, error) : INFER_OK;
}

const json_t *field_get(const json_t *object, const char *name) {
    const char *dot = strrchr(name, '.');
    const json_t *value = json_object_get(object, dot ? dot + 1 : name);
    return json_is_null(value) ? NULL : value;
}

infer_status field_bool(bool *out, const json_t *object, const char *name, infer_error *error) {
    const json_t *value = field_get(object, name);
    if (value && !json_is_boolean(value))
        return REFUSE(error, "%s: must be true or false", name);
    if (value)
        *out = json_is_true(value);
    return INFER_OK;
}

static bool is_within(const json_t *value, double min, double max) {
    return json_is_number(value) && json_number_value(value) >= min && json_number_value(value) <= max;
}

infer_status field_int(int32_t *out, const json_t *object, const char *name, int32_t min, int32_t max,
                       infer_error *error) {
    const json_t *value = field_get(object, name);
    const double number = json_number_value(value);
    if (value && (!is_within(value, min, max) || number != floor(number)))
        return REFUSE(error, "%s: must be an integer from %d to %d", name, min, max);
    if (value)
        *out = (int32_t)number;
    return INFER_OK;
}

infer_status field_float(float *out, const json_t *object, const char *name, double min, double max,
                         infer_error *error) {
    const json_t *value = field_get(object, name);
    if (value && !is_within(value, min, max))
        return REFUSE(error, "%s: must be a number from %g to %g", name, min, max);
    if (value)
        *out = (float)json_number_value(value);
    return INFER_OK;
}

infer_status field_string(str *out, const json_t *object, const char *name, infer_error *error) {
    const json_t *value = field_get(object, name);
    if (value && !json_is_string(value))
        return REFUSE(error, "%s: must be a string", name);
    if (value)
        *out = string_of(value);
    return INFER_OK;
}

infer_status field_object(const json_t **out, const json_t *object, const char *name, infer_error *error) {
    const json_t *value = field_get(object, name);
    if (value && !json_is_object(value))
        return REFUSE(error, "%s: must be an object", name);
    if (value)
        *out = value;
    return INFER_OK;
}

infer_status field_require(const json_t *object, const char *name, infer_error *error) {
    return field_get(object, name) ? INFER_OK : REFUSE(error, "%s: is required", name);
}

const char *field_spelling(const json_t *object, const char *const *names) {
    for (const char *const *name = names; *name; name++)
        if (field_get(object, *name))
            return *name;
    return names[0];
}

static bool equals_text(const json_t *value, const char *text) {
    json_t *other;
    if (!text || infer_json_read(&other, str_from(text), NULL) != INFER_OK)
        return false;
    const bool is_equal = json_is_number(value) && json_is_number(other)
                              ? json_number_value(value) == json_number_value(other)
                              : json_equal(value, other);
    json_decref(other);
    return is_equal;
}

infer_status fields_refuse(const json_t *object, const unsupported_field *table, infer_error *error) {
    for (; table->name; table++) {
        const json_t *value = field_get(object, table->name);
        if (value && !equals_text(value, table->harmless) && !equals_text(value, table->also_harmless))
            return REFUSE(error, "%s: is not supported here, so it must be absent or %s", table->name,
                          table->harmless ? table->harmless : "null");
    }
    return INFER_OK;
}

infer_status blame(const char *name, infer_status status, infer_error *error) {
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", name);
    return status;
}

static str first_word(const char *message) {
    message += *message == '"';
    return (str){message, strspn(message, "abcdefghijklmnopqrstuvwxyz0123456789_.[]")};
}

bool blames_chat_field(const char *message) {
    static const char *const fields[] = {
        "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "chat_template_kwargs"};
    for (size_t i = 0; i < COUNT(fields); i++)
        if (str_starts_with(first_word(message), str_from(fields[i])))
            return true;
    return false;
}

str field_at_fault(const char *message) {
    const str word = first_word(message);
    return word.data[word.length] == ':' || blames_chat_field(message) ? word : (str){0};
}
