/* Parses "KEY=TYPE:VALUE". Numbers get the widths that real files use, so an override can be written out. */
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

#include "gguf/internal.h"

typedef struct override {
    union {
        int64_t integer; /* little-endian, so its first bytes serve the narrower types */
        float real;
        str string;
    } value;
    char text[];
} override;

static bool parse_int(gguf_entry *entry, int64_t *out, const char *text) {
    char *end;
    errno = 0;
    *out = strtoll(text, &end, 10);
    entry->type = *out < INT32_MIN || *out > UINT32_MAX ? GGUF_I64 : *out < 0 ? GGUF_I32 : GGUF_U32;
    return end != text && *end == '\0' && errno == 0;
}

/* The host's locale may have a decimal comma. */
static bool parse_float(float *out, const char *text) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return false;
    char *end;
    *out = strtof_l(text, &end, plain);
    freelocale(plain);
    return end != text && *end == '\0' && isfinite(*out);
}

infer_status infer_gguf_parse_override(gguf_entry *out, const char *text, arena *memory, infer_error *error) {
    size_t n_bytes = strlen(text) + 1;
    override *copy = infer_arena_alloc(memory, 1, sizeof *copy + n_bytes);
    if (!copy)
        return FAIL_MEMORY(error, "an override");
    memcpy(copy->text, text, n_bytes);
    const char *equals = strchr(copy->text, '='), *colon = equals ? strchr(equals, ':') : NULL;
    if (!colon || equals == copy->text)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the override \"%s\" is not of the form KEY=TYPE:VALUE",
                    text);

    str type = {equals + 1, (size_t)(colon - equals - 1)};
    const char *value = colon + 1, *expected = NULL;
    *out = (gguf_entry){{copy->text, (size_t)(equals - copy->text)}, .n_items = 1, .numbers = &copy->value};
    if (str_is(type, "int")) {
        if (!parse_int(out, &copy->value.integer, value))
            expected = "a whole number";
    } else if (str_is(type, "float")) {
        out->type = GGUF_F32;
        if (!parse_float(&copy->value.real, value))
            expected = "a finite number";
    } else if (str_is(type, "bool")) {
        out->type = GGUF_BOOL;
        copy->value.integer = strcmp(value, "true") == 0;
        if (!copy->value.integer && strcmp(value, "false") != 0)
            expected = "true or false";
    } else if (str_is(type, "str")) {
        copy->value.string = str_from(value);
        *out = (gguf_entry){out->key, GGUF_STRING, .n_items = 1, .strings = &copy->value.string};
    } else {
        expected = "the type int, float, bool or str";
    }
    if (expected)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the override \"%s\" needs %s", text, expected);
    return INFER_OK;
}
