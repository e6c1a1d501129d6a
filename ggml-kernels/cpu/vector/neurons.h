/* Applying a neuron_mask to one group of a token's neurons, and the gate that follows it. */
#include "cpu/vector/math.h"

/* Magnitudes are compared by their bits, in which a NaN is the largest. */
typedef struct neuron_group {
    _Alignas(vec) int32_t magnitudes[MASK_GROUP];
} neuron_group;

static int32_t count_below(const neuron_group *group, int32_t limit) {
    ivec counts = {0};
    unrolled_for (int i = 0; i < MASK_GROUP; i += LANES)
        counts -= (ivec)load_bytes(group->magnitudes + i) < limit;
    return (int32_t)vec_sum(vec_from_ints(counts));
}

/* A limit that has `n_wanted` magnitudes below it. If ties allow none, the highest that has fewer. */
static int32_t find_limit(int32_t *n_below, const neuron_group *group, int32_t n_wanted) {
    int32_t limit = 0;
    *n_below = 0;
    for (int32_t bit = 1 << 30; bit > 0 && *n_below < n_wanted; bit /= 2) {
        const int32_t count = count_below(group, limit | bit);
        limit |= count <= n_wanted ? bit : 0;
        *n_below = count <= n_wanted ? count : *n_below;
    }
    return limit;
}

static void silence_neurons(float *x, neuron_mask mask, int32_t n) {
    neuron_group group;
    for (int32_t i = 0; i < MASK_GROUP; i++)
        group.magnitudes[i] = i < n ? (int32_t)(float_to_bits(x[i]) & INT32_MAX) : INT32_MAX;
    const int32_t n_quiet = mask.threshold > 0 ? 0 : count_quiet(mask.share, n);
    int32_t n_below = 0;
    const int32_t limit =
        mask.threshold > 0 ? (int32_t)float_to_bits(mask.threshold) : find_limit(&n_below, &group, n_quiet);
    for (int32_t i = 0; i < n; i += LANES) {
        const ivec is_loud = (ivec)load_bytes(group.magnitudes + i) >= limit;
        vec_store_upto(x + i, (vec)((ivec)vec_load_upto(x + i, n - i) & is_loud), n - i);
    }
    for (int32_t i = n - 1; n_below < n_quiet; i--)
        if (group.magnitudes[i] == limit) {
            x[i] = 0;
            n_below++;
        }
}

static void gate_loud_neurons(float *out, const float *gates, const float *x, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES) {
        const vec gate = vec_load_upto(gates + i, n - i);
        vec_store_upto(out + i, (vec)((ivec)(gate * vec_load_upto(x + i, n - i)) & (gate != 0)), n - i);
    }
}
