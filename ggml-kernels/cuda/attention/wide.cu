/* Flash attention for heads of over MAX_FLASH_SIZE, in any batch. They have been stored already.
 *
 * The sums of 16 such queries would fill a warp's registers, so a quartet of warps has them, each with a
 * quarter of the dimensions. Its part of the queries stays in registers too. The four add up their parts of
 * the scores through shared memory, and then all find the same weights. The quartets of a block share its
 * pages.
 *
 * A record is as large as a page here, so a second kernel merges them, on as many blocks as wrote them. */
#include "cuda/attention/flash.cuh"

namespace infer {
namespace {

constexpr int QUARTET_WARPS = 4, QUARTET_THREADS = QUARTET_WARPS * WARP_LANES, MAX_QUARTETS = 3;
constexpr int MMA_DIMS = 2 * STRIP_DIMS;
constexpr int N_KEY_STEPS = MAX_WIDE_KEY_SIZE / MMA_DIMS / QUARTET_WARPS;
constexpr int WARP_VALUE_DIMS = MAX_WIDE_VALUE_SIZE / QUARTET_WARPS;
constexpr int MERGE_THREADS = 256;

using quarter_attention = online_attention<WARP_VALUE_DIMS, 1, 1>;
constexpr int N_OCTETS = quarter_attention::N_OCTETS;

/* ---- Shared memory is two buffers, and then each warp's part of the scores ---- */

using score_part = float4[N_OCTETS][WARP_LANES];
constexpr int BUFFER_BYTES = keys_bytes(MAX_WIDE_KEY_SIZE);

constexpr int shared_bytes(int n_quartets) {
    return 2 * BUFFER_BYTES + n_quartets * QUARTET_WARPS * (int)sizeof(score_part);
}
static_assert(shared_bytes(MAX_QUARTETS) + STATIC_SHARED_BYTES <= PORTABLE_SHARED_BYTES);

DEVICE uint8_t *buffer(int32_t index) {
    return shared_memory() + index % 2 * BUFFER_BYTES;
}

DEVICE float4 &part_of_scores(int warp, int octet) {
    return reinterpret_cast<score_part *>(shared_memory() + 2 * BUFFER_BYTES)[warp][octet][lane_index()];
}

/* As fetch_strips, by all the warps that the block has. */
DEVICE void fetch_part(uint8_t *shared, int size, const uint8_t *global, row_type type, int32_t n_strips,
                       int32_t n_slots) {
    const int n_warps = (int)blockDim.x / WARP_LANES;
    const int32_t n_wanted = lane_index() < n_slots ? n_strips : 0;
    if (type == ROW_F16) {
#pragma unroll 2
        for (int strip = warp_index(); strip < size / STRIP_DIMS; strip += n_warps) {
            const int32_t offset = strip_offset(strip, lane_index());
            copy_async_or_zero(shared + offset, global + offset, strip < n_wanted);
        }
    } else {
#pragma unroll 2
        for (int strip = warp_index(); strip < size / STRIP_DIMS; strip += n_warps)
            *reinterpret_cast<uint4 *>(shared + strip_offset(strip, lane_index())) =
                strip < n_wanted ? dequantize_strip(global, type, strip) : uint4{};
    }
    commit_copies();
}

DEVICE void fetch_wide_keys(uint8_t *shared, const flash_job &job, const uint8_t *page, int32_t n_slots) {
    fetch_part(shared, MAX_WIDE_KEY_SIZE, page, job.page.key_type, job.page.n_key_strips, n_slots);
}

DEVICE void fetch_wide_values(uint8_t *shared, const flash_job &job, const uint8_t *page, int32_t n_slots) {
    fetch_part(shared, MAX_WIDE_VALUE_SIZE, page + job.page.values_offset, job.page.value_type,
               job.page.n_value_strips, n_slots);
}

/* ---- Scores ---- */

/* The warps of a quartet take MMA_DIMS of the keys' dimensions by turns. */
struct query_quarter {
    half_pair fragments[N_KEY_STEPS][4];

    DEVICE static int first_dim(int step) {
        return (step * QUARTET_WARPS + warp_index() % QUARTET_WARPS) * MMA_DIMS;
    }

    /* A lane has two queries. */
    DEVICE void load(int q, const float *query, int32_t size) {
#pragma unroll
        for (int step = 0; step < N_KEY_STEPS; step++)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int dim = first_dim(step) + i * STRIP_DIMS + lane_index() % 4 * 2;
                const float2 pair = dim < size ? *reinterpret_cast<const float2 *>(query + dim) : float2{};
                fragments[step][q + 2 * i] = saturated_pair(pair.x, pair.y);
            }
    }

    DEVICE void leave_part_of_scores(float (&scores)[N_OCTETS][4], const uint8_t *keys) const {
        const int lane = lane_index();
        keys += strip_offset(lane / 8 % 2, lane / 16 * 8 + lane % 8);
#pragma unroll
        for (int octet = 0; octet < N_OCTETS; octet++)
            scores[octet][0] = scores[octet][1] = scores[octet][2] = scores[octet][3] = 0;
#pragma unroll
        for (int step = 0; step < N_KEY_STEPS; step++)
#pragma unroll
            for (int octet = 0; octet < N_OCTETS; octet += 2) {
                half_pair pairs[4];
                load_matrices(pairs, keys + strip_offset(first_dim(step) / STRIP_DIMS, octet * 8));
                mma_f16(scores[octet], fragments[step], pairs[0], pairs[1]);
                mma_f16(scores[octet + 1], fragments[step], pairs[2], pairs[3]);
            }
#pragma unroll
        for (int octet = 0; octet < N_OCTETS; octet++)
            part_of_scores(warp_index(), octet) = {scores[octet][0], scores[octet][1], scores[octet][2],
                                                   scores[octet][3]};
    }
};

/* In pairs, so that all four warps get the same bits. */
DEVICE void add_other_parts(float (&scores)[N_OCTETS][4]) {
#pragma unroll
    for (int octet = 0; octet < N_OCTETS; octet++) {
        const float4 a = part_of_scores(warp_index() ^ 1, octet), b = part_of_scores(warp_index() ^ 2, octet),
                     c = part_of_scores(warp_index() ^ 3, octet);
        scores[octet][0] = (scores[octet][0] + a.x) + (b.x + c.x);
        scores[octet][1] = (scores[octet][1] + a.y) + (b.y + c.y);
        scores[octet][2] = (scores[octet][2] + a.z) + (b.z + c.z);
        scores[octet][3] = (scores[octet][3] + a.w) + (b.w + c.w);
    }
}

/* ---- The kernels ---- */

struct wide_job : flash_job {
    /* If so, pages take the buffers by turns. Otherwise one has the keys and one the values, and each is
     * filled while the other is used. */
    bool has_values_in_keys;
};

__global__ void __launch_bounds__(MAX_QUARTETS *QUARTET_THREADS, 1) attend_in_quartets(wide_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const work_item &work = work_of_block(job);
    if (work.n_queries == 0)
        return;

    const slot_range visible = work.seen_by_any(job), part = pages_of_part(work, visible);
    page_walk walk = {part.first, PAGE_SLOTS, (part.end - part.first) / PAGE_SLOTS};
    const uint8_t *page = walk.n_pages > 0 ? walk.page(job, work.cache, 0) : nullptr;
    if (page)
        fetch_wide_keys(buffer(0), job, page, visible.end - part.first);

    const int first_query = warp_index() / QUARTET_WARPS * MMA_QUERIES;
    const int first_dim = warp_index() % QUARTET_WARPS * WARP_VALUE_DIMS;
    const bool has_queries = first_query < work.n_queries;
    quarter_attention attention;
    query_quarter queries;
    slot_range seen[2];
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int query = smaller(first_query + attention.query_of(q), work.n_queries - 1);
        const int32_t row = query_row(job, work.row_of(job, query));
        queries.load(q, query_head(job, row, work.query_head_of(job, query)).values, job.key_size);
        seen[q] = work.seen_by(job, query);
    }

    attention.begin();
#pragma unroll 1
    for (int32_t index = 0; index < walk.n_pages; index++) {
        const int32_t first_slot = walk.first_slot + index * PAGE_SLOTS, n_slots = visible.end - first_slot;
        const uint8_t *next = index + 1 < walk.n_pages ? walk.page(job, work.cache, index + 1) : nullptr;
        if (warp_index() == 0 && index + 2 < walk.n_pages && (index + 2) % WARP_LANES != 0)
            prefetch_bytes(walk.peek(index + 2), job.page.positions_offset);
        const uint8_t *keys = buffer(job.has_values_in_keys ? index : 0);
        const uint8_t *values =
            job.has_values_in_keys ? keys + keys_bytes(job.page.first_value_dim) : buffer(1);

        wait_for_copies<0>();
        __syncthreads();
        if (!job.has_values_in_keys)
            fetch_wide_values(buffer(1), job, page, n_slots);
        else if (next)
            fetch_wide_keys(buffer(index + 1), job, next, n_slots - PAGE_SLOTS);
        if (has_queries)
            queries.leave_part_of_scores(attention.scores[0], keys);

        if (!job.has_values_in_keys)
            wait_for_copies<0>();
        __syncthreads();
        if (!job.has_values_in_keys && next)
            fetch_wide_keys(buffer(0), job, next, n_slots - PAGE_SLOTS);
        page = next;
        if (!has_queries)
            continue;
        add_other_parts(attention.scores[0]);
        attention.cap(job.scores);
        attention.mask(0, seen[0], first_slot);
        attention.mask(1, seen[1], first_slot);
        attention.weigh(job.scores.scale);
        attention.add_values(values + keys_bytes(first_dim));
    }

    attention.finish();
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int query = first_query + attention.query_of(q);
        if (query < work.n_queries)
            attention.write(q, target_of_part(job, work, query, MAX_WIDE_VALUE_SIZE), first_dim);
    }
}

/* On the same grid. The parts of a tile divide its queries. */
__global__ void __launch_bounds__(MERGE_THREADS) merge_parts(wide_job job) {
    let_next_kernel_start();
    const work_item &work = work_of_block(job);
    wait_for_previous_kernel();
    if (work.n_parts < 2)
        return;
    const int first = work.n_queries * work.part / work.n_parts;
    const int end = work.n_queries * (work.part + 1) / work.n_parts;
    record_sets sets = records_of_parts(job, work, MAX_WIDE_VALUE_SIZE);
    sets.first += first * record_floats(MAX_WIDE_VALUE_SIZE);
    merge_records<MAX_WIDE_VALUE_SIZE, 1, 16>(sets, end - first,
                                              [&](int query) { return to_output(job, work, first + query); });
}

} // namespace

void attend_widely(step &s, const attention_job &common) {
    wide_job job = {{common, MAX_WIDE_VALUE_SIZE}};
    job.has_values_in_keys =
        job.page.is_latent && job.page.first_value_dim + MAX_WIDE_VALUE_SIZE <= MAX_WIDE_KEY_SIZE;
    job.tile_queries =
        smaller((is_decoding(job) ? 1 : job.n_rows) * job.group_size, MAX_QUARTETS * MMA_QUERIES);
    const int32_t n_quartets = divide_up(job.tile_queries, MMA_QUERIES);
    job.min_part_pages = 2 * n_quartets; /* a part reads twice what it writes, or more */
    job.min_split_pages = 2 * job.min_part_pages;
    job.max_parts = 128;
    const dim3 grid(plan_blocks(s, job, is_decoding(job) && n_quartets == 1 ? 2 : 1));
    launch(s, attend_in_quartets, {grid, n_quartets * QUARTET_THREADS, shared_bytes(n_quartets)}, job);
    launch(s, merge_parts, {grid, MERGE_THREADS}, job);
}

} // namespace infer
