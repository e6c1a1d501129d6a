#include "kv/policies/policy.h"

#include "base/memory.h"
#include "formats/half.h"

const kv_policy *infer_policy_at(size_t index) {
    static const kv_policy *const all[] = {
        &infer_policy_auto,      &infer_policy_window,    &infer_policy_sepllm, &infer_policy_fastgen,
        &infer_policy_compactor, &infer_policy_kvcompose, &infer_policy_random};
    return index < COUNT(all) ? all[index] : NULL;
}

/* SplitMix64's mixing function. */
float infer_policy_noise(int32_t a, int32_t b) {
    uint64_t x = ((uint64_t)(uint32_t)a << 32 | (uint32_t)b) + 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return (float)(x >> 40) * 0x1p-24f;
}

void infer_policy_smooth(float *out, const float *x, int32_t n_slots, int32_t radius) {
    for (int32_t slot = 0; slot < n_slots; slot++) {
        const int32_t first = slot - radius > N_SINKS ? slot - radius : N_SINKS;
        const int32_t end = slot + radius < n_slots ? slot + radius + 1 : n_slots;
        float sum = 0;
        for (int32_t i = first; i < end; i++)
            sum += x[i];
        out[slot] = slot < N_SINKS ? 0 : sum / (float)(end - first);
    }
}

float infer_policy_threshold(const float *x, int32_t n, int32_t n_wanted) {
    uint32_t bits = 0;
    for (uint32_t bit = 1u << 30; bit > 0; bit /= 2) {
        const float tried = float_from_bits(bits | bit);
        int32_t n_reaching = 0;
        for (int32_t i = 0; i < n; i++)
            n_reaching += x[i] >= tried;
        bits |= n_reaching >= n_wanted ? bit : 0;
    }
    return float_from_bits(bits);
}

void infer_policy_mean_recent(float *out, const layer_view *layer, const head_view *head) {
    for (int32_t slot = 0; slot < head->n_slots; slot++)
        out[slot] = mean_of_query_heads(head->recent + slot, layer->group_size, layer->stride);
}
