/* A matrix in FP8, as DeepSeek, Kimi, Mistral and Qwen publish them: F8_E4M3 values, which
 * NAME.weight_scale_inv multiplies. That has one factor, or one for each block of rows and columns. */
#ifndef INFER_TOOLS_IMPORT_FP8_H
#define INFER_TOOLS_IMPORT_FP8_H

#include "common/import/safetensors.h"
#include "common/import/scheme.h"

typedef struct fp8_matrix {
    const safetensor *values, *scales;
    const safetensor *input_scale; /* or NULL; it calibrates FP8 activations, which infer does not use */
    int64_t block_rows, block_cols;
} fp8_matrix;

static inline bool is_fp8(const safetensor *tensor) {
    return strcmp(tensor->dtype, "F8_E4M3") == 0;
}

infer_status infer_fp8_open(fp8_matrix *out, const safetensors *checkpoint, const safetensor *values,
                            const quant_scheme *scheme, infer_error *error);

/* As infer_safetensors_read, within one row. */
infer_status infer_fp8_read(float *out, const fp8_matrix *matrix, int64_t first, int64_t count,
                            infer_error *error);

#endif
