/* Borrowed byte strings, and a buffer that builds them. */
#ifndef INFER_BASE_STR_H
#define INFER_BASE_STR_H

#include <stdbool.h>
#include <string.h>

#include "base/error.h"

/* Not NUL-terminated. */
typedef struct str {
    const char *data;
    size_t length;
} str;

/* The arguments of "%.*s", cut to what an error message can hold. */
#define STR_ARGS(s) (int)((s).length < 200 ? (s).length : 200), (s).data

static inline str str_from(const char *text) {
    return (str){text, strlen(text)};
}

static inline bool str_equal(str a, str b) {
    return a.length == b.length && (a.length == 0 || memcmp(a.data, b.data, a.length) == 0);
}

static inline bool str_is(str a, const char *text) {
    return str_equal(a, str_from(text));
}

static inline bool str_starts_with(str s, str prefix) {
    return s.length >= prefix.length && str_equal((str){s.data, prefix.length}, prefix);
}

static inline bool str_ends_with(str s, str suffix) {
    return s.length >= suffix.length &&
           str_equal((str){s.data + (s.length - suffix.length), suffix.length}, suffix);
}

static inline str str_after(str s, size_t n_bytes) {
    return (str){s.data + n_bytes, s.length - n_bytes};
}

/* Cuts it off, if it is there. */
static inline bool str_take_suffix(str *s, const char *suffix) {
    if (!str_ends_with(*s, str_from(suffix)))
        return false;
    s->length -= strlen(suffix);
    return true;
}

/* Unlike tolower, it ignores the host's locale. */
static inline char ascii_lower(char c) {
    return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c);
}

/* Cuts it off, if it is there in either case. */
static inline bool str_take_any_case(str *s, const char *lower_case_prefix) {
    size_t n = 0;
    for (; lower_case_prefix[n]; n++)
        if (n == s->length || ascii_lower(s->data[n]) != lower_case_prefix[n])
            return false;
    *s = str_after(*s, n);
    return true;
}

static inline bool str_is_any_case(str s, const char *lower_case) {
    return str_take_any_case(&s, lower_case) && s.length == 0;
}

/* JSON's whitespace. */
static inline bool is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

static inline size_t count_leading_blanks(str s) {
    size_t n = 0;
    while (n < s.length && is_blank(s.data[n]))
        n++;
    return n;
}

static inline str str_trim_start(str s) {
    return str_after(s, count_leading_blanks(s));
}

static inline str str_trim_end(str s) {
    while (s.length > 0 && is_blank(s.data[s.length - 1]))
        s.length--;
    return s;
}

static inline str str_trim(str s) {
    return str_trim_end(str_trim_start(s));
}

/* Without UTF-8's byte-order mark, which some editors put first. */
static inline str str_without_bom(str s) {
    const str mark = str_from("\xEF\xBB\xBF");
    return str_starts_with(s, mark) ? str_after(s, mark.length) : s;
}

/* What follows the last slash of a path. */
static inline const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Start from {.allocator = ...}. After any append, a NUL follows the bytes. */
typedef struct str_buffer {
    const infer_allocator *allocator;
    char *data;
    size_t length, capacity;
} str_buffer;

/* False if memory ran out; the buffer is then unchanged. */
bool infer_str_append(str_buffer *buffer, const char *bytes, size_t length);
void infer_str_release(str_buffer *buffer);

/* Adds to a string that ends in NUL, as much as fits. */
void infer_text_append(char *text, size_t capacity, const char *format, ...) PRINTF_LIKE(3);

#endif
