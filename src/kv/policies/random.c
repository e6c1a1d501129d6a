/* A baseline to measure the others against: each head keeps tokens by chance. */
#include "kv/policies/policy.h"

static void score(const layer_view *layer) {
    for (int32_t h = 0; h < layer->n_heads; h++) {
        const head_view *head = &layer->heads[h];
        for (int32_t slot = 0; slot < head->n_slots; slot++)
            head->scores[slot] = infer_policy_noise(layer->layer * layer->n_heads + h, head->positions[slot]);
    }
}

const kv_policy infer_policy_random = {"random", score, .scope = SCOPE_HEAD};
