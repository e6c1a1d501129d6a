/* Normalizes, turns and rounds heads for flash attention. A team of lanes has a head, and a lane a strip. */
#ifndef INFER_CUDA_ATTENTION_HEADS_CUH
#define INFER_CUDA_ATTENTION_HEADS_CUH

#include "cuda/attention/job.cuh"
#include "cuda/products/input.cuh"

namespace infer {

ANYWHERE constexpr int team_lanes(int size) {
    return size <= 64 ? 8 : size <= 128 ? 16 : 32;
}

/* Two runs of four floats. */
DEVICE octet load_quads(const float *first, const float *second) {
    const float4 a = *reinterpret_cast<const float4 *>(first), b = *reinterpret_cast<const float4 *>(second);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE octet load_strip(const float *head, int32_t dim, bool is_wanted) {
    return is_wanted ? load_quads(head + dim, head + dim + 4) : octet{};
}

/* For sizes that split a strip. */
template <int TEAM_LANES> DEVICE uint4 prepare_dim_by_dim(raw_head head, int32_t first) {
    wait_for_previous_kernel();
    head = measured<TEAM_LANES>(head);
    uint4 strip = {};
#pragma unroll 1
    for (int32_t dim = first; dim < first + STRIP_DIMS; dim += 2)
        strip = {strip.y, strip.z, strip.w, saturated_pair(head.prepared(dim), head.prepared(dim + 1))};
    return strip;
}

template <int TEAM_LANES>
DEVICE void normalize_strip(octet &x, const raw_head &head, bool is_normalized, const octet &gain,
                            const octet &bias) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < STRIP_DIMS; i++)
        sum += x.values[i];
    sum = team_sum<TEAM_LANES>(sum);
    const float mean = is_normalized && head.norm.subtracts_mean ? __fdividef(sum, (float)head.size) : 0;
#pragma unroll
    for (int i = 0; i < STRIP_DIMS; i++) {
        x.values[i] -= mean;
        squares += x.values[i] * x.values[i];
    }
    const float inverse_deviation =
        rsqrtf(__fdividef(team_sum<TEAM_LANES>(squares), (float)head.size) + head.norm.epsilon);
#pragma unroll
    for (int i = 0; i < STRIP_DIMS && is_normalized; i++)
        x.values[i] = x.values[i] * inverse_deviation * gain.values[i] + bias.values[i];
}

/* This lane's strip in F16, or zeros past the head's end. The whole warp calls it, so it branches only on the
 * job; a team with nothing to do passes an empty head. It waits for the previous kernel as late as it can,
 * and then for memory only once. */
template <int TEAM_LANES> DEVICE uint4 prepare_strip(const attention_job &job, const raw_head &head) {
    const int32_t dim = lane_index() % TEAM_LANES * STRIP_DIMS, n_pairs = job.rope.n_pairs;
    if ((job.key_size | job.value_size | n_pairs) % STRIP_DIMS != 0)
        return prepare_dim_by_dim<TEAM_LANES>(head, dim);

    const bool is_normalized = head.norm.gain && dim < head.size, is_turned = dim < 2 * head.rope.n_pairs;
    const bool is_adjacent = job.rope.pairing == ROPE_ADJACENT, is_second = dim >= n_pairs;
    const octet gain = load_strip(head.norm.gain, dim, is_normalized);
    const octet bias = load_strip(head.norm.bias, dim, is_normalized && head.norm.bias);
    const int32_t pair = is_adjacent ? dim / 2 : dim - (is_second ? n_pairs : 0);

    wait_for_previous_kernel();
    octet x = load_strip(head.values, dim, dim < head.size);
    octet angles[2] = {}; /* each has four cosines and their sines */
    if (is_turned)
        angles[0] = load_quads(head.angles + pair, head.angles + n_pairs + pair);
    if (is_turned && !is_adjacent)
        angles[1] = load_quads(head.angles + pair + 4, head.angles + n_pairs + pair + 4);

    if (job.query_norm.gain || job.key_norm.gain)
        normalize_strip<TEAM_LANES>(x, head, is_normalized, gain, bias);

    float *v = x.values;
    if (is_adjacent) {
#pragma unroll
        for (int i = 0; i < STRIP_DIMS && is_turned; i += 2) {
            const float cosine = angles[0].values[i / 2], sine = angles[0].values[4 + i / 2], first = v[i];
            v[i] = first * cosine - v[i + 1] * sine;
            v[i + 1] = v[i + 1] * cosine + first * sine;
        }
    } else {
        const int distance = is_turned ? n_pairs / STRIP_DIMS : 0;
        const int partner_lane = lane_index() + (is_second ? -distance : distance);
#pragma unroll
        for (int i = 0; i < STRIP_DIMS; i++) {
            const float partner = __shfl_sync(ALL_LANES, v[i], partner_lane);
            const float cosine = angles[i / 4].values[i % 4], sine = angles[i / 4].values[4 + i % 4];
            v[i] = is_turned ? v[i] * cosine + (is_second ? partner : -partner) * sine : v[i];
        }
    }
#pragma unroll
    for (int i = 0; i < STRIP_DIMS; i++)
        v[i] *= head.gain;
    return {saturated_pair(v[0], v[1]), saturated_pair(v[2], v[3]), saturated_pair(v[4], v[5]),
            saturated_pair(v[6], v[7])};
}

/* Where this lane's strip of a new key or value belongs; NULL past the head's end. */
DEVICE uint4 *place_in_page(const attention_job &job, uint8_t *page, int32_t slot, bool is_value, int strip) {
    if (strip >= (is_value ? job.page.n_value_strips : job.page.n_key_strips))
        return nullptr;
    return reinterpret_cast<uint4 *>(page + (is_value ? job.page.values_offset : 0) +
                                     strip_offset(strip, slot));
}

} // namespace infer

#endif
