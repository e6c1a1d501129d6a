/* Compact blocks and short floats on tensor cores. */
#ifndef INFER_CUDA_PRODUCTS_FRAGMENTS_CUH
#define INFER_CUDA_PRODUCTS_FRAGMENTS_CUH

#include "cuda/products/plain.cuh"
#include "cuda/products/stored.cuh"

namespace infer {

/* Whether the device can take the job this way, and that beats multiply_plainly. */
bool suits_fragments(const gpu &device, const product_job &job);

void multiply_by_fragments(step &s, const product_job &job);

} // namespace infer

#endif
