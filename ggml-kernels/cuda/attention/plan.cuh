/* Divides flash attention among blocks, on the device, since a replayed launch cannot know the contexts.
 *
 * The queries of a segment and KV head, in the order [row][head of the group], are cut into tiles. Each KV
 * head has `n_shares` blocks to fill the GPU with, and a tile gets as many as its part of all the reading
 * deserves. If that is two or more, its pages are cut into parts; each leaves a record, and the last to
 * finish merges them. */
#ifndef INFER_CUDA_ATTENTION_PLAN_CUH
#define INFER_CUDA_ATTENTION_PLAN_CUH

#include "cuda/attention/job.cuh"

namespace infer {

/* A record is what a part has for one query: the weighted sum of values, then the peak and the total. */
ANYWHERE constexpr int record_floats(int size) {
    return size + 4;
}

struct flash_job : attention_job {
    int32_t size; /* of a head, as the kernel pads it */
    int32_t tile_queries;
    int32_t n_shares;
    int32_t min_split_pages; /* below this, merging would cost more than it saves */
    int32_t min_part_pages, max_parts;
    float *records;           /* [share][KV head][tile_queries][record_floats] */
    int32_t *counters;        /* [a tile's first share][KV head] */
    uint8_t *rounded_queries; /* in prefill: F16 [KV head][row][group_size][size] */
};

/* Completes the job, and returns how many blocks any batch with these counts may need. */
inline int32_t plan_blocks(step &s, flash_job &job, int32_t blocks_per_multiprocessor) {
    const int32_t n_resident = smaller(s.device->n_multiprocessors * blocks_per_multiprocessor, N_COUNTERS);
    job.n_shares = n_resident / job.n_heads;
    job.records =
        s.take<float>((size_t)job.n_shares * job.n_heads * job.tile_queries * record_floats(job.size));
    job.counters = s.counters;

    const int32_t n_segments = job.batch.n_segments, n_queries = job.n_rows * job.group_size;
    const int32_t max_tiles = n_segments == job.n_rows
                                  ? n_segments * divide_up(job.group_size, job.tile_queries)
                                  : divide_up(n_queries, job.tile_queries) + n_segments - 1;
    const int32_t n_shared = smaller(job.n_shares, max_tiles * job.max_parts);
    /* The tiles of one segment are cut alike. With more, some may take all shares, and the rest a block each.
     */
    return job.n_heads *
           (n_segments == 1 ? larger(max_tiles, n_shared) : max_tiles + larger(n_shared - 1, 0));
}

struct work_item {
    int32_t head;
    head_cache cache;
    int32_t first_row;              /* of the segment */
    int32_t first_query, n_queries; /* of the segment; none if the block is not needed */
    int32_t part, n_parts;
    int32_t first_share; /* of the tile, if it has several parts */

    DEVICE int32_t row_of(const flash_job &job, int32_t query) const {
        return first_row + (first_query + query) / job.group_size;
    }
    DEVICE int32_t query_head_of(const flash_job &job, int32_t query) const {
        return head * job.group_size + (first_query + query) % job.group_size;
    }
    DEVICE slot_range seen_by(const flash_job &job, int32_t query) const {
        return slots_seen_by(job, cache, row_of(job, query));
    }
    DEVICE slot_range seen_by_any(const flash_job &job) const {
        return {seen_by(job, 0).first, seen_by(job, n_queries - 1).end};
    }
    DEVICE float *records_of(const flash_job &job, int32_t of_part, int size) const {
        return job.records +
               ((first_share + of_part) * job.n_heads + head) * job.tile_queries * record_floats(size);
    }
};

struct segment_load {
    int32_t n_tiles, n_pages;
};

/* The first head's list stands for all. It decides only how many parts each head cuts its own into. */
DEVICE segment_load load_of(const flash_job &job, int32_t segment) {
    if (segment >= job.batch.n_segments)
        return {};
    const head_cache cache = cache_of(job, segment, 0);
    const int32_t n_slots = cache.list.end_slot + cache.segment.n_rows - cache.list.first_slot;
    return {divide_up(job.segments[segment].n_rows * job.group_size, job.tile_queries),
            divide_up(n_slots, PAGE_SLOTS)};
}

DEVICE int32_t count_parts(const flash_job &job, int32_t n_pages, int64_t all_reading) {
    const int32_t claim = n_pages * job.n_shares;
    if (n_pages < job.min_split_pages || claim < all_reading)
        return 1;
    return smaller(smaller(claim / (int32_t)all_reading, divide_up(n_pages, job.min_part_pages)),
                   job.max_parts);
}

/* Blocks are numbered [segment][tile][part][KV head], with a segment's last tile first, which has the most to
 * read. A warp works this out, with a lane for each segment. */
DEVICE work_item find_work(const flash_job &job) {
    int64_t all_reading = 0;
#pragma unroll 1
    for (int32_t segment = lane_index(); segment < job.batch.n_segments; segment += WARP_LANES) {
        const segment_load load = load_of(job, segment);
        all_reading += (int64_t)load.n_tiles * load.n_pages;
    }
    all_reading = warp_sum(all_reading);

    work_item work = {(int32_t)blockIdx.x % job.n_heads};
    int32_t index = (int32_t)blockIdx.x / job.n_heads, n_taken_shares = 0;
    for (int32_t first = 0; first < job.batch.n_segments; first += WARP_LANES) {
        const segment_load load = load_of(job, first + lane_index());
        const int32_t n_parts = count_parts(job, load.n_pages, all_reading), n_items = load.n_tiles * n_parts;
        const int32_t items_end = running_sum(n_items), shares_end = running_sum(n_parts > 1 ? n_items : 0);
        const int n_passed = __popc(__ballot_sync(ALL_LANES, items_end <= index));
        const int lane = smaller(n_passed, WARP_LANES - 1);
        index -= __shfl_sync(ALL_LANES, items_end, lane);
        n_taken_shares += __shfl_sync(ALL_LANES, shares_end, lane);
        if (n_passed == WARP_LANES)
            continue;

        const int32_t from_end = -1 - index;
        work.n_parts = __shfl_sync(ALL_LANES, n_parts, lane);
        work.part = from_end % work.n_parts;
        const int32_t tile = from_end / work.n_parts;
        work.first_share = n_taken_shares - (tile + 1) * work.n_parts;
        work.cache = cache_of(job, first + lane, work.head);
        const device_segment rows = job.segments[first + lane];
        work.first_row = rows.first_row;
        work.first_query = tile * job.tile_queries;
        work.n_queries = smaller(job.tile_queries, rows.n_rows * job.group_size - work.first_query);
        break;
    }
    return work;
}

/* For the block's work and one flag, with the alignment of what follows. */
constexpr int STATIC_SHARED_BYTES = 128;

/* In shared memory, where it costs the inner loops no registers. A block without queries may leave without
 * waiting for the previous kernel, since the first block always has some. */
DEVICE const work_item &work_of_block(const flash_job &job) {
    __shared__ work_item work;
    if (warp_index() == 0) {
        const work_item found = find_work(job);
        if (lane_index() == 0)
            work = found;
    }
    __syncthreads();
    return work;
}

/* This part's whole pages, out of those that its tile sees. It may have none, unless it is the last. */
DEVICE slot_range pages_of_part(const work_item &work, slot_range visible) {
    const int32_t first = visible.first / PAGE_SLOTS, n = divide_up(visible.end, PAGE_SLOTS) - first;
    return {(first + n * work.part / work.n_parts) * PAGE_SLOTS,
            (first + n * (work.part + 1) / work.n_parts) * PAGE_SLOTS};
}

/* A warp's way through every `stride`-th slot of a list. Finding a page takes two loads in a row, so the
 * lanes find 32 at a time. */
struct page_walk {
    int32_t first_slot, stride, n_pages;
    const uint8_t *held;

    /* `index` counts up from 0. Past the end, the last page repeats. */
    DEVICE const uint8_t *page(const flash_job &job, const head_cache &cache, int32_t index) {
        if (index % WARP_LANES == 0)
            held = cache.page_of(job, first_slot + stride * smaller(index + lane_index(), n_pages - 1));
        return peek(index);
    }
    /* One of the same 32. */
    DEVICE const uint8_t *peek(int32_t index) const {
        const uint64_t address = __shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(held), index % WARP_LANES);
        return reinterpret_cast<const uint8_t *>(address); // NOLINT(performance-no-int-to-ptr)
    }
};

/* Called by the whole block once it has written its records. If true, those of all parts can be read. */
DEVICE bool is_last_to_finish(const flash_job &job, const work_item &work) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        int32_t *counter = job.counters + work.first_share * job.n_heads + work.head;
        is_last = count_arrival(counter) == work.n_parts - 1;
        if (is_last)
            *counter = 0;
    }
    __syncthreads();
    return is_last;
}

} // namespace infer

#endif
