#include "engine/options.h"

#include <string.h>

enum {
    MAX_STRUCT_BYTES = 4096 /* more is surely a size that was never set */
};

static infer_status read_size(size_t *out, const void *given, const char *name, infer_error *error) {
    memcpy(out, given, sizeof *out);
    /* The size alone is no struct, but is what sizeof gives for a pointer to one. */
    if (*out <= sizeof *out || *out % _Alignof(size_t) != 0 || *out > MAX_STRUCT_BYTES)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s.size is %zu; set it to sizeof(%s)", name, *out, name);
    return INFER_OK;
}

infer_status infer_options_read(void *out, size_t size, const void *given, const char *name,
                                infer_error *error) {
    memset(out, 0, size);
    size_t given_size = 0;
    if (given) {
        TRY(read_size(&given_size, given, name, error));
        memcpy(out, given, given_size < size ? given_size : size);
    }
    for (size_t i = size; i < given_size; i++)
        TRY(infer_options_check_reserved(name, ((const uint8_t *)given)[i], error));
    memcpy(out, &size, sizeof size);
    return INFER_OK;
}

infer_status infer_options_write(void *given, const void *ours, size_t size, const char *name,
                                 infer_error *error) {
    size_t given_size;
    TRY(read_size(&given_size, given, name, error));
    memset(given, 0, given_size);
    memcpy(given, ours, given_size < size ? given_size : size);
    memcpy(given, &given_size, sizeof given_size);
    return INFER_OK;
}

infer_status infer_options_check_range(const char *name, int64_t value, int64_t min, int64_t max,
                                       infer_error *error) {
    if (value < min || value > max)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s is %lld, but must be from %lld to %lld", name,
                    (long long)value, (long long)min, (long long)max);
    return INFER_OK;
}

infer_status infer_options_check_constant(const char *name, int32_t value, int32_t highest,
                                          infer_error *error) {
    if (value > highest)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s is %d, which libinfer %s does not know", name, value,
                    INFER_VERSION);
    return infer_options_check_range(name, value, 0, highest, error);
}

infer_status infer_options_check_reserved(const char *name, uint32_t reserved, infer_error *error) {
    if (reserved != 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s sets a field that libinfer %s does not have", name,
                    INFER_VERSION);
    return INFER_OK;
}

infer_status infer_options_check_flags(const char *name, uint32_t flags, uint32_t highest_flag,
                                       infer_error *error) {
    if (flags != 0 && flags / 2 >= highest_flag)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s has a flag that libinfer %s does not know", name,
                    INFER_VERSION);
    return INFER_OK;
}
