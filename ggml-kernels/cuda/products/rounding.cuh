/* Gathers a job's input, normalizes it and rounds it, once, for a kernel that reads it many times. */
#ifndef INFER_CUDA_PRODUCTS_ROUNDING_CUH
#define INFER_CUDA_PRODUCTS_ROUNDING_CUH

#include "cuda/products/job.cuh"

namespace infer {

enum class input_order {
    BY_TOKEN, /* [token][column] */
    BY_GROUP  /* [column / 32][token][column % 32], where a warp reads 8 tokens in one piece */
};

struct rounded_input {
    const void *values;
    const float *units; /* [token]; 1 unless the values are F16 */
};

/* `type` is F32, F16 or BF16. Rows are padded with zeros to `n_cols`, a multiple of 8, or of 32 if by group.
 */
rounded_input round_input(step &s, const product_job &job, tensor_type type, int32_t n_cols,
                          input_order order);

} // namespace infer

#endif
