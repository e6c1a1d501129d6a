/* Compact blocks, sparse types and short floats on tensor cores. */
#ifndef INFER_CUDA_PRODUCTS_FRAGMENTS_CUH
#define INFER_CUDA_PRODUCTS_FRAGMENTS_CUH

#include "cuda/products/plain.cuh"
#include "cuda/products/stored.cuh"

namespace infer {

/* Whether the device can take the job this way, and that beats multiply_plainly. */
bool suits_fragments(const gpu &device, const product_job &job);

void multiply_by_fragments(step &s, const product_job &job);

/* For a job that suits them, and whose weights are neither F16 nor BF16: decodes some of its panels into
 * [row][octet] of F16, in the rows' units. A sparse type whose twin is BF16 becomes that. */
void expand_fragments(step &s, const product_job &job, const uint8_t *panels, int32_t n_panels,
                      uint4 *halves);

} // namespace infer

#endif
