/* Decoding when some sequences start with the same pages. Each row attends to its own pages as ever. The rows
 * of a pack then read the shared ones together, as the rows of a prompt would, and the two results are
 * blended. A sink counts in the first. */
#include "cuda/attention/job.cuh"

namespace infer {
namespace {

struct blend_job : attention_job {
    const float *shared_out, *shared_log_totals; /* by packed row */
};

/* The grid is [query head][packed row]. */
__global__ void blend_passes(blend_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t row = job.batch.packed_rows[blockIdx.x], head = (int32_t)blockIdx.y;
    if (list_of(job, row, head / job.group_size).n_shared == 0)
        return;
    const size_t index = (size_t)blockIdx.x * gridDim.y + head;
    const float shared_level = job.shared_log_totals[index], own_level = *log_total_of(job, row, head);
    const float lead = shared_level - own_level;
    const float shared_share = 1 / (1 + exp2f(-lead)), own_share = 1 / (1 + exp2f(lead));
    float *out = output_head(job, row, head);
    for (int32_t dim = lane_index(); dim < job.value_size; dim += WARP_LANES)
        out[dim] = out[dim] * own_share + job.shared_out[index * job.value_size + dim] * shared_share;
    __syncwarp();
    if (lane_index() == 0)
        *log_total_of(job, row, head) = fmaxf(shared_level, own_level) + log2f(1 + exp2f(-fabsf(lead)));
}

} // namespace

void attend_in_packs(step &s, const attention_job &job) {
    const int32_t n_query_heads = job.n_heads * job.group_size;
    attention_job own = job, shared = job;
    own.reads = pages_read::OWN;
    if (!own.log_totals)
        own.log_totals = s.take<float>((size_t)job.n_rows * n_query_heads);
    (has_wide_heads(job) ? attend_widely : attend_in_decoding)(s, own);

    shared.reads = pages_read::SHARED;
    shared.is_stored = true;
    shared.is_mutual = true; /* every row sees all of those pages */
    shared.scores.sinks = nullptr;
    shared.segments = job.batch.packs;
    shared.n_rows = job.batch.n_packed_rows;
    shared.batch.n_segments = job.batch.n_packs;
    shared.log_totals = s.take<float>((size_t)shared.n_rows * n_query_heads);
    shared.out = s.take<float>((size_t)shared.n_rows * n_query_heads * job.value_size);
    (has_wide_heads(job) ? attend_widely : attend_in_prefill)(s, shared);
    launch(s, blend_passes, {dim3(shared.n_rows, n_query_heads), WARP_LANES},
           blend_job{own, shared.out, shared.log_totals});
}

} // namespace infer
