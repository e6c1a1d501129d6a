/* Reads metadata values of any width as the type that the caller wants. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "gguf/internal.h"

static const struct {
    const char *name;
    uint8_t n_bytes;
    enum {
        OTHER,
        UNSIGNED,
        SIGNED
    } kind;
} value_types[] = {
    [GGUF_U8] = {"u8", 1, UNSIGNED},   [GGUF_I8] = {"i8", 1, SIGNED},     [GGUF_U16] = {"u16", 2, UNSIGNED},
    [GGUF_I16] = {"i16", 2, SIGNED},   [GGUF_U32] = {"u32", 4, UNSIGNED}, [GGUF_I32] = {"i32", 4, SIGNED},
    [GGUF_U64] = {"u64", 8, UNSIGNED}, [GGUF_I64] = {"i64", 8, SIGNED},   [GGUF_F32] = {"f32", 4},
    [GGUF_F64] = {"f64", 8},           [GGUF_STRING] = {"string"},        [GGUF_BOOL] = {"bool", 1, UNSIGNED},
    [GGUF_ARRAY] = {"array"},
};

const char *infer_gguf_type_name(gguf_type type) {
    return value_types[type].name;
}

size_t infer_gguf_type_bytes(gguf_type type) {
    return value_types[type].n_bytes;
}

/* Zero-extended. */
static uint64_t item_bits(const gguf_entry *entry, size_t index) {
    size_t n_bytes = value_types[entry->type].n_bytes;
    uint64_t bits = 0;
    memcpy(&bits, (const uint8_t *)entry->numbers + index * n_bytes, n_bytes);
    return bits;
}

bool infer_gguf_item_int(int64_t *out, const gguf_entry *entry, size_t index) {
    if (value_types[entry->type].kind == OTHER)
        return false;
    uint64_t bits = item_bits(entry, index);
    if (value_types[entry->type].kind == SIGNED) {
        uint64_t sign = UINT64_C(1) << (8 * value_types[entry->type].n_bytes - 1);
        bits = (bits ^ sign) - sign;
    } else if (bits > INT64_MAX) {
        return false;
    }
    *out = entry->type == GGUF_BOOL ? bits != 0 : (int64_t)bits;
    return true;
}

bool infer_gguf_item_float(double *out, const gguf_entry *entry, size_t index) {
    if (entry->type == GGUF_STRING)
        return false;
    uint64_t bits = item_bits(entry, index);
    int64_t integer;
    if (entry->type == GGUF_F64) {
        memcpy(out, &bits, sizeof *out);
    } else if (entry->type == GGUF_F32) {
        float single;
        memcpy(&single, &bits, sizeof single);
        *out = single;
    } else {
        *out = infer_gguf_item_int(&integer, entry, index) ? (double)integer : (double)bits;
    }
    return true;
}

static infer_status fail_kind(const gguf_entry *entry, const char *expected, infer_error *error) {
    return FAIL(error, INFER_ERROR_FORMAT, "%.*s: expected %s, found %s %s", STR_ARGS(entry->key), expected,
                entry->is_array ? "an array of" : "a value of type", infer_gguf_type_name(entry->type));
}

infer_status infer_gguf_entry_int(int32_t *out, const gguf_entry *entry, int32_t min, int32_t max,
                                  infer_error *error) {
    if (!entry)
        return INFER_OK;
    if (entry->is_array || value_types[entry->type].kind == OTHER)
        return fail_kind(entry, "an integer", error);
    int64_t value = 0;
    bool fits = infer_gguf_item_int(&value, entry, 0);
    if (!fits || value < min || value > max)
        return FAIL(error, INFER_ERROR_FORMAT, "%.*s: expected %" PRId32 " to %" PRId32 ", found %s%" PRId64,
                    STR_ARGS(entry->key), min, max, fits ? "" : "over ", fits ? value : INT64_MAX);
    *out = (int32_t)value;
    return INFER_OK;
}

infer_status infer_gguf_get_int(int32_t *out, const gguf_file *file, const char *key, int32_t min,
                                int32_t max, infer_error *error) {
    return infer_gguf_entry_int(out, infer_gguf_find(file, key), min, max, error);
}

infer_status infer_gguf_get_float(float *out, const gguf_file *file, const char *key, infer_error *error) {
    const gguf_entry *entry = infer_gguf_find(file, key);
    double value;
    if (!entry)
        return INFER_OK;
    if (entry->is_array || !infer_gguf_item_float(&value, entry, 0))
        return fail_kind(entry, "a number", error);
    if (!(fabs(value) <= FLT_MAX))
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected a finite 32-bit float, found %s", key,
                    isnan(value) ? "NaN" : "a value out of range");
    *out = (float)value;
    return INFER_OK;
}

infer_status infer_gguf_get_bool(bool *out, const gguf_file *file, const char *key, infer_error *error) {
    const gguf_entry *entry = infer_gguf_find(file, key);
    if (!entry)
        return INFER_OK;
    if (entry->is_array || value_types[entry->type].kind == OTHER)
        return fail_kind(entry, "a bool", error);
    *out = item_bits(entry, 0) != 0;
    return INFER_OK;
}

infer_status infer_gguf_get_string(str *out, const gguf_file *file, const char *key, infer_error *error) {
    const gguf_entry *entry = infer_gguf_find(file, key);
    if (!entry)
        return INFER_OK;
    if (entry->is_array || entry->type != GGUF_STRING)
        return fail_kind(entry, "a string", error);
    *out = entry->strings[0];
    return INFER_OK;
}
