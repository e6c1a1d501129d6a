#include "common/import/ternary.h"

#include <math.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    LEVELS_PER_BYTE = 4
};

static infer_status find_mean_magnitude(float *out, const safetensor *source, infer_error *error) {
    float piece[4096];
    double sum = 0;
    for (int64_t first = 0, count; first < source->n_values; first += count) {
        count = source->n_values - first < (int64_t)COUNT(piece) ? source->n_values - first
                                                                 : (int64_t)COUNT(piece);
        TRY(infer_safetensors_read(piece, source, first, count, error));
        for (int64_t i = 0; i < count; i++)
            sum += fabsf(piece[i]);
    }
    *out = fmaxf((float)(sum / (double)source->n_values), 1e-5f); /* the floor is training's */
    return INFER_OK;
}

static infer_status read_scale(ternary_matrix *out, const quant_scheme *scheme, infer_error *error) {
    float stored = NAN;
    if (out->stored_scale->n_values == 1)
        TRY(infer_safetensors_read(&stored, out->stored_scale, 0, 1, error));
    out->scale = scheme->packing == PACKING_TERNARY_DIVIDED ? 1 / stored : stored;
    out->to_level = 1;
    if (!isfinite(out->scale))
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected one finite scale", out->stored_scale->name);
    return INFER_OK;
}

infer_status infer_ternary_open(ternary_matrix *out, const safetensors *checkpoint, const safetensor *source,
                                const quant_scheme *scheme, int64_t n_rows, int64_t n_cols,
                                infer_error *error) {
    const bool is_latent = scheme->packing == PACKING_TERNARY_LATENT;
    *out = (ternary_matrix){
        source, is_latent ? NULL : infer_safetensors_find_part(checkpoint, str_from(source->name), "_scale")};
    if (!is_latent && !out->stored_scale) {
        out->source = NULL;
        return source->type
                   ? INFER_OK
                   : FAIL(error, INFER_ERROR_FORMAT, "%s_scale: this tensor is missing", source->name);
    }

    const bool is_packed = !is_latent && safetensor_holds_bytes(source);
    if (!source->type && !is_packed)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: unsupported dtype %s for a ternary matrix",
                    source->name, source->dtype);
    if (source->n_dims != 2 || source->shape[1] != n_cols ||
        source->shape[0] * (is_packed ? LEVELS_PER_BYTE : 1) != n_rows)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %lld rows of %lld weights by config.json",
                    source->name, (long long)n_rows, (long long)n_cols);
    if (!is_latent)
        return read_scale(out, scheme, error);
    TRY(find_mean_magnitude(&out->scale, source, error));
    infer_safetensors_discard(checkpoint, source);
    out->to_level = 1 / out->scale;
    return INFER_OK;
}

infer_status infer_ternary_read(float *out, const ternary_matrix *matrix, int64_t row, int64_t first_col,
                                int64_t count, infer_error *error) {
    const safetensor *source = matrix->source;
    const int64_t n_stored_rows = source->shape[0],
                  first = row % n_stored_rows * source->shape[1] + first_col;
    if (source->type) {
        TRY(infer_safetensors_read(out, source, first, count, error));
        for (int64_t i = 0; i < count; i++) {
            const float level = rintf(out[i] * matrix->to_level);
            out[i] = (level > 1    ? 1
                      : level < -1 ? -1
                                   : level) *
                     matrix->scale; /* a NaN stays, and is reported */
        }
        return INFER_OK;
    }
    const uint8_t *bytes = (const uint8_t *)source->data + first;
    const int shift = 2 * (int)(row / n_stored_rows);
    for (int64_t i = 0; i < count; i++)
        out[i] = (float)((bytes[i] >> shift & 3) - 1) * matrix->scale;
    return INFER_OK;
}
