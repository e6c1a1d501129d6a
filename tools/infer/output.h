/* Results on stdout and notes on stderr. */
#ifndef INFER_TOOL_OUTPUT_H
#define INFER_TOOL_OUTPUT_H

#include <jansson.h>

#include "base/error.h"
#include "base/str.h"

/* Prints a model's text, unchanged unless stdout is a terminal, which must not take orders from it. */
infer_status output_text(str text, infer_error *error);

/* Prints text from a file on one line, with backslash escapes for control characters and invalid bytes.
 * Returns the number of characters printed. */
int output_escaped(str text);

/* Prints `value` on one line and releases it. NULL stands for a lack of memory. */
infer_status output_json(json_t *value, infer_error *error);

/* Both take over `value`. If memory ran out, for it or now, they release the container and set it to NULL,
 * so that one check at the end is enough. */
void output_json_set(json_t **object, const char *key, json_t *value);
void output_json_append(json_t **array, json_t *value);

/* JSON can hold neither invalid UTF-8 nor infinities and NaN. These give U+FFFD and null instead. */
json_t *output_json_string(str text);
json_t *output_json_number(double number);

/* One line on stderr, after the program's name. */
void output_note(const char *format, ...) PRINTF_LIKE(1);

#endif
