/* Reading what the user hands over. The path "-" is stdin. On success the buffer's data is not NULL, even for
 * an empty file; release it with infer_str_release, after a failure too. */
#ifndef INFER_TOOLS_TEXT_FILE_H
#define INFER_TOOLS_TEXT_FILE_H

#include <stdio.h>

#include "base/str.h"

/* What messages call the path. */
const char *infer_input_name(const char *path);

/* The rest of an open file. `name` is for messages. */
infer_status infer_input_read_stream(str_buffer *out, FILE *file, const char *name, infer_error *error);

/* The file as it is. */
infer_status infer_input_read_bytes(str_buffer *out, const char *path, infer_error *error);

/* Turns a file's bytes into the text that an editor shows: without a byte-order mark, converted if the mark
 * says UTF-16 or UTF-32, and with lines that end in LF. Invalid UTF-8 is kept. */
infer_status infer_input_decode(str_buffer *text, const char *name, infer_error *error);

/* The file, decoded. */
infer_status infer_input_read_text(str_buffer *out, const char *path, infer_error *error);

/* The same without the newline that ends the last line, which is how llama.cpp reads its -f. No
 * parser will object to such a text, so invalid UTF-8 gets a warning on stderr. */
infer_status infer_input_read_prompt(str_buffer *out, const char *path, infer_error *error);

#endif
