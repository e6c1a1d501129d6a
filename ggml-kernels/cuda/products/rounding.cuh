/* Gathers a job's input, normalizes it and rounds it, once, for a kernel that reads it many times. */
#ifndef INFER_CUDA_PRODUCTS_ROUNDING_CUH
#define INFER_CUDA_PRODUCTS_ROUNDING_CUH

#include "cuda/products/job.cuh"

namespace infer {

enum class input_order {
    BY_TOKEN, /* [token][column] */
    BY_OCTAVE /* [column / 256][token / 8][column % 256 / 32][token % 8][column % 32], for tensor cores */
};

/* Counted in octets. */
DEVICE size_t place_by_octave(uint32_t token, uint32_t octet, uint32_t n_tokens) {
    const size_t octave = octet / 32 * divide_up(n_tokens, 8) + token / 8;
    return octave * 256 + (octet % 32 / 4 * WARP_LANES + token % 8 * 4 + octet % 4);
}

struct rounded_input {
    const void *values;
    const float *units; /* [token]; 1 unless the values are F16 */
};

/* `type` is F32, F16 or BF16. Rows are padded with zeros to `n_cols`, a multiple of 8, or of 256 if by
 * octave.
 */
rounded_input round_input(step &s, const product_job &job, tensor_type type, int32_t n_cols,
                          input_order order);

} // namespace infer

#endif
