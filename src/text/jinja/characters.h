/* Classes of characters, as Python draws them. A negative code point is in none. */
#ifndef INFER_TEXT_JINJA_CHARACTERS_H
#define INFER_TEXT_JINJA_CHARACTERS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum character_class {
    CLASS_ASCII,
    CLASS_SPACE,
    CLASS_PRINTABLE,
    CLASS_LETTER,
    CLASS_DECIMAL, /* 0 to 9, in any script */
    CLASS_DIGIT,   /* those, and the raised or circled ones */
    CLASS_NUMERIC, /* those, fractions and numerals */
    CLASS_ALPHANUMERIC,
    CLASS_WORD, /* \w */
    CLASS_LOWER,
    CLASS_UPPER,
    CLASS_CASED,         /* lower, upper or title case */
    CLASS_CASE_IGNORABLE /* does not end a word, as an accent or an apostrophe */
} character_class;

bool infer_jinja_is_in_class(int32_t c, character_class wanted);

/* Of a character in CLASS_DECIMAL. */
int infer_jinja_decimal_value(int32_t c);

static inline bool is_space(int32_t c) {
    return infer_jinja_is_in_class(c, CLASS_SPACE);
}

#endif
