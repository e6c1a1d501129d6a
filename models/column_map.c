#include "models/column_map.h"

#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "models/tensors.h"

bool infer_models_name_column_map(char out[GGUF_MAX_NAME], const char *matrix_name) {
    str stem = str_from(matrix_name);
    if (!str_ends_with(stem, str_from(".weight")))
        return false;
    stem.length -= strlen(".weight");
    return snprintf(out, GGUF_MAX_NAME, "%.*s" COLUMN_MAP_SUFFIX, STR_ARGS(stem)) < GGUF_MAX_NAME;
}

static float value_at(const gguf_tensor *map, int64_t index) {
    float found;
    memcpy(&found, (const uint8_t *)map->data + (size_t)index * sizeof found, sizeof found);
    return found;
}

static infer_status check_values(const gguf_tensor *map, bool *is_taken, infer_error *error) {
    const int64_t n_cols = map->shape[0];
    for (int64_t column = 0; column < n_cols; column++) {
        const double source = value_at(map, column);
        if (!(source >= 0 && source < (double)n_cols && source == floor(source)))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s: the source of column %lld is not a whole number from 0 to %lld", map->name,
                        (long long)column, (long long)n_cols - 1);
        if (is_taken[(size_t)source])
            return FAIL(error, INFER_ERROR_FORMAT, "%s: two columns have the source %lld", map->name,
                        (long long)source);
        is_taken[(size_t)source] = true;
        if (!isnormal(value_at(map, n_cols + column)))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s: the factor of column %lld is zero, tiny or not finite", map->name,
                        (long long)column);
    }
    return INFER_OK;
}

infer_status infer_models_check_column_map(const gguf_tensor *map, int64_t n_cols,
                                           const infer_allocator *allocator, infer_error *error) {
    const int64_t shape[GGUF_MAX_DIMS] = {n_cols, COLUMN_MAP_ROWS, 1, 1};
    if (memcmp(map->shape, shape, sizeof shape) != 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %s, found %s", map->name,
                    infer_models_shape_text(shape, 2).text,
                    infer_models_shape_text(map->shape, map->n_dims).text);
    if (map->type->type != TYPE_F32)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected the type F32, found %s", map->name,
                    map->type->name);
    bool *is_taken = infer_alloc(allocator, (size_t)n_cols, sizeof *is_taken);
    if (!is_taken)
        return FAIL_MEMORY(error, "a column map");
    infer_status status = check_values(map, is_taken, error);
    infer_release(allocator, is_taken);
    return status;
}
