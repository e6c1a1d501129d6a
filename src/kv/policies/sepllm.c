/* SepLLM (Chen et al., 2024): a separator stands for the words before it. Half of the budget is a window, and
 * the newest separators take the rest. What they leave widens the window. */
#include "kv/policies/policy.h"

static void score(const layer_view *layer) {
    for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++)
        for (int32_t slot = 0; slot < head->n_slots; slot++)
            head->scores[slot] =
                head->n_slots - slot <= layer->n_kept / 2 || head->classes[slot] != TOKEN_WORD;
}

const kv_policy infer_policy_sepllm = {"sepllm", score, .scope = SCOPE_HEAD};
