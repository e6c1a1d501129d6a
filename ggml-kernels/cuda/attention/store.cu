/* Heads on their way into and out of a cache that is quantized, watched, sketched, latent or wide. A warp has
 * one head, in shared memory, and a lane one dimension of each group. cache_rows.h says what is done to them.
 */
#include "cuda/attention/job.cuh"

namespace infer {
namespace {

static_assert(ROW_GROUP == WARP_LANES);

DEVICE uint16_t saturated_half(float x) {
    return (uint16_t)saturated_pair(x, 0);
}

/* Pads and turns, unless the type is F16. */
DEVICE void turn(float *x, row_type type, int32_t size, int32_t n_stored) {
    if (type == ROW_F16)
        return;
    const int32_t span = smaller<int32_t>(n_stored & -n_stored, MAX_TURN_SPAN);
    const float gain = 1 / sqrtf((float)span);
    for (int32_t dim = lane_index(); dim < n_stored; dim += WARP_LANES)
        x[dim] = dim < size ? x[dim] * gain : 0;
    for (int32_t distance = 1; distance < span; distance *= 2) {
        __syncwarp();
        for (int32_t pair = lane_index(); pair < n_stored / 2; pair += WARP_LANES) {
            const int32_t first = 2 * pair - (pair & (distance - 1));
            const float a = x[first], b = x[first + distance];
            x[first] = a + b;
            x[first + distance] = a - b;
        }
    }
    __syncwarp();
}

/* ---- In ---- */

/* The warp's value of largest magnitude. A NaN wins. */
DEVICE float extreme_of(float x) {
    uint32_t key = __float_as_uint(x) << 1 | __float_as_uint(x) >> 31;
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2)
        key = larger(key, __shfl_xor_sync(ALL_LANES, key, distance));
    return __uint_as_float(key >> 1 | key << 31);
}

DEVICE float nearest_code(float x, float low, float high) {
    return rintf(fminf(fmaxf(x, low), high));
}

DEVICE float fit_four_bits(float x, float extreme) {
    float best_scale = extreme / -8, best_energy = 0;
    for (int grid = 0; grid < N_Q4_GRIDS; grid++) {
        const float code =
            nearest_code(x * (-(Q4_FIRST_REACH + (float)grid * Q4_REACH_STEP) / extreme), -8, 7);
        const float product = warp_sum(code * x), square = warp_sum(code * code);
        if (product * product / square > best_energy) {
            best_energy = product * product / square;
            best_scale = product / square;
        }
    }
    return best_scale;
}

DEVICE void store_group(uint8_t *part, row_type type, group_place place, float x) {
    const float extreme = extreme_of(x);
    const uint16_t bits = saturated_half(type == ROW_Q8 ? fabsf(extreme) / 127 : fit_four_bits(x, extreme));
    const float scale = floats_of(bits).x, scaled = x * (scale != 0 ? 1 / scale : 0);
    const int code =
        (int)(type == ROW_Q8 ? nearest_code(scaled, -127, 127) : nearest_code(scaled, -8, 7) + 8);
    const int partner = __shfl_xor_sync(ALL_LANES, code, ROW_GROUP / 2);
    if (type == ROW_Q8 || lane_index() < ROW_GROUP / 2)
        part[place.codes + lane_index()] = (uint8_t)(type == ROW_Q8 ? code : code | partner << 4);
    if (lane_index() == 0)
        *reinterpret_cast<uint16_t *>(part + place.scale) = bits;
}

DEVICE void store_row(uint8_t *part, row_type type, int32_t slot, float *x, int32_t size, int32_t n_stored) {
    turn(x, type, size, n_stored);
    for (int32_t dim = lane_index(); type != ROW_F16 && dim < n_stored; dim += WARP_LANES)
        store_group(part, type, place_of_group(type, dim / ROW_GROUP, slot), x[dim]);
    for (int32_t dim = lane_index(); type == ROW_F16 && dim < round_up(size, STRIP_DIMS); dim += WARP_LANES)
        reinterpret_cast<uint16_t *>(part + strip_offset(dim / STRIP_DIMS, slot))[dim % STRIP_DIMS] =
            saturated_half(dim < size ? x[dim] : 0);
}

/* Rows that a later one of the step would overwrite are not watched. */
DEVICE void store_query(const cache_job &job, int32_t row, int32_t head, int32_t in_group, float *x) {
    const int32_t query = head * job.group_size + in_group, size = job.stored_key_size;
    const size_t index = (size_t)row * job.n_heads * job.group_size + query;
    load_head(x, query_head(job, row, query), job.basis_of(head), true);
    for (int32_t dim = lane_index(); job.unturned_queries && dim < job.key_size; dim += WARP_LANES)
        job.unturned_queries[index * job.key_size + dim] = x[dim];
    turn(x, job.page.key_type, job.key_size, size);
    for (int32_t dim = lane_index(); dim < size; dim += WARP_LANES)
        job.stored_queries[index * size + dim] = x[dim];
    if (job.n_watched == 0)
        return;

    const int32_t segment = job.batch.row_segments[row];
    const head_cache cache = whole_cache_of(job, segment, head);
    uint16_t *watched = list_of(job, segment, head).queries;
    const bool is_watched = watched && cache.segment.first_row + cache.segment.n_rows - row <= job.n_watched;
    for (int32_t dim = lane_index(); is_watched && dim < size; dim += WARP_LANES)
        watched[(cache.slot_of(row) % job.n_watched * job.group_size + in_group) * size + dim] =
            saturated_half(x[dim] * job.scores.scale);
}

/* The grid is [each query, then the key and the value if they are to be stored][KV head][row]. */
__global__ void store_head(cache_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t row = (int32_t)blockIdx.x, head = (int32_t)blockIdx.y, in_group = (int32_t)blockIdx.z;
    float *x = reinterpret_cast<float *>(shared_memory());
    if (in_group < job.group_size)
        return store_query(job, row, head, in_group, x);

    const head_cache cache = whole_cache_of(job, job.batch.row_segments[row], head);
    const int32_t slot = cache.slot_of(row);
    uint8_t *page = cache.page_of(job, slot);
    if (in_group == job.group_size) {
        load_head(x, key_head(job, row, head), job.basis_of(head), false);
        store_row(page, job.page.key_type, slot, x, job.key_size, job.stored_key_size);
        if (lane_index() == 0)
            stored_position(job, page, slot) = job.batch.positions[row];
        return;
    }
    load_head(x, value_head(job, row, head), nullptr, false);
    store_row(page + job.page.values_offset, job.page.value_type, slot, x, job.value_size,
              job.stored_value_size);
}

/* ---- Out ---- */

/* In its basis, and padded to the sketch's size. */
DEVICE void load_stored_key(float *x, const cache_job &job, const uint8_t *page, int32_t slot) {
    const int32_t n_stored = job.stored_key_size;
    for (int32_t dim = lane_index(); dim < n_stored; dim += WARP_LANES)
        x[dim] = stored_value(page, job.page.key_type, slot, dim);
    turn(x, job.page.key_type, n_stored, n_stored);
    for (int32_t dim = lane_index(); dim < job.page.sketch_size; dim += WARP_LANES)
        x[dim] = dim < job.key_size ? x[dim] : 0;
}

/* Shared memory is a key, and each dimension's highest and lowest value. */
DEVICE void sketch_page(const cache_job &job, uint8_t *page, float *x) {
    const int32_t size = job.page.sketch_size, lane = lane_index();
    float *highest = x + size, *lowest = highest + size;
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot++) {
        load_stored_key(x, job, page, slot);
        for (int32_t dim = lane; dim < size; dim += WARP_LANES) {
            highest[dim] = slot == 0 ? x[dim] : fmaxf(highest[dim], x[dim]);
            lowest[dim] = slot == 0 ? x[dim] : fminf(lowest[dim], x[dim]);
        }
    }
    uint16_t *halves = reinterpret_cast<uint16_t *>(page + job.page.sketch_offset());
    uint32_t *words = reinterpret_cast<uint32_t *>(halves + 2 * size);
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot++) {
        load_stored_key(x, job, page, slot);
        for (int32_t dim = lane; dim < size; dim += WARP_LANES) {
            const float step = (highest[dim] - lowest[dim]) / SKETCH_RANGE_STEPS;
            const float low = (highest[dim] + lowest[dim]) / 2 - 1.5f * step;
            const uint32_t code = (uint32_t)nearest_code((x[dim] - low) * (step > 0 ? 1 / step : 0), 0, 3);
            const uint32_t word = team_sum<16>(code << (lane % 4 * 8 + lane % 16 / 4 * 2));
            if (lane % 16 == 0)
                words[dim / 16 * PAGE_SLOTS + slot] = word;
            if (slot == 0) {
                halves[dim] = saturated_half(low);
                halves[size + dim] = saturated_half(step);
            }
        }
    }
}

/* What the slots keep of a softmax beside its sink. In a basis, their scores lack query · centres. */
DEVICE float share_of_slots(const cache_job &job, int32_t row, int32_t query, const float *centres) {
    const raw_head raw = measured<WARP_LANES>(query_head(job, row, query));
    float lack = 0;
    for (int32_t dim = lane_index(); centres && dim < job.key_size; dim += WARP_LANES)
        lack += raw.prepared(dim) * centres[dim];
    const float level = *log_total_of(job, row, query) + warp_sum(lack) * job.scores.scale;
    return 1 / (1 + exp2f(job.scores.sink(query) - level));
}

/* A latent value is turned back as the end of a key, and taken out of the keys' basis. */
DEVICE void finish_output(const cache_job &job, int32_t row, int32_t head, int32_t in_group, float *x) {
    const int32_t query = head * job.group_size + in_group, first = job.page.first_value_dim;
    const int32_t end = first + job.stored_value_size;
    const float *stored =
        job.stored_out + ((size_t)row * job.n_heads * job.group_size + query) * job.stored_value_size;
    for (int32_t dim = lane_index(); dim < end; dim += WARP_LANES)
        x[dim] = dim < first ? 0 : stored[dim - first];
    turn(x, job.page.value_type, end, end);
    __syncwarp();

    const float *basis = job.basis_of(head);
    const float share = job.log_totals ? share_of_slots(job, row, query, basis) : 1;
    const int32_t n_skipped = job.page.is_latent ? job.key_size - job.value_size : 0;
    for (int32_t dim = n_skipped + lane_index(); dim < n_skipped + job.value_size; dim += WARP_LANES) {
        const float value =
            job.page.is_latent && basis ? x[dim] / basis[job.key_size + dim] + basis[dim] : x[dim];
        output_head(job, row, query)[dim - n_skipped] = value * share;
    }
}

/* The grid is [the page, and each query if the output needs it][KV head][row]. */
__global__ void finish_head(cache_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t row = (int32_t)blockIdx.x, head = (int32_t)blockIdx.y;
    float *x = reinterpret_cast<float *>(shared_memory());
    if (blockIdx.z > 0)
        return finish_output(job, row, head, (int32_t)blockIdx.z - 1, x);
    if (job.is_stored || job.page.sketch_size == 0)
        return;
    const head_cache cache = whole_cache_of(job, job.batch.row_segments[row], head);
    if (cache.slot_of(row) % PAGE_SLOTS == PAGE_SLOTS - 1)
        sketch_page(job, cache.page_of(job, cache.slot_of(row)), x);
}

launch_shape warp_for_each(const cache_job &job, int32_t n_per_head) {
    const int32_t n_floats =
        larger(3 * job.page.sketch_size, larger(job.stored_key_size, job.stored_value_size));
    return {dim3(job.n_rows, job.n_heads, n_per_head), WARP_LANES, n_floats * (int32_t)sizeof(float)};
}

} // namespace

void store_heads(step &s, const cache_job &job) {
    const int32_t n_stored = job.is_stored ? 0 : job.page.is_latent ? 1 : 2;
    launch(s, store_head, warp_for_each(job, job.group_size + n_stored), job);
}

void finish_heads(step &s, const cache_job &job) {
    launch(s, finish_head, warp_for_each(job, 1 + (job.finishes_output ? job.group_size : 0)), job);
}

} // namespace infer
