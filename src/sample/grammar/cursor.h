/* Reading the source of a grammar or a pattern. Once the build has failed, a cursor sees nothing, and so
 * stays where the fault was found. */
#ifndef INFER_SAMPLE_GRAMMAR_CURSOR_H
#define INFER_SAMPLE_GRAMMAR_CURSOR_H

#include "sample/grammar/builder.h"

typedef struct cursor {
    grammar_builder *b;
    const char *at, *end;
} cursor;

static inline bool has_more(const cursor *c) {
    return !has_failed(c->b) && c->at < c->end;
}

static inline bool sees(const cursor *c, const char *any_of) {
    return has_more(c) && *c->at && strchr(any_of, *c->at);
}

static inline bool take(cursor *c, const char *text) {
    const bool is_there =
        has_more(c) && str_starts_with((str){c->at, (size_t)(c->end - c->at)}, str_from(text));
    c->at += is_there ? strlen(text) : 0;
    return is_there;
}

static inline grammar_node expected(cursor *c, const char *what) {
    return infer_grammar_fail(c->b, INFER_ERROR_ARGUMENT, "expected %s", what);
}

/* Exactly so many hexadecimal digits. -1 if they are not there, or are no code point. */
static inline int32_t take_code_point(cursor *c, int n_digits) {
    int32_t value = 0;
    for (int i = 0; i < n_digits && value <= MAX_CODE_POINT; i++, c->at++) {
        if (!sees(c, "0123456789abcdefABCDEF"))
            return -1;
        value = value * 16 + (*c->at <= '9' ? *c->at - '0' : (*c->at | 0x20) - 'a' + 10);
    }
    return value <= MAX_CODE_POINT ? value : -1;
}

/* Decimal digits. -1 if there are none, or they reach UNBOUNDED. */
static inline int32_t take_count(cursor *c) {
    const char *start = c->at;
    int64_t value = 0;
    while (sees(c, "0123456789") && value < UNBOUNDED)
        value = value * 10 + (*c->at++ - '0');
    return c->at > start && value < UNBOUNDED ? (int32_t)value : -1;
}

#endif
