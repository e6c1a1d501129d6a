/* The scheduler over a fake cache. Every step is checked against the limits and against the pages' contents.
 */
#include "base/memory.h"
#include "engine/scheduler.h"
#include "fake_cache.h"

enum {
    MAX_JOBS = 64
};

typedef struct test_job {
    job job; /* first, so that a job's address is its test_job's */
    int32_t n_reply;
    int32_t next_seen; /* the position whose logits must come next */
    int32_t n_rows;    /* computed so far, again or not */
    bool has_left;
} test_job;

typedef struct rig {
    fake_cache fake;
    scheduler scheduler;
    test_job jobs[MAX_JOBS];
    int32_t n_jobs;
    int32_t n_right, n_wrong; /* the tokens of each draft */
} rig;

static const cache_spec one_head = {CACHE_FULL, 1, 1};

static void start(rig *r, const cache_spec *caches, int32_t n_layers, scheduler_limits limits) {
    r->n_jobs = r->n_right = r->n_wrong = 0;
    fake_cache_init(&r->fake, caches, n_layers);
    limits.max_cache_bytes = limits.max_cache_bytes ? limits.max_cache_bytes : UINT64_MAX;
    limits.max_reuse_bytes = UINT64_MAX;
    assert_true(infer_scheduler_init(&r->scheduler, &r->fake.store, &(kv_losses){0}, &limits));
}

/* Prompts of one topic start alike, and a reply continues its prompt as a longer prompt would. */
static test_job *submit(rig *r, int32_t topic, int32_t n_prompt, int32_t n_reply) {
    test_job *t = &r->jobs[r->n_jobs++];
    *t = (test_job){{.n_tokens = n_prompt,
                     .n_prompt = n_prompt,
                     .next_output = n_prompt - 1,
                     .n_context = n_prompt - 1,
                     .may_reuse = true},
                    n_reply,
                    n_prompt - 1};
    assert_true(infer_reserve(&r->fake.allocator.hook, &t->job.tokens, &t->job.tokens_capacity,
                              (size_t)n_prompt, sizeof(infer_token)));
    for (int32_t i = 0; i < n_prompt; i++)
        t->job.tokens[i] = topic * 1000 + i;
    infer_scheduler_add(&r->scheduler, &t->job);
    return t;
}

static void want_prompt_logits(test_job *t) {
    t->job.next_output = t->next_seen = 0;
}

static void leave(rig *r, test_job *t) {
    infer_scheduler_remove(&r->scheduler, &t->job);
    t->has_left = true;
}

static void run_batch(rig *r) {
    const step_batch *batch = &r->scheduler.batch;
    const batch_segment *segment = batch->segments;
    int32_t n_selected = 0;
    for (job *j = r->scheduler.jobs; j && j->cache; j = j->next) {
        if (j->n_planned == 0)
            continue;
        test_job *t = (test_job *)j;
        const int32_t first = infer_kv_length(j->cache), end_row = segment->first_row + segment->n_rows;
        assert_int_equal(segment->n_rows, j->n_planned);
        assert_memory_equal(batch->tokens + segment->first_row, j->tokens + first,
                            (size_t)j->n_planned * sizeof(infer_token));
        assert_int_equal(batch->positions[segment->first_row], first);
        for (int32_t row = end_row - j->n_outputs; row < end_row; row++) {
            assert_int_equal(batch->selected_rows[n_selected++], row);
            assert_int_equal(batch->positions[row], t->next_seen++);
        }
        for (int32_t row = segment->first_row; row < end_row; row++)
            assert_int_equal(batch->is_sparse[row], batch->positions[row] >= j->n_context);
        fake_cache_run(&r->fake, segment++->lists, j->tokens, first, j->n_planned);
        t->n_rows += j->n_planned;
    }
    assert_int_equal(segment - batch->segments, batch->n_segments);
    assert_int_equal(n_selected, batch->n_selected);
}

static void add_drafts(rig *r) {
    scheduler *s = &r->scheduler;
    int32_t n_spare = s->limits.max_outputs - s->batch.n_rows;
    for (job *j = s->jobs; j && j->cache; j = j->next) {
        const int32_t n = r->n_right + r->n_wrong,
                      n_to_come = j->n_prompt + ((test_job *)j)->n_reply - j->n_tokens;
        if (n == 0 || n > n_spare || n >= n_to_come || j->n_outputs == 0 || j->n_tokens == j->n_prompt ||
            n > infer_scheduler_count_room(s, j))
            continue;
        infer_token draft[16];
        for (int32_t i = 0; i < n; i++)
            draft[i] = i < r->n_right ? j->tokens[j->n_tokens - 1] + 1 + i : -1;
        infer_scheduler_add_draft(s, j, draft, n);
        n_spare -= n;
    }
    infer_scheduler_build_batch(s);
}

static void take_tokens(test_job *t) {
    job *j = &t->job;
    while (j->next_output >= j->n_tokens) {
        const infer_token token = j->tokens[j->n_tokens - 1] + 1;
        if (j->next_output > j->n_tokens && j->tokens[j->n_tokens] != token)
            t->next_seen = j->next_output = j->n_tokens;
        j->tokens[j->n_tokens++] = token;
    }
    infer_scheduler_settle_draft(j);
}

/* False if memory ran out. */
static bool try_step(rig *r) {
    scheduler *s = &r->scheduler;
    if (!infer_scheduler_plan(s))
        return false;
    add_drafts(r);
    assert_in_range(s->batch.n_rows, 0, s->limits.max_step_tokens);
    assert_in_range(s->batch.n_selected, 0, s->limits.max_outputs);
    assert_in_range(s->n_running, 0, s->limits.max_running);
    assert_in_range(r->fake.store.pool.bytes_in_use, 0, s->limits.max_cache_bytes);
    assert_true(!s->jobs || s->jobs->n_planned > 0 || s->jobs->is_too_large); /* so nothing starves */
    run_batch(r);
    infer_scheduler_commit(s);
    for (job *j = s->jobs, *next; j && j->cache; j = next) {
        next = j->next;
        test_job *t = (test_job *)j;
        take_tokens(t);
        if (j->is_too_large || j->n_tokens == j->n_prompt + t->n_reply)
            leave(r, t);
    }
    return true;
}

static void step(rig *r) {
    assert_true(try_step(r));
}

static void drain(rig *r) {
    for (int32_t n_steps = 0; r->scheduler.jobs; n_steps++) {
        assert_true(n_steps < 100000);
        step(r);
    }
}

static void finish(rig *r) {
    drain(r);
    assert_int_equal(r->scheduler.n_jobs, 0);
    assert_int_equal(r->scheduler.n_running, 0);
    infer_scheduler_release(&r->scheduler);
    fake_cache_release(&r->fake);
}

static void a_long_prompt_never_stalls_a_reply(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){16, 4, 4});
    test_job *older = submit(&r, 1, 1, 100), *prompt = submit(&r, 2, 280, 1),
             *younger = submit(&r, 3, 1, 100);
    for (int32_t n_steps = 1; n_steps <= 20; n_steps++) {
        step(&r);
        assert_int_equal(older->job.n_tokens, 1 + n_steps);
        assert_int_equal(younger->job.n_tokens, 1 + n_steps);
        assert_int_equal(prompt->n_rows, 14 * n_steps);
    }
    assert_true(prompt->has_left);
    finish(&r);
}

static void a_long_prompt_shares_a_limited_step_with_a_short_one(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){512, 4, 4});
    r.scheduler.step_limit = 22;
    test_job *long_one = submit(&r, 1, 1000, 1), *short_one = submit(&r, 2, 33, 1);
    for (int32_t n_steps = 1; n_steps <= 3; n_steps++) {
        step(&r);
        assert_int_equal(long_one->n_rows, 11 * n_steps);
        assert_int_equal(short_one->n_rows, 11 * n_steps);
    }
    assert_true(short_one->has_left);
    r.scheduler.step_limit = 0;
    step(&r);
    assert_int_equal(long_one->n_rows, 33 + 512);
    finish(&r);
}

static void wanted_logits_limit_a_step(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){64, 10, 2});
    test_job *scored = submit(&r, 1, 100, 1), *plain = submit(&r, 2, 100, 1);
    want_prompt_logits(scored);
    step(&r);
    assert_int_equal(scored->n_rows, 9);
    assert_int_equal(plain->n_rows, 55);
    finish(&r);
}

static void jobs_wait_their_turn(void **state) {
    (void)state;
    const scheduler_limits limits[] = {{512, 2, 2}, {512, 8, 8, 5 * FAKE_PAGE_BYTES}};
    for (size_t i = 0; i < COUNT(limits); i++) {
        rig r;
        start(&r, &one_head, 1, limits[i]);
        test_job *first = submit(&r, 1, 40, 3), *second = submit(&r, 2, 40, 9);
        test_job *third = submit(&r, 3, 40, 9), *small = submit(&r, 4, 1, 1);
        while (!first->has_left) {
            step(&r);
            assert_true(second->n_rows > 0 && third->n_rows == 0 && small->n_rows == 0);
        }
        step(&r);
        assert_int_equal(third->n_rows, 40);
        finish(&r);
    }
}

static void the_youngest_job_gives_way_and_is_recomputed(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){512, 2, 2, 4 * FAKE_PAGE_BYTES});
    test_job *older = submit(&r, 1, 30, 70), *younger = submit(&r, 2, 30, 70);
    finish(&r);
    assert_int_equal(older->n_rows, 99);
    assert_int_equal(younger->n_rows, 64 + 99);
    assert_int_equal(younger->job.n_tokens, 100);
}

static void a_job_that_outgrows_the_limit_fails_alone(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){512, 2, 2, 2 * FAKE_PAGE_BYTES});
    test_job *large = submit(&r, 1, 10, 100), *small = submit(&r, 2, 10, 55);
    finish(&r);
    assert_true(large->job.is_too_large);
    assert_int_equal(large->n_rows, 64);
    assert_false(small->job.is_too_large);
}

static void a_window_reads_a_long_prompt_within_a_small_limit(void **state) {
    (void)state;
    const cache_spec window = {CACHE_WINDOW, 1, 1, .window = 24};
    rig r;
    start(&r, &window, 1, (scheduler_limits){512, 1, 1, 2 * FAKE_PAGE_BYTES});
    test_job *t = submit(&r, 1, 900, 50);
    finish(&r);
    assert_int_equal(t->job.n_tokens, 950);
}

static void the_next_job_takes_over_a_common_start(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){512, 8, 4});
    submit(&r, 1, 50, 11);
    drain(&r);
    test_job *longer = submit(&r, 1, 70, 1), *shorter = submit(&r, 1, 40, 1);
    test_job *scored = submit(&r, 1, 70, 1), *unwilling = submit(&r, 1, 70, 1);
    want_prompt_logits(scored);
    unwilling->job.may_reuse = false;
    finish(&r);
    assert_true(longer->job.n_reused == 60 && longer->n_rows == 10);
    assert_true(shorter->job.n_reused == 39 && shorter->n_rows == 1);
    assert_true(scored->job.n_reused == 0 && unwilling->job.n_reused == 0);
}

static void a_job_that_waits_for_a_prefix_lets_others_pass(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){32, 4, 4});
    test_job *leader = submit(&r, 1, 900, 1), *follower = submit(&r, 1, 900, 1), *other = submit(&r, 2, 1, 1);
    step(&r);
    assert_true(other->has_left && !follower->job.cache);
    test_job *last = submit(&r, 3, 1, 1);
    finish(&r);
    assert_true(last->has_left && leader->n_rows == 900 && follower->n_rows <= 32);
}

static void a_kept_cache_is_given_up_when_memory_runs_out(void **state) {
    (void)state;
    const cache_spec large = {CACHE_FULL, 1, (2 << 20) / FAKE_PAGE_BYTES}; /* each page is an allocation */
    rig r;
    start(&r, &large, 1, (scheduler_limits){512, 2, 2});
    test_job *t = submit(&r, 2, 70, 40);
    submit(&r, 3, 10, 1);
    for (int i = 0; i < 3; i++)
        step(&r);
    /* Leave the job room for its tokens and its list of pages, so that it lacks only the page. */
    assert_true(infer_kv_reserve(t->job.cache, 40));
    infer_kv_roll_back(t->job.cache, infer_kv_length(t->job.cache));
    assert_true(infer_reserve(&r.fake.allocator.hook, &t->job.tokens, &t->job.tokens_capacity, 200,
                              sizeof(infer_token)));
    kv_sequence *hog = infer_kv_create(&r.fake.store);
    assert_true(infer_kv_reserve(hog, 1));

    r.fake.allocator.fail_at = r.fake.allocator.n_calls + 1;
    r.fake.allocator.keep_failing = true;
    drain(&r);
    assert_true(r.fake.allocator.n_calls >= r.fake.allocator.fail_at);
    infer_kv_free(hog);
    finish(&r);
}

static void a_window_holds_no_more_after_a_draft_than_without(void **state) {
    (void)state;
    const cache_spec window = {CACHE_WINDOW, 1, 1, .window = 3};
    rig r;
    start(&r, &window, 1, (scheduler_limits){16, 16, 1});
    r.n_right = 2;
    r.n_wrong = 9;
    test_job *t = submit(&r, 1, 1, 200);
    step(&r);
    for (int32_t length = 4; length < 180; length += 3) {
        step(&r);
        assert_int_equal(infer_kv_length(t->job.cache), length);
        assert_int_equal(r.fake.store.pool.bytes_in_use, infer_kv_bytes_at(&r.fake.store, length));
    }
    finish(&r);
}

static void a_recurrent_state_reads_accepted_tokens_again_in_its_next_step(void **state) {
    (void)state;
    const cache_spec recurrent = {CACHE_RECURRENT, 1, 1};
    rig r;
    start(&r, &recurrent, 1, (scheduler_limits){16, 16, 1});
    test_job *t = submit(&r, 1, 10, 50);
    r.n_right = 2;
    r.n_wrong = 1;
    step(&r);
    step(&r);
    assert_true(t->job.n_tokens == 14 && infer_kv_length(t->job.cache) == 10);
    r.n_wrong = 0;
    step(&r);
    assert_true(t->job.n_planned == 4 + 2 && t->job.n_tokens == 17 && infer_kv_length(t->job.cache) == 16);
    assert_int_equal(r.fake.store.pool.bytes_in_use, FAKE_PAGE_BYTES);
    finish(&r);
}

static void a_draft_never_pushes_a_job_out(void **state) {
    (void)state;
    rig r;
    start(&r, &one_head, 1, (scheduler_limits){64, 64, 2, 2 * FAKE_PAGE_BYTES});
    r.n_right = 12;
    test_job *older = submit(&r, 1, 27, 50), *younger = submit(&r, 2, 2, 50);
    step(&r);
    step(&r);
    assert_int_equal(older->job.n_tokens, 28 + 1 + 3);
    assert_int_equal(younger->job.n_tokens, 3 + 1 + 12);
    leave(&r, older);
    finish(&r);
}

static int32_t draw(uint64_t *state, int32_t n) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)((*state >> 33) % (uint64_t)n);
}

static void run_random_workload(uint64_t seed) {
    static const cache_spec caches[] = {{CACHE_FULL, 2, 32},
                                        {CACHE_WINDOW, 1, 32, .window = 24},
                                        {CACHE_NONE},
                                        {CACHE_WINDOW, 1, 64, .window = 1},
                                        {CACHE_RECURRENT, 2, 96}};
    const int32_t first_layer = draw(&seed, 3), n_layers = 1 + draw(&seed, 5 - first_layer);
    scheduler_limits limits = {.max_running = 1 + draw(&seed, 6)};
    limits.max_outputs = limits.max_running + draw(&seed, 20);
    limits.max_step_tokens = limits.max_outputs + draw(&seed, 100);
    limits.max_cache_bytes = draw(&seed, 4) ? (uint64_t)(1 + draw(&seed, 30)) * 32 * FAKE_PAGE_BYTES : 0;
    rig r;
    start(&r, caches + first_layer, n_layers, limits);
    while (r.n_jobs < 24) {
        if (draw(&seed, 12) == 0) {
            int32_t topic = draw(&seed, 2), n_prompt = 1 + draw(&seed, 130);
            test_job *t = submit(&r, topic, n_prompt, 1 + draw(&seed, 50));
            if (draw(&seed, 5) == 0)
                want_prompt_logits(t);
        }
        test_job *victim = &r.jobs[draw(&seed, MAX_JOBS)];
        if (victim < r.jobs + r.n_jobs && !victim->has_left && draw(&seed, 4) == 0)
            leave(&r, victim);
        r.n_right = draw(&seed, 4);
        r.n_wrong = draw(&seed, 3);
        r.fake.allocator.fail_at = r.fake.allocator.n_calls + 1 + (size_t)draw(&seed, 20);
        try_step(&r);
        r.fake.allocator.fail_at = 0;
    }
    finish(&r);

    /* A job fails only if one of its tokens needs more than the limit. That is at most a page more, in every
     * list, than it held before. */
    for (test_job *t = r.jobs; t < r.jobs + r.n_jobs; t++) {
        uint64_t most = 0;
        for (int32_t length = 0; t->job.is_too_large && length < t->job.n_tokens; length++) {
            uint64_t n_bytes = infer_kv_bytes_at(&r.fake.store, length) +
                               (length % PAGE_SLOTS ? 0 : infer_kv_bytes_at(&r.fake.store, PAGE_SLOTS - 1));
            most = n_bytes > most ? n_bytes : most;
        }
        assert_true(!t->job.is_too_large || most > r.scheduler.limits.max_cache_bytes);
    }
}

static void random_arrivals_departures_and_failures_all_end(void **state) {
    (void)state;
    for (uint64_t seed = 1; seed <= 100; seed++)
        run_random_workload(seed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_prompt_never_stalls_a_reply),
        cmocka_unit_test(a_long_prompt_shares_a_limited_step_with_a_short_one),
        cmocka_unit_test(wanted_logits_limit_a_step),
        cmocka_unit_test(jobs_wait_their_turn),
        cmocka_unit_test(the_youngest_job_gives_way_and_is_recomputed),
        cmocka_unit_test(a_job_that_outgrows_the_limit_fails_alone),
        cmocka_unit_test(a_window_reads_a_long_prompt_within_a_small_limit),
        cmocka_unit_test(the_next_job_takes_over_a_common_start),
        cmocka_unit_test(a_job_that_waits_for_a_prefix_lets_others_pass),
        cmocka_unit_test(a_kept_cache_is_given_up_when_memory_runs_out),
        cmocka_unit_test(a_window_holds_no_more_after_a_draft_than_without),
        cmocka_unit_test(a_recurrent_state_reads_accepted_tokens_again_in_its_next_step),
        cmocka_unit_test(a_draft_never_pushes_a_job_out),
        cmocka_unit_test(random_arrivals_departures_and_failures_all_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
