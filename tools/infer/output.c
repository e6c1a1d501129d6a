#include "output.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/utf8.h"
#include "common/process.h"

/* Prints control characters other than those in `kept`, and invalid bytes, as escapes. */
static int print_escaped(str text, const char *kept) {
    int n_characters = 0;
    for (size_t at = 0, n_bytes; at < text.length; at += n_bytes) {
        int32_t c;
        n_bytes = infer_utf8_decode(&c, text.data + at, text.length - at);
        if ((c >= ' ' && c < 0x7F) || c >= 0xA0 || (c > 0 && strchr(kept, c))) {
            fwrite(text.data + at, 1, n_bytes, stdout);
            n_characters++;
        } else if (c == '\n' || c == '\t' || c == '\r') {
            n_characters += printf("\\%c", c == '\n' ? 'n' : c == '\t' ? 't' : 'r');
        } else {
            for (size_t i = 0; i < n_bytes; i++)
                n_characters += printf("\\x%02X", (unsigned char)text.data[at + i]);
        }
    }
    return n_characters;
}

infer_status output_text(str text, infer_error *error) {
    if (text.length == 0)
        return INFER_OK;
    if (isatty(STDOUT_FILENO))
        print_escaped(text, "\n\t\r");
    else
        fwrite(text.data, 1, text.length, stdout);
    return infer_flush_stdout(error);
}

int output_escaped(str text) {
    return print_escaped(text, "");
}

infer_status output_json(json_t *value, infer_error *error) {
    /* Nine digits carry a float exactly. */
    char *text = json_dumps(value, JSON_REAL_PRECISION(9));
    json_decref(value);
    if (!text)
        return FAIL_MEMORY(error, "the JSON output");
    puts(text);
    free(text);
    return infer_flush_stdout(error);
}

static void drop_json(json_t **container) {
    json_decref(*container);
    *container = NULL;
}

void output_json_set(json_t **object, const char *key, json_t *value) {
    if (json_object_set_new(*object, key, value) != 0)
        drop_json(object);
}

void output_json_append(json_t **array, json_t *value) {
    if (json_array_append_new(*array, value) != 0)
        drop_json(array);
}

json_t *output_json_string(str text) {
    str_buffer valid = {0};
    bool has_room = infer_str_append(&valid, "", 0);
    for (size_t at = 0, n_bytes; at < text.length && has_room; at += n_bytes) {
        int32_t c;
        n_bytes = infer_utf8_decode(&c, text.data + at, text.length - at);
        str character = c < 0 ? str_from(UTF8_REPLACEMENT) : (str){text.data + at, n_bytes};
        has_room = infer_str_append(&valid, character.data, character.length);
    }
    json_t *string = has_room ? json_stringn_nocheck(valid.data, valid.length) : NULL;
    infer_str_release(&valid);
    return string;
}

json_t *output_json_number(double number) {
    return isfinite(number) ? json_real(number) : json_null();
}

void output_note(const char *format, ...) {
    fputs("infer: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}
