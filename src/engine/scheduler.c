#include "engine/scheduler.h"

#include "base/memory.h"

static int32_t smaller(int32_t a, int32_t b) {
    return a < b ? a : b;
}

static const infer_allocator *allocator_of(const scheduler *s) {
    return s->store->pool.allocator;
}

bool infer_scheduler_init(scheduler *s, kv_store *store, const scheduler_limits *limits) {
    *s = (scheduler){store, *limits, limits->max_cache_bytes, .last_link = &s->jobs};
    s->tokens = infer_alloc(allocator_of(s), (size_t)limits->max_step_tokens, sizeof *s->tokens);
    s->positions = infer_alloc(allocator_of(s), (size_t)limits->max_step_tokens, sizeof *s->positions);
    s->selected_rows = infer_alloc(allocator_of(s), (size_t)limits->max_outputs, sizeof *s->selected_rows);
    s->segments = infer_alloc(allocator_of(s), (size_t)limits->max_running, sizeof *s->segments);
    return s->tokens && s->positions && s->selected_rows && s->segments;
}

static void replace_previous(scheduler *s, kv_sequence *cache, infer_token *tokens) {
    infer_kv_free(s->previous_cache);
    infer_release(allocator_of(s), s->previous_tokens);
    s->previous_cache = cache;
    s->previous_tokens = tokens;
}

void infer_scheduler_release(scheduler *s) {
    if (!s->store)
        return;
    replace_previous(s, NULL, NULL);
    infer_release(allocator_of(s), s->tokens);
    infer_release(allocator_of(s), s->positions);
    infer_release(allocator_of(s), s->selected_rows);
    infer_release(allocator_of(s), s->segments);
}

void infer_scheduler_add(scheduler *s, job *j) {
    *s->last_link = j;
    s->last_link = &j->next;
    s->n_jobs++;
}

static void forget_full_device(scheduler *s) {
    s->cache_limit = s->limits.max_cache_bytes;
    s->full_device = NULL;
}

void infer_scheduler_remove(scheduler *s, job *j) {
    job **link = &s->jobs;
    while (*link != j)
        link = &(*link)->next;
    *link = j->next;
    if (!j->next)
        s->last_link = link;
    s->n_jobs--;
    s->n_running -= j->cache != NULL;

    if (j->cache)
        replace_previous(s, j->cache, j->tokens);
    else
        infer_release(allocator_of(s), j->tokens);
    j->next = NULL;
    j->cache = NULL;
    j->tokens = NULL;
    if (s->n_jobs == 0)
        forget_full_device(s);
}

/* ---- Which jobs run ---- */

static int32_t count_reusable(const scheduler *s, const job *j) {
    if (!s->previous_cache || !j->may_reuse)
        return 0;
    int32_t limit = smaller(infer_kv_length(s->previous_cache), smaller(j->next_output, j->n_tokens - 1)),
            n = 0;
    while (n < limit && j->tokens[n] == s->previous_tokens[n])
        n++;
    return infer_kv_can_roll_back(s->previous_cache, n) ? n : 0;
}

static bool start_job(scheduler *s, job *j) {
    int32_t n_reusable = count_reusable(s, j);
    j->cache = n_reusable > 0 ? infer_kv_fork(s->previous_cache) : infer_kv_create(s->store);
    if (!j->cache)
        return false;
    infer_kv_roll_back(j->cache, n_reusable);
    j->n_reused = j->n_tokens == j->n_prompt ? n_reusable : j->n_reused;
    s->n_running++;
    return true;
}

/* A job starts only if all that it and the running ones already have would fit, so that it is not pushed out
 * again at once. */
static bool start_waiting_jobs(scheduler *s) {
    const int32_t n_before = s->n_running;
    uint64_t n_bytes = 0;
    for (job *j = s->jobs; j && s->n_running < smaller(s->n_jobs, s->limits.max_running); j = j->next) {
        n_bytes += infer_kv_bytes_at(s->store, j->n_tokens);
        if (j->cache)
            continue;
        if (n_bytes > s->cache_limit && s->n_running > 0)
            break;
        if (!start_job(s, j))
            return false;
    }
    if (s->n_running > n_before)
        replace_previous(s, NULL, NULL);
    return true;
}

static void suspend_youngest(scheduler *s) {
    job *j = s->jobs;
    for (int32_t i = 1; i < s->n_running; i++)
        j = j->next;
    infer_kv_free(j->cache);
    j->cache = NULL;
    j->n_planned = j->n_outputs = 0;
    s->n_running--;
}

/* ---- How much of each ---- */

static int32_t count_outputs(const job *j) {
    int32_t end = infer_kv_length(j->cache) + j->n_planned;
    return end > j->next_output ? smaller(end - j->next_output, j->n_planned) : 0;
}

static void share_budget(scheduler *s) {
    int32_t spare_tokens = s->limits.max_step_tokens - s->n_running;
    int32_t spare_outputs = s->limits.max_outputs - s->n_running;
    for (job *j = s->jobs; j && j->cache; j = j->next) {
        j->n_planned = smaller(j->n_tokens - infer_kv_length(j->cache), 1 + spare_tokens);
        int32_t n_outputs = count_outputs(j), n_allowed = smaller(n_outputs, 1 + spare_outputs);
        j->n_planned -= n_outputs - n_allowed;
        spare_tokens -= j->n_planned - 1;
        spare_outputs -= n_allowed > 0 ? n_allowed - 1 : 0;
    }
}

static bool fits(const scheduler *s, const job *j) {
    return s->cache_limit == UINT64_MAX ||
           s->store->pool.bytes_in_use + infer_kv_bytes_to_reserve(j->cache, j->n_planned) <= s->cache_limit;
}

static bool reserve_pages(scheduler *s, job *j) {
    while (j->n_planned > 0 && !fits(s, j)) {
        if (s->previous_cache)
            replace_previous(s, NULL, NULL);
        else if (j->next && j->next->cache)
            suspend_youngest(s);
        else
            j->n_planned /= 2;
    }
    j->is_too_large = j->n_planned == 0 && s->n_running == 1;
    j->n_outputs = count_outputs(j);
    size_t n_tokens = align_up((size_t)j->n_tokens, PAGE_SLOTS) + 1; /* grows only when the cache does */
    return j->n_planned == 0 ||
           (infer_kv_reserve(j->cache, j->n_planned) &&
            infer_reserve(allocator_of(s), &j->tokens, &j->tokens_capacity, n_tokens, sizeof *j->tokens));
}

static void append_rows(scheduler *s, const job *j) {
    step_batch *batch = &s->batch;
    s->segments[batch->n_segments++] = (batch_segment){batch->n_rows, j->n_planned, infer_kv_lists(j->cache)};
    for (int32_t i = 0, position = infer_kv_length(j->cache); i < j->n_planned; i++, position++) {
        if (position >= j->next_output)
            s->selected_rows[batch->n_selected++] = batch->n_rows;
        s->tokens[batch->n_rows] = j->tokens[position];
        s->positions[batch->n_rows++] = position;
    }
}

static bool fill_batch(scheduler *s) {
    s->batch =
        (step_batch){s->tokens, s->positions, .selected_rows = s->selected_rows, .segments = s->segments};
    if (!start_waiting_jobs(s))
        return false;
    share_budget(s);
    for (job *j = s->jobs; j && j->cache; j = j->next) {
        if (!reserve_pages(s, j))
            return false;
        if (j->n_planned > 0)
            append_rows(s, j);
    }
    s->batch.page_memory = s->store->pool.memory;
    s->batch.n_pages = (int32_t)s->store->pool.n_pages;
    return true;
}

/* What is held now becomes the limit, and the pages of the failed plan are shared out again under it. */
static void accept_full_device(scheduler *s) {
    s->cache_limit = s->store->pool.bytes_in_use;
    s->full_device = s->store->pool.failed_device;
    for (const job *j = s->jobs; j && j->cache; j = j->next)
        infer_kv_roll_back(j->cache, infer_kv_length(j->cache));
}

static bool plan_within_memory(scheduler *s) {
    page_pool *pool = &s->store->pool;
    while (!fill_batch(s)) {
        if (pool->fault)
            return false;
        if (s->previous_cache) {
            replace_previous(s, NULL, NULL);
        } else if (pool->failed_device) {
            accept_full_device(s);
        } else {
            return false;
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
        infer_kv_commit(j->cache, j->n_planned);
        j->next_output += j->n_outputs;
    }
}
