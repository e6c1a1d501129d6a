/* The blend that measured best. A replay finds what any later question could ask for, the newest rows show
 * what the text is about now, and a quarter of the budget is a window. A cap allows no replay, and there no
 * blend did clearly better than Compactor. */
#include <math.h>

#include "kv/policies/policy.h"

enum {
    SMOOTHING_RADIUS = 2
};

#define RECENT_WEIGHT 4.0f

static void score(const layer_view *layer) {
    for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++) {
        infer_policy_mean_recent(head->spare, layer, head);
        infer_policy_smooth(head->scores, head->spare, head->n_slots, SMOOTHING_RADIUS);
        for (int32_t slot = 0; slot < head->n_slots; slot++)
            head->scores[slot] = head->n_slots - slot <= layer->n_kept / 4
                                     ? INFINITY
                                     : head->tallies[slot] + RECENT_WEIGHT * head->scores[slot];
    }
}

const kv_policy infer_policy_auto = {"auto", score, NEEDS_RECENT | NEEDS_REPLAY, SCOPE_MODEL,
                                     .under_cap = &infer_policy_compactor};
