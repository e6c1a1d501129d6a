/* Random submits, forks, cancels, evictions, saves and failed allocations, over real pages but no model. Each
 * slot's value holds a hash of the tokens up to it. After every step, all that any sequence holds is audited.
 */
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cpu/page.h"
#include "engine/scheduler.h"
#include "kv/cache_file.h"
#include "kv/lists.h"
#include "support/support.h"

enum {
    N_JOBS = 20,
    N_TOKEN_IDS = 64,
    CONTEXT = 512,
    MAX_TOKENS = 700
};

typedef struct test_job {
    job job;
    int32_t length; /* at which it leaves */
    bool has_left;
} test_job;

typedef struct world {
    uint64_t seed;
    counting_allocator allocator;
    compute_device cpu;
    const compute_device *devices[4];
    cache_spec caches[4];
    kv_store store;
    scheduler scheduler;
    test_job jobs[N_JOBS];
    int32_t n_jobs;
} world;

static struct { int64_t n_evicted, n_shifted, n_reused, n_replayed, n_failed, n_loaded; } seen;

static int32_t draw(world *w, int32_t n) {
    w->seed = w->seed * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)((w->seed >> 33) % (uint64_t)n);
}

static void *allocate(void *user, size_t n_bytes, size_t alignment) {
    return infer_alloc_aligned(user, n_bytes, alignment);
}

static void release(void *user, void *memory) {
    infer_release(user, memory);
}

static void open_world(world *w, int32_t n_layers, const kv_losses *losses, scheduler_limits limits) {
    static const key_format no_rope[4];
    static const cache_spec caches[] = {
        {CACHE_FULL, 2, 2, 2, .group_size = 2, .n_watched = MAX_CHUNK_ROWS, .max_pages = 32},
        {CACHE_FULL, 1, 3, 2, .key_type = ROW_Q4, .group_size = 1, .n_watched = MAX_CHUNK_ROWS,
         .max_pages = 32},
        {CACHE_WINDOW, 1, 2, 2, .window = 40},
        {CACHE_RECURRENT, 1, 1, 1}};
    counting_allocator_init(&w->allocator);
    w->cpu = (compute_device){
        infer_cpu_open(cpu_best_layer(NULL), (host_memory){allocate, release, &w->allocator.hook}), "CPU"};
    for (size_t layer = 0; layer < COUNT(caches); layer++) {
        w->caches[layer] = caches[layer];
        w->devices[layer] = &w->cpu;
    }
    w->store =
        (kv_store){{&w->allocator.hook}, w->caches, w->devices, n_layers, no_rope, losses->eviction.cap};
    assert_true(infer_scheduler_init(&w->scheduler, &w->store, losses, &limits));
}

static void close_world(world *w) {
    infer_scheduler_release(&w->scheduler);
    assert_true(w->store.pool.bytes_in_use == 0 && w->store.pool.idle_bytes == 0);
    infer_pool_release(&w->store.pool);
    w->cpu.backend->close(w->cpu.backend);
    assert_int_equal(w->allocator.n_live, 0);
}

/* ---- Contents ---- */

static void hash_tokens(uint32_t *hashes, const infer_token *tokens, int32_t n_tokens) {
    for (int32_t i = 0; i < n_tokens; i++)
        hashes[i] = (i > 0 ? hashes[i - 1] : 0) * 1000003 + (uint32_t)tokens[i] + 1;
}

/* Both halves are finite. */
static uint32_t mark_of(uint32_t hash, size_t list) {
    return (hash + (uint32_t)list) * 2654435761u >> 2 & 0x3FFF3FFF;
}

static void check_slots(const kv_sequence *s, size_t i, const uint32_t *hashes) {
    const cache_spec *cache = s->states[i].cache;
    const page_list *list = &s->lists[i];
    const record_layout fields = record_layout_of(cache);
    uint8_t records[PAGE_SLOTS * 32] = {0};
    assert_true(list->first_slot <= first_needed_slot(cache, s->history.length));
    for (int32_t slot = list->first_slot, last = -1; slot < list->end_slot; slot++) {
        if (slot % PAGE_SLOTS == 0)
            infer_cpu_unpack_page(records, cache,
                                  s->store->pool.memory[list->pages[(slot - list->first_slot) / PAGE_SLOTS]]);
        const uint8_t *record = records + slot % PAGE_SLOTS * fields.n_bytes;
        const bool is_sink = cache->kind == CACHE_FULL && slot < N_SINKS;
        const int32_t index = record_position(record) + (is_sink ? 0 : s->history.shift);
        assert_true(index > last && index < s->history.length);
        if (is_sink || cache->kind == CACHE_WINDOW || s->history.evicted_at == 0)
            assert_int_equal(index, slot);
        else if (list->end_slot - slot <= PAGE_SLOTS - N_SINKS)
            assert_int_equal(s->history.length - index, list->end_slot - slot);
        assert_memory_equal(record + fields.value_offset, &(uint32_t){mark_of(hashes[index], i)}, 4);
        last = index;
    }
}

static void check_contents(const kv_sequence *s, const infer_token *tokens) {
    uint32_t hashes[MAX_TOKENS];
    hash_tokens(hashes, tokens, s->history.length);
    for (size_t i = 0; i < s->n_lists && s->history.length > 0; i++)
        if (s->states[i].cache->kind == CACHE_RECURRENT)
            assert_memory_equal(s->store->pool.memory[s->lists[i].pages[0]], &hashes[s->history.length - 1],
                                4);
        else
            check_slots(s, i, hashes);
}

/* What a backend would do. A replay's rows get marks of their own. */
static void write_rows(const job *j) {
    const kv_sequence *s = j->replay.sequence ? j->replay.sequence : j->cache;
    const page_pool *pool = &s->store->pool;
    uint32_t hashes[MAX_TOKENS];
    hash_tokens(hashes, j->tokens, j->n_tokens);
    for (size_t i = 0; i < s->n_lists; i++)
        for (int32_t row = 0; row < j->n_planned; row++) {
            const cache_spec *cache = s->states[i].cache;
            const page_list *list = &s->lists[i];
            const int32_t slot = list->end_slot + row, position = infer_kv_position(s) + row;
            const int32_t id =
                list->pages[cache->kind == CACHE_RECURRENT ? 0 : (slot - list->first_slot) / PAGE_SLOTS];
            const uint32_t hash = j->replay.sequence ? 7 : hashes[s->history.length + row];
            assert_true(!infer_pool_is_shared(pool, id) && position < CONTEXT);
            if (cache->kind == CACHE_RECURRENT || slot % PAGE_SLOTS == 0)
                memcpy(memset(pool->memory[id], 0, s->states[i].page_bytes), &hash, sizeof hash);
            if (cache->kind == CACHE_RECURRENT)
                continue;
            uint8_t record[32] = {0};
            memcpy(record, &position, sizeof position);
            memcpy(record + record_layout_of(cache).value_offset, &(uint32_t){mark_of(hash, i)}, 4);
            infer_cpu_put_slot(pool->memory[id], cache, slot, record);
            const int32_t n_halves = cache->group_size * stored_size(cache->key_type, cache->key_size);
            if (list->choice) { /* here it notes the eviction after which it was made */
                assert_true(list->choice->n_chosen == 0 || list->choice->n_pages == s->history.evicted_at);
                *list->choice = (page_choice){1, s->history.evicted_at};
            }
            if (list->queries)
                memset(list->queries + slot % cache->n_watched * n_halves, 0, 2 * (size_t)n_halves);
        }
}

/* ---- The audit ---- */

typedef struct holders {
    int32_t n_active, n_idle;
    size_t n_bytes;
} holders;

static void count_holders(holders *pages, const kv_sequence *s) {
    for (size_t i = 0; s && i < s->n_lists; i++) {
        const list_state *state = &s->states[i];
        const cache_spec *cache = state->cache;
        for (int32_t p = 0; p < state->n_pages; p++) {
            holders *page = &pages[s->lists[i].pages[p]];
            *page = (holders){page->n_active + !s->is_idle, page->n_idle + s->is_idle, state->page_bytes};
        }
        const size_t side_bytes[N_SIDE_PAGES] = {(size_t)(2 * cache->n_watched * cache->group_size *
                                                          stored_size(cache->key_type, cache->key_size)),
                                                 page_choice_bytes(cache), state->page_bytes};
        for (side_page kind = 0; kind < N_SIDE_PAGES; kind++)
            if (state->side_pages[kind] != NO_PAGE) {
                assert_true(!s->is_idle && pages[state->side_pages[kind]].n_bytes == 0);
                pages[state->side_pages[kind]] =
                    (holders){1, 0, align_up(side_bytes[kind], BACKEND_ALIGNMENT)};
            }
    }
}

static void audit(const world *w) {
    const page_pool *pool = &w->store.pool;
    const prefix_index *index = &w->scheduler.prefixes;
    holders *pages = calloc(pool->n_pages + 1, sizeof *pages);
    assert_non_null(pages);
    for (const job *j = w->scheduler.jobs; j && j->cache; j = j->next) {
        count_holders(pages, j->cache);
        count_holders(pages, j->replay.sequence);
        check_contents(j->cache, j->tokens);
        const kv_sequence *s = j->cache;
        if (w->store.max_slots > 0) /* the first three lists are the full ones */
            assert_true(s->states[0].n_pages + s->states[1].n_pages + s->states[2].n_pages <=
                        3 * w->store.max_slots / PAGE_SLOTS);
        seen.n_evicted += s->history.evicted_at > 0;
        seen.n_shifted += s->history.shift > 0;
        seen.n_replayed += j->replay.sequence != NULL;
    }
    for (const kv_prefix *prefix = index->prefixes; prefix < index->prefixes + index->n_prefixes; prefix++) {
        count_holders(pages, prefix->sequence);
        check_contents(prefix->sequence, prefix->text.tokens);
    }
    uint64_t in_use = 0, idle = 0;
    for (size_t id = 0; id < pool->n_pages; id++) {
        in_use += pages[id].n_bytes;
        idle += pages[id].n_active == 0 ? pages[id].n_bytes : 0;
        if (infer_pool_is_shared(pool, (int32_t)id) != (pages[id].n_active + pages[id].n_idle > 1))
            fail_msg("page %zu is miscounted", id);
    }
    free(pages);
    assert_int_equal(pool->bytes_in_use, in_use);
    assert_int_equal(pool->idle_bytes, idle);
    assert_true(in_use <= w->scheduler.limits.max_cache_bytes);
}

/* ---- Events ---- */

/* Texts of one topic start alike, and each parts from the others at its `branch`. */
static void submit(world *w, int32_t topic, int32_t branch, int32_t n_prompt, int32_t n_context,
                   int32_t n_reply) {
    test_job *t = &w->jobs[w->n_jobs++];
    *t = (test_job){{.n_tokens = n_prompt,
                     .n_prompt = n_prompt,
                     .next_output = n_prompt - 1,
                     .n_context = n_context,
                     .may_reuse = true},
                    n_prompt + n_reply};
    assert_true(infer_reserve(&w->allocator.hook, &t->job.tokens, &t->job.tokens_capacity, (size_t)n_prompt,
                              sizeof(infer_token)));
    for (int32_t i = 0; i < n_prompt; i++)
        t->job.tokens[i] = (topic + i * i + (i >= branch ? branch : 0)) % N_TOKEN_IDS;
    infer_scheduler_add(&w->scheduler, &t->job);
}

static void leave(world *w, test_job *t) {
    seen.n_reused += t->job.n_reused > 0;
    infer_scheduler_remove(&w->scheduler, &t->job);
    t->has_left = true;
}

static void try_step(world *w) {
    scheduler *s = &w->scheduler;
    const bool is_planned = infer_scheduler_plan(s);
    audit(w);
    seen.n_failed += !is_planned;
    assert_true(is_planned || w->allocator.fail_at);
    if (!is_planned)
        return;
    assert_true(!s->jobs || s->jobs->n_planned > 0 || s->jobs->is_too_large); /* so nothing starves */
    for (const job *j = s->jobs; j && j->cache; j = j->next)
        write_rows(j);
    infer_scheduler_commit(s);
    for (job *j = s->jobs, *next; j && j->cache; j = next) {
        next = j->next;
        if (j->next_output == j->n_tokens) {
            j->tokens[j->n_tokens] = (j->tokens[j->n_tokens - 1] + 1) % N_TOKEN_IDS;
            j->n_tokens++;
        }
        /* Heads and windows may each be a page over their mean. */
        assert_true(!j->is_too_large || infer_kv_bytes_at(&w->store, j->n_tokens) +
                                                infer_scheduler_overhead(s, j) +
                                                infer_kv_bytes_at(&w->store, PAGE_SLOTS) >
                                            s->cache_limit);
        if (j->is_too_large || j->n_tokens == ((test_job *)j)->length)
            leave(w, (test_job *)j);
    }
}

static const cache_origin origin = {1, 2};

static infer_status load(world *w, str saved) {
    const cache_bounds bounds = {N_TOKEN_IDS, CONTEXT, w->scheduler.cache_limit};
    return infer_cache_file_read(&w->scheduler.prefixes, origin, bounds, take_bytes, &saved, NULL);
}

static void save_and_load(world *w) {
    str_buffer saved = {0};
    if (infer_cache_file_write(&w->scheduler.prefixes, origin, append_bytes, &saved, NULL) == INFER_OK) {
        if (draw(w, 2))
            infer_prefixes_clear(&w->scheduler.prefixes);
        const infer_status status = load(w, (str){saved.data, saved.length});
        assert_true(status == INFER_OK || status == INFER_ERROR_MEMORY);
        seen.n_loaded += status == INFER_OK && w->scheduler.prefixes.n_prefixes > 0;
    }
    infer_str_release(&saved);
}

static kv_losses make_losses(const kv_policy *policy, int32_t cap, bool is_endless) {
    static const uint8_t classes[N_TOKEN_IDS] = {
        [5] = TOKEN_SEPARATOR, [17] = TOKEN_SEPARATOR, [36] = TOKEN_SPECIAL};
    kv_losses losses = {infer_eviction_schedule(policy, cap ? 0 : 0.4f, cap, CONTEXT, is_endless)};
    losses.eviction.n_threads = 1;
    losses.eviction.n_learned_positions = CONTEXT;
    losses.eviction.token_classes = classes;
    return losses;
}

static void run_world(uint64_t seed) {
    world *w = calloc(1, sizeof *w);
    assert_non_null(w);
    w->seed = seed;
    const kv_policy *policy = infer_policy_at(seed % 10);
    const bool can_cap = policy && (policy->under_cap || !(policy->needs & NEEDS_REPLAY));
    const int32_t cap = can_cap && seed / 10 % 3 ? MIN_CAP + draw(w, 100) : 0;
    const bool is_endless = cap && seed / 10 % 3 == 2;
    kv_losses losses = policy ? make_losses(policy, cap, is_endless) : (kv_losses){0};
    losses.skips_pages = draw(w, 4) == 0;
    scheduler_limits limits = {.max_running = 1 + draw(w, 5), .max_reuse_bytes = draw(w, 3) ? 200000 : 1};
    limits.max_outputs = limits.max_running;
    limits.max_step_tokens = limits.max_running + 20 + draw(w, 300);
    limits.max_cache_bytes = draw(w, 3) ? 50000 + (uint64_t)draw(w, 150000) : UINT64_MAX;
    open_world(w, 2 + draw(w, 3), &losses, limits);

    for (int32_t n_steps = 0; w->n_jobs < N_JOBS || w->scheduler.jobs; n_steps++) {
        assert_true(n_steps < 20000);
        if (w->n_jobs < N_JOBS && draw(w, 4) == 0) {
            const int32_t n_prompt = 1 + draw(w, is_endless ? 680 : 400), topic = draw(w, 2),
                          branch = 90 * draw(w, 8);
            const int32_t n_context = n_prompt > 200 && draw(w, 2) ? 190 : n_prompt - 1;
            submit(w, topic, branch, losses.skips_pages && n_context == 190 ? 200 : n_prompt, n_context,
                   1 + draw(w, 12));
        }
        test_job *victim = &w->jobs[draw(w, N_JOBS)];
        if (victim < w->jobs + w->n_jobs && !victim->has_left && draw(w, 8) == 0)
            leave(w, victim);
        w->allocator.fail_at = draw(w, 3) ? 0 : w->allocator.n_calls + 1 + (size_t)draw(w, 40);
        if (draw(w, 16) == 0)
            save_and_load(w);
        try_step(w);
        w->allocator.fail_at = 0;
    }
    audit(w);
    close_world(w);
    free(w);
}

static void no_page_is_leaked_doubly_owned_or_overwritten(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 60; seed++)
        run_world(seed);
    assert_true(seen.n_evicted > 100 && seen.n_shifted > 100 && seen.n_replayed > 100);
    assert_true(seen.n_reused > 100 && seen.n_failed > 100 && seen.n_loaded > 100);
}

/* ---- The file's format ---- */

static void open_saved_world(world *w) {
    const kv_losses losses = make_losses(&infer_policy_compactor, 128, true);
    open_world(w, 4, &losses, (scheduler_limits){512, 1, 1, UINT64_MAX, UINT64_MAX});
}

/* A renumbered stream, and two caches that share pages. */
static str_buffer save_some_caches(void) {
    static world w;
    open_saved_world(&w);
    submit(&w, 0, MAX_TOKENS, 600, 599, 1);
    submit(&w, 1, MAX_TOKENS, 100, 99, 1);
    submit(&w, 1, 70, 100, 99, 1);
    while (w.scheduler.jobs)
        try_step(&w);
    assert_true(w.scheduler.prefixes.n_prefixes >= 3);
    str_buffer saved = {0};
    assert_int_equal(infer_cache_file_write(&w.scheduler.prefixes, origin, append_bytes, &saved, NULL),
                     INFER_OK);
    close_world(&w);
    return saved;
}

static void any_damage_is_found_and_adds_nothing(void **state) {
    (void)state;
    static world w;
    open_saved_world(&w);
    str_buffer saved = save_some_caches();
    for (size_t at = 0; at < saved.length; at += at < 100 || at + 70 > saved.length ? 1 : 53) {
        assert_int_equal(load(&w, (str){saved.data, at}), INFER_ERROR_FORMAT);
        const char byte = saved.data[at];
        saved.data[at] = (char)(byte ^ 1 << at % 8);
        assert_int_equal(load(&w, (str){saved.data, saved.length}),
                         at < 8 ? INFER_ERROR_UNSUPPORTED : INFER_ERROR_FORMAT);
        saved.data[at] = byte;
        assert_true(w.scheduler.prefixes.n_prefixes == 0 && w.store.pool.bytes_in_use == 0);
    }
    assert_int_equal(load(&w, (str){saved.data, saved.length}), INFER_OK);
    audit(&w);
    infer_str_release(&saved);
    close_world(&w);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_damage_is_found_and_adds_nothing),
        cmocka_unit_test(no_page_is_leaked_doubly_owned_or_overwritten),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
