/* cuBLAS. It takes long to load and much memory, so it is opened only for a program that has a use for it. */
#ifndef INFER_CUDA_PRODUCTS_BLAS_CUH
#define INFER_CUDA_PRODUCTS_BLAS_CUH

#include "cuda/products/job.cuh"

namespace infer {

/* Whether cuBLAS, if it can be had, is the best for a job that none of the kernels for tiles has taken. */
bool suits_blas(const gpu &device, const product_job &job);

bool wants_blas(const gpu &device, const program &p);

/* For the step's stream. NULL if cuBLAS cannot be had, which is no fault. */
blas *open_blas(step &s);
void close_blas(blas *self); /* accepts NULL */

} // namespace infer

#endif
