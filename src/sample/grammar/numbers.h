/* JSON numbers within bounds, as terms. Those have no exponent, so comparing them is comparing digits. */
#ifndef INFER_SAMPLE_GRAMMAR_NUMBERS_H
#define INFER_SAMPLE_GRAMMAR_NUMBERS_H

#include <jansson.h>

#include "sample/grammar/terms.h"

typedef struct number_bound {
    const json_t *value; /* NULL: none */
    bool is_exclusive;
} number_bound;

typedef struct number_limits {
    number_bound low, high;
    int32_t divisor; /* 0: none */
} number_limits;

/* Below, at or above 0, as `a` is to `b`. */
int infer_number_compare(const json_t *a, const json_t *b);

/* Whether it is a real too large to be sure of its units, as any integer beyond int64_t has become. */
bool infer_number_may_be_rounded(const json_t *value);

/* Whether it is sure that no number lies between the bounds, as they were written. */
bool infer_number_bounds_cross(const number_limits *limits);

/* Whether rounding may have moved the low bound onto the number. That befalls -2^63 alone, the only listed
 * number to which an integer beyond int64_t is rounded. */
bool infer_number_may_be_cut_off(const json_t *number, const number_limits *limits);

bool infer_number_is_whole(const json_t *number);
bool infer_number_is_within(const json_t *number, const number_limits *limits);

/* They keep to the limits both as they are written and when they are read as doubles. */
term infer_number_term(term_pool *pool, const number_limits *limits, bool allows_fractions);

grammar_node infer_number_constant(grammar_builder *b, const json_t *number);

#endif
