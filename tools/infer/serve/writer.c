#include "writer.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/utf8.h"

void writer_clear(writer *w) {
    w->text.length = 0;
}

void writer_release(writer *w) {
    infer_str_release(&w->text);
    *w = (writer){0};
}

void put_raw(writer *w, str bytes) {
    if (bytes.length > 0 && !w->has_failed)
        w->has_failed = !infer_str_append(&w->text, bytes.data, bytes.length);
}

void put_format(writer *w, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    put_raw(w, str_from(text));
}

static void put_quoted(writer *w, str text) {
    static const char special[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    put_raw(w, str_from("\""));
    size_t n_done = 0;
    for (size_t at = 0, n_bytes; at < text.length; at += n_bytes) {
        int32_t c;
        n_bytes = infer_utf8_decode(&c, text.data + at, text.length - at);
        /* Some clients split a stream at all that Unicode calls the end of a line. */
        if (c >= ' ' && c != '"' && c != '\\' && c != 0x85 && c != 0x2028 && c != 0x2029)
            continue;
        put_raw(w, (str){text.data + n_done, at - n_done});
        n_done = at + n_bytes;
        const char *known = c > 0 && c < 0x80 ? strchr(special, c) : NULL;
        if (known)
            put_raw(w, (str){(char[]){'\\', letters[known - special]}, 2});
        else
            put_format(w, "\\u%04x", c < 0 ? 0xFFFD : (unsigned)c);
    }
    if (n_done < text.length)
        put_raw(w, (str){text.data + n_done, text.length - n_done});
    put_raw(w, str_from("\""));
}

/* A space is the end of a stream's "data: ". */
static void put_comma(writer *w) {
    if (w->text.length > 0 && !strchr("[{: ", w->text.data[w->text.length - 1]))
        put_raw(w, str_from(","));
}

static void begin_value(writer *w, const char *key) {
    put_comma(w);
    if (key) {
        put_quoted(w, str_from(key));
        put_raw(w, str_from(":"));
    }
}

void put_open(writer *w, const char *key, char bracket) {
    begin_value(w, key);
    put_raw(w, (str){&bracket, 1});
}

void put_close(writer *w, const char *brackets) {
    put_raw(w, str_from(brackets));
}

void put_literal(writer *w, const char *key, const char *json) {
    begin_value(w, key);
    put_raw(w, str_from(json));
}

void put_int(writer *w, const char *key, int64_t value) {
    begin_value(w, key);
    put_format(w, "%lld", (long long)value);
}

void put_number(writer *w, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.9g", value);
    put_literal(w, key, isfinite(value) ? text : "null");
    if (isfinite(value) && !strpbrk(text, ".e")) /* so that it is read back as a float */
        put_raw(w, str_from(".0"));
}

void put_string(writer *w, const char *key, str text) {
    begin_value(w, key);
    put_quoted(w, text);
}

void put_name(writer *w, const char *key, const char *text) {
    if (text)
        put_string(w, key, str_from(text));
    else
        put_literal(w, key, "null");
}

void put_bytes(writer *w, const char *key, str bytes) {
    put_open(w, key, '[');
    for (size_t i = 0; i < bytes.length; i++)
        put_int(w, NULL, (unsigned char)bytes.data[i]);
    put_close(w, "]");
}

void put_values(writer *w, const writer *values) {
    w->has_failed |= values->has_failed;
    if (values->text.length > 0)
        put_comma(w);
    put_raw(w, written(values));
}

void put_array(writer *w, const char *key, const writer *values) {
    put_open(w, key, '[');
    put_values(w, values);
    put_close(w, "]");
}
