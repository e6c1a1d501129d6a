#include "base/str.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/memory.h"

bool infer_str_append(str_buffer *buffer, const char *bytes, size_t length) {
    if (length >= SIZE_MAX - buffer->length ||
        !infer_reserve(buffer->allocator, &buffer->data, &buffer->capacity, buffer->length + length + 1, 1))
        return false;
    if (length > 0)
        memcpy(buffer->data + buffer->length, bytes, length);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
    return true;
}

void infer_str_release(str_buffer *buffer) {
    infer_release(buffer->allocator, buffer->data);
    *buffer = (str_buffer){.allocator = buffer->allocator};
}

void infer_text_append(char *text, size_t capacity, const char *format, ...) {
    const size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, capacity - length, format, arguments);
    va_end(arguments);
}
