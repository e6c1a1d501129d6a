/* Text and numbers from the command line. */
#ifndef INFER_TOOL_INPUT_H
#define INFER_TOOL_INPUT_H

#include "common/text_file.h"

/* Turns a NULL path into "-". If stdin is a terminal that is wrong usage instead, and not a silent wait. */
infer_status input_default_to_stdin(const char **path, const char *complaint, infer_error *error);

/* Replaces \n, \r, \t, \', \", \\ and \xHH in place, and returns the new length. Any other backslash stays.
 * `text` is followed by a NUL, before and after. */
size_t input_expand_escapes(char *text, size_t length);

/* Appends text from the command line. */
infer_status input_append_argument(str_buffer *out, const char *text, bool expands_escapes,
                                   infer_error *error);

/* Start from zero, and release the items with infer_release. */
typedef struct number_list {
    int32_t *items;
    size_t n_items, capacity;
} number_list;

/* Appends the numbers of "1,2,3" or "[1, 2, 3]". None may be negative. */
infer_status input_parse_numbers(number_list *list, const char *text, const char *flag_name,
                                 infer_error *error);

#endif
