/* Flash attention when every segment has one row: norm, RoPE, store, attend and merge in one kernel.
 *
 * The warps of a block share its queries and take its pages by turns, newest first, each through a buffer of
 * its own. Earlier steps wrote all but one slot of those pages, so the first round of them is in shared
 * memory before the previous kernel has ended, and the new key and value are put in beside them.
 * If IS_STORED, an earlier kernel of this step has stored them, and all reading waits for it. */
#include "cuda/attention/flash.cuh"
#include "cuda/attention/heads.cuh"

namespace infer {
namespace {

constexpr int PREFETCHED_ROUNDS = 2;

/* With half of the registers, and PORTABLE_SHARED_BYTES, a block fits beside one of a neighbouring product.
 */
constexpr int max_warps(int size) {
    return size <= 128 ? 8 : 4;
}

/* With a single row, this takes no division. */
DEVICE int32_t query_head_in_row(const flash_job &job, const work_item &work, int query) {
    return work.head * job.group_size + work.first_query + query;
}

/* Puts the tile's queries into shared memory. With `newest_page`, the row's key and value go into the first
 * warp's copy of it, and a group's first tile also stores them. */
template <int SIZE>
DEVICE void take_in_row(const flash_job &job, const work_item &work, uint8_t *queries, uint8_t *newest_page) {
    constexpr int TEAM_LANES = team_lanes(SIZE);
    const int32_t row = work.first_row, slot = work.cache.list.end_slot;
    const int32_t key = work.n_queries, value = key + 1, n_heads = newest_page ? value + 1 : key;
    const int strip = lane_index() % TEAM_LANES;
#pragma unroll 1
    for (int first = warp_index() * WARP_LANES / TEAM_LANES; first < n_heads;
         first += (int)blockDim.x / TEAM_LANES) {
        const int i = first + lane_index() / TEAM_LANES;
        const raw_head head = i < key        ? query_head(job, row, query_head_in_row(job, work, i))
                              : i >= n_heads ? raw_head{}
                              : i == key     ? key_head(job, row, work.head)
                                             : value_head(job, row, work.head);
        uint8_t *copy = i < key ? queries + i * query_bytes(SIZE) + strip * COPY_BYTES
                                : shared_memory() + (i - key) * keys_bytes(SIZE) + strip_offset(strip, slot);
        uint4 *place = i >= key && i < n_heads && work.first_query == 0
                           ? place_in_page(job, newest_page, slot, i == value, strip)
                           : nullptr;
        const uint4 halves = prepare_strip<TEAM_LANES>(job, head);
        if (i < n_heads && strip < SIZE / STRIP_DIMS)
            *reinterpret_cast<uint4 *>(copy) = halves;
        if (place)
            *place = halves;
    }
}

template <int SIZE>
DEVICE void merge_warps_and_parts(const flash_job &job, const work_item &work, record_sets of_warps) {
    const auto output_of = [&](int query) {
        return to_output(job, work.first_row, query_head_in_row(job, work, query));
    };
    const bool is_split = work.n_parts > 1;
    merge_records<SIZE, 1, max_warps(SIZE)>(of_warps, work.n_queries, [&](int query) {
        return is_split ? to_record(work.records_of(job, work.part, SIZE), query, SIZE) : output_of(query);
    });
    if (is_split && is_last_to_finish(job, work))
        merge_records<SIZE, 1, 8>(records_of_parts(job, work, SIZE), work.n_queries, output_of);
}

/* Shared memory is a page for each warp, and then the queries. */
template <int SIZE, bool IS_STORED>
__global__ void __launch_bounds__(max_warps(SIZE) * WARP_LANES, 2) decode(flash_job job) {
    let_next_kernel_start();
    if (IS_STORED)
        wait_for_previous_kernel();
    const work_item &work = work_of_block(job);
    if (work.n_queries == 0)
        return;

    const int n_warps = (int)blockDim.x / WARP_LANES;
    uint8_t *buffer = shared_memory() + warp_index() * shared_page_bytes(SIZE);
    uint8_t *queries = shared_memory() + n_warps * shared_page_bytes(SIZE);
    const int32_t row = work.first_row, new_slot = work.cache.list.end_slot;
    const int32_t position = job.batch.positions[row];
    uint8_t *newest_page =
        !IS_STORED && work.part == work.n_parts - 1 ? work.cache.page_of(job, new_slot) : nullptr;
    const slot_range visible = {first_visible_slot(job, work.cache, row), new_slot + 1};
    const slot_range part = pages_of_part(work, visible);
    const int32_t n_pages = (part.end - part.first) / PAGE_SLOTS;
    page_walk walk = {part.end - (warp_index() + 1) * PAGE_SLOTS, -n_warps * PAGE_SLOTS,
                      divide_up(n_pages - warp_index(), n_warps)};

    if (walk.n_pages > 0) {
        const uint8_t *page = walk.page(job, work.cache, 0);
        const int32_t n_old = new_slot + IS_STORED - walk.first_slot;
        fetch_keys<SIZE, 1, IS_STORED>(buffer, job, page, n_old, 0);
        fetch_values<SIZE, 1, IS_STORED>(buffer, job, page, n_old, 0);
    }
    commit_copies();
    for (int round = 1; round < smaller(walk.n_pages, 1 + PREFETCHED_ROUNDS); round++)
        prefetch_bytes(walk.peek(round), job.page.positions_offset);
    wait_for_copies<0>();
    __syncthreads();

    take_in_row<SIZE>(job, work, queries, newest_page);
    wait_for_previous_kernel(); /* warps that had a head have waited already */
    if (newest_page && work.first_query == 0 && threadIdx.x == blockDim.x - 1)
        stored_position(job, newest_page, new_slot) = position;
    __syncthreads();

    /* The next keys arrive while the values are used, and the next values while those keys are. */
    const uint8_t *query =
        queries + smaller(lane_index() % MMA_QUERIES, work.n_queries - 1) * query_bytes(SIZE);
    online_attention<SIZE, 1, 1> attention;
    attention.begin();
#pragma unroll 1
    for (int32_t round = 0; round < walk.n_pages; round++) {
        const uint8_t *next = round + 1 < walk.n_pages ? walk.page(job, work.cache, round + 1) : nullptr;
        if (IS_STORED && round + 2 < walk.n_pages && (round + 2) % WARP_LANES != 0)
            prefetch_bytes(walk.peek(round + 2), job.page.positions_offset);
        wait_for_copies<1>();
        __syncwarp();
        attention.compute_scores(query, buffer);
        __syncwarp();
        if (next)
            fetch_keys<SIZE, 1, IS_STORED>(buffer, job, next, PAGE_SLOTS, 0);
        commit_copies();

        attention.cap(job.scores);
        attention.mask(0, visible, walk.first_slot + round * walk.stride);
        attention.mask(1, visible, walk.first_slot + round * walk.stride);
        attention.weigh(job.scores.scale);

        wait_for_copies<1>();
        __syncwarp();
        attention.add_values(buffer + keys_bytes(SIZE));
        __syncwarp();
        if (next)
            fetch_values<SIZE, 1, IS_STORED>(buffer, job, next, PAGE_SLOTS, 0);
        commit_copies();
    }

    attention.finish();
#pragma unroll
    for (int q = 0; q < attention.N_QUERIES; q++)
        if (attention.query_of(q) < work.n_queries)
            attention.write(q, to_record(reinterpret_cast<float *>(buffer), attention.query_of(q), SIZE));
    __syncthreads();

    const record_sets of_warps = {reinterpret_cast<float *>(shared_memory()), n_warps,
                                  shared_page_bytes(SIZE) / (int32_t)sizeof(float)};
    merge_warps_and_parts<SIZE>(job, work, of_warps);
}

template <bool IS_STORED> auto kernel_for(int32_t size) {
    return size == 64    ? decode<64, IS_STORED>
           : size == 96  ? decode<96, IS_STORED>
           : size == 128 ? decode<128, IS_STORED>
                         : decode<MAX_FLASH_SIZE, IS_STORED>;
}

} // namespace

void attend_in_decoding(step &s, const attention_job &common) {
    const int32_t size = flash_size(common);
    flash_job job = {common, size};
    job.tile_queries = smaller(job.group_size, MMA_QUERIES);
    const int32_t queries_bytes = job.tile_queries * query_bytes(size);
    const int32_t n_warps =
        smaller((PORTABLE_SHARED_BYTES - STATIC_SHARED_BYTES - queries_bytes) / shared_page_bytes(size),
                max_warps(size));
    job.min_split_pages = 2 * n_warps + 1;
    job.min_part_pages = n_warps;
    job.max_parts = 64;
    const int32_t n_blocks = plan_blocks(s, job, 1);
    const auto kernel = job.is_stored ? kernel_for<true>(size) : kernel_for<false>(size);
    launch(s, kernel,
           {dim3(n_blocks), n_warps * WARP_LANES, n_warps * shared_page_bytes(size) + queries_bytes}, job);
}

} // namespace infer
