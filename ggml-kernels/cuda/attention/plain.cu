/* Attention for heads of any size, with a warp for each. Only the cache rounds. */
#include "cuda/attention/job.cuh"

namespace infer {
namespace {

/* The cache's pair at an even dimension. */
DEVICE half_pair &pair_at(uint8_t *strips, int32_t slot, int32_t dim) {
    return reinterpret_cast<half_pair *>(strips + strip_offset(dim / STRIP_DIMS, slot))[dim % STRIP_DIMS / 2];
}

DEVICE void store_head(uint8_t *strips, int32_t slot, const raw_head &head) {
    for (int32_t dim = 2 * lane_index(); dim < round_up(head.size, STRIP_DIMS); dim += 2 * WARP_LANES)
        pair_at(strips, slot, dim) = saturated_pair(head.prepared(dim), head.prepared(dim + 1));
}

/* The grid is [KV head][row]. */
__global__ void store_plainly(attention_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t row = (int32_t)blockIdx.x, head = (int32_t)blockIdx.y;
    const head_cache cache = cache_of(job, job.batch.row_segments[row], head);
    const int32_t slot = cache.slot_of(row);
    uint8_t *page = cache.page_of(job, slot);
    store_head(page, slot, measured<WARP_LANES>(key_head(job, row, head)));
    store_head(page + job.page.values_offset, slot, value_head(job, row, head));
    if (lane_index() == 0)
        stored_position(job, page, slot) = job.batch.positions[row];
}

/* The grid is [query head][row]. A lane has one slot of a page for the scores, and then its own dimensions
 * of the values. */
__global__ void attend_one_query(attention_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t row = (int32_t)blockIdx.x, head = (int32_t)blockIdx.y, lane = lane_index();
    float *weights = reinterpret_cast<float *>(shared_memory());
    float *query = weights + PAGE_SLOTS, *blend = query + job.key_size;

    const raw_head raw = measured<WARP_LANES>(query_head(job, row, head));
    for (int32_t dim = lane; dim < job.key_size; dim += WARP_LANES)
        query[dim] = raw.prepared(dim);
    for (int32_t dim = lane; dim < job.value_size; dim += WARP_LANES)
        blend[dim] = 0;

    const int32_t segment = job.batch.row_segments[step_row_of(job, row)];
    const head_cache cache = cache_of(job, segment, head / job.group_size);
    const slot_range visible = slots_seen_by(job, cache, row);
    float peak = -INFINITY, total = 0;
    for (int32_t first = visible.first, n; first < visible.end; first += n) {
        n = smaller(visible.end - first, PAGE_SLOTS - first % PAGE_SLOTS);
        uint8_t *page = cache.page_of(job, first);
        __syncwarp();
        float product = 0;
        for (int32_t dim = 0; dim < job.key_size && lane < n; dim++)
            product += query[dim] * stored_value(page, job.page.key_type, first + lane, dim);
        if (job.scores.cap > 0)
            product = job.scores.capped(product);
        const float score = lane < n ? product * job.scores.scale : -INFINITY;

        const float new_peak = fmaxf(peak, warp_max(score)), fading = exp2f(peak - new_peak);
        peak = new_peak;
        weights[lane] = exp2f(score - peak);
        total = total * fading + warp_sum(weights[lane]);
        __syncwarp();
        for (int32_t dim = lane; dim < job.value_size; dim += WARP_LANES) {
            float sum = blend[dim] * fading;
            for (int32_t i = 0; i < n; i++)
                sum += weights[i] *
                       stored_value(page + job.page.values_offset, job.page.value_type, first + i, dim);
            blend[dim] = sum;
        }
    }
    total += exp2f(job.scores.sink(head) - peak);
    for (int32_t dim = lane; dim < job.value_size; dim += WARP_LANES)
        output_head(job, row, head)[dim] = blend[dim] / total;
    if (job.log_totals && lane == 0)
        *log_total_of(job, row, head) = peak + log2f(total);
}

} // namespace

void attend_plainly(step &s, const attention_job &job) {
    const int32_t shared_bytes = (PAGE_SLOTS + job.key_size + job.value_size) * (int32_t)sizeof(float);
    if (!job.is_stored)
        launch(s, store_plainly, {dim3(job.n_rows, job.n_heads), WARP_LANES}, job);
    launch(s, attend_one_query, {dim3(job.n_rows, job.n_heads * job.group_size), WARP_LANES, shared_bytes},
           job);
}

} // namespace infer
