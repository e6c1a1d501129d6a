/* A matrix as BitNet stores it: either the floats that training rounds to -1, 0 and 1 times their mean
 * magnitude, or those levels beside a NAME.weight_scale. Levels may be packed into bytes, U8 [n_rows /
 * 4][n_cols]: each is stored plus 1, and the quarters of the rows take two bits each, from the lowest. */
#ifndef INFER_TOOLS_IMPORT_TERNARY_H
#define INFER_TOOLS_IMPORT_TERNARY_H

#include "common/import/safetensors.h"
#include "common/import/scheme.h"

typedef struct ternary_matrix {
    const safetensor *source;       /* NULL if the checkpoint has left this matrix as plain floats */
    const safetensor *stored_scale; /* or NULL */
    float scale;
    float to_level; /* from a stored float */
} ternary_matrix;

infer_status infer_ternary_open(ternary_matrix *out, const safetensors *checkpoint, const safetensor *source,
                                const quant_scheme *scheme, int64_t n_rows, int64_t n_cols,
                                infer_error *error);

/* `count` weights of a row. */
infer_status infer_ternary_read(float *out, const ternary_matrix *matrix, int64_t row, int64_t first_col,
                                int64_t count, infer_error *error);

#endif
