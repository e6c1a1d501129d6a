/* UTF-8 that may be invalid or cut short. */
#ifndef INFER_BASE_UTF8_H
#define INFER_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UTF8_REPLACEMENT "\xEF\xBF\xBD" /* U+FFFD */

enum {
    UTF8_INVALID = -1,
    UTF8_INCOMPLETE = -2 /* the text ends inside a character that is valid so far */
};

static inline bool utf8_is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

/* Reads one character from text of at least one byte, and returns the bytes it takes. A fault gives one of
 * the negative values above and takes the longest start of a valid character, or one byte: the unit that
 * Unicode replaces by one U+FFFD. */
size_t infer_utf8_decode(int32_t *code_point, const char *text, size_t length);

bool infer_utf8_is_valid(const char *text, size_t length);

/* Writes a valid code point and returns its length. */
size_t infer_utf8_encode(char out[4], int32_t code_point);

#endif
