/* Reads a request's JSON. A field that is absent or null leaves `*out` alone. A name such as "a.b" is the
 * field b of the object given. Every message begins with the name of the field at fault. */
#ifndef INFER_SERVE_FIELDS_H
#define INFER_SERVE_FIELDS_H

#include <jansson.h>

#include "base/json.h"

#define REFUSE(error, ...) FAIL(error, INFER_ERROR_ARGUMENT, __VA_ARGS__)

/* Gives an object, after checking the limits on its depth and size. */
infer_status fields_parse(json_t **out, str body, infer_error *error);

/* NULL if it is absent or null. */
const json_t *field_get(const json_t *object, const char *name);

infer_status field_bool(bool *out, const json_t *object, const char *name, infer_error *error);
infer_status field_int(int32_t *out, const json_t *object, const char *name, int32_t min, int32_t max,
                       infer_error *error);
infer_status field_float(float *out, const json_t *object, const char *name, double min, double max,
                         infer_error *error);
infer_status field_string(str *out, const json_t *object, const char *name, infer_error *error);
infer_status field_object(const json_t **out, const json_t *object, const char *name, infer_error *error);
infer_status field_require(const json_t *object, const char *name, infer_error *error);

/* Of several names for one field, which end with NULL, the first that is given, or else the first. */
const char *field_spelling(const json_t *object, const char *const *names);

/* A field of another server's that would change the reply, and that this one cannot honour. */
typedef struct unsupported_field {
    const char *name;
    const char *harmless; /* as JSON, the value that asks for nothing; NULL if only null does */
    const char *also_harmless;
} unsupported_field;

/* The table ends with {NULL}. */
infer_status fields_refuse(const json_t *object, const unsupported_field *table, infer_error *error);

/* For a call that does not know the field: puts the name before its message, if it failed. */
infer_status blame(const char *name, infer_status status, infer_error *error);

/* The library names the fields of a chat that it checks, but a template's own complaints name none. */
bool blames_chat_field(const char *message);

/* The name, such as "messages[2].role", with which a message begins. Empty if it begins with prose. */
str field_at_fault(const char *message);

#endif
