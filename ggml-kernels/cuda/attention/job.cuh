/* What every attention kernel is told, the layout of a page, and which slots a row sees. */
#ifndef INFER_CUDA_ATTENTION_JOB_CUH
#define INFER_CUDA_ATTENTION_JOB_CUH

#include "cuda/step.cuh"

namespace infer {

/* A page is made of strips, each with 8 dimensions of all its slots:
 *
 *     F16 keys  [n_key_strips]  [PAGE_SLOTS][8]
 *     F16 values[n_value_strips][PAGE_SLOTS][8]
 *     int32 positions[PAGE_SLOTS]
 *
 * So a warp copies a strip with a lane for each slot, and the eight rows of an ldmatrix are adjacent. Zeros
 * fill a head's last strip. Slots past the end of a list may hold anything. */
constexpr int STRIP_DIMS = 8;
constexpr int STRIP_BYTES = PAGE_SLOTS * COPY_BYTES;
static_assert(PAGE_SLOTS == WARP_LANES);

struct page_layout {
    int32_t n_key_strips, n_value_strips;

    ANYWHERE int32_t values_offset() const {
        return n_key_strips * STRIP_BYTES;
    }
    ANYWHERE int32_t positions_offset() const {
        return (n_key_strips + n_value_strips) * STRIP_BYTES;
    }
};

/* Of the 16 bytes that a slot has in a strip. */
ANYWHERE int32_t strip_offset(int32_t strip, int32_t slot) {
    return strip * STRIP_BYTES + (slot & (PAGE_SLOTS - 1)) * COPY_BYTES;
}

/* The cache saturates, but keeps a NaN. */
DEVICE half_pair saturated_pair(float low, float high) {
    constexpr float LARGEST = 65504;
    return pair_of(fabsf(low) > LARGEST ? copysignf(LARGEST, low) : low,
                   fabsf(high) > LARGEST ? copysignf(LARGEST, high) : high);
}

struct attention_job {
    const float *queries; /* [row][n_heads][group_size][key_size] */
    const float *keys;    /* [row][n_heads][key_size] */
    const float *values;  /* [row][n_heads][value_size] */
    const float *angles;  /* [row][2][n_pairs] */
    float *out;           /* [row][n_heads][group_size][value_size] */
    row_norm query_norm, key_norm;
    rope_step rope;
    float scale; /* makes a score an exponent of 2 */
    int32_t n_rows;
    int32_t n_heads, group_size; /* KV heads, and query heads for each */
    int32_t key_size, value_size;
    int32_t window; /* or 0 */
    page_layout page;
    device_batch batch;
    const device_list *lists;
};

/* A segment's rows in the cache of one KV head. */
struct head_cache {
    device_segment segment;
    device_list list;

    DEVICE int32_t slot_of(int32_t row) const {
        return list.end_slot + row - segment.first_row;
    }
    DEVICE uint8_t *page_of(const attention_job &job, int32_t slot) const {
        const int32_t id = job.batch.page_ids[list.first_page + (slot - list.first_slot) / PAGE_SLOTS];
        return static_cast<uint8_t *>(job.batch.page_memory[id]);
    }
};

DEVICE head_cache cache_of(const attention_job &job, int32_t segment, int32_t head) {
    return {job.batch.segments[segment], job.lists[segment * job.n_heads + head]};
}

DEVICE int32_t &stored_position(const attention_job &job, uint8_t *page, int32_t slot) {
    return reinterpret_cast<int32_t *>(page + job.page.positions_offset())[slot % PAGE_SLOTS];
}

/* It reads nothing that this step writes. */
DEVICE int32_t first_visible_slot(const attention_job &job, const head_cache &cache, int32_t row) {
    if (!job.window)
        return cache.list.first_slot;
    /* Positions rise by 1 or more from slot to slot, and if by just 1, the first probe settles it. */
    const int32_t too_old = job.batch.positions[row] - job.window;
    int32_t high = cache.slot_of(row), low = larger(cache.list.first_slot, high - job.window + 1);
    for (int32_t probe = low; low < high; probe = low + (high - low) / 2) {
        const int32_t position =
            probe < cache.list.end_slot
                ? stored_position(job, cache.page_of(job, probe), probe)
                : job.batch.positions[cache.segment.first_row + probe - cache.list.end_slot];
        if (position <= too_old)
            low = probe + 1;
        else
            high = probe;
    }
    return low;
}

/* A query, key or value on its way in, to be read one dimension at a time. */
struct raw_head {
    const float *values;
    int32_t size;
    row_norm norm;
    rope_step rope;
    const float *angles;
    float mean, inverse_deviation; /* for the norm */

    DEVICE float normalized(int32_t dim) const {
        if (!norm.gain)
            return values[dim];
        return (values[dim] - mean) * inverse_deviation * norm.gain[dim] + (norm.bias ? norm.bias[dim] : 0);
    }

    /* Normalized and turned; 0 past the end. */
    DEVICE float prepared(int32_t dim) const {
        if (!rope.n_pairs || dim >= 2 * rope.n_pairs)
            return dim < size ? normalized(dim) : 0;
        const bool is_adjacent = rope.pairing == ROPE_ADJACENT;
        const bool is_second = is_adjacent ? dim % 2 : dim >= rope.n_pairs;
        const int32_t distance = is_adjacent ? 1 : rope.n_pairs;
        const int32_t pair = is_adjacent ? dim / 2 : dim - (is_second ? distance : 0);
        const float partner = is_second ? normalized(dim - distance) : -normalized(dim + distance);
        return normalized(dim) * angles[pair] + partner * angles[rope.n_pairs + pair];
    }
};

/* Finds what a team's head needs for its norm. */
template <int TEAM_LANES> DEVICE raw_head measured(raw_head head) {
    const int32_t first = lane_index() % TEAM_LANES, end = head.norm.gain ? head.size : 0;
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int32_t dim = first; dim < end && head.norm.subtracts_mean; dim += TEAM_LANES)
        sum += head.values[dim];
    head.mean = __fdividef(team_sum<TEAM_LANES>(sum), (float)head.size);
#pragma unroll 1
    for (int32_t dim = first; dim < end; dim += TEAM_LANES)
        squares += (head.values[dim] - head.mean) * (head.values[dim] - head.mean);
    head.inverse_deviation =
        rsqrtf(__fdividef(team_sum<TEAM_LANES>(squares), (float)head.size) + head.norm.epsilon);
    return head;
}

DEVICE const float *angles_of(const attention_job &job, int32_t row) {
    return job.angles + (size_t)row * 2 * job.rope.n_pairs;
}

DEVICE raw_head query_head(const attention_job &job, int32_t row, int32_t head) {
    const size_t index = (size_t)row * job.n_heads * job.group_size + head;
    return {job.queries + index * job.key_size, job.key_size, job.query_norm, job.rope, angles_of(job, row)};
}

DEVICE raw_head key_head(const attention_job &job, int32_t row, int32_t head) {
    const size_t index = (size_t)row * job.n_heads + head;
    return {job.keys + index * job.key_size, job.key_size, job.key_norm, job.rope, angles_of(job, row)};
}

DEVICE raw_head value_head(const attention_job &job, int32_t row, int32_t head) {
    return {job.values + ((size_t)row * job.n_heads + head) * job.value_size, job.value_size};
}

DEVICE float *output_head(const attention_job &job, int32_t row, int32_t head) {
    return job.out + ((size_t)row * job.n_heads * job.group_size + head) * job.value_size;
}

constexpr int32_t MAX_FLASH_SIZE = 256;

void attend_plainly(step &s, const attention_job &job);
/* These two need a positive scale, heads of at most MAX_FLASH_SIZE, and values in fours. */
void attend_in_decoding(step &s, const attention_job &common); /* every segment has one row */
void attend_in_prefill(step &s, const attention_job &job);

} // namespace infer

#endif
