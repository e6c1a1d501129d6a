/* The neuron_mask of an OP_LINEAR, in a step that marks some of its rows. */
#ifndef INFER_CUDA_PRODUCTS_NEURONS_CUH
#define INFER_CUDA_PRODUCTS_NEURONS_CUH

#include "cuda/products/job.cuh"

namespace infer {

/* Zeroes the quiet neurons in the op's output, which holds its first product. */
void silence_neurons(step &s, const op &node);

/* Whether the op's products form one job that multiply_loud_rows can take. */
bool suits_loud_rows(const step &s, const op &node);

/* Gate, mask and up in one kernel, for a job that names its op. */
void multiply_loud_rows(step &s, const product_job &job);

} // namespace infer

#endif
