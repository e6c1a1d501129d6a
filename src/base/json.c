#include "base/json.h"

#include <errno.h>
#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

/* The most that Jansson takes while it parses, with malloc's overhead, and if no freed block is used again. A
 * table or a buffer doubles, so all its sizes together are under 4 times its contents. */
enum {
    VALUE_BYTES = 112,  /* a string and its place in an array */
    ARRAY_BYTES = 72,   /* more than a string */
    OBJECT_BYTES = 168, /* likewise */
    KEY_BYTES = 144,    /* more than a place in an array */
    STRING_COPIES = 2,  /* of a key; a value has one */
    TOKEN_BUFFERS = 4,  /* they need only hold the longest */
    PARSER_BYTES = 4096
};

enum {
    MAX_INTEGER_BYTES = 309 /* with a NUL; a double holds any such number */
};

/* What a mark outside the strings announces. */
static size_t bytes_for_mark(char c) {
    switch (c) {
    case '{': return OBJECT_BYTES + VALUE_BYTES;
    case '[': return ARRAY_BYTES + VALUE_BYTES;
    case ',': return VALUE_BYTES;
    case ':': return KEY_BYTES;
    default: return 0;
    }
}

json_shape infer_json_measure(str text) {
    json_shape shape = {.n_values = 1, .n_bytes = PARSER_BYTES};
    int64_t depth = 0;
    size_t last_mark = 0, longest_token = 0;
    bool is_in_string = false, is_escaped = false;
    for (size_t at = 0; at < text.length; at++) {
        const char c = text.data[at];
        longest_token = at - last_mark > longest_token ? at - last_mark : longest_token;
        is_in_string ^= c == '"' && !is_escaped;
        is_escaped = is_in_string && c == '\\' && !is_escaped;
        const size_t n_bytes = is_in_string ? STRING_COPIES : bytes_for_mark(c);
        shape.n_bytes += n_bytes;
        if (is_in_string || is_blank(c))
            continue;
        const bool opens = c == '[' || c == '{';
        last_mark = n_bytes > 0 ? at : last_mark;
        depth += opens - (c == ']' || c == '}');
        shape.depth = depth > shape.depth ? depth : shape.depth;
        shape.n_containers += opens;
        shape.n_values += opens || c == ',';
    }
    shape.n_bytes += TOKEN_BUFFERS * longest_token;
    return shape;
}

/* If a token's buffer cannot grow, Jansson drops a byte, and may then abort or overrun it. So it is asked
 * only for memory that could just be had. These pages are never touched. */
static bool has_room(json_shape shape) {
    void *trial = infer_alloc_aligned(NULL, shape.n_bytes, 1);
    const bool has_succeeded = trial != NULL;
    infer_release(NULL, trial);
    return has_succeeded;
}

/* ---- Integers beyond 64 bits, which Jansson refuses ---- */

static bool is_punctuation(char c) {
    return c && strchr("{}[],:", c);
}

/* A string with its quotes, a mark or a word. It is empty at the end. */
static str take_token(str *text) {
    const char *start = text->data, *end = start + text->length;
    while (start < end && is_blank(*start))
        start++;
    const char *at = start + (start < end);
    if (start < end && *start == '"') {
        while (at < end && *at != '"')
            at += *at == '\\' && at + 1 < end ? 2 : 1;
        at += at < end;
    } else if (start < end && !is_punctuation(*start)) {
        while (at < end && !is_punctuation(*at) && !is_blank(*at))
            at++;
    }
    *text = (str){at, (size_t)(end - at)};
    return (str){start, (size_t)(at - start)};
}

/* False unless the word is an integer that only a double holds. */
static bool read_wide_integer(char digits[MAX_INTEGER_BYTES], str word) {
    if (word.length >= MAX_INTEGER_BYTES)
        return false;
    memcpy(digits, word.data, word.length);
    digits[word.length] = '\0';
    char *end;
    errno = 0;
    (void)strtoll(digits, &end, 10);
    return errno == ERANGE && !*end;
}

/* Makes the digits those of a double. A schema must not come to allow more than it says, so a bound moves
 * inwards. False if it then has too many. */
static bool round_to_double(char digits[MAX_INTEGER_BYTES], str key) {
    const double nearest = strtod(digits, NULL);
    char rounded[MAX_INTEGER_BYTES + 1];
    const size_t length = (size_t)snprintf(rounded, sizeof rounded, "%.0f", nearest),
                 n_given = strlen(digits);
    const int outwards =
        length != n_given ? (length > n_given) - (length < n_given) : strcmp(rounded, digits);
    const int upwards = nearest < 0 ? -outwards : outwards;
    const bool is_high = str_is(key, "\"maximum\"") || str_is(key, "\"exclusiveMaximum\"");
    const bool is_low = str_is(key, "\"minimum\"") || str_is(key, "\"exclusiveMinimum\"");
    const double x = is_high && upwards > 0  ? nextafter(nearest, -INFINITY)
                     : is_low && upwards < 0 ? nextafter(nearest, INFINITY)
                                             : nearest;
    return snprintf(digits, MAX_INTEGER_BYTES, "%.0f", x) < MAX_INTEGER_BYTES;
}

/* False if memory ran out. */
static bool respell_wide_integers(str_buffer *out, str text) {
    const char *copied = text.data;
    for (str token, previous = {0}, key = {0}; (token = take_token(&text)).length > 0; previous = token) {
        char digits[MAX_INTEGER_BYTES];
        key = *token.data == ':' ? previous : key;
        if (!read_wide_integer(digits, token) || !round_to_double(digits, key))
            continue;
        if (!infer_str_append(out, copied, (size_t)(token.data - copied)) ||
            !infer_str_append(out, digits, strlen(digits)) || !infer_str_append(out, ".0", 2))
            return false;
        copied = text.data;
    }
    return infer_str_append(out, copied, (size_t)(text.data - copied));
}

bool infer_json_read_wide_member(uint64_t *out, str text, const char *quoted_key) {
    bool is_found = false;
    int64_t depth = 0;
    for (str token, previous = {0}; (token = take_token(&text)).length > 0; previous = token) {
        const char c = *token.data;
        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        if (depth != 1 || c != ':' || !str_is(previous, quoted_key))
            continue;
        char digits[MAX_INTEGER_BYTES];
        is_found = read_wide_integer(digits, take_token(&(str){text.data, text.length}));
        *out = 0;
        for (const char *digit = digits; is_found && *digit; digit++)
            *out = *digit == '-' ? 0 : *out * 10 + (uint64_t)(*digit - '0');
        *out = is_found && *digits == '-' ? -*out : *out;
    }
    return is_found;
}

/* ---- Parsing ---- */

static json_t *load(json_error_t *fault, str text, size_t flags) {
    errno = 0;
    return json_loadb(text.data, text.length, JSON_DECODE_ANY | flags, fault);
}

static infer_status parse(json_t **out, str text, size_t flags, infer_error *error) {
    json_error_t fault;
    *out = load(&fault, text, flags);
    if (!*out && fault.text[0] && json_error_code(&fault) == json_error_numeric_overflow) {
        str_buffer respelled = {0};
        const bool has_memory = respell_wide_integers(&respelled, text);
        const str again = {respelled.data, respelled.length};
        if (has_memory && has_room(infer_json_measure(again)))
            *out = load(&fault, again, flags);
        else
            errno = ENOMEM;
        infer_str_release(&respelled);
    }
    if (*out)
        return INFER_OK;
    /* It calls a string that it cannot allocate an invalid token, and is silent about the rest. */
    if (errno == ENOMEM || !fault.text[0] || json_error_code(&fault) == json_error_out_of_memory)
        return FAIL_MEMORY(error, "JSON");
    return FAIL(error, INFER_ERROR_ARGUMENT, "line %d, column %d: %s%s", fault.line, fault.column, fault.text,
                json_error_code(&fault) == json_error_invalid_utf8 ? "; save it as UTF-8" : "");
}

/* Jansson aborts at a fraction if the locale's decimal point has several bytes. It also reads that point from
 * a struct that all threads write, so a locale that does no harm is left as it is. */
static infer_status parse_in_safe_locale(json_t **out, str text, size_t flags, infer_error *error) {
    if (strlen(nl_langinfo(RADIXCHAR)) == 1)
        return parse(out, text, flags, error);
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return FAIL_MEMORY(error, "JSON");
    locale_t host_locale = uselocale(plain);
    const infer_status status = parse(out, text, flags, error);
    uselocale(host_locale);
    freelocale(plain);
    return status;
}

static infer_status measure_and_parse(json_t **out, str text, size_t flags, infer_error *error) {
    *out = NULL;
    const json_shape shape = infer_json_measure(text);
    if (shape.depth > MAX_JSON_DEPTH)
        return FAIL(error, INFER_ERROR_ARGUMENT, "nested more than %d deep", MAX_JSON_DEPTH);
    return has_room(shape) ? parse_in_safe_locale(out, text, flags, error) : FAIL_MEMORY(error, "JSON");
}

infer_status infer_json_read(json_t **out, str text, infer_error *error) {
    return measure_and_parse(out, text, JSON_ALLOW_NUL, error);
}

infer_status infer_json_read_strictly(json_t **out, str text, infer_error *error) {
    return measure_and_parse(out, text, JSON_REJECT_DUPLICATES, error);
}
