/* Speculative decoding through infer.h, on the tiny models. Its events must be those of plain decoding, bit
 * for bit, while some drafts are accepted and some are not. */
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "common/convert/convert.h"
#include "host.h"

#define BOLD 0.01f /* a draft_token_cost at which nearly every guess is drafted */

/* Random weights repeat themselves either never or for ever, so penalties make their text. */
static const infer_sampling greedy = {sizeof greedy, .presence_penalty = 9, .penalty_window = 20};
static const infer_sampling sampled = {sizeof sampled, 5, 0.7f, 40, 0.95f, 0.05f, .repeat_penalty = 1.5f};
static const infer_sampling repetitive = {
    sizeof repetitive, 6, 0.5f, .presence_penalty = -20, .frequency_penalty = 5, .penalty_window = 12};

/* ---- Transcripts ---- */

typedef struct transcript {
    uint64_t hash; /* of all in its events that drafts must not change */
    infer_token tokens[MAX_REPLY];
    int32_t n_tokens, n_drafted, n_accepted, n_cached;
    infer_finish_reason finish_reason;
} transcript;

static void write_down(const infer_event *e) {
    transcript *t = e->user;
    assert_int_equal(t->finish_reason, INFER_FINISH_NONE);
    const int32_t numbers[] = {(int32_t)e->kind, (int32_t)e->finish_reason, e->position, e->token,
                               e->n_generated_tokens};
    t->hash = infer_hash(infer_hash(t->hash, numbers, sizeof numbers), &e->logprob, sizeof e->logprob);
    t->hash =
        infer_hash(infer_hash(t->hash, e->text, e->text_length), e->top, (size_t)e->n_top * sizeof *e->top);
    t->hash = infer_hash(t->hash, e->logits, N_VOCAB * sizeof(float));
    if (e->kind == INFER_EVENT_TOKEN)
        t->tokens[t->n_tokens++] = e->token;
    assert_true(e->n_accepted_tokens <= e->n_drafted_tokens && e->n_accepted_tokens <= t->n_tokens);
    t->n_drafted = e->n_drafted_tokens;
    t->n_accepted = e->n_accepted_tokens;
    t->n_cached = e->n_cached_tokens;
    t->finish_reason = e->finish_reason;
}

static void write_down_step(infer_engine *engine) {
    for (const infer_event *event; (event = infer_engine_next_event(engine));)
        write_down(event);
}

static void begin(transcript *out, infer_engine *engine, infer_request request,
                  const infer_sampling *sampling) {
    *out = (transcript){0};
    request.user = out;
    request.sampling = sampling;
    request.flags |= INFER_REQUEST_LOGITS;
    request.n_top_logprobs = 2;
    submit(engine, &request);
}

/* Returns the number of steps. */
static int32_t drain(infer_engine *engine) {
    int32_t n_steps = 0;
    for (; infer_engine_get_stats(engine)->n_requests > 0; n_steps++) {
        assert_true(n_steps < 5000);
        step(engine);
        write_down_step(engine);
    }
    return n_steps;
}

static transcript run_alone(const infer_model *model, infer_engine_options options, infer_request request,
                            const infer_sampling *sampling) {
    infer_engine *engine = create_engine(model, options);
    transcript t;
    begin(&t, engine, request, sampling);
    drain(engine);
    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    assert_int_equal(stats->n_drafted_tokens, t.n_drafted);
    assert_int_equal(stats->n_accepted_tokens, t.n_accepted);
    infer_engine_free(engine);
    return t;
}

static void assert_same(const transcript *found, const transcript *expected) {
    assert_memory_equal(found->tokens, expected->tokens, sizeof found->tokens);
    assert_int_equal(found->hash, expected->hash);
}

static void assert_hits_and_misses(const transcript *t) {
    assert_in_range(t->n_accepted, 1, t->n_drafted - 1);
}

/* ---- Sources of guesses ---- */

/* It agrees with the original on most tokens. */
static infer_model *load_rounded(const char *name, infer_model_options options) {
    const test_path path = scratch_path(name);
    infer_error error;
    assert_ok(infer_convert(path.text, tiny_model_path(name).text,
                            &(convert_options){"Q4_0", .pure = true, .n_threads = 1}, &error),
              error);
    return load_model(path.text, options);
}

static infer_engine_options with_ngrams(infer_engine_options options) {
    options.flags |= INFER_ENGINE_DRAFT_NGRAMS;
    options.draft_token_cost = BOLD;
    return options;
}

static infer_engine_options with_model(infer_engine_options options, const infer_model *draft) {
    options.draft_model = draft;
    options.draft_token_cost = BOLD;
    return options;
}

/* ---- One request ---- */

typedef struct setting {
    const char *model;
    infer_engine_options options;
    infer_model_options model_options;
} setting;

static const setting settings[] = {
    {"llama-tied-biases"},
    {"mistral-window", {.max_step_tokens = 5}},
    {"qwen3moe", {.n_threads = 2}},
    {"phi3", {.max_draft_tokens = 100}},
    {"gpt2"},
    {"gemma4-shared"},
    {"deepseek2-lite", {.key_type = INFER_CACHE_Q8_0}},
    {"gpt-oss"},
    {"gptneox", {.eviction_policy = "sepllm", .budget_tokens = 64}},
    {"gemma3", {.key_type = INFER_CACHE_Q8_0, INFER_CACHE_Q4_0}},
    {"gemma3", {.flags = INFER_ENGINE_ENDLESS}, {.context_length = 64}},
    {"qwen35"},
    {"qwen35", {.max_step_tokens = 4}, {.mlp_sparsity = 0.5f}},
    {"qwen35", {.eviction_policy = "compactor", .budget_tokens = 96}},
    {"qwen35", {.flags = INFER_ENGINE_ENDLESS}, {.context_length = 64}},
    {"qwen3", {.eviction_policy = "fastgen", .budget_tokens = 96}},
    {"qwen3", {.eviction_policy = "auto", .budget_share = 0.6f}},
    {"qwen2", {0}, {.mlp_sparsity = 0.3f}},
};

static void drafts_change_no_event(void **state) {
    (void)state;
    const infer_request request = make_request(0, 70, 110);
    for (const setting *s = settings; s < settings + COUNT(settings); s++) {
        infer_model *model = load_model(tiny_model_path(s->model).text, s->model_options);
        infer_model *draft = load_rounded(s->model, s->model_options);
        const infer_engine_options by_model = with_model(s->options, draft);
        const struct {
            const infer_sampling *sampling;
            infer_engine_options options;
        } ways[] = {
            {&repetitive, with_ngrams(s->options)}, {&greedy, by_model}, {&sampled, with_ngrams(by_model)}};
        for (size_t i = 0; i < COUNT(ways); i++) {
            const transcript expected = run_alone(model, s->options, request, ways[i].sampling),
                             found = run_alone(model, ways[i].options, request, ways[i].sampling);
            if (found.hash != expected.hash || found.n_accepted == 0 || found.n_accepted == found.n_drafted)
                fail_msg("setting %td, way %zu: %d of %d accepted, and the events %s", s - settings, i,
                         found.n_accepted, found.n_drafted, found.hash == expected.hash ? "agree" : "differ");
        }
        infer_model_free(draft);
        infer_model_free(model);
    }
}

static void sparse_attention_takes_no_drafts(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3");
    const infer_engine_options sparse = {.attention_sparsity = 0.6f};
    const infer_request request = make_request(0, 200, 30);
    const transcript expected = run_alone(model, sparse, request, &repetitive),
                     found = run_alone(model, with_ngrams(with_model(sparse, model)), request, &repetitive);
    assert_same(&found, &expected);
    assert_int_equal(found.n_drafted, 0);
    infer_model_free(model);
}

/* It has the request's random draws, so it is right even when they matter. */
static void a_model_that_drafts_for_itself_is_always_right(void **state) {
    (void)state;
    const char *names[] = {"gemma3", "qwen35"};
    for (size_t i = 0; i < COUNT(names); i++) {
        infer_model *model = load_tiny_model(names[i]);
        infer_engine *engine = create_engine(model, (infer_engine_options){.draft_model = model});
        transcript t;
        begin(&t, engine, make_request(0, 20, 150), &sampled);
        const int32_t n_steps = drain(engine);
        assert_true(t.n_accepted == t.n_drafted && t.n_accepted > 75);
        assert_int_equal(n_steps, 150 - t.n_accepted);
        infer_engine_free(engine);
        infer_model_free(model);
    }
}

static void drafts_keep_to_a_lowered_limit_on_steps(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("llama");
    infer_engine *engine = create_engine(model, with_model((infer_engine_options){0}, model));
    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    infer_engine_limit_step_tokens(engine, 2);
    transcript t;
    begin(&t, engine, make_request(0, 2, 20), &greedy);
    while (stats->n_requests > 0) {
        step(engine);
        assert_in_range(stats->n_step_tokens, 1, 2);
    }
    assert_true(stats->n_accepted_tokens > 0);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void a_reply_may_end_anywhere_in_a_draft(void **state) {
    (void)state;
    infer_model *model =
        load_model(tiny_model_path("qwen35").text, (infer_model_options){.context_length = 60});
    const infer_engine_options plain = {.max_step_tokens = 32}, drafting = with_model(plain, model);
    const transcript whole = run_alone(model, plain, make_request(0, 9, 0), &sampled);
    int32_t n_stopped_in_draft = 0;
    for (int32_t i = 0; i < whole.n_tokens; i++) {
        size_t length;
        const char *text = infer_token_text(&length, model, whole.tokens[i]);
        const char letter[] = {length > 0 && text[0] > 0 ? text[0] : '~', 0};
        const char *stops[] = {letter, "never: only its start is held back"};
        infer_request request = make_request(0, 9, i % 3 == 1 ? i : 0);
        request.stops = stops;
        request.n_stops = i % 3 == 1 || i == 0 ? 0 : COUNT(stops);
        const transcript expected = run_alone(model, plain, request, &sampled),
                         found = run_alone(model, drafting, request, &sampled);
        assert_same(&found, &expected);
        assert_true(i > 0 || (found.n_tokens == 60 - 9 && found.n_accepted > 0));
        n_stopped_in_draft += found.finish_reason == INFER_FINISH_STOP && found.n_accepted < found.n_drafted;
    }
    assert_true(n_stopped_in_draft > 0);
    infer_model_free(model);
}

static void a_useless_draft_model_is_soon_left_alone(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3"), *stranger = load_tiny_model("qwen35");
    const infer_request request = make_request(0, 10, 250);
    const transcript expected = run_alone(model, (infer_engine_options){0}, request, &sampled),
                     found =
                         run_alone(model, (infer_engine_options){.draft_model = stranger}, request, &sampled);
    assert_same(&found, &expected);
    assert_in_range(found.n_drafted, 1, 10);
    infer_model_free(stranger);
    infer_model_free(model);
}

static void a_draft_model_may_lack_context_or_memory(void **state) {
    (void)state;
    const infer_request request = make_request(0, 40, 160);
    const struct {
        const char *name;
        int32_t context_length;
        uint64_t max_bytes;
        int32_t most_accepted;
    } cases[] = {
        {"gpt2", 64, 0, 64 - 40 + 1}, /* cannot slide its window, as the others can */
        {"mistral-window", 64, 0, 160},
        {"qwen3", 0, 40000, 64 - 40 + 1},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_model *model = load_tiny_model(cases[i].name);
        infer_model *draft = load_model(tiny_model_path(cases[i].name).text,
                                        (infer_model_options){.context_length = cases[i].context_length});
        const infer_engine_options options = {.max_draft_cache_bytes = cases[i].max_bytes};
        const transcript expected = run_alone(model, options, request, &greedy),
                         found = run_alone(model, with_model(options, draft), request, &greedy);
        assert_same(&found, &expected);
        assert_in_range(found.n_accepted, cases[i].most_accepted / 2, cases[i].most_accepted);
        infer_model_free(draft);
        infer_model_free(model);
    }
}

/* ---- What is kept ---- */

static str_buffer cache_after(const infer_model *model, infer_engine_options options, transcript *t) {
    infer_engine *engine = create_engine(model, options);
    begin(t, engine, make_request(0, 70, 100), &greedy);
    drain(engine);
    str_buffer saved = {0};
    infer_error error;
    assert_ok(infer_engine_save_cache(engine, append_bytes, &saved, 0, &error), error);
    infer_engine_free(engine);
    return saved;
}

/* A saved cache has every slot and every tally. */
static void rejected_rows_leave_no_trace_in_the_cache(void **state) {
    (void)state;
    const setting cases[] = {{"gemma3"}, {"qwen3", {.eviction_policy = "compactor", .budget_tokens = 96}}};
    for (const setting *s = cases; s < cases + COUNT(cases); s++) {
        infer_model *model = load_tiny_model(s->model), *draft = load_rounded(s->model, s->model_options);
        transcript t;
        str_buffer expected = cache_after(model, s->options, &t),
                   found = cache_after(model, with_model(s->options, draft), &t);
        assert_hits_and_misses(&t);
        assert_int_equal(found.length, expected.length);
        assert_memory_equal(found.data, expected.data, expected.length);
        infer_str_release(&found);
        infer_str_release(&expected);
        infer_model_free(draft);
        infer_model_free(model);
    }
}

static void the_next_turn_goes_on_from_both_caches(void **state) {
    (void)state;
    const char *names[] = {"qwen3", "gemma3", "qwen35"};
    for (size_t i = 0; i < COUNT(names); i++) {
        infer_model *model = load_tiny_model(names[i]),
                    *draft = load_rounded(names[i], (infer_model_options){0});
        const infer_engine_options plain = {.max_step_tokens = 16};
        infer_engine *engine = create_engine(model, with_model(plain, draft));
        infer_request request = make_request(0, 200, 40);
        transcript first, second;
        begin(&first, engine, request, &greedy);
        drain(engine);

        infer_token tokens[243] = {0};
        memcpy(tokens, request.tokens, 200 * sizeof *tokens);
        memcpy(tokens + 200, first.tokens, 40 * sizeof *tokens);
        request.tokens = tokens;
        request.n_tokens = COUNT(tokens);
        request.max_tokens = 10; /* too few steps for the draft model to read it all again */
        begin(&second, engine, request, &greedy);
        drain(engine);
        const transcript expected = run_alone(model, plain, request, &greedy);
        assert_same(&second, &expected);
        assert_true(second.n_cached > 220 && second.n_drafted > 0);
        infer_engine_free(engine);
        infer_model_free(draft);
        infer_model_free(model);
    }
}

/* ---- Many requests ---- */

enum {
    N_CROWD = 6
};

/* Some share the start of their prompts. */
static void begin_crowd(transcript out[N_CROWD], infer_engine *engine, int32_t n_reply) {
    const infer_sampling *samplings[] = {&greedy, &sampled, &repetitive};
    for (int32_t i = 0; i < N_CROWD; i++)
        begin(&out[i], engine, make_request(i % 2, 20 + 7 * (size_t)i, n_reply), samplings[i % 3]);
}

static void a_crowd_drafts_within_the_limits_of_both_caches(void **state) {
    (void)state;
    const char *names[] = {"qwen3", "gemma3", "qwen35"};
    for (size_t m = 0; m < COUNT(names); m++) {
        infer_model *model = load_tiny_model(names[m]),
                    *draft = load_rounded(names[m], (infer_model_options){0});
        infer_engine *engine = create_engine(model, (infer_engine_options){0});
        transcript expected[N_CROWD], found[N_CROWD];
        begin_crowd(expected, engine, 80);
        drain(engine);
        const uint64_t limit = infer_engine_get_stats(engine)->cache_bytes / 2;
        infer_engine_free(engine);

        const infer_engine_options options = {.max_cache_bytes = limit,
                                              .max_draft_cache_bytes = limit * 2 / 3};
        engine = create_engine(model, with_ngrams(with_model(options, draft)));
        const infer_engine_stats *stats = infer_engine_get_stats(engine);
        begin_crowd(found, engine, 80);
        bool was_preempted = false;
        while (stats->n_requests > 0) {
            const infer_engine_stats before = *stats;
            step(engine);
            write_down_step(engine);
            assert_true(stats->cache_bytes <= limit && stats->draft_cache_bytes <= limit * 2 / 3);
            was_preempted |= stats->n_running < before.n_running && stats->n_requests == before.n_requests;
        }
        for (int32_t i = 0; i < N_CROWD; i++)
            assert_same(&found[i], &expected[i]);
        assert_true(was_preempted && stats->draft_cache_bytes > 0);
        assert_in_range(stats->n_accepted_tokens, 20, stats->n_drafted_tokens - 1);
        infer_engine_free(engine);
        infer_model_free(draft);
        infer_model_free(model);
    }
}

static void a_request_may_be_cancelled_between_the_tokens_of_a_step(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen35");
    infer_engine *engine = create_engine(model, with_model((infer_engine_options){0}, model));
    transcript cancelled, again;
    const infer_request request = make_request(0, 9, 60);
    begin(&cancelled, engine, request, &greedy);
    step(engine);
    step(engine);
    const infer_event *event = infer_engine_next_event(engine);
    assert_int_equal(event->n_accepted_tokens, 1);
    infer_engine_cancel(engine, event->request);
    assert_null(infer_engine_next_event(engine));
    begin(&again, engine, request, &greedy);
    drain(engine);
    const transcript expected = run_alone(model, (infer_engine_options){0}, request, &greedy);
    assert_same(&again, &expected);
    infer_engine_free(engine);
    infer_model_free(model);
}

/* ---- Memory ---- */

static void drafting_allocates_only_for_new_pages(void **state) {
    (void)state;
    counting_allocator allocator;
    counting_allocator_init(&allocator);
    const infer_model_options options = {.allocator = &allocator.hook};
    infer_model *model = load_model(tiny_model_path("qwen35").text, options),
                *draft = load_rounded("qwen35", options);
    infer_engine *engine =
        create_engine(model, with_ngrams(with_model((infer_engine_options){.max_draft_tokens = 4}, draft)));
    transcript t;
    begin(&t, engine, make_request(0, 1, 200), &sampled);
    int32_t n_allocating_steps = 0;
    while (t.finish_reason == INFER_FINISH_NONE) {
        const size_t n_before = allocator.n_calls;
        step(engine);
        write_down_step(engine);
        n_allocating_steps += allocator.n_calls > n_before;
    }
    assert_in_range(n_allocating_steps, 1, 2 * (200 / 32 + 1)); /* the pages of both models */
    assert_hits_and_misses(&t);
    infer_engine_free(engine);
    infer_model_free(draft);
    infer_model_free(model);
    assert_int_equal(allocator.n_live, 0);
}

typedef struct sweep {
    counting_allocator allocator;
    infer_model *model, *draft;
} sweep;

/* Allocations fail from one on, until a step does. Returns whether that one was reached. */
static bool run_with_failure(transcript out[2], sweep *s, infer_engine_options options, size_t fail_after) {
    infer_engine *engine = create_engine(s->model, options);
    begin(&out[0], engine, make_request(0, 27, 9), &repetitive);
    begin(&out[1], engine, make_request(0, 29, 9), &greedy);
    const size_t fail_at = s->allocator.fail_at = fail_after ? s->allocator.n_calls + fail_after : 0;
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        const infer_status status = infer_engine_step(engine, NULL);
        assert_true(status == INFER_OK || (status == INFER_ERROR_MEMORY && s->allocator.fail_at));
        s->allocator.fail_at = status == INFER_OK ? s->allocator.fail_at : 0;
        write_down_step(engine);
    }
    s->allocator.fail_at = 0;
    infer_engine_free(engine);
    return s->allocator.n_calls >= fail_at;
}

static void any_allocation_of_a_step_may_fail(void **state) {
    (void)state;
    sweep s;
    counting_allocator_init(&s.allocator);
    const infer_model_options hooked = {.allocator = &s.allocator.hook};
    s.model = load_model(tiny_model_path("qwen35").text, hooked);
    s.draft = load_rounded("qwen35", hooked);
    const infer_engine_options plain = {.max_step_tokens = 32},
                               drafting = with_ngrams(with_model(plain, s.draft));
    transcript expected[2], found[2];
    run_with_failure(expected, &s, plain, 0);
    for (int keeps_failing = 0; keeps_failing < 2; keeps_failing++) {
        s.allocator.keep_failing = keeps_failing;
        for (size_t n = 1, has_failed = true; has_failed; n++) {
            has_failed = run_with_failure(found, &s, drafting, n);
            assert_same(&found[0], &expected[0]);
            assert_same(&found[1], &expected[1]);
        }
        assert_true(found[0].n_accepted + found[1].n_accepted > 0);
    }

    infer_status status = INFER_ERROR_MEMORY;
    for (size_t n = 1; status == INFER_ERROR_MEMORY; n++) {
        s.allocator.fail_at = s.allocator.n_calls + n;
        infer_engine *engine;
        status = infer_engine_create(
            &engine, s.model,
            &(infer_engine_options){sizeof plain, .max_step_tokens = 32, .draft_model = s.draft}, NULL);
        infer_engine_free(engine);
    }
    assert_int_equal(status, INFER_OK);
    infer_model_free(s.draft);
    infer_model_free(s.model);
    assert_int_equal(s.allocator.n_live, 0);
}

static void a_draft_model_reads_one_step_of_a_prompt_at_a_time(void **state) {
    (void)state;
    infer_model *draft = load_rounded("llama", (infer_model_options){0});
    const test_path widened =
        scratch_path("widened"); /* so that the draft is cheap, and nearly always right */
    infer_error error;
    assert_ok(infer_convert(widened.text, scratch_path("llama").text,
                            &(convert_options){"F32", .n_threads = 1}, &error),
              error);
    infer_model *model = load_model(widened.text, (infer_model_options){0});
    infer_engine *engine = create_engine(
        model, (infer_engine_options){
                   .max_step_tokens = 32, .max_running = 2, .draft_model = draft, .draft_token_cost = 0.01f});
    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    const infer_request talker = make_request(1, 4, 800), reader = make_request(2, 640, 200);
    submit(engine, &talker);
    step(engine);
    const uint64_t bytes_of_32_tokens = stats->cache_bytes;
    for (int i = 0; i < 20; i++) /* in which its drafts grow long */
        step(engine);
    submit(engine, &reader);
    uint64_t most_bytes = 0;
    while (stats->n_requests > 0) {
        const uint64_t held = stats->draft_cache_bytes;
        step(engine);
        assert_true(stats->draft_cache_bytes <= held + 3 * bytes_of_32_tokens);
        most_bytes = stats->n_requests == 2 ? stats->draft_cache_bytes : most_bytes;
    }
    assert_true(most_bytes > 640 / 32 * bytes_of_32_tokens);
    infer_engine_free(engine);
    infer_model_free(draft);
    infer_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_draft_model_reads_one_step_of_a_prompt_at_a_time),
        cmocka_unit_test(drafts_change_no_event),
        cmocka_unit_test(sparse_attention_takes_no_drafts),
        cmocka_unit_test(a_model_that_drafts_for_itself_is_always_right),
        cmocka_unit_test(drafts_keep_to_a_lowered_limit_on_steps),
        cmocka_unit_test(a_reply_may_end_anywhere_in_a_draft),
        cmocka_unit_test(a_useless_draft_model_is_soon_left_alone),
        cmocka_unit_test(a_draft_model_may_lack_context_or_memory),
        cmocka_unit_test(rejected_rows_leave_no_trace_in_the_cache),
        cmocka_unit_test(the_next_turn_goes_on_from_both_caches),
        cmocka_unit_test(a_crowd_drafts_within_the_limits_of_both_caches),
        cmocka_unit_test(a_request_may_be_cancelled_between_the_tokens_of_a_step),
        cmocka_unit_test(drafting_allocates_only_for_new_pages),
        cmocka_unit_test(any_allocation_of_a_step_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
