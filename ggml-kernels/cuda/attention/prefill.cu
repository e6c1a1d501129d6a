/* Flash attention for any ragged batch. One kernel stores the step's keys and values and rounds its queries.
 * In the other, the warps of a block have queries of their own and share its pages, which arrive in two
 * stages. */
#include "cuda/attention/flash.cuh"
#include "cuda/attention/heads.cuh"

namespace infer {
namespace {

constexpr int STORE_THREADS = 256;
constexpr int N_WARPS = 4, N_THREADS = N_WARPS * WARP_LANES;
constexpr int32_t MAX_SHORT_QUERIES = 64; /* of a segment and KV head, on average */

DEVICE uint8_t *rounded_query(const flash_job &job, int32_t head, int32_t row, int32_t in_group, int size) {
    return job.rounded_queries + (((size_t)head * job.n_rows + row) * job.group_size + in_group) * 2 * size;
}

/* The grid is [KV head][key and value, unless they are stored, and each query][rows]. A block has consecutive
 * rows, which are neighbours in a strip. */
template <int TEAM_LANES> __global__ void __launch_bounds__(STORE_THREADS) store_rows(flash_job job) {
    let_next_kernel_start();
    const int32_t wanted_row = (int32_t)(blockIdx.x * STORE_THREADS + threadIdx.x) / TEAM_LANES;
    const int32_t row = smaller(wanted_row, job.n_rows - 1), head = (int32_t)blockIdx.z;
    const int32_t in_group = (int32_t)blockIdx.y - (job.is_stored ? 0 : 2), strip = lane_index() % TEAM_LANES;
    const bool is_value = in_group == -1;
    raw_head raw;
    uint4 *place = nullptr;
    int32_t *position = nullptr;
    if (in_group < 0) {
        const head_cache cache = cache_of(job, job.batch.row_segments[row], head);
        const int32_t slot = cache.slot_of(row);
        uint8_t *page = cache.page_of(job, slot);
        raw = is_value ? value_head(job, row, head) : key_head(job, row, head);
        place = place_in_page(job, page, slot, is_value, strip);
        position = is_value && strip == 0 ? &stored_position(job, page, slot) : nullptr;
    } else {
        raw = query_head(job, query_row(job, row), head * job.group_size + in_group);
        if (strip < job.size / STRIP_DIMS)
            place = reinterpret_cast<uint4 *>(rounded_query(job, head, row, in_group, job.size)) + strip;
    }
    const uint4 halves = prepare_strip<TEAM_LANES>(job, raw);
    if (place && row == wanted_row)
        *place = halves;
    if (position && row == wanted_row)
        *position = job.batch.positions[row];
}

/* Shared memory is two stages of N_PAGES pages, and then the queries. Each query's padding holds the slots
 * that it sees in this part. Places past the tile's end repeat its last query. */
template <int SIZE, int N_TILES, int N_PAGES> struct prefill_block {
    static constexpr int WARP_QUERIES = N_TILES * MMA_QUERIES, TILE_QUERIES = N_WARPS * WARP_QUERIES;
    static constexpr int STAGE_SLOTS = N_PAGES * PAGE_SLOTS, STAGE_BYTES = N_PAGES * shared_page_bytes(SIZE);
    static constexpr int SHARED_BYTES = 2 * STAGE_BYTES + TILE_QUERIES * query_bytes(SIZE);
    static_assert(SHARED_BYTES + STATIC_SHARED_BYTES <= PORTABLE_SHARED_BYTES);

    DEVICE static uint8_t *stage(int32_t index) {
        return shared_memory() + index % 2 * STAGE_BYTES;
    }
    DEVICE static uint8_t *query(int index) {
        return shared_memory() + 2 * STAGE_BYTES + index * query_bytes(SIZE);
    }
    DEVICE static slot_range &visible_to(int index) {
        return *reinterpret_cast<slot_range *>(query(index) + 2 * SIZE);
    }

    DEVICE static void copy_queries(const flash_job &job, const work_item &work) {
        constexpr int N_STRIPS = SIZE / STRIP_DIMS;
        const uint8_t *first = rounded_query(job, work.head, work.first_row, work.first_query, SIZE);
#pragma unroll 4
        for (int i = (int)threadIdx.x; i < TILE_QUERIES * N_STRIPS; i += N_THREADS) {
            const int index = i / N_STRIPS, offset = i % N_STRIPS * COPY_BYTES;
            copy_async(query(index) + offset, first + smaller(index, work.n_queries - 1) * 2 * SIZE + offset);
        }
    }

    template <bool IS_STORED>
    DEVICE static void copy_stage(const flash_job &job, const work_item &work, page_walk &walk, int32_t index,
                                  int32_t end_slot) {
#pragma unroll
        for (int i = 0; i < N_PAGES; i++) {
            const uint8_t *page = walk.page(job, work.cache, index * N_PAGES + i);
            uint8_t *buffer = stage(index) + i * shared_page_bytes(SIZE);
            const int32_t n_slots = end_slot - (walk.first_slot + index * STAGE_SLOTS + i * PAGE_SLOTS);
            fetch_keys<SIZE, N_WARPS, IS_STORED>(buffer, job, page, n_slots, warp_index());
            fetch_values<SIZE, N_WARPS, IS_STORED>(buffer, job, page, n_slots, warp_index());
        }
    }
};

template <int SIZE, int N_TILES, int N_PAGES, bool IS_STORED>
__global__ void __launch_bounds__(N_THREADS, 2) prefill(flash_job job) {
    using block = prefill_block<SIZE, N_TILES, N_PAGES>;
    let_next_kernel_start();
    if (IS_STORED) /* which pages to read may have been chosen in this step */
        wait_for_previous_kernel();
    const work_item &work = work_of_block(job);
    if (work.n_queries == 0)
        return;

    const slot_range visible = work.seen_by_any(job);
    const slot_range part = pages_of_part(work, visible);
    const int32_t end_slot = smaller(part.end, visible.end);
    if (threadIdx.x < block::TILE_QUERIES) {
        const slot_range seen = work.seen_by(job, smaller((int32_t)threadIdx.x, work.n_queries - 1));
        block::visible_to((int)threadIdx.x) = {seen.first, smaller(seen.end, end_slot)};
    }
    page_walk walk = {part.first, PAGE_SLOTS, (part.end - part.first) / PAGE_SLOTS};
    const int32_t n_stages = divide_up(walk.n_pages, N_PAGES);

    wait_for_previous_kernel();
    if (n_stages > 0) {
        block::copy_queries(job, work);
        block::template copy_stage<IS_STORED>(job, work, walk, 0, end_slot);
    }
    commit_copies();

    const int first_query = warp_index() * block::WARP_QUERIES;
    online_attention<SIZE, N_TILES, N_PAGES> attention;
    attention.begin();
#pragma unroll 1
    for (int32_t index = 0; index < n_stages; index++) {
        wait_for_copies<0>();
        __syncthreads();
        if (index + 1 < n_stages)
            block::template copy_stage<IS_STORED>(job, work, walk, index + 1, end_slot);
        commit_copies();

        const int32_t first = part.first + index * block::STAGE_SLOTS, end = first + block::STAGE_SLOTS;
        const slot_range oldest = block::visible_to(first_query);
        const slot_range newest = block::visible_to(first_query + block::WARP_QUERIES - 1);
        if (first_query >= work.n_queries || first >= newest.end || end <= oldest.first)
            continue;
        attention.compute_scores(block::query(first_query + lane_index() % MMA_QUERIES), block::stage(index));
        attention.cap(job.scores);
        if (first < newest.first || end > oldest.end) {
#pragma unroll
            for (int q = 0; q < attention.N_QUERIES; q++)
                attention.mask(q, block::visible_to(first_query + attention.query_of(q)), first);
        }
        attention.weigh(job.scores.scale);
        attention.add_values(block::stage(index) + keys_bytes(SIZE));
    }

    attention.finish();
#pragma unroll
    for (int q = 0; q < attention.N_QUERIES; q++) {
        const int query = first_query + attention.query_of(q);
        if (query < work.n_queries)
            attention.write(q, target_of_part(job, work, query, SIZE));
    }
    if (work.n_parts > 1 && is_last_to_finish(job, work))
        merge_records<SIZE, 8, 4>(records_of_parts(job, work, SIZE), work.n_queries,
                                  [&](int query) { return to_output(job, work, query); });
}

template <int SIZE, int N_TILES, int N_PAGES> void launch_prefill(step &s, const attention_job &common) {
    using block = prefill_block<SIZE, N_TILES, N_PAGES>;
    constexpr int TEAM_LANES = team_lanes(SIZE);
    flash_job job = {common, SIZE};
    job.tile_queries = smaller(block::TILE_QUERIES, job.n_rows * job.group_size);
    /* Sequences that check drafts keep one or two warps of a block busy, and leave few records to merge. So
     * they are cut almost as finely as in decoding. */
    const bool is_short = job.n_rows * job.group_size <= job.batch.n_segments * MAX_SHORT_QUERIES;
    job.min_part_pages = is_short ? 2 : 16;
    job.min_split_pages = 2 * job.min_part_pages;
    job.max_parts = is_short ? 24 : 16;
    job.rounded_queries = s.take<uint8_t>((size_t)job.n_rows * job.n_heads * job.group_size * 2 * SIZE);
    const int32_t n_blocks = plan_blocks(s, job, 2);
    const dim3 store_grid(divide_up(job.n_rows, STORE_THREADS / TEAM_LANES),
                          (job.is_stored ? 0 : 2) + job.group_size, job.n_heads);
    launch(s, store_rows<TEAM_LANES>, {store_grid, STORE_THREADS}, job);
    launch(s, job.is_stored ? prefill<SIZE, N_TILES, N_PAGES, true> : prefill<SIZE, N_TILES, N_PAGES, false>,
           {dim3(n_blocks), N_THREADS, block::SHARED_BYTES}, job);
}

} // namespace

void attend_in_prefill(step &s, const attention_job &job) {
    switch (flash_size(job)) {
    case 64: return launch_prefill<64, 2, 2>(s, job);
    case 96: return launch_prefill<96, 2, 1>(s, job);
    case 128: return launch_prefill<128, 2, 1>(s, job);
    default: return launch_prefill<MAX_FLASH_SIZE, 1, 1>(s, job);
    }
}

} // namespace infer
