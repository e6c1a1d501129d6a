#include "kv/eviction.h"

#include "base/memory.h"
#include "integers.h"
#include "kv/ranking.h"

enum {
    REPLAY_OVERLAP = 8 /* tokens that a piece repeats, so that the model finds its place in the text */
};

static bool needs(const kv_eviction *e, uint32_t what) {
    return e->policy && e->policy->needs & what;
}

/* ---- The schedule ---- */

/* Saved caches depend on `cap`, `period` and `max_position`. Read docs/formats.md before tuning them. */
kv_eviction infer_eviction_schedule(const kv_policy *policy, float share, int32_t max_slots,
                                    int32_t context_length, bool is_endless) {
    kv_eviction e = {max_slots > 0 && policy->under_cap ? policy->under_cap : policy, share};
    int32_t n_chunk_rows = MAX_CHUNK_ROWS, n_recent_rows = N_RECENT_ROWS;
    if (max_slots > 0) {
        /* Renumbering rounds keys again, so a stream does it less often. */
        const int32_t period = max_slots / (is_endless ? 4 : 8);
        while (n_chunk_rows > PAGE_SLOTS && n_chunk_rows > period)
            n_chunk_rows /= 2;
        const int32_t unit = needs(&e, NEEDS_CHUNKS) ? n_chunk_rows : PAGE_SLOTS;
        e.cap = max_slots / unit * unit;
        e.period = period > unit ? period / unit * unit : unit;
        n_recent_rows = min_i32(n_recent_rows, e.period);
    }
    e.n_chunk_rows = needs(&e, NEEDS_CHUNKS | NEEDS_REPLAY) ? n_chunk_rows : 0;
    e.n_recent_rows = needs(&e, NEEDS_RECENT) ? n_recent_rows : 0;
    if (is_endless)
        e.max_position = e.cap < context_length / 4 ? 4 * e.cap : context_length;
    return e;
}

/* The whole pages that a list keeps on average, beside one that is partly filled. */
static int32_t count_kept_pages(const kv_eviction *e, int32_t length) {
    if (e->cap > 0)
        return (e->cap - e->period) / PAGE_SLOTS;
    const int32_t n_pages = ((int32_t)((double)e->share * length + 0.5) - length % PAGE_SLOTS) / PAGE_SLOTS;
    return n_pages > 1 ? n_pages : 1;
}

static bool frees_pages(const kv_eviction *e, int32_t n_context) {
    return e->policy && (e->cap > 0 || count_kept_pages(e, n_context) < n_context / PAGE_SLOTS);
}

uint64_t infer_eviction_overhead(const kv_eviction *e, const kv_store *store, int32_t n_context) {
    if (!frees_pages(e, n_context))
        return 0;
    const uint64_t queries = infer_kv_side_bytes(store, SIDE_QUERIES);
    const uint64_t piece = infer_kv_bytes_at(store, min_i32(e->n_chunk_rows, n_context) + PAGE_SLOTS);
    return (needs(e, NEEDS_CHUNKS | NEEDS_RECENT) ? queries : 0) +
           (needs(e, NEEDS_REPLAY) ? queries + piece : 0);
}

/* A length, or INT32_MAX. */
static int32_t next_eviction(const kv_eviction *e, const kv_sequence *s, kv_text text) {
    const int32_t last = s->history.evicted_at;
    if (e->cap > 0)
        return last > 0 ? last + e->period : e->cap;
    return frees_pages(e, text.n_context) && last == 0 ? text.n_context : INT32_MAX;
}

int32_t infer_eviction_next_stop(const kv_eviction *e, const kv_sequence *s, kv_text text) {
    const int32_t end = next_eviction(e, s, text);
    if (end == INT32_MAX || !needs(e, NEEDS_CHUNKS))
        return end;
    return min_i32(end, (s->history.n_tallied / e->n_chunk_rows + 1) * e->n_chunk_rows);
}

bool infer_eviction_is_due(const kv_eviction *e, const kv_sequence *s, kv_text text) {
    return s->history.length == infer_eviction_next_stop(e, s, text);
}

bool infer_eviction_is_next(const kv_eviction *e, const kv_sequence *s, kv_text text) {
    return s->history.length == next_eviction(e, s, text);
}

bool infer_eviction_watches(const kv_eviction *e, const kv_sequence *s, kv_text text) {
    return next_eviction(e, s, text) < INT32_MAX && needs(e, NEEDS_CHUNKS | NEEDS_RECENT);
}

/* A fork has no queries, so it must compute again the rows whose queries are still to be used. */
int32_t infer_eviction_resumable(const kv_eviction *e, const kv_sequence *s, kv_text text, int32_t n_common) {
    const int32_t evicted_at = s->history.evicted_at, end = next_eviction(e, s, text);
    if (e->cap == 0 && evicted_at > 0 && evicted_at != text.n_context)
        return 0;
    if (end == INT32_MAX)
        return n_common;
    const int32_t n = min_i32(n_common, end - min_i32(end, e->n_recent_rows));
    if (!needs(e, NEEDS_CHUNKS))
        return n;
    /* The last chunk is tallied as part of the eviction. */
    return min_i32(min_i32(n, end - 1), s->history.n_tallied) / e->n_chunk_rows * e->n_chunk_rows;
}

uint64_t infer_eviction_bytes(const kv_eviction *e, const kv_sequence *s, kv_text text) {
    return infer_eviction_is_next(e, s, text) ? infer_compaction_bytes(s, e->max_position > 0) : 0;
}

/* ---- Tallies ---- */

/* For the slots from `first` on, s gets the greater of its tally and the mean over the query heads. */
static bool keep_tallies(kv_sequence *s, size_t i, int32_t first, const float *by_query_head,
                         int32_t stride) {
    if (!infer_list_reserve_tallies(s, i))
        return false;
    const int32_t group_size = s->states[i].cache->group_size;
    float *tallies = s->states[i].tallies;
    for (int32_t slot = first; slot < s->lists[i].end_slot; slot++) {
        const float mean = mean_of_query_heads(by_query_head + slot, group_size, stride);
        tallies[slot] = mean > tallies[slot] ? mean : tallies[slot];
    }
    return true;
}

/* `watched` is `s` for a chunk, or its fork for a replay. */
static bool tally_layers(kv_sequence *s, const kv_sequence *watched, attention_tally how) {
    bool is_done = true;
    for (int32_t layer = 0; layer < s->store->n_layers && is_done; layer++) {
        const cache_spec *cache = &s->store->caches[layer];
        if (cache->kind != CACHE_FULL)
            continue;
        arena memory = {s->store->pool.allocator};
        is_done = infer_tally_layer(&how, watched, layer, &memory);
        for (size_t head = 0, i = first_list_of(s, layer); head < (size_t)cache->n_heads && is_done;
             head++, i++)
            is_done = keep_tallies(s, i, how.is_mutual ? s->lists[i].end_slot - how.n_rows : 0,
                                   how.out + head * (size_t)cache->group_size * (size_t)how.max_slots,
                                   how.max_slots);
        infer_arena_release(&memory);
    }
    return is_done;
}

/* Of the last `n_tokens`, whose slots may have served others before. */
static void clear_tallies(kv_sequence *s, int32_t n_tokens) {
    for (size_t i = 0; i < s->n_lists; i++)
        for (size_t slot = (size_t)(s->lists[i].end_slot - n_tokens); slot < s->states[i].tallies_capacity;
             slot++)
            s->states[i].tallies[slot] = 0;
}

static bool tally_chunk(const kv_eviction *e, kv_sequence *s) {
    const int32_t n_rows = (s->history.length - 1) % e->n_chunk_rows + 1;
    clear_tallies(s, n_rows);
    return tally_layers(s, s,
                        (attention_tally){.n_rows = n_rows, .is_mutual = true, .n_threads = e->n_threads});
}

/* ---- Replays ---- */

void infer_replay_abandon(kv_replay *replay) {
    infer_kv_free(replay->sequence);
    *replay = (kv_replay){0};
}

int32_t infer_replay_count_left(const kv_replay *replay, const kv_sequence *s) {
    return replay->sequence
               ? replay->end - replay->first - (replay->sequence->history.length - s->history.length)
               : 0;
}

/* Each piece follows the whole context, and is forgotten before the next. So the cache grows by no more than
 * a piece. Where learned positions would run out, it takes the last ones again. */
static bool begin_piece(const kv_eviction *e, kv_sequence *s, kv_replay *replay) {
    const int32_t length = s->history.length;
    if (replay->end == 0)
        clear_tallies(s, length);
    if (!(replay->sequence = infer_kv_fork(s)))
        return false;
    infer_kv_want(replay->sequence, SIDE_QUERIES, true);
    replay->first = replay->end - min_i32(replay->end, REPLAY_OVERLAP);
    replay->end = min_i32(replay->first + e->n_chunk_rows, length);
    const int32_t n_lacking = length + replay->end - replay->first - e->n_learned_positions;
    replay->sequence->history.shift = e->n_learned_positions > 0 && n_lacking > 0 ? n_lacking : 0;
    return true;
}

static bool end_piece(const kv_eviction *e, kv_sequence *s, kv_replay *replay) {
    const attention_tally how = {
        .n_rows = replay->end - replay->first, .takes_max = true, .n_threads = e->n_threads};
    if (!tally_layers(s, replay->sequence, how))
        return false;
    infer_kv_free(replay->sequence);
    replay->sequence = NULL;
    return true;
}

/* ---- Evicting ---- */

/* By how much positions must fall, so that the next period's fit. */
static int32_t choose_shift(const kv_eviction *e, const kv_sequence *s) {
    const int32_t position = infer_kv_position(s), n_kept = e->cap - e->period;
    if (e->max_position == 0 || position + e->period <= e->max_position)
        return 0;
    return position - (n_kept > e->max_position / 2 ? n_kept : e->max_position / 2);
}

static bool evict(const kv_eviction *e, kv_sequence *s, kv_text text) {
    arena memory = {s->store->pool.allocator};
    kv_survivors survivors = {.shift = choose_shift(e, s)};
    const bool is_done =
        infer_rank_slots(&survivors, e, s, text, count_kept_pages(e, s->history.length), &memory) &&
        infer_compact(s, &survivors, &memory);
    infer_arena_release(&memory);
    return is_done;
}

bool infer_eviction_tend(const kv_eviction *e, kv_sequence *s, kv_text text, kv_replay *replay) {
    const int32_t length = s->history.length;
    if (replay->sequence)
        return end_piece(e, s, replay);
    if (needs(e, NEEDS_REPLAY) && replay->end < length)
        return begin_piece(e, s, replay);
    if (needs(e, NEEDS_CHUNKS) && !tally_chunk(e, s))
        return false;
    if (infer_eviction_is_next(e, s, text)) {
        if (!evict(e, s, text))
            return false;
        s->history.evicted_at = length;
        infer_kv_want(s, SIDE_CHOICE, false); /* its pages have changed */
    }
    s->history.n_tallied = length;
    return true;
}
