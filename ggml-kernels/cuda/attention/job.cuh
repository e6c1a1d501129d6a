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
 *     the sketch of cache_rows.h, with sparsity
 *
 * So a warp copies a strip with a lane for each slot, and the eight rows of an ldmatrix are adjacent. Zeros
 * fill a head's last strip. Slots past the end of a list may hold anything.
 *
 * In quantized keys or values, each four strips become  F16 scales[PAGE_SLOTS] | codes[PAGE_SLOTS],  with a
 * slot's codes as its record has them.
 *
 * A latent page has no values of its own: they are the strips of its keys from `first_value_dim` on. */
constexpr int STRIP_DIMS = 8;
constexpr int STRIP_BYTES = PAGE_SLOTS * COPY_BYTES;
static_assert(PAGE_SLOTS == WARP_LANES);

struct page_layout {
    int32_t n_key_strips, n_value_strips;
    row_type key_type, value_type;
    int32_t values_offset, positions_offset;
    int32_t sketch_size;
    bool is_latent;
    int32_t first_value_dim;

    ANYWHERE int32_t sketch_offset() const {
        return positions_offset + PAGE_SLOTS * (int32_t)sizeof(int32_t);
    }
};

page_layout page_layout_of(const cache_spec &cache);

/* Where a slot has its part of a group, in quantized keys or values. */
struct group_place {
    int32_t scale, codes;
};

ANYWHERE group_place place_of_group(row_type type, int32_t group, int32_t slot) {
    const int32_t code_bytes = type == ROW_Q8 ? ROW_GROUP : ROW_GROUP / 2;
    const int32_t start = group * PAGE_SLOTS * (2 + code_bytes);
    slot &= PAGE_SLOTS - 1;
    return {start + 2 * slot, start + 2 * PAGE_SLOTS + slot * code_bytes};
}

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

DEVICE float half_at(const uint8_t *bytes) {
    return floats_of(*reinterpret_cast<const uint16_t *>(bytes)).x;
}

/* One dimension of the keys or values that start at `part`. */
DEVICE float stored_value(const uint8_t *part, row_type type, int32_t slot, int32_t dim) {
    if (type == ROW_F16)
        return half_at(part + strip_offset(dim / STRIP_DIMS, slot) + dim % STRIP_DIMS * 2);
    const group_place place = place_of_group(type, dim / ROW_GROUP, slot);
    const int32_t i = dim % ROW_GROUP;
    const int32_t code =
        type == ROW_Q8 ? (int8_t)part[place.codes + i] : (part[place.codes + i % 16] >> i / 16 * 4 & 15) - 8;
    return half_at(part + place.scale) * (float)code;
}

/* The pages that a pack shares are read once, by a pass in which each pack is a segment. */
enum class pages_read {
    ALL,
    OWN,
    SHARED
};

/* A score_step. */
struct score_rule {
    float scale;          /* makes the product of a query and a key an exponent of 2 */
    float cap, cap_slope; /* for that product, or 0 */
    float growth;
    int32_t growth_period;
    const float *sinks; /* NULL, or [n_heads][group_size] */

    /* cap * tanh(product / cap). The GPU's own tanh has only 11 bits, and a cap is large. */
    DEVICE float capped(float product) const {
        return cap - __fdividef(2 * cap, 1 + fast_exp2(product * cap_slope));
    }
    DEVICE float gain_at(int32_t position) const {
        const int32_t n_periods = position / growth_period;
        return 1 + growth * logf((float)(1 + n_periods));
    }
    /* As an exponent of 2. */
    DEVICE float sink(int32_t query_head) const {
        return sinks ? sinks[query_head] * (float)M_LOG2E : -INFINITY;
    }
};

/* A row is one of the op's, unless it is called a step row. */
struct attention_job {
    const float *queries; /* [row][n_heads][group_size][key_size] */
    const float *keys;    /* [row][n_heads][key_size] */
    const float *values;  /* [row][n_heads][value_size] */
    const float *angles;  /* [row][2][n_pairs] */
    float *out;           /* [row][n_heads][group_size][value_size] */
    row_norm query_norm, key_norm;
    rope_step rope;
    score_rule scores;
    int32_t n_rows;
    const device_segment *segments; /* the rows that each has, which may be none */
    bool omits_rows;                /* its rows are batch.selected_rows, and those are not all */
    int32_t n_heads, group_size;    /* KV heads, and query heads for each */
    int32_t key_size, value_size;
    int32_t window; /* or 0 */
    bool is_mutual;
    page_layout page;
    device_batch batch;
    const device_list *lists;
    int32_t chosen_offset; /* in a page_choice */
    bool is_stored;        /* the step's keys and values are in their pages already */
    pages_read reads;
    float *log_totals; /* NULL, or [row][n_heads][group_size]: receives the log2 of each softmax's total */
};

/* Whether each segment has one row, which is its only step row too. */
inline bool is_decoding(const attention_job &job) {
    return !job.omits_rows && job.batch.n_segments == job.n_rows;
}

DEVICE int32_t step_row_of(const attention_job &job, int32_t row) {
    return job.omits_rows ? job.batch.selected_rows[row] : row;
}

/* Where a row's queries are. */
DEVICE int32_t query_row(const attention_job &job, int32_t row) {
    return job.reads == pages_read::SHARED ? job.batch.packed_rows[row] : row;
}

/* A segment's step rows in the cache of one KV head. */
struct head_cache {
    device_segment segment;
    struct {
        int32_t first_slot, end_slot;
    } list;
    const int32_t *page_ids;

    DEVICE int32_t slot_of(int32_t step_row) const {
        return list.end_slot + step_row - segment.first_row;
    }
    DEVICE uint8_t *page_of(const attention_job &job, int32_t slot) const {
        const int32_t id = page_ids[(slot - list.first_slot) / PAGE_SLOTS];
        return static_cast<uint8_t *>(job.batch.page_memory[id]);
    }
};

DEVICE const device_list &list_of(const attention_job &job, int32_t segment, int32_t head) {
    return job.lists[segment * job.n_heads + head];
}

DEVICE head_cache whole_cache_of(const attention_job &job, int32_t segment, int32_t head) {
    const device_list &list = list_of(job, segment, head);
    return {
        job.batch.segments[segment], {list.first_slot, list.end_slot}, job.batch.page_ids + list.first_page};
}

/* Their ids, in the list's order. */
DEVICE int32_t *chosen_pages(const attention_job &job, const device_list &list) {
    return reinterpret_cast<int32_t *>(reinterpret_cast<uint8_t *>(list.choice) + job.chosen_offset);
}

/* What attention reads. With a choice, that is a list of the chosen pages alone. */
DEVICE head_cache cache_of(const attention_job &job, int32_t segment, int32_t head) {
    if (job.reads == pages_read::SHARED) {
        const device_list &list = list_of(job, job.batch.packed_rows[job.segments[segment].first_row], head);
        return {{}, {0, list.n_shared * PAGE_SLOTS}, job.batch.page_ids + list.first_page};
    }
    const device_list &list = list_of(job, segment, head);
    const int32_t n_skipped = job.reads == pages_read::OWN ? list.n_shared : 0;
    if (!list.choice)
        return {job.batch.segments[segment],
                {list.first_slot + n_skipped * PAGE_SLOTS, list.end_slot},
                job.batch.page_ids + list.first_page + n_skipped};
    return {job.batch.segments[segment],
            {0, (list.n_chosen - 1) * PAGE_SLOTS + list.end_slot % PAGE_SLOTS},
            chosen_pages(job, list)};
}

DEVICE int32_t &stored_position(const attention_job &job, uint8_t *page, int32_t slot) {
    return reinterpret_cast<int32_t *>(page + job.page.positions_offset)[slot % PAGE_SLOTS];
}

/* It reads nothing that this step writes. */
DEVICE int32_t first_visible_slot(const attention_job &job, const head_cache &cache, int32_t step_row) {
    if (!job.window)
        return cache.list.first_slot;
    /* Positions rise by 1 or more from slot to slot, and if by just 1, the first probe settles it. */
    const int32_t too_old = job.batch.positions[step_row] - job.window;
    int32_t high = cache.slot_of(step_row), low = larger(cache.list.first_slot, high - job.window + 1);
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

struct slot_range {
    int32_t first, end;
};

DEVICE slot_range slots_seen_by(const attention_job &job, const head_cache &cache, int32_t row) {
    const int32_t step_row = step_row_of(job, row);
    return {first_visible_slot(job, cache, step_row),
            job.is_mutual ? cache.list.end_slot + cache.segment.n_rows : cache.slot_of(step_row) + 1};
}

/* A query, key or value on its way in, to be read one dimension at a time. */
struct raw_head {
    const float *values;
    int32_t size;
    row_norm norm;
    rope_step rope;
    const float *angles;
    float gain = 1;                /* by which a query's scale has grown */
    float mean, inverse_deviation; /* for the norm */

    DEVICE float normalized(int32_t dim) const {
        if (!norm.gain)
            return values[dim];
        return (values[dim] - mean) * inverse_deviation * norm.gain[dim] + (norm.bias ? norm.bias[dim] : 0);
    }

    DEVICE float turned(int32_t dim) const {
        if (!rope.n_pairs || dim >= 2 * rope.n_pairs)
            return dim < size ? normalized(dim) : 0;
        const bool is_adjacent = rope.pairing == ROPE_ADJACENT;
        const bool is_second = is_adjacent ? dim % 2 : dim >= rope.n_pairs;
        const int32_t distance = is_adjacent ? 1 : rope.n_pairs;
        const int32_t pair = is_adjacent ? dim / 2 : dim - (is_second ? distance : 0);
        const float partner = is_second ? normalized(dim - distance) : -normalized(dim + distance);
        return normalized(dim) * angles[pair] + partner * angles[rope.n_pairs + pair];
    }

    /* 0 past the end. */
    DEVICE float prepared(int32_t dim) const {
        return turned(dim) * gain;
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
    raw_head query = {job.queries + index * job.key_size, job.key_size, job.query_norm, job.rope,
                      angles_of(job, row)};
    if (job.scores.growth_period)
        query.gain = job.scores.gain_at(job.batch.positions[step_row_of(job, row)]);
    return query;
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

DEVICE float *log_total_of(const attention_job &job, int32_t row, int32_t head) {
    return job.log_totals ? job.log_totals + row * job.n_heads * job.group_size + head : nullptr;
}

/* A warp puts a head into shared memory. With a basis (cache_rows.h), it is a key or a query in that. */
DEVICE void load_head(float *x, raw_head head, const float *basis, bool is_query) {
    head = measured<WARP_LANES>(head);
    for (int32_t dim = lane_index(); dim < head.size; dim += WARP_LANES) {
        const float plain = head.prepared(dim);
        x[dim] = !basis     ? plain
                 : is_query ? plain / basis[head.size + dim]
                            : (plain - basis[dim]) * basis[head.size + dim];
    }
    __syncwarp();
}

/* What surrounds attention whose heads are stored first, by a kernel of their own. */
struct cache_job : attention_job {
    const float *key_basis;
    int32_t stored_key_size, stored_value_size;
    int32_t n_watched, max_pages;
    bool keeps_choices;
    bool finishes_output;               /* from stored_out; otherwise that is `out` */
    float *stored_queries, *stored_out; /* laid out as `queries` and `out`, in the stored sizes */
    float *unturned_queries;            /* with sparsity: prepared, and in the keys' basis */

    DEVICE const float *basis_of(int32_t head) const {
        return key_basis ? key_basis + head * 2 * key_size : nullptr;
    }
};

void store_heads(step &s, const cache_job &job);
void choose_pages(step &s, const cache_job &job);
void finish_heads(step &s, const cache_job &job); /* and sketches the pages that are full */

constexpr int32_t MAX_FLASH_SIZE = 256, MAX_WIDE_KEY_SIZE = 576, MAX_WIDE_VALUE_SIZE = 512;

inline bool has_wide_heads(const attention_job &job) {
    return larger(job.key_size, job.value_size) > MAX_FLASH_SIZE;
}

void attend_plainly(step &s, const attention_job &job);
/* The others need a positive scale, and values in fours. */
void attend_in_decoding(step &s, const attention_job &common); /* not with wide heads */
void attend_in_prefill(step &s, const attention_job &job);     /* likewise */
void attend_widely(step &s, const attention_job &common);      /* with stored heads, and keys in pairs */
void attend_in_packs(step &s, const attention_job &job);       /* in decoding, in a full layer */

} // namespace infer

#endif
