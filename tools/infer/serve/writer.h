/* Writes JSON straight into text, which is always valid. A value's `key` is NULL outside an object, and
 * commas are added where they are due. */
#ifndef INFER_SERVE_WRITER_H
#define INFER_SERVE_WRITER_H

#include "base/str.h"

/* Start from zero. */
typedef struct writer {
    str_buffer text;
    bool has_failed; /* memory ran out; it stays set, so one check at the end is enough */
} writer;

static inline str written(const writer *w) {
    return (str){w->text.data, w->text.length};
}

void writer_clear(writer *w);
void writer_release(writer *w);

/* These add bytes as they are. What is formatted must be shorter than 256 bytes. */
void put_raw(writer *w, str bytes);
void put_format(writer *w, const char *format, ...) PRINTF_LIKE(2);

/* `bracket` is '{' or '[', and `brackets` are those that close, innermost first. */
void put_open(writer *w, const char *key, char bracket);
void put_close(writer *w, const char *brackets);

void put_literal(writer *w, const char *key, const char *json);
void put_int(writer *w, const char *key, int64_t value);
void put_number(writer *w, const char *key, double value);   /* to a float's precision; null unless finite */
void put_string(writer *w, const char *key, str text);       /* with U+FFFD for invalid UTF-8 */
void put_name(writer *w, const char *key, const char *text); /* likewise, or null */
void put_bytes(writer *w, const char *key, str bytes);       /* as an array of numbers */

/* The values that another writer holds, with or without brackets around them. */
void put_array(writer *w, const char *key, const writer *values);
void put_values(writer *w, const writer *values);

#endif
