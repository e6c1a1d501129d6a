/* The sinks and the newest tokens (StreamingLLM: Xiao et al., 2023). Ties go to the newer slot, so equal
 * scores are all that it takes. */
#include "kv/policies/policy.h"

static void score(const layer_view *layer) {
    for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++)
        memset(head->scores, 0, (size_t)head->n_slots * sizeof *head->scores);
}

const kv_policy infer_policy_window = {"window", score, .scope = SCOPE_HEAD};
