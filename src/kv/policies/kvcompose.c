/* KVCompose (Akulov et al., 2025), unstructured: a slot is worth the most attention that it gets when the
 * text is read again, plus the mean of that over the layer's heads. It only ever meets whole lists, so a slot
 * is the same token in all of them. */
#include "kv/policies/policy.h"

static void score(const layer_view *layer) {
    for (int32_t slot = 0; slot < layer->heads[0].n_slots; slot++) {
        float sum = 0;
        for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++)
            sum += head->tallies[slot];
        for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++)
            head->scores[slot] = head->tallies[slot] + sum / (float)layer->n_heads;
    }
}

const kv_policy infer_policy_kvcompose = {"kvcompose", score, NEEDS_REPLAY, SCOPE_MODEL};
