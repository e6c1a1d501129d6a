#include "base/json.h"

#include <errno.h>
#include <langinfo.h>
#include <locale.h>

#include "base/error.h"
#include "base/memory.h"

/* The most that Jansson takes while it parses, with malloc's overhead. */
enum {
    BYTES_PER_TEXT_BYTE = 6, /* a token's buffer in all the sizes that it doubles through, and two copies */
    BYTES_PER_VALUE = 512
};

json_shape infer_json_measure(str text) {
    json_shape shape = {.n_values = 1};
    int64_t depth = 0;
    bool is_in_string = false;
    for (size_t at = 0; at < text.length; at++) {
        const char c = text.data[at];
        is_in_string ^= c == '"';
        if (is_in_string) {
            at += c == '\\';
            continue;
        }
        const bool opens = c == '[' || c == '{';
        depth += opens - (c == ']' || c == '}');
        shape.depth = depth > shape.depth ? depth : shape.depth;
        shape.n_containers += opens;
        shape.n_values += opens || c == ',';
    }
    return shape;
}

/* If a token's buffer cannot grow, Jansson drops a byte, and may then abort or overrun it. So it is asked
 * only for memory that could just be had. These pages are never touched. */
static bool has_room(str text, json_shape shape) {
    const size_t n_bytes = text.length * BYTES_PER_TEXT_BYTE + (size_t)shape.n_values * BYTES_PER_VALUE;
    void *trial = infer_alloc_aligned(NULL, n_bytes, 1);
    const bool has_succeeded = trial != NULL;
    infer_release(NULL, trial);
    return has_succeeded;
}

static infer_status parse(json_t **out, str text, infer_error *error) {
    json_error_t fault;
    errno = 0;
    *out = json_loadb(text.data, text.length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &fault);
    if (*out)
        return INFER_OK;
    /* It calls a string that it cannot allocate an invalid token, and is silent about the rest. */
    if (errno == ENOMEM || !fault.text[0] || json_error_code(&fault) == json_error_out_of_memory)
        return FAIL_MEMORY(error, "JSON");
    return FAIL(error, INFER_ERROR_ARGUMENT, "line %d, column %d: %s", fault.line, fault.column, fault.text);
}

/* Jansson aborts at a fraction if the locale's decimal point has several bytes. It also reads that point from
 * a struct that all threads write, so a locale that does no harm is left as it is. */
static infer_status parse_in_safe_locale(json_t **out, str text, infer_error *error) {
    if (strlen(nl_langinfo(RADIXCHAR)) == 1)
        return parse(out, text, error);
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return FAIL_MEMORY(error, "JSON");
    locale_t host_locale = uselocale(plain);
    const infer_status status = parse(out, text, error);
    uselocale(host_locale);
    freelocale(plain);
    return status;
}

infer_status infer_json_read(json_t **out, str text, infer_error *error) {
    *out = NULL;
    const json_shape shape = infer_json_measure(text);
    if (shape.depth > MAX_JSON_DEPTH)
        return FAIL(error, INFER_ERROR_ARGUMENT, "nested more than %d deep", MAX_JSON_DEPTH);
    return has_room(text, shape) ? parse_in_safe_locale(out, text, error) : FAIL_MEMORY(error, "JSON");
}
