/* Chooses the pages that sparse attention reads, as backend.h describes it. One kernel estimates scores, with
 * a warp for each page, and the next picks, with a block for each list. Until pages are chosen, the array of
 * their ids holds their merits. */
#include "cuda/attention/job.cuh"

namespace infer {
namespace {

constexpr int N_WARPS = 8, N_THREADS = N_WARPS * WARP_LANES;
constexpr int BLOCKS_PER_LIST = 32, QUERIES_AT_ONCE = 4;

/* Shared memory is a cosine for each query. */
struct chooser {
    const cache_job &job;
    const device_list &list;
    head_cache cache;
    int32_t n_pages;
    const float *queries; /* [group_size][key_size], or NULL if there is nothing to choose */

    DEVICE float *cosines() const {
        return reinterpret_cast<float *>(shared_memory());
    }
    DEVICE float *choosing_queries() const {
        return reinterpret_cast<float *>(list.choice + 1);
    }
    DEVICE uint32_t *merits() const {
        return reinterpret_cast<uint32_t *>(chosen_pages(job, list));
    }
    DEVICE float *estimates(int32_t g) const {
        return reinterpret_cast<float *>(merits()) + (1 + g) * job.max_pages;
    }

    /* For the whole block. */
    DEVICE bool must_choose() const {
        const bool has_choice =
            job.keeps_choices && list.choice->n_chosen > 0 && list.choice->n_pages == n_pages;
        for (int32_t g = warp_index(); g < job.group_size; g += N_WARPS) {
            const float *now = queries + g * job.key_size;
            float product = 0, now_squares = 0, then_squares = 0;
            for (int32_t dim = lane_index(); dim < job.key_size && has_choice; dim += WARP_LANES) {
                const float then = choosing_queries()[g * job.key_size + dim];
                product += now[dim] * then;
                now_squares += now[dim] * now[dim];
                then_squares += then * then;
            }
            product = warp_sum(product);
            now_squares = warp_sum(now_squares);
            then_squares = warp_sum(then_squares);
            if (lane_index() == 0)
                cosines()[g] = product * rsqrtf(now_squares * then_squares);
        }
        __syncthreads();
        float sum = 0;
        for (int32_t g = 0; g < job.group_size; g++)
            sum += cosines()[g];
        return !has_choice || !(sum >= MIN_CHOICE_COSINE * (float)job.group_size);
    }

    /* All that follows is one warp's work. A lane has a slot. */
    DEVICE void estimate(int32_t page, int32_t first_query) const {
        const uint8_t *lows = cache.page_of(job, page * PAGE_SLOTS) + job.page.sketch_offset();
        const uint8_t *steps = lows + 2 * job.page.sketch_size;
        const uint32_t *words =
            reinterpret_cast<const uint32_t *>(steps + 2 * job.page.sketch_size) + lane_index();
        float scores[QUERIES_AT_ONCE] = {};
#pragma unroll 4
        for (int32_t dim = 0; dim < job.key_size; dim++) {
            const uint32_t code = words[dim / 16 * PAGE_SLOTS] >> (dim % 4 * 8 + dim % 16 / 4 * 2) & 3;
            const float key = half_at(lows + 2 * dim) + half_at(steps + 2 * dim) * (float)code;
#pragma unroll
            for (int q = 0; q < QUERIES_AT_ONCE; q++)
                scores[q] += key * queries[smaller(first_query + q, job.group_size - 1) * job.key_size + dim];
        }
#pragma unroll
        for (int q = 0; q < QUERIES_AT_ONCE; q++) {
            const float highest = warp_max(scores[q]);
            if (lane_index() == 0 && first_query + q < job.group_size)
                estimates(first_query + q)[page] = highest;
        }
    }

    /* A page's merit is how close it comes to the best page of any query, as bits that order like it. */
    DEVICE void add_merits(int32_t g) const {
        float best = -INFINITY;
        for (int32_t page = lane_index(); page < n_pages - 1; page += WARP_LANES)
            best = fmaxf(best, estimates(g)[page]);
        best = warp_max(best);
        for (int32_t page = lane_index(); page < n_pages; page += WARP_LANES) {
            const uint32_t merit = page == 0 || page >= n_pages - N_NEWEST_PAGES
                                       ? UINT32_MAX
                                       : INT32_MAX - (__float_as_uint(best - estimates(g)[page]) & INT32_MAX);
            merits()[page] = g == 0 ? merit : larger(merit, merits()[page]);
        }
    }

    DEVICE int32_t count_reaching(uint32_t threshold) const {
        int32_t n = 0;
        for (int32_t page = lane_index(); page < n_pages; page += WARP_LANES)
            n += merits()[page] >= threshold;
        return warp_sum(n);
    }

    /* Among equals, the newer pages win. */
    DEVICE void list_best_pages() const {
        uint32_t threshold = 0;
        for (uint32_t bit = 1u << 31; bit > 0; bit /= 2)
            threshold |= count_reaching(threshold | bit) >= list.n_chosen ? bit : 0;
        const uint32_t earlier_lanes = (1u << lane_index()) - 1;
        int32_t n_spare = count_reaching(threshold) - list.n_chosen, n_listed = 0;
        for (int32_t first = 0; first < n_pages; first += WARP_LANES) {
            const int32_t page = first + lane_index();
            const uint32_t merit = page < n_pages ? merits()[page] : 0;
            const bool is_tied = page < n_pages && merit == threshold;
            const uint32_t tied = __ballot_sync(ALL_LANES, is_tied);
            const bool is_chosen = merit > threshold || (is_tied && __popc(tied & earlier_lanes) >= n_spare);
            const uint32_t chosen = __ballot_sync(ALL_LANES, is_chosen);
            __syncwarp();
            if (is_chosen)
                chosen_pages(job, list)[n_listed + __popc(chosen & earlier_lanes)] = cache.page_ids[page];
            n_listed += __popc(chosen);
            n_spare -= __popc(tied);
        }
    }
};

/* Both grids end in [KV head][segment]. */
DEVICE chooser chooser_of_block(const cache_job &job) {
    const int32_t segment = (int32_t)blockIdx.x, head = (int32_t)blockIdx.y;
    const device_list &list = list_of(job, segment, head);
    const device_segment rows = job.segments[segment];
    const size_t first_query = ((size_t)rows.first_row * job.n_heads + head) * job.group_size;
    return {job, list, whole_cache_of(job, segment, head), list.end_slot / PAGE_SLOTS + 1,
            list.choice && rows.n_rows > 0 ? job.unturned_queries + first_query * job.key_size : nullptr};
}

__global__ void __launch_bounds__(N_THREADS) estimate_pages(cache_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const chooser c = chooser_of_block(job);
    if (!c.queries || !c.must_choose())
        return;
    for (int32_t page = (int32_t)blockIdx.z * N_WARPS + warp_index(); page < c.n_pages - 1;
         page += (int32_t)gridDim.z * N_WARPS)
        for (int32_t g = 0; g < job.group_size; g += QUERIES_AT_ONCE)
            c.estimate(page, g);
}

__global__ void __launch_bounds__(N_THREADS) pick_pages(cache_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const chooser c = chooser_of_block(job);
    if (!c.queries)
        return;
    if (!c.must_choose()) {
        if (threadIdx.x == 0) /* the newest page may have been copied since */
            chosen_pages(job, c.list)[c.list.n_chosen - 1] = c.cache.page_ids[c.n_pages - 1];
        return;
    }
    for (int32_t i = (int32_t)threadIdx.x; i < job.group_size * job.key_size; i += N_THREADS)
        c.choosing_queries()[i] = c.queries[i];
    if (warp_index() > 0)
        return;
    for (int32_t g = 0; g < job.group_size; g++)
        c.add_merits(g);
    c.list_best_pages();
    if (lane_index() == 0)
        *c.list.choice = {c.list.n_chosen, c.n_pages};
}

} // namespace

void choose_pages(step &s, const cache_job &job) {
    const int32_t shared_bytes = job.group_size * (int32_t)sizeof(float);
    const int32_t n_blocks = smaller(BLOCKS_PER_LIST, divide_up(job.max_pages, N_WARPS));
    launch(s, estimate_pages, {dim3(s.batch.n_segments, job.n_heads, n_blocks), N_THREADS, shared_bytes},
           job);
    launch(s, pick_pages, {dim3(s.batch.n_segments, job.n_heads), N_THREADS, shared_bytes}, job);
}

} // namespace infer
