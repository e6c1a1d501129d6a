/* What the kernels for weights other than tiles share. */
#ifndef INFER_CUDA_PRODUCTS_PLAIN_CUH
#define INFER_CUDA_PRODUCTS_PLAIN_CUH

#include "cuda/products/job.cuh"

namespace infer {

constexpr int BLOCK_WARPS = 8, BLOCK_THREADS = BLOCK_WARPS * WARP_LANES;

/* For blocks that take some tokens at once. Along y are the groups, which without routing are cut to size,
 * and along z the parts of a group. */
inline dim3 grid_of(const product_job &job, int32_t n_bands, int n_at_once) {
    if (!is_routed(job))
        return dim3(n_bands, divide_up(job.n_tokens, n_at_once));
    const int32_t max_tokens = smaller(job.routes.group_tokens, job.routes.max_matrix_tokens);
    return dim3(n_bands, job.routes.max_groups, divide_up(max_tokens, n_at_once));
}

/* There may be none, or less. A routed block must have waited. */
DEVICE token_group tokens_of_block(const product_job &job, int n_at_once) {
    const int32_t index = (int32_t)blockIdx.y;
    token_group group = {0, 0, job.n_tokens};
    if (is_routed(job))
        group = index < count_groups(job.routes) ? group_at(job.routes, index) : token_group{};
    const int32_t skipped = n_at_once * (is_routed(job) ? (int32_t)blockIdx.z : index);
    return {group.matrix, group.first_token + skipped, smaller(n_at_once, group.n_tokens - skipped)};
}

/* finish_sum, and the gate if there is one: then `partner` is the second product's sum. */
DEVICE float finish_sums(const product_job &job, const product &p, int32_t matrix, int32_t row, float sum,
                         float partner) {
    const float result = finish_sum(p, matrix, row, sum);
    return job.is_gated ? result * finish_sum(job.products[1], matrix, row, partner) : result;
}

/* Whether multiply_plainly reads the weights anew for each token, in one kernel that also normalizes. */
bool suits_float_gemv(const product_job &job);

} // namespace infer

#endif
