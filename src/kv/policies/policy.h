/* An eviction policy only scores slots. The cache gathers what it needs, protects the first and the newest
 * slots, shares out the budget in whole pages, and moves the survivors together. */
#ifndef INFER_KV_POLICY_H
#define INFER_KV_POLICY_H

#include "backend.h"

enum {
    N_SINKS = 4,        /* the first tokens, which draw attention whatever they are */
    N_RECENT_ROWS = 64, /* the most behind head_view.recent */
    MAX_CHUNK_ROWS = 256
};

typedef enum token_class {
    TOKEN_WORD,
    TOKEN_SEPARATOR, /* punctuation or white space */
    TOKEN_SPECIAL    /* a control token, or the first */
} token_class;

enum {
    NEEDS_RECENT = 1 << 0,
    NEEDS_CHUNKS = 1 << 1,
    NEEDS_REPLAY = 1 << 2, /* excludes NEEDS_CHUNKS */
    NEEDS_LEVERAGE = 1 << 3
};

/* The arrays are by slot. Those that a policy does not need hold zeros. */
typedef struct head_view {
    int32_t n_slots;
    const int32_t *positions;
    const uint8_t *classes;
    /* NEEDS_RECENT: the mean attention from the newest rows, for each query head, `stride` apart. */
    const float *recent;
    /* As a mean over the query heads. NEEDS_CHUNKS: the attention from all rows of the slot's own chunk,
     * without a causal mask. NEEDS_REPLAY: the most from any row, as the text is read a second time. */
    const float *tallies;
    const float *leverages, *value_norms; /* NEEDS_LEVERAGE */
    float *scores;                        /* higher ones survive, and of equals the newer */
    float *spare;
} head_view;

typedef struct layer_view {
    int32_t layer, n_heads, group_size, stride;
    int32_t n_kept; /* the budget, as a mean for each head */
    const head_view *heads;
} layer_view;

/* Whose scores compete for the budget. */
typedef enum budget_scope {
    SCOPE_HEAD,
    SCOPE_LAYER,
    SCOPE_MODEL
} budget_scope;

typedef struct kv_policy {
    const char *name;
    void (*score)(const layer_view *layer);
    uint32_t needs;
    budget_scope scope;
    float least_share; /* of the mean budget, that every head gets */
    /* What runs under a cap, if it is another. A replay cannot, since it would read the whole text anew. */
    const struct kv_policy *under_cap;
} kv_policy;

extern const kv_policy infer_policy_auto, infer_policy_compactor, infer_policy_fastgen,
    infer_policy_kvcompose, infer_policy_random, infer_policy_sepllm, infer_policy_window;

/* All of them in turn, and NULL past the last. */
const kv_policy *infer_policy_at(size_t index);

/* ---- Steps that policies share ---- */

/* In [0, 1), and the same on every machine. */
float infer_policy_noise(int32_t a, int32_t b);

/* The mean of each slot and `radius` neighbours on each side. The sinks count for none of them. */
void infer_policy_smooth(float *out, const float *x, int32_t n_slots, int32_t radius);

/* The value that `n_wanted` of `x` reach. They are not negative. */
float infer_policy_threshold(const float *x, int32_t n, int32_t n_wanted);

/* Of the attention that a slot got from each query head of a group. Those values are `stride` apart. */
static inline float mean_of_query_heads(const float *first, int32_t group_size, int32_t stride) {
    float sum = 0;
    for (int32_t g = 0; g < group_size; g++)
        sum += first[(size_t)g * (size_t)stride];
    return sum / (float)group_size;
}

/* That of head->recent, for each slot. */
void infer_policy_mean_recent(float *out, const layer_view *layer, const head_view *head);

#endif
