/* Numbers as text. Of all that printf and strtod do here, the locale can change only the decimal point, so
 * none is ever passed to them or taken from them. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/value.h"

enum {
    STEPS_PER_CONVERSION = 32
};

static int digit_value(char c) {
    c = ascii_lower(c);
    return is_digit(c) ? c - '0' : c >= 'a' && c <= 'z' ? c - 'a' + 10 : 36;
}

static void skip(str *text, size_t n_bytes) {
    *text = str_after(*text, n_bytes);
}

static bool skip_one_of(str *text, const char *set) {
    bool found = text->length > 0 && is_one_of(text->data[0], set);
    skip(text, found);
    return found;
}

/* True for a minus. */
static bool skip_sign(str *text) {
    return !skip_one_of(text, "+") && skip_one_of(text, "-");
}

/* Takes digits with single underscores between them. */
static str take_digits(str *text, int64_t base) {
    str digits = {text->data, 0};
    for (size_t at = 0; at < text->length; at++) {
        if (digit_value(text->data[at]) < base)
            digits.length = at + 1;
        else if (text->data[at] != '_' || at == 0 || at > digits.length)
            break;
    }
    skip(text, digits.length);
    return digits;
}

/* Without the space around it, and with the digits of any script in ASCII. */
static str plain_spelling(jinja *j, string text) {
    text = infer_jinja_strip(j, text, BOTH_SIDES, NULL);
    if (infer_jinja_count_characters(j, text) == text.length)
        return bytes_of(text);
    char *plain = infer_jinja_alloc(j, text.length, 1);
    size_t length = 0;
    for (size_t at = 0; at < text.length; spend(j, 4)) {
        char first_byte = bytes_of(text).data[at];
        int32_t c = infer_jinja_next_code_point(text, &at);
        plain[length++] =
            (char)(infer_jinja_is_in_class(c, CLASS_DECIMAL) ? '0' + infer_jinja_decimal_value(c)
                                                             : first_byte);
    }
    return (str){plain, length};
}

void infer_jinja_fail_overflow(jinja *j) {
    infer_jinja_unsupported(j, "an integer beyond 64 bits");
}

static value with_origin(jinja *j, value number, string text) {
    number.from_request = infer_jinja_origin(j, text) == FROM_REQUEST;
    return number;
}

value infer_jinja_parse_integer(jinja *j, string text, int64_t base) {
    spend(j, text.length);
    str rest = plain_spelling(j, text);
    bool is_negative = skip_sign(&rest);
    if (rest.length > 2 && rest.data[0] == '0') {
        char mark = ascii_lower(rest.data[1]);
        int marked_base = mark == 'x' ? 16 : mark == 'o' ? 8 : mark == 'b' ? 2 : 0;
        if (marked_base && (base == 0 || base == marked_base)) {
            base = marked_base;
            skip(&rest, 2);
            skip_one_of(&rest, "_");
        }
    }
    if (base == 0)
        base = 10;
    if (base < 2 || base > 36)
        return ABSENT;
    str digits = take_digits(&rest, base);
    if (digits.length == 0 || rest.length > 0)
        return ABSENT;
    int64_t integer = 0;
    for (size_t i = 0; i < digits.length; i++) {
        int digit = digit_value(digits.data[i]);
        if (digits.data[i] != '_' &&
            (__builtin_mul_overflow(integer, base, &integer) ||
             __builtin_add_overflow(integer, is_negative ? -digit : digit, &integer)))
            infer_jinja_fail_overflow(j);
    }
    return with_origin(j, integer_value(integer), text);
}

static size_t copy_digits(char *out, str digits) {
    size_t count = 0;
    for (size_t i = 0; i < digits.length; i++)
        if (digits.data[i] != '_')
            out[count++] = digits.data[i];
    return count;
}

static bool parse_magnitude(jinja *j, double *out, str rest) {
    if (str_is_any_case(rest, "inf") || str_is_any_case(rest, "infinity") || str_is_any_case(rest, "nan")) {
        *out = str_is_any_case(rest, "nan") ? NAN : INFINITY;
        return true;
    }
    str whole = take_digits(&rest, 10);
    str fraction = skip_one_of(&rest, ".") ? take_digits(&rest, 10) : (str){"", 0};
    int64_t exponent = 0;
    if (skip_one_of(&rest, "eE")) {
        bool is_negative = skip_sign(&rest);
        str digits = take_digits(&rest, 10);
        if (digits.length == 0)
            return false;
        for (size_t i = 0; i < digits.length && exponent < INT32_MAX; i++)
            if (digits.data[i] != '_')
                exponent = exponent * 10 + digit_value(digits.data[i]);
        exponent = is_negative ? -exponent : exponent;
    }
    if (whole.length + fraction.length == 0 || rest.length > 0)
        return false;
    /* 12.5e3 is read as 125e2. */
    size_t size = whole.length + fraction.length + 24;
    char *plain = infer_jinja_alloc(j, size, 1);
    size_t n_whole = copy_digits(plain, whole);
    size_t n_digits = n_whole + copy_digits(plain + n_whole, fraction);
    snprintf(plain + n_digits, size - n_digits, "e%" PRId64, exponent - (int64_t)(n_digits - n_whole));
    *out = strtod(plain, NULL);
    return true;
}

value infer_jinja_parse_float(jinja *j, string text) {
    spend(j, STEPS_PER_CONVERSION + text.length);
    str rest = plain_spelling(j, text);
    bool is_negative = skip_sign(&rest);
    double magnitude;
    if (!parse_magnitude(j, &magnitude, rest))
        return ABSENT;
    return with_origin(j, float_value(is_negative ? -magnitude : magnitude), text);
}

value infer_jinja_to_float(jinja *j, value text_or_number) {
    infer_jinja_require_defined(j, text_or_number);
    if (text_or_number.kind == VALUE_STRING)
        return infer_jinja_parse_float(j, text_or_number.string);
    if (!is_number(text_or_number))
        return ABSENT;
    value real = float_value(real_of(text_or_number));
    real.from_request = text_or_number.from_request;
    return real;
}

static const char *special_spelling(double real) {
    return isnan(real) ? "nan" : real < 0 ? "-inf" : "inf";
}

void infer_jinja_append_rounded(jinja *j, string *out, double real, char conversion, int precision,
                                origin from) {
    if (!isfinite(real)) {
        infer_jinja_append_text(j, out, special_spelling(real), from);
        return;
    }
    if (precision > 100)
        infer_jinja_unsupported(j, "a precision above 100");
    char text[448]; /* 309 digits before the point, and 100 after */
    snprintf(text, sizeof text,
             conversion == 'e'   ? "%.*e"
             : conversion == 'f' ? "%.*f"
                                 : "%.*g",
             precision, real);
    spend(j, STEPS_PER_CONVERSION + strlen(text));
    size_t n_before = strspn(text, "0123456789e+-");
    infer_jinja_append_bytes(j, out, (str){text, n_before}, from);
    if (text[n_before]) {
        infer_jinja_append_text(j, out, ".", from);
        infer_jinja_append_text(j, out, text + n_before + strcspn(text + n_before, "0123456789"), from);
    }
}

typedef struct decimal {
    char digits[24]; /* the point follows the first */
    int n_digits, exponent;
} decimal;

static bool reads_back(const decimal *d, double magnitude) {
    char text[48];
    snprintf(text, sizeof text, "%se%d", d->digits, d->exponent - d->n_digits + 1);
    return strtod(text, NULL) == magnitude;
}

static decimal shortest_decimal(jinja *j, double magnitude) {
    bool is_power_of_two = frexp(magnitude, &(int){0}) == 0.5;
    for (int precision = 0;; precision++) {
        spend(j, STEPS_PER_CONVERSION);
        char text[48];
        snprintf(text, sizeof text, "%.*e", precision, magnitude);
        decimal d = {0};
        const char *c = text;
        for (; *c != 'e'; c++)
            if (is_digit(*c))
                d.digits[d.n_digits++] = *c;
        d.exponent = (int)strtol(c + 1, NULL, 10);
        if (precision == 16 || reads_back(&d, magnitude))
            return d;
        /* Floats lie twice as far apart above a power of two as below, so the next decimal up may serve. */
        if (is_power_of_two && d.digits[precision]++ < '9' && reads_back(&d, magnitude))
            return d;
    }
}

void infer_jinja_append_float(jinja *j, string *out, double real, origin from) {
    if (!isfinite(real)) {
        infer_jinja_append_text(j, out, special_spelling(real), from);
        return;
    }
    static const char zeros[] = "000000000000000";
    decimal d = shortest_decimal(j, fabs(real));
    int n_whole = d.exponent + 1;
    char text[64];
    if (d.exponent < -4 || d.exponent >= 16)
        snprintf(text, sizeof text, "%c%s%se%+03d", d.digits[0], d.n_digits > 1 ? "." : "", d.digits + 1,
                 d.exponent);
    else if (n_whole <= 0)
        snprintf(text, sizeof text, "0.%.*s%s", -n_whole, zeros, d.digits);
    else if (n_whole >= d.n_digits)
        snprintf(text, sizeof text, "%s%.*s.0", d.digits, n_whole - d.n_digits, zeros);
    else
        snprintf(text, sizeof text, "%.*s.%s", n_whole, d.digits, d.digits + n_whole);
    infer_jinja_append_text(j, out, signbit(real) ? "-" : "", from);
    infer_jinja_append_text(j, out, text, from);
}
