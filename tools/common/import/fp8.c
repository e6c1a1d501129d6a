#include "common/import/fp8.h"

#include "base/error.h"

static int64_t count_blocks(int64_t length, int64_t block_length) {
    return (length + block_length - 1) / block_length;
}

infer_status infer_fp8_open(fp8_matrix *out, const safetensors *checkpoint, const safetensor *values,
                            const quant_scheme *scheme, infer_error *error) {
    if (values->n_dims != 2 || values->n_values == 0 || values->n_bytes != (uint64_t)values->n_values)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: only single matrices are read as FP8", values->name);
    const char *dot = strrchr(values->name, '.');
    const str module = {values->name, dot ? (size_t)(dot - values->name) : 0};
    const safetensor *scales = infer_safetensors_find_part(checkpoint, module, ".weight_scale_inv");
    if (!scales)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: is FP8, but its weight_scale_inv is missing",
                    values->name);
    *out = (fp8_matrix){values, scales, infer_safetensors_find_part(checkpoint, module, ".activation_scale"),
                        values->shape[0], values->shape[1]};
    if (scales->n_values == 1)
        return INFER_OK;

    out->block_rows = scheme->block_rows;
    out->block_cols = scheme->group_size;
    if (out->block_rows < 1 || out->block_cols < 1 || scales->n_dims != 2 ||
        scales->shape[0] != count_blocks(values->shape[0], out->block_rows) ||
        scales->shape[1] != count_blocks(values->shape[1], out->block_cols))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "%s: expected one scale, or one for each block of weight_block_size", scales->name);
    return INFER_OK;
}

infer_status infer_fp8_read(float *out, const fp8_matrix *matrix, int64_t first, int64_t count,
                            infer_error *error) {
    const int64_t n_cols = matrix->values->shape[1], first_col = first % n_cols;
    const int64_t first_scale =
        first / n_cols / matrix->block_rows * count_blocks(n_cols, matrix->block_cols);
    infer_decode_row(out, infer_type_info(TYPE_F8_E4M3), (const uint8_t *)matrix->values->data + first,
                     (size_t)count);
    for (int64_t i = 0; i < count;) {
        const int64_t block = (first_col + i) / matrix->block_cols,
                      end = (block + 1) * matrix->block_cols - first_col;
        float scale;
        TRY(infer_safetensors_read(&scale, matrix->scales, first_scale + block, 1, error));
        for (; i < end && i < count; i++)
            out[i] *= scale;
    }
    return INFER_OK;
}
