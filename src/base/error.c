#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

static void make_printable(char *message) {
    size_t length = strlen(message);
    for (size_t at = 0; at < length;) {
        int32_t code_point;
        size_t n_bytes = infer_utf8_decode(&code_point, message + at, length - at);
        if (code_point < 0)
            memset(message + at, '?', n_bytes);
        else if (code_point < 0x20 || (code_point >= 0x7F && code_point < 0xA0))
            memset(message + at, ' ', n_bytes);
        at += n_bytes;
    }
}

void infer_error_set(infer_error *error, infer_status status, const char *format, ...) {
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    make_printable(error->message);
    error->status = status;
}

void infer_error_prefix(infer_error *error, const char *format, ...) {
    if (!error)
        return;
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    infer_error cause = *error;
    infer_error_set(error, cause.status, "%s: %s", context, cause.message);
}
