/* When a sequence loses slots, and the work that leads up to it. All of it happens at lengths that the
 * settings and the text fix, so neither the size of steps nor a cached prefix changes the result.
 *
 * With a share, there is one eviction, when the text's context has been read. With a cap, there is one
 * whenever the lists have reached it, and each frees a period's worth of slots. */
#ifndef INFER_KV_EVICTION_H
#define INFER_KV_EVICTION_H

#include "kv/policies/policy.h"
#include "kv/sequence.h"
#include "low_rank.h"

enum {
    MIN_CAP = 2 * PAGE_SLOTS
};

/* Zeroed, it evicts nothing. */
typedef struct kv_eviction {
    const kv_policy *policy;
    float share;
    int32_t cap, period;
    int32_t n_chunk_rows, n_recent_rows; /* 0 if the policy has no use for them */
    int32_t n_learned_positions;         /* beyond which the model has none; or 0 */
    int32_t max_position;                /* above which an endless stream is renumbered; or 0 */
    int32_t n_threads;
    const uint8_t *token_classes; /* by token */
} kv_eviction;

/* Of `share` and `max_slots`, one is 0. */
kv_eviction infer_eviction_schedule(const kv_policy *policy, float share, int32_t max_slots,
                                    int32_t context_length, bool is_endless);

/* What a request holds besides its own slots, at most, until its last eviction. */
uint64_t infer_eviction_overhead(const kv_eviction *e, const kv_store *store, int32_t n_context);

/* What tells one mix of adapters from another, in any process. Zeroed past the last. */
typedef struct kv_adapters {
    uint64_t hashes[MAX_ADAPTERS]; /* of their files */
    float scales[MAX_ADAPTERS];
} kv_adapters;

typedef struct kv_text {
    const infer_token *tokens;
    int32_t n_context; /* as infer_request.n_context_tokens */
    kv_adapters adapters;
} kv_text;

/* A piece of the text that is being read a second time, onto a fork. Start from zero. */
typedef struct kv_replay {
    kv_sequence *sequence; /* NULL if none is */
    int32_t first, end;
} kv_replay;

/* The tokens of the piece that have yet to be run. */
int32_t infer_replay_count_left(const kv_replay *replay, const kv_sequence *s);
void infer_replay_abandon(kv_replay *replay);

/* Whether the sequence must be tended before it can grow. */
bool infer_eviction_is_due(const kv_eviction *e, const kv_sequence *s, kv_text text);

/* Whether tending it would rewrite its pages, and what that would take from the pool, at most. */
bool infer_eviction_is_next(const kv_eviction *e, const kv_sequence *s, kv_text text);
uint64_t infer_eviction_bytes(const kv_eviction *e, const kv_sequence *s, kv_text text);

/* Does the next part of what is due. If that leaves a replay with rows, the caller runs them before it calls
 * again. False if memory ran out, when the call may be repeated, or if the pool has a fault. */
bool infer_eviction_tend(const kv_eviction *e, kv_sequence *s, kv_text text, kv_replay *replay);

/* The length at which the next step must end at the latest, or INT32_MAX. */
int32_t infer_eviction_next_stop(const kv_eviction *e, const kv_sequence *s, kv_text text);

/* Whether the policy will want the queries of the next rows. */
bool infer_eviction_watches(const kv_eviction *e, const kv_sequence *s, kv_text text);

/* How much of a sequence can serve a text whose first `n_common` tokens are its own, to the same bits. */
int32_t infer_eviction_resumable(const kv_eviction *e, const kv_sequence *s, kv_text text, int32_t n_common);

#endif
