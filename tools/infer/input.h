/* Reading what the user hands over. The path "-" is stdin. On success the buffer's data is not NULL, even for
 * an empty file; release it with infer_str_release, after a failure too. */
#ifndef INFER_TOOL_INPUT_H
#define INFER_TOOL_INPUT_H

#include <stdio.h>

#include "base/str.h"

/* What messages call the path. */
const char *input_name(const char *path);

/* Turns a NULL path into "-". If stdin is a terminal that is wrong usage instead, and not a silent wait. */
infer_status input_default_to_stdin(const char **path, const char *complaint, infer_error *error);

/* The rest of an open file. `name` is for messages. */
infer_status input_read_stream(str_buffer *out, FILE *file, const char *name, infer_error *error);

/* The file as it is. */
infer_status input_read_bytes(str_buffer *out, const char *path, infer_error *error);

/* The text that an editor shows: without a byte-order mark, converted if the mark says UTF-16, and with LF
 * for CRLF. Invalid UTF-8 is kept. */
infer_status input_read_text(str_buffer *out, const char *path, infer_error *error);

/* The same without the newline that ends the last line, which is how llama.cpp reads its -f. */
infer_status input_read_prompt(str_buffer *out, const char *path, infer_error *error);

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
