/* Compactor (Chari and Van Durme, 2025): keeps what its chunk attends to and what is unlike other keys, with
 * no need to know the question. Heads share a layer's budget as in AdaKV. */
#include <math.h>

#include "kv/policies/policy.h"

#define LEVERAGE_WEIGHT 0.3f

typedef struct spread {
    double n, sum, squares;
} spread;

static void add_slots(spread *s, const float *x, int32_t n_slots) {
    for (int32_t slot = N_SINKS; slot < n_slots; slot++)
        *s = (spread){s->n + 1, s->sum + x[slot], s->squares + (double)x[slot] * x[slot]};
}

/* Means shift all of a layer's scores alike, so standardizing need only divide. */
static float inverse_deviation(spread s) {
    const double variance = s.squares / s.n - s.sum / s.n * (s.sum / s.n);
    return variance > 0 ? (float)(1 / sqrt(variance)) : 0;
}

static void score(const layer_view *layer) {
    spread attention = {0}, leverage = {0};
    for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++) {
        for (int32_t slot = 0; slot < head->n_slots; slot++)
            head->spare[slot] = head->tallies[slot] * head->value_norms[slot];
        infer_policy_smooth(head->scores, head->spare, head->n_slots, 1);
        add_slots(&attention, head->scores, head->n_slots);
        add_slots(&leverage, head->leverages, head->n_slots);
    }
    const float attention_factor = inverse_deviation(attention);
    const float leverage_factor = LEVERAGE_WEIGHT * inverse_deviation(leverage);
    for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++)
        for (int32_t slot = 0; slot < head->n_slots; slot++)
            head->scores[slot] =
                head->scores[slot] * attention_factor + head->leverages[slot] * leverage_factor;
}

const kv_policy infer_policy_compactor = {"compactor", score, NEEDS_CHUNKS | NEEDS_LEVERAGE, SCOPE_LAYER,
                                          0.2f};
