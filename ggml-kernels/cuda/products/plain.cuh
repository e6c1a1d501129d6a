/* What the kernels share in which a block's warps divide a few rows, and the columns of each, among them. */
#ifndef INFER_CUDA_PRODUCTS_PLAIN_CUH
#define INFER_CUDA_PRODUCTS_PLAIN_CUH

#include "cuda/products/job.cuh"

namespace infer {

constexpr int BLOCK_WARPS = 8, BLOCK_THREADS = BLOCK_WARPS * WARP_LANES;

ANYWHERE bool is_routed(const product_job &job) {
    return job.routes.max_groups > 0;
}

/* Each group has its own blocks, along y. Without routing, groups are cut to size. */
inline int32_t count_groups(const product_job &job, int n_at_once) {
    return is_routed(job) && n_at_once > 1 ? job.routes.max_groups : divide_up(job.n_tokens, n_at_once);
}

/* It may be empty. */
DEVICE token_group group_of_block(const product_job &job, int n_at_once) {
    const int32_t index = (int32_t)blockIdx.y, first_token = index * n_at_once;
    if (!is_routed(job))
        return {0, first_token, smaller(n_at_once, job.n_tokens - first_token)};
    wait_for_previous_kernel();
    if (n_at_once == 1)
        return {job.routes.matrices[index], index, 1};
    return index < *job.routes.n_groups ? job.routes.groups[index] : token_group{};
}

/* How many warps should share a sum of `n_steps`, a power of 2: enough to keep the device busy, if there are
 * `n_sums` of them. */
inline int32_t count_splits(const gpu &device, int64_t n_sums, int32_t n_steps, int32_t max_splits) {
    constexpr int BUSY_WARPS = 24; /* on each multiprocessor */
    int32_t n_splits = 1;
    while (2 * n_splits <= smaller(max_splits, n_steps) &&
           n_sums * n_splits < BUSY_WARPS * device.n_multiprocessors)
        n_splits *= 2;
    return n_splits;
}

/* finish_sum, and the gate if there is one: then `partner` is the second product's sum. */
DEVICE float finish_sums(const product_job &job, const product &p, int32_t matrix, int32_t row, float sum,
                         float partner) {
    const float result = finish_sum(p, matrix, row, sum);
    return job.is_gated ? result * finish_sum(job.products[1], matrix, row, partner) : result;
}

/* Whether multiply_plainly reads the weights anew for each token, in one kernel that also normalizes. */
bool takes_tokens_singly(const product_job &job);

} // namespace infer

#endif
