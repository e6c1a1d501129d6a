/* Ops on which an adapter of the step acts, so that step::rank is not 0. */
#ifndef INFER_CUDA_OPS_ADAPTERS_CUH
#define INFER_CUDA_OPS_ADAPTERS_CUH

#include "cuda/products/job.cuh"

namespace infer {

/* `job` is the whole op's, as run_products would take it. */
void run_adapted_linear(step &s, product_job job, const op &node);

/* Adds to the rows that an OP_EMBED has looked up. */
void adapt_embedding(step &s, const op &node);

} // namespace infer

#endif
