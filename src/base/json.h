/* Reading JSON that others wrote. Jansson does the work, but is kept from what would make it crash. */
#ifndef INFER_BASE_JSON_H
#define INFER_BASE_JSON_H

#include <jansson.h>

#include "base/str.h"

enum {
    MAX_JSON_DEPTH = 128 /* Jansson would recurse up to 2048 levels, which a small stack cannot hold */
};

typedef struct json_shape {
    int64_t depth, n_containers, n_values;
    size_t n_bytes; /* that Jansson takes */
} json_shape;

/* No less than parsing would meet, even if the text is not JSON. */
json_shape infer_json_measure(str text);

/* Any value, whose strings may hold NULs. Faulty text is INFER_ERROR_ARGUMENT, with its line and column. The
 * memory is libc's. An integer beyond int64_t becomes a real. */
infer_status infer_json_read(json_t **out, str text, infer_error *error);

/* Likewise, but it refuses a repeated key, and a NUL, so each string is one for C too. */
infer_status infer_json_read_strictly(json_t **out, str text, infer_error *error);

/* The low 64 bits of an integer beyond int64_t, if it is that member of the object which the text holds. */
bool infer_json_read_wide_member(uint64_t *out, str text, const char *quoted_key);

/* Its data is NULL unless the value is a string. */
static inline str string_of(const json_t *string) {
    return (str){json_string_value(string), json_string_length(string)};
}

#endif
