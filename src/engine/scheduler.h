/* Decides what each step computes. It sees tokens and pages, never a tensor.
 *
 * A step gives every running job one token, and what is left of its budget to the prompts, oldest first. So a
 * long prompt is read in chunks and never stalls a reply. Nor does it stall a short prompt, since the one
 * that is nearest its end may take half. If the cache has a limit, the oldest job always
 * proceeds: younger ones give up their pages and are recomputed later, to the same bits.
 *
 * A job starts from the longest prefix that a kept cache or a running job has, and waits if a running job is
 * about to read more of it.
 *
 * Where attention is mutual, a job starts only if the step has room for all of it, and leaves no cache
 * behind.
 *
 * A planned step may also check drafts: guesses at a job's next tokens, which use only what the plan left. */
#ifndef INFER_ENGINE_SCHEDULER_H
#define INFER_ENGINE_SCHEDULER_H

#include "kv/prefixes.h"

/* Windows and recurrent states cannot go back, so a job leaves snapshots where others are likely to part from
 * its prompt. */
enum {
    SNAPSHOT_AT_BRANCH,
    SNAPSHOT_NEAR_END,
    N_SNAPSHOTS
};

typedef struct job {
    struct job *next;    /* in order of starting, and then of arrival */
    infer_token *tokens; /* the prompt, then the reply so far */
    size_t tokens_capacity;
    int32_t n_tokens, n_prompt;
    int32_t next_output; /* logits are wanted from this position on */
    int32_t n_context;   /* as infer_request.n_context_tokens */
    int32_t second_text; /* the position from which tokens have type 1; 0: none has */
    adapter_mix mix;
    kv_adapters adapters; /* the same ones */
    bool may_reuse;
    bool wants_only_first; /* of the outputs: that of position 0, where next_output then starts */

    /* The scheduler's own. */
    kv_sequence *cache; /* NULL while the job waits */
    kv_replay replay;
    int32_t snapshots[N_SNAPSHOTS]; /* lengths, or 0 */
    bool needs_tending;             /* its cache has reached a point at which eviction has work */
    int32_t n_reused;               /* tokens whose cache came from an earlier job */
    int32_t n_planned;              /* rows in the current step */
    int32_t n_outputs;              /* of those, the last so many give logits, or only the first */
    int32_t n_drafted;              /* and of those, the last so many are a draft, which follows n_tokens */
    bool is_too_large;              /* for the cache's limit, even alone */
} job;

typedef struct scheduler_limits {
    int32_t max_step_tokens, max_outputs, max_running; /* in descending order */
    uint64_t max_cache_bytes, max_reuse_bytes;
    /* Then no job may reuse a cache or be longer than a step, and max_outputs is max_step_tokens. */
    bool is_mutual;
} scheduler_limits;

typedef struct scheduler {
    kv_store *store;
    scheduler_limits limits;
    int32_t step_limit;   /* if above 0, it lowers max_step_tokens, to no less than a row for each job */
    uint64_t cache_limit; /* max_cache_bytes, or what was held when `full_device` could give no more */
    const compute_device *full_device;
    job *jobs, **last_link;
    int32_t n_jobs, n_running; /* the running jobs are the first in the list */
    prefix_index prefixes;

    step_batch batch;
    int32_t *tokens, *positions, *token_types, *selected_rows;
    bool *is_sparse;
    batch_segment *segments;
} scheduler;

/* False if memory ran out; release the scheduler even then. */
bool infer_scheduler_init(scheduler *s, kv_store *store, const kv_losses *losses,
                          const scheduler_limits *limits);

/* Remove all jobs first. */
void infer_scheduler_release(scheduler *s);

/* The job stays the caller's, but its tokens now belong to the scheduler, which frees them after removal. */
void infer_scheduler_add(scheduler *s, job *j);
void infer_scheduler_remove(scheduler *s, job *j);

/* The job whose cache holds the most, and of equals the youngest, even if it waits. NULL if there is none. */
const job *infer_scheduler_find_largest(const scheduler *s);

/* What the job will hold besides its own slots, at most. */
uint64_t infer_scheduler_overhead(const scheduler *s, const job *j);

/* Fills s->batch, which may be empty, with the jobs' rows in the order of the list. Each job in it has room
 * for one more token. False if the host's memory ran out, which changes no job's result, or if the pool has a
 * fault. */
bool infer_scheduler_plan(scheduler *s);

/* How many rows could join the planned step, and could follow one job's tokens in it; not above 0 if none. */
int32_t infer_scheduler_count_spare_rows(const scheduler *s);
int32_t infer_scheduler_count_room(const scheduler *s, const job *j);

/* For a job whose planned rows reach its last token. Adds as much of the draft as finds memory, which only
 * kept caches give up. The caller keeps to the job's room and the step's limits, and then rebuilds the batch.
 * The pool may have a fault afterwards. */
void infer_scheduler_add_draft(scheduler *s, job *j, const infer_token *draft, int32_t n_tokens);
void infer_scheduler_build_batch(scheduler *s);

/* After the batch has run. */
void infer_scheduler_commit(scheduler *s);

/* After the commit, and before the job is planned again or removed. The caller has lowered next_output to the
 * first row of a wrong guess, if there was one. A recurrent state then loses all of the step's rows, and the
 * next step reads the right ones again. */
void infer_scheduler_settle_draft(job *j);

#endif
