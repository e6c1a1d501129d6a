#include "engine/scheduler.h"

#include <string.h>

#include "base/memory.h"
#include "integers.h"

enum {
    MIN_SHARED_TOKENS = 32,  /* fewer are worth neither a wait nor a snapshot */
    MIN_TOKENS_TO_END = 128, /* a snapshot near the end costs a step, which a short prompt would notice */
    REWRITTEN_TOKENS = 8 /* at a prompt's end, which a chat's template may spell otherwise in the next turn */
};

static const infer_allocator *allocator_of(const scheduler *s) {
    return s->store->pool.allocator;
}

bool infer_scheduler_init(scheduler *s, kv_store *store, const kv_losses *losses,
                          const scheduler_limits *limits) {
    *s = (scheduler){store, *limits, .cache_limit = limits->max_cache_bytes, .last_link = &s->jobs,
                     .prefixes = {store, *losses}};
    s->tokens = infer_alloc(allocator_of(s), (size_t)limits->max_step_tokens, sizeof *s->tokens);
    s->positions = infer_alloc(allocator_of(s), (size_t)limits->max_step_tokens, sizeof *s->positions);
    s->token_types = infer_alloc(allocator_of(s), (size_t)limits->max_step_tokens, sizeof *s->token_types);
    s->selected_rows = infer_alloc(allocator_of(s), (size_t)limits->max_outputs, sizeof *s->selected_rows);
    s->segments = infer_alloc(allocator_of(s), (size_t)limits->max_running, sizeof *s->segments);
    s->is_sparse = infer_alloc(allocator_of(s), (size_t)limits->max_step_tokens, sizeof *s->is_sparse);
    return s->tokens && s->positions && s->token_types && s->is_sparse && s->selected_rows && s->segments;
}

static kv_text text_of(const job *j) {
    return (kv_text){j->tokens, j->n_context, j->adapters};
}

void infer_scheduler_release(scheduler *s) {
    if (!s->store)
        return;
    infer_prefixes_clear(&s->prefixes);
    infer_release(allocator_of(s), s->tokens);
    infer_release(allocator_of(s), s->positions);
    infer_release(allocator_of(s), s->token_types);
    infer_release(allocator_of(s), s->selected_rows);
    infer_release(allocator_of(s), s->is_sparse);
    infer_release(allocator_of(s), s->segments);
}

void infer_scheduler_add(scheduler *s, job *j) {
    *s->last_link = j;
    s->last_link = &j->next;
    s->n_jobs++;
}

static void unlink_job(scheduler *s, job **link) {
    *link = (*link)->next;
    if (!*link)
        s->last_link = link;
}

static void forget_full_device(scheduler *s) {
    s->cache_limit = s->limits.max_cache_bytes;
    s->full_device = NULL;
}

void infer_scheduler_remove(scheduler *s, job *j) {
    job **link = &s->jobs;
    while (*link != j)
        link = &(*link)->next;
    unlink_job(s, link);
    s->n_jobs--;
    s->n_running -= j->cache != NULL;

    infer_prefixes_disown(&s->prefixes, j);
    infer_replay_abandon(&j->replay);
    if (j->cache && !s->limits.is_mutual)
        infer_prefixes_add(&s->prefixes, (kv_prefix){j->cache, text_of(j)});
    else
        infer_prefix_release((kv_prefix){j->cache, text_of(j)}, s->store);
    j->next = NULL;
    j->cache = NULL;
    j->tokens = NULL;
    if (s->n_jobs == 0)
        forget_full_device(s);
}

/* ---- Which jobs run ---- */

static int32_t most_reusable(const job *j) {
    return j->may_reuse ? j->next_output : 0;
}

static prefix_match match_running(const scheduler *s, const job *j, prefix_match match) {
    for (const job *other = s->jobs; other && other->cache; other = other->next)
        infer_prefix_consider(&match, &s->prefixes.losses, &(kv_prefix){other->cache, text_of(other)},
                              text_of(j), most_reusable(j));
    return match;
}

/* Whether a running job is about to read much more of this one's prompt, and will leave it fit for reuse. */
static bool follows_running_job(const scheduler *s, const job *j, int32_t n_reusable) {
    const kv_losses *losses = &s->prefixes.losses;
    for (job *leader = s->jobs; leader && leader->cache && !losses->eviction.policy; leader = leader->next) {
        const int32_t limit = min_i32(most_reusable(j), leader->n_tokens);
        const int32_t n = infer_prefix_count_common(losses, text_of(j), text_of(leader), limit);
        const int32_t length = infer_kv_length(leader->cache);
        if (n <= length || n < n_reusable + MIN_SHARED_TOKENS)
            continue;
        int32_t *branch = &leader->snapshots[SNAPSHOT_AT_BRANCH];
        if (!infer_kv_keeps_all(s->store))
            *branch = *branch > length ? min_i32(*branch, n) : n;
        return true;
    }
    return false;
}

static void plan_snapshots(const scheduler *s, job *j, prefix_match match) {
    const int32_t wanted[N_SNAPSHOTS] = {match.n_common, j->n_prompt - REWRITTEN_TOKENS};
    static const int32_t least_gain[N_SNAPSHOTS] = {MIN_SHARED_TOKENS, MIN_TOKENS_TO_END};
    const bool takes_any = j->may_reuse && !infer_kv_keeps_all(s->store);
    for (int i = 0; i < N_SNAPSHOTS; i++)
        j->snapshots[i] = takes_any && wanted[i] >= match.n_reusable + least_gain[i] ? wanted[i] : 0;
}

static bool start_job(scheduler *s, job *j, prefix_match match) {
    j->cache = match.sequence ? infer_kv_fork(match.sequence) : infer_kv_create(s->store);
    if (!j->cache)
        return false;
    infer_kv_roll_back(j->cache, match.n_reusable);
    infer_prefixes_touch(&s->prefixes, match.sequence, j, match.n_reusable);
    plan_snapshots(s, j, match);
    j->n_reused = j->n_tokens == j->n_prompt ? match.n_reusable : j->n_reused;
    s->n_running++;
    return true;
}

uint64_t infer_scheduler_overhead(const scheduler *s, const job *j) {
    const kv_losses *losses = &s->prefixes.losses;
    const uint64_t choices = losses->skips_pages ? infer_kv_side_bytes(s->store, SIDE_CHOICE) : 0;
    return choices + infer_eviction_overhead(&losses->eviction, s->store, j->n_context);
}

static uint64_t bytes_to_come(const scheduler *s, const job *j, int32_t n_held) {
    const uint64_t in_the_end = infer_kv_bytes_at(s->store, j->n_tokens),
                   held = infer_kv_bytes_at(s->store, n_held);
    return in_the_end > held ? in_the_end - held : 0;
}

/* Whether all that the job and the running ones already have would fit, so that it is not pushed out again at
 * once. What it would share with them counts once. */
static bool has_room_for(const scheduler *s, const job *j) {
    if (s->n_running == 0 || s->cache_limit == UINT64_MAX)
        return true;
    const bool stays_shared = infer_kv_keeps_all(s->store) && !s->prefixes.losses.eviction.policy;
    const int32_t n_shared = stays_shared ? match_running(s, j, (prefix_match){0}).n_reusable : 0;
    uint64_t n_bytes = s->store->pool.bytes_in_use - s->store->pool.idle_bytes +
                       bytes_to_come(s, j, n_shared / PAGE_SLOTS * PAGE_SLOTS) +
                       infer_scheduler_overhead(s, j);
    for (const job *other = s->jobs; other->cache; other = other->next)
        n_bytes += bytes_to_come(s, other, infer_kv_length(other->cache));
    return n_bytes <= s->cache_limit;
}

static bool fits_in_step(const scheduler *s, const job *j) {
    int32_t n_tokens = j->n_tokens;
    for (const job *other = s->jobs; other->cache; other = other->next)
        n_tokens += other->n_tokens;
    return n_tokens <= s->limits.max_step_tokens;
}

static bool may_start(const scheduler *s, const job *j) {
    return s->n_running < s->limits.max_running && (!s->limits.is_mutual || fits_in_step(s, j)) &&
           has_room_for(s, j);
}

/* A job that waits for another's prefix lets later ones pass. */
static bool start_waiting_jobs(scheduler *s) {
    job **first_waiting = &s->jobs;
    while (*first_waiting && (*first_waiting)->cache)
        first_waiting = &(*first_waiting)->next;
    for (job **link = first_waiting; *link && may_start(s, *link);) {
        job *j = *link;
        const prefix_match match =
            match_running(s, j, infer_prefixes_find(&s->prefixes, text_of(j), most_reusable(j)));
        if (follows_running_job(s, j, match.n_reusable)) {
            link = &j->next;
            continue;
        }
        if (!start_job(s, j, match))
            return false;
        if (link == first_waiting) {
            link = &j->next;
        } else {
            unlink_job(s, link);
            j->next = *first_waiting;
            *first_waiting = j;
        }
        first_waiting = &j->next;
    }
    return true;
}

static void suspend_youngest(scheduler *s) {
    job *j = s->jobs;
    for (int32_t i = 1; i < s->n_running; i++)
        j = j->next;
    infer_prefixes_disown(&s->prefixes, j);
    infer_replay_abandon(&j->replay);
    infer_kv_free(j->cache);
    j->cache = NULL;
    j->n_planned = j->n_outputs = 0;
    s->n_running--;
}

/* ---- Memory ---- */

const job *infer_scheduler_find_largest(const scheduler *s) {
    const job *largest = NULL;
    uint64_t most = 0;
    for (const job *j = s->jobs; j; j = j->next) {
        const uint64_t n_bytes = j->cache ? infer_kv_bytes_held(j->cache) : 0;
        if (n_bytes >= most) {
            largest = j;
            most = n_bytes;
        }
    }
    return largest;
}

static void limit_kept_caches(scheduler *s) {
    const page_pool *pool = &s->store->pool;
    while (s->n_running > 0 && pool->idle_bytes > s->limits.max_reuse_bytes)
        if (!infer_prefixes_reclaim(&s->prefixes, pool->idle_bytes - s->limits.max_reuse_bytes, true))
            break;
}

static uint64_t shortfall(const scheduler *s, uint64_t n_wanted) {
    const uint64_t n_bytes = s->store->pool.bytes_in_use + n_wanted;
    return n_bytes > s->cache_limit ? n_bytes - s->cache_limit : 0;
}

/* Takes something from the kept caches, or else from a younger job. False if nothing is left to take. */
static bool make_way(scheduler *s, const job *j, uint64_t n_bytes) {
    if (infer_prefixes_reclaim(&s->prefixes, n_bytes, false))
        return true;
    if (!j->next || !j->next->cache)
        return false;
    suspend_youngest(s);
    return true;
}

/* ---- Eviction ---- */

static bool is_due(const scheduler *s, const job *j) {
    return infer_eviction_is_due(&s->prefixes.losses.eviction, j->cache, text_of(j));
}

static void take_snapshot(scheduler *s, const job *j) {
    infer_prefixes_add_copy(&s->prefixes, (kv_prefix){j->cache, text_of(j), j});
}

/* A job that shares pages with older ones, and has no room to copy them, waits. */
static bool tend_cache(scheduler *s, job *j) {
    const kv_eviction *eviction = &s->prefixes.losses.eviction;
    while (is_due(s, j) && infer_replay_count_left(&j->replay, j->cache) == 0) {
        if (infer_eviction_is_next(eviction, j->cache, text_of(j)))
            infer_prefixes_let_go(&s->prefixes, j, s->limits.max_reuse_bytes);
        const uint64_t n_lacking =
            j->replay.sequence ? 0 : shortfall(s, infer_eviction_bytes(eviction, j->cache, text_of(j)));
        if (n_lacking > 0 && !make_way(s, j, n_lacking))
            break;
        if (n_lacking == 0 && !infer_eviction_tend(eviction, j->cache, text_of(j), &j->replay))
            return false;
        /* Under a cap, a later job may have to resume from just here. */
        if (n_lacking == 0 && eviction->cap > 0 && j->may_reuse && !infer_kv_keeps_all(s->store)) {
            infer_prefixes_let_go(&s->prefixes, j, s->limits.max_reuse_bytes);
            take_snapshot(s, j);
        }
    }
    return true;
}

/* ---- How much of each ---- */

/* The sequence that the job's rows go to. */
static kv_sequence *target_of(const job *j) {
    return j->replay.sequence ? j->replay.sequence : j->cache;
}

static bool skips_pages(const scheduler *s, const job *j) {
    return s->prefixes.losses.skips_pages && infer_kv_length(j->cache) >= j->n_context;
}

/* The length at which the job's step must end at the latest. */
static int32_t next_stop(const scheduler *s, const job *j) {
    const int32_t length = infer_kv_length(j->cache);
    int32_t end = infer_eviction_next_stop(&s->prefixes.losses.eviction, j->cache, text_of(j));
    if (s->prefixes.losses.skips_pages) /* each such row chooses its own pages */
        end = min_i32(end, skips_pages(s, j) ? length + 1 : j->n_context);
    for (int i = 0; i < N_SNAPSHOTS; i++)
        end = j->snapshots[i] > length ? min_i32(end, j->snapshots[i]) : end;
    return end;
}

static int32_t count_ready_rows(const scheduler *s, const job *j) {
    return j->replay.sequence ? infer_replay_count_left(&j->replay, j->cache)
                              : min_i32(j->n_tokens, next_stop(s, j)) - infer_kv_length(j->cache);
}

static int32_t count_outputs(const job *j) {
    int32_t end = infer_kv_length(j->cache) + j->n_planned;
    end = j->wants_only_first ? min_i32(end, 1) : end;
    return end > j->next_output && !j->replay.sequence ? min_i32(end - j->next_output, j->n_planned) : 0;
}

static int32_t most_rows(const scheduler *s) {
    const bool is_limited = s->step_limit > 0 && !s->limits.is_mutual;
    return min_i32(s->limits.max_step_tokens, is_limited ? s->step_limit : INT32_MAX);
}

static int32_t count_spare_tokens(const scheduler *s) {
    return max_i32(most_rows(s) - s->n_running, 0);
}

/* Of the jobs that could use more than one row, the oldest with the least left to read; or NULL. */
static const job *find_shortest_prompt(const scheduler *s) {
    const job *shortest = NULL;
    int32_t least = INT32_MAX;
    for (const job *j = s->jobs; j && j->cache; j = j->next) {
        const int32_t n_left = j->n_tokens - infer_kv_length(j->cache);
        if (n_left < least && count_ready_rows(s, j) > 1) {
            shortest = j;
            least = n_left;
        }
    }
    return shortest;
}

static void share_budget(scheduler *s) {
    const job *shortest = find_shortest_prompt(s);
    const int32_t n_set_aside =
        shortest ? min_i32(count_ready_rows(s, shortest) - 1, count_spare_tokens(s) / 2) : 0;
    int32_t spare_tokens = count_spare_tokens(s) - n_set_aside;
    int32_t spare_outputs = s->limits.max_outputs - s->n_running;
    for (job *j = s->jobs; j && j->cache; j = j->next) {
        spare_tokens += j == shortest ? n_set_aside : 0;
        j->n_planned = min_i32(count_ready_rows(s, j), 1 + spare_tokens);
        int32_t n_outputs = count_outputs(j), n_allowed = min_i32(n_outputs, 1 + spare_outputs);
        j->n_planned -= n_outputs - n_allowed;
        spare_tokens -= j->n_planned - 1;
        spare_outputs -= n_allowed > 0 ? n_allowed - 1 : 0;
    }
}

static bool reserve_rows(scheduler *s, job *j, int32_t n_rows, int32_t n_tokens) {
    const size_t capacity = align_up((size_t)n_tokens, PAGE_SLOTS) + 1; /* grows only when the cache does */
    return infer_kv_reserve(target_of(j), n_rows) &&
           infer_reserve(allocator_of(s), &j->tokens, &j->tokens_capacity, capacity, sizeof *j->tokens);
}

static bool reserve_pages(scheduler *s, job *j) {
    const bool has_rows = j->n_planned > 0;
    infer_kv_want(j->cache, SIDE_QUERIES,
                  infer_eviction_watches(&s->prefixes.losses.eviction, j->cache, text_of(j)));
    infer_kv_want(j->cache, SIDE_CHOICE, skips_pages(s, j) && !j->replay.sequence);
    while (j->n_planned > 0 && s->cache_limit < UINT64_MAX) {
        const uint64_t n_lacking = shortfall(s, infer_kv_bytes_to_reserve(target_of(j), j->n_planned));
        if (n_lacking == 0)
            break;
        if (!make_way(s, j, n_lacking))
            j->n_planned = s->limits.is_mutual ? 0 : j->n_planned / 2;
    }
    j->is_too_large = has_rows && j->n_planned == 0 && s->n_running == 1;
    j->n_outputs = count_outputs(j);
    return j->n_planned == 0 || reserve_rows(s, j, j->n_planned, j->n_tokens);
}

static void append_rows(scheduler *s, const job *j) {
    step_batch *batch = &s->batch;
    const int32_t first_token = j->replay.sequence
                                    ? j->replay.end - infer_replay_count_left(&j->replay, j->cache)
                                    : infer_kv_length(j->cache);
    s->segments[batch->n_segments++] = (batch_segment){
        batch->n_rows, j->n_planned, infer_kv_lists(target_of(j)), j->mix.count > 0 ? &j->mix : NULL};
    const int32_t first_selected = batch->n_rows + (j->wants_only_first ? 0 : j->n_planned - j->n_outputs);
    for (int32_t i = 0; i < j->n_outputs; i++)
        s->selected_rows[batch->n_selected++] = first_selected + i;
    for (int32_t i = 0; i < j->n_planned; i++) {
        s->tokens[batch->n_rows] = j->tokens[first_token + i];
        s->token_types[batch->n_rows] = j->second_text > 0 && first_token + i >= j->second_text;
        s->is_sparse[batch->n_rows] = first_token + i >= j->n_context;
        s->positions[batch->n_rows++] = infer_kv_position(target_of(j)) + i;
    }
}

void infer_scheduler_build_batch(scheduler *s) {
    s->batch = (step_batch){s->tokens,
                            s->positions,
                            .selected_rows = s->selected_rows,
                            .segments = s->segments,
                            .is_sparse = s->is_sparse,
                            .token_types = s->token_types};
    for (const job *j = s->jobs; j && j->cache; j = j->next)
        if (j->n_planned > 0)
            append_rows(s, j);
    s->batch.page_memory = s->store->pool.memory;
    s->batch.n_pages = (int32_t)s->store->pool.n_pages;
}

static bool fill_batch(scheduler *s) {
    if (!start_waiting_jobs(s))
        return false;
    limit_kept_caches(s);
    for (job *j = s->jobs; j && j->cache; j = j->next)
        if (!tend_cache(s, j))
            return false;
    share_budget(s);
    for (job *j = s->jobs; j && j->cache; j = j->next)
        if (!reserve_pages(s, j))
            return false;
    infer_scheduler_build_batch(s);
    return true;
}

/* What is held now becomes the limit, and the pages of the failed plan are shared out again under it. */
static void accept_full_device(scheduler *s) {
    s->cache_limit = s->store->pool.bytes_in_use;
    s->full_device = s->store->pool.failed_device;
    for (const job *j = s->jobs; j && j->cache; j = j->next)
        infer_kv_roll_back(target_of(j), infer_kv_length(target_of(j)));
}

static bool plan_within_memory(scheduler *s) {
    page_pool *pool = &s->store->pool;
    while (!fill_batch(s)) {
        if (pool->fault)
            return false;
        if (!infer_prefixes_reclaim(&s->prefixes, UINT64_MAX, false)) {
            if (!pool->failed_device)
                return false;
            accept_full_device(s);
        }
        pool->failed_device = NULL;
    }
    return true;
}

bool infer_scheduler_plan(scheduler *s) {
    if (!plan_within_memory(s))
        return false;
    if (!s->full_device || !s->jobs->is_too_large)
        return true;
    forget_full_device(s); /* before a job is given up, see whether the GPU is still full */
    return plan_within_memory(s);
}

void infer_scheduler_commit(scheduler *s) {
    for (job *j = s->jobs; j && j->cache; j = j->next) {
        infer_kv_commit(target_of(j), j->n_planned);
        j->next_output += j->n_outputs;
        j->needs_tending = is_due(s, j);
        for (int i = 0; i < N_SNAPSHOTS; i++)
            if (j->snapshots[i] > 0 && j->snapshots[i] == infer_kv_length(j->cache)) {
                take_snapshot(s, j);
                j->snapshots[i] = 0;
            }
    }
}

/* ---- Drafts ---- */

int32_t infer_scheduler_count_spare_rows(const scheduler *s) {
    return min_i32(most_rows(s) - s->batch.n_rows, s->limits.max_outputs - s->batch.n_selected);
}

int32_t infer_scheduler_count_room(const scheduler *s, const job *j) {
    return next_stop(s, j) - j->n_tokens;
}

static int32_t count_fitting_draft(scheduler *s, const job *j, int32_t n_tokens) {
    while (n_tokens > 0 && s->cache_limit < UINT64_MAX) {
        const uint64_t n_lacking = shortfall(s, infer_kv_bytes_to_reserve(j->cache, j->n_planned + n_tokens));
        if (n_lacking == 0)
            break;
        if (!infer_prefixes_reclaim(&s->prefixes, n_lacking, true))
            n_tokens /= 2;
    }
    return n_tokens;
}

void infer_scheduler_add_draft(scheduler *s, job *j, const infer_token *draft, int32_t n_tokens) {
    page_pool *pool = &s->store->pool;
    infer_kv_want(j->cache, SIDE_MARK, true);
    n_tokens = count_fitting_draft(s, j, n_tokens);
    if (n_tokens == 0 || !reserve_rows(s, j, j->n_planned + n_tokens, j->n_tokens + n_tokens)) {
        infer_kv_want(j->cache, SIDE_MARK, false);
        pool->failed_device = pool->fault ? pool->failed_device : NULL;
        return;
    }
    memcpy(j->tokens + j->n_tokens, draft, (size_t)n_tokens * sizeof *draft);
    j->n_drafted = n_tokens;
    j->n_planned += n_tokens;
    j->n_outputs += n_tokens;
}

void infer_scheduler_settle_draft(job *j) {
    if (j->n_drafted > 0)
        infer_kv_rewind(j->cache, j->next_output);
    j->n_drafted = 0;
}
