/* A matrix as GPTQ and AWQ store it. A row is an output and a column an input, as in GGUF, and
 *
 *     w[row][col] = scales[group][row] * (code[row][col] - zero[group][row])
 *
 * where the group is g_idx[col], or col / group_size without that tensor. Codes and zero points are packed
 * into 32-bit words, lowest bits first. With 4 bits:
 *
 *              qweight                 qzeros                    order of a word's 8 values
 *     GPTQ     [n_cols / 8][n_rows]    [n_groups][n_rows / 8]    0 1 2 3 4 5 6 7
 *     AWQ      [n_cols][n_rows / 8]    [n_groups][n_rows / 8]    0 2 4 6 1 3 5 7 */
#ifndef INFER_TOOLS_IMPORT_PACKED_H
#define INFER_TOOLS_IMPORT_PACKED_H

#include "common/import/safetensors.h"
#include "common/import/scheme.h"

#define PACKED_SUFFIX ".qweight"

enum {
    PACKED_BLOCK_SIZE = 32 /* of the types that can take the codes */
};

/* What a pass over a matrix's groups found. Those of several matrices combine with |. */
typedef enum packed_trait {
    PACKED_8_BITS = 1 << 0,
    PACKED_ASYMMETRIC = 1 << 1,    /* some zero point is not the middle code */
    PACKED_SPLITS_BLOCKS = 1 << 2, /* some block would need more than one scale */
    PACKED_FINE_SCALES = 1 << 3,   /* some scale is not exact in F16 */
    PACKED_WRAPPED_ZEROS = 1 << 4  /* some zero point is the 0 that version 1 of GPTQ cannot store */
} packed_trait;

typedef struct packed_matrix {
    const safetensor *codes, *zeros, *scales;
    const safetensor *groups;    /* may be NULL */
    const safetensor *zero_bias; /* or NULL; AutoGPTQ gives one to modules that have no bias */
    packing packing;
    int32_t bits;
    int64_t n_rows, n_cols, n_groups, group_size;
    uint32_t traits;
} packed_matrix;

/* Finds the tensors that go with `codes`, a NAME.qweight, and checks their shapes, groups and scales. */
infer_status infer_packed_open(packed_matrix *out, const safetensors *checkpoint, const safetensor *codes,
                               const quant_scheme *scheme, int64_t n_rows, int64_t n_cols,
                               infer_error *error);

/* The smallest type whose blocks take the codes of a matrix with these traits, or NULL. */
const type_info *infer_packed_type(uint32_t traits);
bool infer_packed_fits(uint32_t traits, const type_info *type);

/* `count` weights of a row. */
void infer_packed_read(float *out, const packed_matrix *matrix, int64_t row, int64_t first_col,
                       int64_t count);

/* One block of a type that fits, from a multiple of PACKED_BLOCK_SIZE on. */
void infer_packed_read_block(block_codes *out, const type_info *type, const packed_matrix *matrix,
                             int64_t row, int64_t first_col);

#endif
