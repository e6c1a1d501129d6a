#include "sample/grammar/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    USUAL_DIGITS = 20, /* on each side of the point, unless a bound has more */
    MAX_DIGITS = 352   /* of a double */
};

#define EXACT_INTEGERS 0x1p53 /* a double holds all below this */

/* The whole part has no leading zero but a lone one, and the fraction no trailing zero. */
typedef struct decimal {
    bool is_negative;
    char whole[MAX_DIGITS], fraction[MAX_DIGITS];
} decimal;

/* The fewest digits that read back as `x`, or for a large one, all of them. */
static decimal decimal_of_double(double x) {
    decimal d = {x < 0};
    char text[2 * MAX_DIGITS];
    for (int n_places = 0; n_places < MAX_DIGITS - 1; n_places++) {
        snprintf(text, sizeof text, "%.*f", n_places, fabs(x));
        if (strtod(text, NULL) == fabs(x))
            break;
    }
    const size_t n_whole = strspn(text, "0123456789");
    const char *fraction = text + n_whole + strcspn(text + n_whole, "0123456789"); /* any locale's point */
    memcpy(d.whole, text, n_whole);
    memcpy(d.fraction, fraction, strlen(fraction) + 1);
    return d;
}

static decimal decimal_of(const json_t *number) {
    if (!json_is_integer(number))
        return decimal_of_double(json_real_value(number));
    const json_int_t n = json_integer_value(number);
    decimal d = {n < 0};
    snprintf(d.whole, sizeof d.whole, "%llu", n < 0 ? -(unsigned long long)n : (unsigned long long)n);
    return d;
}

/* Spelling a tiny number tries each length in turn. */
static decimal paid_for(grammar_builder *b, decimal d) {
    infer_grammar_spend(b, strlen(d.whole) + strlen(d.fraction) * (8 + strlen(d.fraction) / 4));
    return d;
}

grammar_node infer_number_constant(grammar_builder *b, const json_t *number) {
    if (has_failed(b))
        return GRAMMAR_NOTHING;
    const decimal d = paid_for(b, decimal_of(number));
    char text[2 * MAX_DIGITS + 2];
    snprintf(text, sizeof text, "%s%s%s%s", d.is_negative ? "-" : "", d.whole, *d.fraction ? "." : "",
             d.fraction);
    return LITERAL(b, text);
}

/* ---- Values ---- */

static long double value_of(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

int infer_number_compare(const json_t *a, const json_t *b) {
    return (value_of(a) > value_of(b)) - (value_of(a) < value_of(b));
}

bool infer_number_may_be_rounded(const json_t *value) {
    return fabs(json_real_value(value)) >= EXACT_INTEGERS;
}

bool infer_number_bounds_cross(const number_limits *limits) {
    const json_t *low = limits->low.value, *high = limits->high.value;
    if (!low || !high)
        return false;
    if (infer_number_may_be_rounded(low) || infer_number_may_be_rounded(high)) /* each has moved inwards */
        return nextafter(json_number_value(high), INFINITY) < nextafter(json_number_value(low), -INFINITY);
    return infer_number_compare(high, low) < (limits->low.is_exclusive || limits->high.is_exclusive);
}

bool infer_number_may_be_cut_off(const json_t *number, const number_limits *limits) {
    return limits->low.is_exclusive && json_real_value(limits->low.value) == -0x1p63 &&
           infer_number_compare(number, limits->low.value) == 0;
}

bool infer_number_is_whole(const json_t *number) {
    return json_number_value(number) == floor(json_number_value(number));
}

bool infer_number_is_within(const json_t *number, const number_limits *limits) {
    const number_bound low = limits->low, high = limits->high;
    return (!low.value || infer_number_compare(number, low.value) >= low.is_exclusive) &&
           (!high.value || infer_number_compare(high.value, number) >= high.is_exclusive) &&
           (!limits->divisor || fmodl(value_of(number), limits->divisor) == 0);
}

/* ---- Terms. Those that compare take for granted that the text is a number. ---- */

static term digits(term_pool *pool, size_t min, size_t max) {
    return infer_term_repeat(pool, infer_term_range(pool, '0', '9'), (int32_t)min, (int32_t)max);
}

static term after(term_pool *pool, char c, term rest) {
    return infer_term_then(pool, infer_term_range(pool, c, c), rest);
}

/* Digits that beat `bound` where they first differ, or that equal it and go on as `rest`. */
static term digits_above(term_pool *pool, const char *bound, bool needs_as_many, term rest) {
    const size_t n = strlen(bound);
    for (size_t i = n; i-- > 0;) {
        const size_t n_left = needs_as_many ? n - 1 - i : 0;
        const term any = infer_term_then(pool, digits(pool, n_left, n_left), TERM_ALL);
        const term higher = infer_term_then(pool, infer_term_range(pool, bound[i] + 1, '9'), any);
        rest = infer_term_or(pool, higher, after(pool, bound[i], rest));
    }
    return rest;
}

static term magnitude_above(term_pool *pool, const decimal *bound, bool or_equal) {
    term rest = or_equal ? TERM_ALL : infer_term_pattern(pool, str_from("[1-9]"));
    if (*bound->fraction)
        rest = after(pool, '.', digits_above(pool, bound->fraction, false, rest));
    const size_t n = strlen(bound->whole) + 1;
    const term longer = infer_term_then(pool, digits(pool, n, n), TERM_ALL);
    return infer_term_or(pool, longer, digits_above(pool, bound->whole, true, rest));
}

static term above(term_pool *pool, const decimal *bound, bool or_equal) {
    if (!bound->is_negative)
        return magnitude_above(pool, bound, or_equal);
    const term positive = infer_term_then(pool, digits(pool, 1, 1), TERM_ALL);
    return infer_term_or(pool, positive,
                         after(pool, '-', infer_term_not(pool, magnitude_above(pool, bound, !or_equal))));
}

/* A fraction just inside a bound may round onto it, or past a large one. So those move in by one double. */
static term inside(term_pool *pool, size_t *n_digits, number_bound bound, bool is_low,
                   bool allows_fractions) {
    if (!bound.value || has_failed(pool->b))
        return TERM_ALL;
    const double x = json_number_value(bound.value), inward = nextafter(x, is_low ? DBL_MAX : -DBL_MAX);
    const bool moves = allows_fractions && x != 0 && inward != x &&
                       (bound.is_exclusive || (json_is_integer(bound.value) && fabs(x) >= EXACT_INTEGERS));
    const decimal d = paid_for(pool->b, moves ? decimal_of_double(inward) : decimal_of(bound.value));
    const size_t n_whole = strlen(d.whole), n_fraction = strlen(d.fraction);
    const size_t n_needed = 1 + (n_whole > n_fraction ? n_whole : n_fraction);
    *n_digits = n_needed > *n_digits ? n_needed : *n_digits;
    const bool is_inclusive = moves || !bound.is_exclusive;
    return is_low ? above(pool, &d, is_inclusive) : infer_term_not(pool, above(pool, &d, !is_inclusive));
}

term infer_number_term(term_pool *pool, const number_limits *limits, bool allows_fractions) {
    allows_fractions &= !limits->divisor;
    size_t n_digits = USUAL_DIGITS;
    term within = inside(pool, &n_digits, limits->low, true, allows_fractions);
    within = infer_term_and(pool, within, inside(pool, &n_digits, limits->high, false, allows_fractions));
    if (limits->divisor)
        within = infer_term_and(pool, within, infer_term_multiple(pool, limits->divisor));

    const bool is_bounded = limits->low.value || limits->high.value;
    char form[128] = "";
    infer_text_append(form, sizeof form, "^%s-?(0|[1-9]\\d{0,%zu})", is_bounded ? "(?!-[0.]*$)" : "",
                      n_digits - 1);
    if (allows_fractions)
        infer_text_append(form, sizeof form, "(\\.\\d{1,%zu})?%s", n_digits,
                          is_bounded ? "" : "([eE][-+]?\\d\\d?)?");
    infer_text_append(form, sizeof form, "$");
    return infer_term_and(pool, within, infer_term_pattern(pool, str_from(form)));
}
