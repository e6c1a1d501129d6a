/* FastGen (Ge et al., 2023): each head keeps the first of five nested sets that recovers enough of its
 * attention. A slot's score is the attention that its head would miss without the slot's set, so the budget
 * settles what is enough. The most demanding query head decides for its group. */
#include "kv/policies/policy.h"

enum slot_set {
    SPECIAL,
    PUNCTUATION,
    FREQUENT,
    LOCAL,
    EVERYTHING,
    N_SETS
};

#define SET_SHARE 0.3f  /* of the slots: those that are frequent, and those that are local */
#define TIE_BREAK 0.01f /* if the budget ends inside a set, its least attended slots go */

/* The first set that has the slot. head->spare is the mean attention. */
static enum slot_set set_of(const head_view *head, int32_t slot, float least_frequent) {
    return head->classes[slot] == TOKEN_SPECIAL                                ? SPECIAL
           : head->classes[slot] == TOKEN_SEPARATOR                            ? PUNCTUATION
           : head->spare[slot] >= least_frequent                               ? FREQUENT
           : (float)(head->n_slots - slot) <= SET_SHARE * (float)head->n_slots ? LOCAL
                                                                               : EVERYTHING;
}

static void score_head(const layer_view *layer, const head_view *head) {
    infer_policy_mean_recent(head->spare, layer, head);
    const float least_frequent =
        infer_policy_threshold(head->spare, head->n_slots, (int32_t)(SET_SHARE * (float)head->n_slots));
    float most_missed[N_SETS] = {0};
    for (int32_t g = 0; g < layer->group_size; g++) {
        const float *attention = head->recent + (size_t)g * (size_t)layer->stride;
        float added[N_SETS] = {0}, missed = 0;
        for (int32_t slot = 0; slot < head->n_slots; slot++)
            added[set_of(head, slot, least_frequent)] += attention[slot];
        for (int set = N_SETS; set-- > 0;) {
            missed += added[set];
            most_missed[set] = missed > most_missed[set] ? missed : most_missed[set];
        }
    }
    for (int32_t slot = 0; slot < head->n_slots; slot++) {
        const float neglect = 1 / (1 + head->spare[slot] * (float)head->n_slots);
        head->scores[slot] = most_missed[set_of(head, slot, least_frequent)] * (1 - TIE_BREAK * neglect);
    }
}

static void score(const layer_view *layer) {
    for (const head_view *head = layer->heads; head < layer->heads + layer->n_heads; head++)
        score_head(layer, head);
}

const kv_policy infer_policy_fastgen = {"fastgen", score, NEEDS_RECENT, SCOPE_MODEL};
