/* The backend table's `tally`, one KV head after another: first each query's softmax total, then each slot's
 * sum over the queries, in order.
 *
 * The workspace is  page addresses | a list's page ids | totals | out. */
#include "cuda/attention/job.cuh"
#include "cuda/backend.cuh"

namespace infer {
namespace {

struct tally_job {
    void **page_memory;
    int32_t *page_ids;
    float *totals; /* [group_size][n_rows]: the log2 of a softmax's denominator */
    float *out;    /* [group_size][max_slots] */
    const uint16_t *queries;
    row_type key_type;
    int32_t size, group_size, n_watched;
    int32_t n_rows, n_slots, max_slots;
    bool is_mutual, takes_max;

    DEVICE int32_t first_seen() const {
        return is_mutual ? n_slots - n_rows : 0;
    }
    DEVICE int32_t end_seen(int32_t row) const {
        return is_mutual ? n_slots : n_slots - n_rows + row + 1;
    }
    DEVICE float query(int32_t row, int32_t dim) const {
        const int32_t index = (n_slots - n_rows + row) % n_watched * group_size + (int32_t)blockIdx.y;
        return floats_of(queries[index * size + dim]).x;
    }
    DEVICE float key(int32_t slot, int32_t dim) const {
        return stored_value(static_cast<const uint8_t *>(page_memory[page_ids[slot / PAGE_SLOTS]]), key_type,
                            slot, dim);
    }
    DEVICE float &total(int32_t row) const {
        return totals[(int32_t)blockIdx.y * n_rows + row];
    }
};

/* The grid is [query head][row], with a lane for each slot of a page. */
__global__ void find_totals(tally_job job) {
    wait_for_previous_kernel();
    const int32_t row = (int32_t)blockIdx.x;
    float peak = -INFINITY, total = 0;
    for (int32_t first = job.first_seen(); first < job.end_seen(row); first += WARP_LANES) {
        const int32_t slot = first + lane_index();
        float score = slot < job.end_seen(row) ? 0 : -INFINITY;
        for (int32_t dim = 0; dim < job.size && slot < job.end_seen(row); dim++)
            score += job.query(row, dim) * job.key(slot, dim);
        const float new_peak = fmaxf(peak, warp_max(score));
        total = total * exp2f(peak - new_peak) + warp_sum(exp2f(score - new_peak));
        peak = new_peak;
    }
    if (lane_index() == 0)
        job.total(row) = peak + log2f(total);
}

/* The grid is [query head][page], and shared memory holds the page's keys as [size][PAGE_SLOTS]. */
__global__ void add_rows(tally_job job) {
    wait_for_previous_kernel();
    const int32_t slot = (int32_t)blockIdx.x * PAGE_SLOTS + lane_index();
    float *key = reinterpret_cast<float *>(shared_memory()) + lane_index(), result = 0;
    const bool is_seen = slot >= job.first_seen() && slot < job.n_slots;
    for (int32_t dim = 0; dim < job.size && is_seen; dim++)
        key[dim * PAGE_SLOTS] = job.key(slot, dim);
    for (int32_t row = 0; row < job.n_rows && is_seen; row++) {
        float score = 0;
        for (int32_t dim = 0; dim < job.size; dim++)
            score += job.query(row, dim) * key[dim * PAGE_SLOTS];
        const float weight = slot < job.end_seen(row) ? exp2f(score - job.total(row)) : 0;
        result = job.takes_max ? fmaxf(result, weight) : result + weight;
    }
    if (slot < job.max_slots)
        job.out[(size_t)blockIdx.y * job.max_slots + slot] = result;
}

tally_job describe(step &s, const attention_tally &tally) {
    const cache_spec &cache = *tally.cache;
    tally_job job = {s.take<void *>(tally.n_pages), s.take<int32_t>(divide_up(tally.max_slots, PAGE_SLOTS)),
                     s.take<float>((size_t)cache.group_size * tally.n_rows),
                     s.take<float>((size_t)cache.group_size * tally.max_slots)};
    job.key_type = cache.key_type;
    job.size = stored_size(cache.key_type, cache.key_size);
    job.group_size = cache.group_size;
    job.n_watched = cache.n_watched;
    job.n_rows = tally.n_rows;
    job.max_slots = tally.max_slots;
    job.is_mutual = tally.is_mutual;
    job.takes_max = tally.takes_max;
    return job;
}

void copy(step &s, void *to, const void *from, size_t n_bytes) {
    if (!s.fault)
        s.check(cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDefault, s.stream));
}

void tally_head(step &s, tally_job job, const page_list &list, float *out) {
    job.queries = list.queries;
    job.n_slots = list.end_slot;
    copy(s, job.page_ids, list.pages, divide_up(list.end_slot, PAGE_SLOTS) * sizeof(int32_t));
    s.follows_kernel = false;
    launch(s, find_totals, {dim3(job.n_rows, job.group_size), WARP_LANES}, job);
    launch(s, add_rows,
           {dim3(divide_up(job.max_slots, PAGE_SLOTS), job.group_size), WARP_LANES,
            job.size * PAGE_SLOTS * (int32_t)sizeof(float)},
           job);
    copy(s, out, job.out, (size_t)job.group_size * job.max_slots * sizeof *out);
}

} // namespace

size_t tally_bytes(const attention_tally *tally) {
    step s = {};
    s.is_measuring = true;
    describe(s, *tally);
    return s.scratch_used;
}

device_fault run_tally(const backend *self, const attention_tally *tally) {
    const device_scope scope(self);
    if (scope.fault)
        return scope.fault;
    step s = {&cuda_of(self).device};
    s.stream = cuda_of(self).copies;
    s.scratch = static_cast<uint8_t *>(tally->workspace);
    s.scratch_bytes = tally_bytes(tally);
    const tally_job job = describe(s, *tally);
    copy(s, job.page_memory, tally->page_memory, tally->n_pages * sizeof(void *));
    for (int32_t head = 0; head < tally->cache->n_heads; head++)
        tally_head(s, job, tally->lists[head], tally->out + (size_t)head * job.group_size * job.max_slots);
    s.check(cudaStreamSynchronize(s.stream));
    return s.fault;
}

} // namespace infer
