/* Prefix reuse, saved caches and the lossy options, through infer.h on the tiny models. */
#include <fenv.h>
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "engine/key_bases.h"
#include "engine/model.h"
#include "engine/origin.h"
#include "graph/compiled.h"
#include "host.h"

enum {
    N_PROMPT = 420,
    N_CONTEXT = 400,
    N_REPLY = 50,
    N_OUTPUTS = N_PROMPT - N_CONTEXT + N_REPLY - 1
};

typedef struct outcome {
    float logits[N_OUTPUTS][N_VOCAB];
    int32_t n_cached;
    uint64_t peak_bytes, final_bytes;
} outcome;

/* The logits from the context's end on. Steps that lack memory are retried. */
static outcome *predict(infer_engine *engine, infer_request request, counting_allocator *allocator) {
    outcome *out = calloc(1, sizeof *out);
    assert_non_null(out);
    request.flags |= INFER_REQUEST_PROMPT_LOGITS;
    request.first_prompt_event = request.n_context_tokens;
    const infer_request_id id = submit(engine, &request);
    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    for (size_t n_steps = 0; stats->n_requests > 0; n_steps++) {
        assert_true(n_steps < 5000);
        if (allocator)
            allocator->fail_at = n_steps % 8 < 7 ? allocator->n_calls + 1 + n_steps * 7 % 60 : 0;
        const infer_status status = infer_engine_step(engine, NULL);
        assert_true(status == INFER_OK || (allocator && status == INFER_ERROR_MEMORY));
        out->peak_bytes = stats->cache_bytes > out->peak_bytes ? stats->cache_bytes : out->peak_bytes;
        for (const infer_event *event; (event = infer_engine_next_event(engine));) {
            assert_null(event->error);
            if (event->request == id && event->kind != INFER_EVENT_FINISHED) {
                memcpy(out->logits[event->position - request.n_context_tokens], event->logits,
                       sizeof *out->logits);
                out->n_cached = event->n_cached_tokens;
            }
        }
    }
    if (allocator)
        allocator->fail_at = 0;
    out->final_bytes = stats->cache_bytes;
    return out;
}

static infer_request usual_request(void) {
    infer_request request = make_request(0, N_PROMPT, N_REPLY);
    request.n_context_tokens = N_CONTEXT;
    return request;
}

static outcome *predict_cold(const infer_model *model, infer_engine_options options, infer_request request) {
    infer_engine *engine = create_engine(model, options);
    outcome *out = predict(engine, request, NULL);
    infer_engine_free(engine);
    return out;
}

static bool have_same_bits(const outcome *a, const outcome *b) {
    return memcmp((const char *)a->logits, (const char *)b->logits, sizeof a->logits) == 0;
}

/* Frees `found`, and returns how many tokens it had cached. */
static int32_t expect_same(const outcome *expected, outcome *found, const char *way) {
    const bool is_same = have_same_bits(expected, found);
    const int32_t n_cached = found->n_cached;
    free(found);
    if (!is_same)
        fail_msg("the logits differ %s", way);
    return n_cached;
}

/* As a share of the RMS of `b`. */
static double distance(const float *a, const float *b, size_t n) {
    double errors = 0, squares = 0;
    for (size_t i = 0; i < n; i++) {
        errors += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
        squares += (double)b[i] * b[i];
    }
    return sqrt(errors / squares);
}

static str_buffer save(infer_engine *engine) {
    str_buffer saved = {0};
    infer_error error;
    assert_ok(infer_engine_save_cache(engine, append_bytes, &saved, 0, &error), error);
    return saved;
}

static infer_status load(infer_engine *engine, const str_buffer *saved, infer_error *error) {
    return infer_engine_load_cache(engine, take_bytes, &(str){saved->data, saved->length}, 0, error);
}

/* ---- The same bits ---- */

typedef struct setting {
    const char *model;
    infer_engine_options options;
} setting;

static const setting settings[] = {
    {"qwen3"},
    {"gemma3", {.key_type = INFER_CACHE_Q8_0, INFER_CACHE_Q4_0}},
    {"qwen35", {.key_type = INFER_CACHE_Q4_0, INFER_CACHE_Q8_0}},
    {"qwen2", {.eviction_policy = "auto", .budget_share = 0.4f}},
    {"qwen35", {.eviction_policy = "kvcompose", .budget_share = 0.3f}},
    {"gemma3", {.eviction_policy = "fastgen", .budget_share = 0.5f}},
    {"qwen3", {.key_type = INFER_CACHE_Q4_0, .eviction_policy = "compactor", .budget_share = 0.5f}},
    {"qwen3", {.eviction_policy = "auto", .budget_tokens = 160}},
    {"gptneox", {.eviction_policy = "sepllm", .budget_tokens = 128}},
    {"gemma3", {.key_type = INFER_CACHE_Q8_0, .budget_tokens = 96, .flags = INFER_ENGINE_ENDLESS}},
    {"qwen2", {.attention_sparsity = 0.6f}},
    {"qwen3", {.eviction_policy = "window", .budget_tokens = 224, .attention_sparsity = 0.4f}},
    {"qwen35",
     {.key_type = INFER_CACHE_Q8_0,
      .eviction_policy = "random",
      .budget_share = 0.7f,
      .attention_sparsity = 0.5f}},
    {"deepseek2-lite", {.key_type = INFER_CACHE_Q8_0, .eviction_policy = "auto", .budget_share = 0.4f}},
    {"deepseek2-v3", {.eviction_policy = "compactor", .budget_tokens = 224, .attention_sparsity = 0.4f}},
    {"gemma4-shared", {.key_type = INFER_CACHE_Q4_0, INFER_CACHE_Q8_0, .attention_sparsity = 0.6f}},
    {"gemma4-shared", {.eviction_policy = "auto", .budget_tokens = 160, .flags = INFER_ENGINE_ENDLESS}},
    {"gpt-oss", {.key_type = INFER_CACHE_Q4_0, .eviction_policy = "fastgen", .budget_share = 0.5f}},
    {"gemma2", {.key_type = INFER_CACHE_Q8_0, .attention_sparsity = 0.5f}},
    {"mistral3", {.budget_tokens = 96, .flags = INFER_ENGINE_ENDLESS}},
};

static void check_company(const infer_model *model, infer_engine_options options, const outcome *expected) {
    infer_request shorter = make_request(0, 330, 20), other = make_request(7, 100, 150);
    options.n_threads = 3;
    options.max_step_tokens = 37;
    infer_engine *engine = create_engine(model, options);
    submit(engine, &shorter);
    submit(engine, &other);
    assert_int_equal(fesetround(FE_UPWARD), 0);
    outcome *found = predict(engine, usual_request(), NULL);
    assert_int_equal(fesetround(FE_TONEAREST), 0);
    expect_same(expected, found, "among others, in small steps");
    infer_engine_free(engine);

    options.n_threads = 1;
    options.max_step_tokens = 0;
    options.max_cache_bytes = expected->peak_bytes + expected->peak_bytes / 8;
    engine = create_engine(model, options);
    submit(engine, &other);
    submit(engine, &shorter);
    found = predict(engine, usual_request(), NULL);
    assert_true(found->peak_bytes <= options.max_cache_bytes);
    expect_same(expected, found, "in a full pool");
    infer_engine_free(engine);
}

/* Another question follows the same context. */
static void check_reuse(const infer_model *model, infer_engine_options options, const outcome *expected) {
    infer_engine *engine = create_engine(model, options), *restored = create_engine(model, options);
    infer_request context = make_request(0, N_CONTEXT, 0);
    context.flags |= INFER_REQUEST_PROMPT_ONLY;
    context.n_context_tokens = N_CONTEXT;
    run_request(engine, context);
    run_request(engine, make_request(3, 90, 2));
    str_buffer saved = save(engine);
    infer_error error;
    assert_ok(load(restored, &saved, &error), error);
    const int32_t n_cached =
        expect_same(expected, predict(engine, usual_request(), NULL), "after its context");
    assert_in_range(n_cached, options.budget_tokens ? N_CONTEXT - 32 : N_CONTEXT, N_CONTEXT);
    assert_int_equal(expect_same(expected, predict(restored, usual_request(), NULL), "after a load"),
                     n_cached);
    expect_same(expected, predict(engine, usual_request(), NULL), "the second time");

    infer_request longer = make_request(0, N_PROMPT + 200, 2);
    infer_engine_free(engine);
    engine = create_engine(model, options);
    const infer_request_id id = submit(engine, &longer);
    step(engine);
    infer_engine_cancel(engine, id);
    expect_same(expected, predict(engine, usual_request(), NULL), "after a longer prompt was cancelled");
    infer_str_release(&saved);
    infer_engine_free(restored);
    infer_engine_free(engine);
}

static void a_setting_gives_the_same_bits_in_any_circumstance(void **state) {
    const setting *s = *state;
    counting_allocator allocator;
    counting_allocator_init(&allocator);
    infer_model *model =
        load_model(tiny_model_path(s->model).text, (infer_model_options){.allocator = &allocator.hook});
    outcome *expected = predict_cold(model, s->options, usual_request());
    outcome *plain = predict_cold(model, (infer_engine_options){0}, usual_request());
    assert_true(isfinite(expected->logits[N_OUTPUTS - 1][0]));
    assert_int_equal(have_same_bits(expected, plain), s == settings);
    check_company(model, s->options, expected);
    check_reuse(model, s->options, expected);
    infer_engine *engine = create_engine(model, s->options);
    expect_same(expected, predict(engine, usual_request(), &allocator), "after failed steps");
    infer_engine_free(engine);
    free(plain);
    free(expected);
    infer_model_free(model);
    assert_int_equal(allocator.n_live, 0);
}

static void a_budget_that_is_never_reached_changes_no_bit(void **state) {
    (void)state;
    const infer_engine_options harmless[] = {{.eviction_policy = "kvcompose", .budget_share = 1},
                                             {.eviction_policy = "compactor", .budget_tokens = 512},
                                             {.flags = INFER_ENGINE_ENDLESS},
                                             {.attention_sparsity = 0.01f}};
    infer_model *model = load_tiny_model("qwen3");
    outcome *plain = predict_cold(model, (infer_engine_options){0}, usual_request());
    for (size_t i = 0; i < COUNT(harmless); i++)
        expect_same(plain, predict_cold(model, harmless[i], usual_request()), "from the plain ones");
    free(plain);
    infer_model_free(model);
}

/* ---- Reuse ---- */

static void several_texts_are_kept_until_the_limit(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    run_request(engine, make_request(0, 320, 1));
    const uint64_t one_text = infer_engine_get_stats(engine)->cache_bytes;
    infer_engine_free(engine);

    engine = create_engine(model, (infer_engine_options){.max_reuse_bytes = one_text * 5 / 2});
    static const int32_t topics[] = {0, 1, 2, 0, 3, 1}, n_cached[] = {0, 0, 0, 319, 0, 160};
    for (size_t i = 0; i < COUNT(topics); i++) /* topic 1 is the least recently used, and loses its end */
        assert_int_equal(run_request(engine, make_request(topics[i], 320, 1)).n_cached_tokens, n_cached[i]);
    infer_engine_free(engine);
    infer_model_free(model);
}

static infer_request branch_at(infer_token tokens[300], int32_t branch, infer_token token) {
    infer_request request = make_request(0, 300, 3);
    memcpy(tokens, request.tokens, 300 * sizeof *tokens);
    tokens[branch] = token;
    request.tokens = tokens;
    return request;
}

static void a_shared_start_does_not_lift_the_limit_from_the_rest(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3");
    infer_engine *engine = create_engine(model, (infer_engine_options){.max_reuse_bytes = 1});
    run_request(engine, make_request(0, 300, 1));
    infer_token tokens[300];
    const infer_request request = branch_at(tokens, 64, 278);
    submit(engine, &request);
    step(engine);
    assert_int_equal(infer_engine_next_event(engine)->n_cached_tokens, 64);
    assert_int_equal(infer_engine_get_stats(engine)->kept_cache_bytes, 0);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void requests_that_arrive_together_read_their_prefix_once(void **state) {
    (void)state;
    const char *names[] = {"qwen3", "gemma3", "qwen35"};
    for (size_t n = 0; n < COUNT(names); n++) {
        infer_model *model = load_tiny_model(names[n]);
        infer_engine *engine = create_engine(model, (infer_engine_options){.max_step_tokens = 64});
        infer_token tokens[300];
        reply replies[4] = {0};
        for (int32_t i = 0; i < 4; i++) {
            infer_request request = branch_at(tokens, 270, 278 + i);
            request.user = &replies[i];
            submit(engine, &request);
        }
        while (infer_engine_get_stats(engine)->n_requests > 0) {
            step(engine);
            read_events(engine);
        }
        for (int32_t i = 0; i < 4; i++) {
            infer_request request = branch_at(tokens, 270, 278 + i);
            request.flags |= INFER_REQUEST_NO_REUSE;
            const reply cold = run_request(engine, request);
            assert_same_reply(&replies[i], &cold);
            assert_in_range(replies[i].n_cached_tokens, i > 0 ? 270 - 31 : 0, i > 0 ? 270 : 0);
        }
        infer_engine_free(engine);
        infer_model_free(model);
    }
}

static void windows_and_states_resume_from_snapshots(void **state) {
    (void)state;
    const char *names[] = {"gemma3", "qwen35", "gemma4-shared"};
    for (size_t n = 0; n < COUNT(names); n++) {
        infer_model *model = load_tiny_model(names[n]);
        infer_engine *engine = create_engine(model, (infer_engine_options){0});
        run_request(engine, make_request(0, 300, 100));
        infer_token tokens[300];
        assert_in_range(run_request(engine, branch_at(tokens, 296, 278)).n_cached_tokens, 292, 296);
        assert_int_equal(run_request(engine, branch_at(tokens, 150, 278)).n_cached_tokens, 0);
        assert_int_equal(run_request(engine, branch_at(tokens, 150, 279)).n_cached_tokens, 150);
        infer_engine_free(engine);
        infer_model_free(model);
    }
}

static void an_eviction_spares_the_prefix_that_it_started_from(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3");
    infer_engine *engine =
        create_engine(model, (infer_engine_options){.eviction_policy = "window", .budget_tokens = 256});
    run_request(engine, make_request(0, 200, 1));
    assert_int_equal(run_request(engine, make_request(0, 300, 1)).n_cached_tokens, 200);
    assert_int_equal(run_request(engine, make_request(0, 200, 1)).n_cached_tokens, 199);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void a_saved_cache_serves_only_its_model_and_settings(void **state) {
    (void)state;
    const test_path path = tiny_model_path("qwen3"), changed = scratch_path("changed.gguf");
    infer_model *model = load_model(path.text, (infer_model_options){0});
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    run_request(engine, make_request(0, 100, 1));
    str_buffer saved = save(engine), file = read_file(path.text);
    infer_engine_free(engine);
    infer_model_free(model);
    file.data[file.length - 5000] ^= 1;
    write_file(changed.text, file.data, file.length);

    const struct {
        const char *path, *complaint;
        infer_model_options model;
        infer_engine_options engine;
    } cases[] = {
        {path.text,
         NULL,
         {.flags = INFER_MODEL_NO_MMAP, .context_length = 128},
         {.n_threads = 2, .max_step_tokens = 9}},
        {changed.text, "another model"},
        {path.text,
         "another model",
         {.overrides = (const char *[]){"qwen3.attention.layer_norm_rms_epsilon=float:0.1"}, 1}},
        {path.text, "other cache options", .engine = {.value_type = INFER_CACHE_Q8_0}},
        {path.text, "other cache options", .engine = {.activation_bits = 16}},
        {path.text, "other cache options", .engine = {.budget_share = 0.5f}},
        {path.text, "100 tokens, but the context holds 99", {.context_length = 99}},
        {path.text, "does not fit", .engine = {.max_cache_bytes = 10000}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        model = load_model(cases[i].path, cases[i].model);
        engine = create_engine(model, cases[i].engine);
        infer_error error = {0};
        assert_int_equal(load(engine, &saved, &error) == INFER_OK, !cases[i].complaint);
        assert_contains(error.message, cases[i].complaint ? cases[i].complaint : "");
        assert_int_equal(infer_engine_get_stats(engine)->cache_bytes > 0, !cases[i].complaint);
        infer_engine_free(engine);
        infer_model_free(model);
    }
    infer_str_release(&file);
    infer_str_release(&saved);
}

/* A window that spans the context is a full layer, and so is evicted from. */
static void an_evicted_cache_serves_only_contexts_with_the_same_windows(void **state) {
    (void)state;
    const int32_t contexts[] = {128, 256, 512};
    infer_model *models[COUNT(contexts)];
    for (size_t i = 0; i < COUNT(contexts); i++)
        models[i] = load_model(
            tiny_model_path("gemma3").text,
            (infer_model_options){.overrides = (const char *[]){"gemma3.attention.sliding_window=int:128"},
                                  1,
                                  .context_length = contexts[i]});
    const infer_engine_options options = {.eviction_policy = "window", .budget_share = 0.5f};
    for (size_t writer = 0; writer < 2; writer++) {
        infer_engine *engine = create_engine(models[writer], options);
        run_request(engine, make_request(0, 100, 1));
        str_buffer saved = save(engine);
        infer_engine_free(engine);
        for (size_t reader = 0; reader < COUNT(contexts); reader++) {
            engine = create_engine(models[reader], options);
            infer_error error = {0};
            const bool is_alike = (reader > 0) == (writer > 0);
            assert_int_equal(load(engine, &saved, &error), is_alike ? INFER_OK : INFER_ERROR_FORMAT);
            assert_contains(error.message, is_alike ? "" : "other cache options");
            infer_engine_free(engine);
        }
        infer_str_release(&saved);
    }
    for (size_t i = 0; i < COUNT(contexts); i++)
        infer_model_free(models[i]);
}

static void *allocate_at_most_16_mib(void *user, size_t n_bytes, size_t alignment) {
    (void)user;
    return n_bytes <= 16 << 20 ? infer_alloc_aligned(NULL, n_bytes, alignment) : NULL;
}

static void release_any(void *user, void *memory) {
    (void)user;
    infer_release(NULL, memory);
}

/* The context does not bound the length of a stream. */
static void a_forged_length_takes_no_more_memory_than_the_file_has_bytes(void **state) {
    (void)state;
    const infer_allocator allocator = {allocate_at_most_16_mib, release_any};
    infer_model *model =
        load_model(tiny_model_path("qwen3").text, (infer_model_options){.allocator = &allocator});
    infer_engine *engine =
        create_engine(model, (infer_engine_options){.budget_tokens = 64, .flags = INFER_ENGINE_ENDLESS});
    run_request(engine, make_request(0, 2, 1));
    str_buffer saved = save(engine);

    const int32_t length = 1 << 30, header[] = {length, 0, length, length - 32, 1, -1, 0};
    char *const checksum_before = saved.data + 64;
    uint64_t hash;
    memcpy(&hash, checksum_before, sizeof hash);
    hash = infer_hash(infer_hash(hash, &hash, sizeof hash), header, sizeof header);
    hash = infer_hash(infer_hash(hash, NULL, 0), NULL, 0); /* the adapters' two arrays */
    memcpy(mempcpy(checksum_before + sizeof hash, header, sizeof header), &hash, sizeof hash);

    infer_error error;
    assert_int_equal(load(engine, &saved, &error), INFER_ERROR_FORMAT);
    assert_contains(error.message, "cut short");
    infer_str_release(&saved);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void a_file_has_no_more_caches_than_are_kept(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    run_request(engine, make_request(0, 2, 1));
    str_buffer saved = save(engine);

    uint64_t start[8]; /* a preamble, its checksum, the header that ends in the count, and its checksum */
    memcpy(start, saved.data, sizeof start);
    for (start[6] = 256; start[6] <= 257; start[6]++) {
        start[7] = infer_hash(infer_hash(start[2], &start[2], sizeof *start), &start[3], 4 * sizeof *start);
        infer_error error;
        assert_int_equal(load(engine, &(str_buffer){.data = (char *)start, .length = sizeof start}, &error),
                         INFER_ERROR_FORMAT);
        assert_contains(error.message, start[6] == 256 ? "cut short" : "counts are impossible");
    }
    infer_str_release(&saved);
    infer_engine_free(engine);
    infer_model_free(model);
}

/* Files of version 1 hold these hashes. If one changes, every such file goes stale. */
static void the_hashes_in_saved_caches_stay_as_they_are(void **state) {
    (void)state;
    gguf_file *file;
    infer_error error;
    assert_ok(infer_gguf_open(&file, fixture_path("gguf/sample.gguf").text, &(gguf_options){0}, &error),
              error);
    assert_int_equal(infer_hash_model(file), 0xcd5c886b50766bef);
    infer_gguf_close(file);

    static const struct {
        setting setting;
        uint64_t hash;
    } cases[] = {
        {{"gpt2"}, 0xee30177df9374107},
        {{"qwen35",
          {.activation_bits = 16,
           .key_type = INFER_CACHE_Q8_0,
           INFER_CACHE_Q4_0,
           .attention_sparsity = 0.5f}},
         0xfff24a9bbb508f52},
        {{"qwen3", {.eviction_policy = "fastgen", .budget_share = 0.5f}}, 0xd0b420835ac0bce5},
        {{"gemma3", {.budget_tokens = 96, .flags = INFER_ENGINE_ENDLESS}}, 0x8024a233c9f74c03},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const setting *s = &cases[i].setting;
        infer_model *model =
            load_model(tiny_model_path(s->model).text, (infer_model_options){.isa = "generic"});
        infer_engine *engine = create_engine(model, s->options);
        str_buffer saved = save(engine);
        assert_memory_equal(saved.data + 32, &cases[i].hash, sizeof cases[i].hash);
        infer_str_release(&saved);
        infer_engine_free(engine);
        infer_model_free(model);
    }
}

/* ---- Eviction ---- */

static void eviction_frees_pages_and_a_cap_holds_throughout(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3");
    outcome *plain = predict_cold(model, (infer_engine_options){0}, usual_request());
    const uint64_t page_row = plain->final_bytes / 15;
    const char *policies[] = {"auto", "window", "sepllm", "fastgen", "compactor", "kvcompose", "random"};
    for (size_t i = 0; i < COUNT(policies); i++) {
        outcome *found =
            predict_cold(model, (infer_engine_options){.eviction_policy = policies[i], .budget_share = 0.3f},
                         usual_request());
        assert_int_equal(found->final_bytes, 6 * page_row); /* 112 slots of 400, and 69 more */
        free(found);
    }
    outcome *capped = predict_cold(
        model, (infer_engine_options){.eviction_policy = "sepllm", .budget_tokens = 130}, usual_request());
    assert_int_equal(capped->peak_bytes, 4 * page_row);
    free(capped);
    capped = predict_cold(model, (infer_engine_options){.budget_tokens = 130}, usual_request());
    assert_in_range(capped->peak_bytes, 4 * page_row, 5 * page_row); /* a page of queries is no larger */
    free(capped);
    free(plain);
    infer_model_free(model);
}

/* Even when the prompt fills the context, whether positions are learned or not. */
static void a_prompt_that_is_admitted_has_room_for_its_replay(void **state) {
    (void)state;
    const char *names[] = {"qwen3", "gpt2"};
    for (size_t i = 0; i < COUNT(names); i++) {
        infer_model *model =
            load_model(tiny_model_path(names[i]).text, (infer_model_options){.context_length = 128});
        infer_request request = make_request(0, 127, 1);
        infer_engine *engine = NULL;
        for (uint64_t limit = 8192; infer_engine_submit(NULL, engine, &request, NULL) != INFER_OK;
             limit += limit / 16) {
            infer_engine_free(engine);
            engine =
                create_engine(model, (infer_engine_options){.max_cache_bytes = limit, .budget_share = 0.5f});
        }
        for (int n_steps = 0; n_steps < 3; n_steps++) /* the context, its replay and the last token */
            step(engine);
        assert_int_equal(infer_engine_next_event(engine)->kind, INFER_EVENT_TOKEN);
        infer_engine_free(engine);
        infer_model_free(model);
    }
}

/* A copy of a tiny model, in which `change` has rewritten the bytes of one tensor. */
static test_path patched(const char *name, const char *tensor_name,
                         void (*change)(char *bytes, size_t n_bytes)) {
    const test_path original = tiny_model_path(name), changed = scratch_path("patched.gguf");
    gguf_file *file;
    infer_error error;
    assert_ok(infer_gguf_open(&file, original.text, NULL, &error), error);
    const gguf_tensor *tensor = infer_gguf_find_tensor(file, tensor_name);
    str_buffer bytes = read_file(original.text);
    change(memmem(bytes.data, bytes.length, tensor->data, tensor->n_bytes), tensor->n_bytes);
    write_file(changed.text, bytes.data, bytes.length);
    infer_str_release(&bytes);
    infer_gguf_close(file);
    return changed;
}

static void silence(char *bytes, size_t n_bytes) {
    memset(bytes, 0, n_bytes);
}

/* In the first layer, a key depends only on its token and position. So a stream that has been renumbered must
 * predict as a plain prompt of the tokens that it kept, but for the rounding of keys. */
static void a_stream_is_like_a_prompt_of_what_it_keeps(void **state) {
    (void)state;
    const char *names[] = {"llama", "gptneox", "mistral-window", "deepseek2-lite", "mistral3"};
    /* The last has scores so sharp that 8-bit keys are too far off even without a stream. */
    for (size_t i = 0; i < 2 * COUNT(names) - 1; i++) {
        infer_model *model = load_model(patched(names[i / 2], "blk.1.attn_output.weight", silence).text,
                                        (infer_model_options){.context_length = 128});
        infer_request stream = make_request(0, 1000, 1), kept = make_request(0, 104, 1);
        infer_token tokens[104]; /* the last eviction, at 992, left 96 */
        for (int32_t k = 0; k < 104; k++)
            tokens[k] = stream.tokens[k < 4 ? k : 896 + k];
        kept.tokens = tokens;
        stream.n_context_tokens = 999;
        kept.n_context_tokens = 103;
        const infer_engine_options options = {
            .activation_bits = 16, .key_type = i % 2 ? INFER_CACHE_Q8_0 : 0, .flags = INFER_ENGINE_ENDLESS};
        outcome *found = predict_cold(model, options, stream);
        outcome *expected = predict_cold(model, (infer_engine_options){.activation_bits = 16}, kept);
        const double error = distance(found->logits[0], expected->logits[0], N_VOCAB);
        free(found);
        free(expected);
        infer_model_free(model);
        if (!(error < (i % 2 ? 0x1p-5 : 0x1p-9)))
            fail_msg("%s is off by %g", names[i / 2], error);
    }
}

/* As in Qwen2.5: hundreds of times the keys' own size, in the pair that turns slowest. Heads have 16 values.
 */
static void enlarge_bias(char *bytes, size_t n_bytes) {
    for (size_t at = 15 * sizeof(float); at < n_bytes; at += 16 * sizeof(float))
        memcpy(bytes + at, &(float){300}, sizeof(float));
}

static void a_large_key_bias_does_not_ruin_quantized_keys(void **state) {
    (void)state;
    double errors[2];
    for (int i = 0; i < 2; i++) {
        const test_path path =
            i ? patched("qwen2", "blk.0.attn_k.bias", enlarge_bias) : tiny_model_path("qwen2");
        infer_model *model = load_model(path.text, (infer_model_options){0});
        outcome *exact = predict_cold(model, (infer_engine_options){0}, usual_request());
        outcome *rounded =
            predict_cold(model, (infer_engine_options){.key_type = INFER_CACHE_Q4_0}, usual_request());
        errors[i] = distance((const float *)rounded->logits, (const float *)exact->logits,
                             (N_PROMPT - N_CONTEXT) * N_VOCAB);
        free(exact);
        free(rounded);
        infer_model_free(model);
    }
    if (!(errors[1] < 2 * errors[0]))
        fail_msg("the bias takes the error from %g to %g", errors[0], errors[1]);
}

/* Each of these meets the keys' basis in a way of its own, where a slip costs far more than rounding. */
static void quantized_keys_serve_sinks_caps_latents_and_borrowers(void **state) {
    (void)state;
    const char *names[] = {"gpt-oss", "gemma2", "deepseek2-lite", "gemma4-shared"};
    for (size_t i = 0; i < COUNT(names); i++) {
        infer_model *model = load_tiny_model(names[i]);
        infer_engine_options options = {.activation_bits = 16};
        outcome *exact = predict_cold(model, options, usual_request());
        options.key_type = options.value_type = INFER_CACHE_Q8_0;
        outcome *rounded = predict_cold(model, options, usual_request());
        int32_t n_far = 0; /* at a few positions, rounding may change the choice of an expert */
        for (int32_t k = 0; k < N_PROMPT - N_CONTEXT; k++)
            n_far += !(distance(rounded->logits[k], exact->logits[k], N_VOCAB) < 0x1p-5);
        free(exact);
        free(rounded);
        infer_model_free(model);
        if (n_far > (N_PROMPT - N_CONTEXT) / 4)
            fail_msg("%s is far off at %d positions", names[i], n_far);
    }
}

/* Centres would move all of a query's scores, which a cap does not ignore. */
static void keys_are_centred_unless_their_scores_are_capped(void **state) {
    (void)state;
    for (int has_cap = 0; has_cap < 2; has_cap++) {
        infer_model *model = load_tiny_model(has_cap ? "gemma2" : "gemma3");
        const infer_engine_options options = {.key_type = INFER_CACHE_Q8_0};
        cache_setup setup = {0};
        infer_error error;
        assert_ok(infer_caches_set_up(&setup, model->graph, 128, &options, &error), error);
        assert_ok(infer_key_bases_create(&setup, model, (run_options){.n_threads = 1}, &error), error);
        for (int32_t layer = 0; layer < model->graph->n_layers; layer++)
            for (int32_t dim = 0; dim < setup.caches[layer].key_size; dim++)
                assert_int_equal(setup.keys[layer].basis[dim] == 0, has_cap);
        infer_key_bases_release(&setup, model);
        infer_arena_release(&setup.memory);
        infer_model_free(model);
    }
}

/* A slot is a position and a key. */
static void a_latent_cache_keeps_no_values(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("deepseek2-lite");
    const uint64_t key_size = (uint64_t)model->graph->caches[0].key_size;
    const uint64_t n_bytes = 320 * (uint64_t)model->graph->n_layers * (4 + 2 * key_size);
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    run_request(engine, make_request(0, 320, 1));
    assert_int_equal(infer_engine_get_stats(engine)->cache_bytes, n_bytes);
    str_buffer saved = save(engine);
    assert_in_range(saved.length, n_bytes, n_bytes + 320 * sizeof(infer_token) + 256);
    infer_str_release(&saved);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void bad_options_are_named(void **state) {
    (void)state;
    const struct {
        const char *model, *complaint;
        infer_engine_options options;
    } cases[] = {
        {"qwen3",
         "unknown eviction policy 'h2o'; the known ones are auto, window",
         {.eviction_policy = "h2o", .budget_tokens = 99}},
        {"qwen3", "window needs a budget", {.eviction_policy = "window"}},
        {"qwen3", "at least 64 tokens, not 63", {.budget_tokens = 63}},
        {"qwen3", "at least 64 tokens, not -1", {.budget_tokens = -1}},
        {"qwen3", "from 0 to 1, not 1.5", {.budget_share = 1.5f}},
        {"qwen3", "from 0 to 1, not nan", {.attention_sparsity = NAN}},
        {"qwen3", "not both", {.budget_tokens = 99, .budget_share = 0.5f}},
        {"qwen3", "in tokens, not as a share", {.budget_share = 0.5f, .flags = INFER_ENGINE_ENDLESS}},
        {"qwen3",
         "kvcompose reads the whole prompt twice",
         {.eviction_policy = "kvcompose", .budget_tokens = 99}},
        {"qwen3", "key_type", {.key_type = 3}},
        {"deepseek2-lite", "(-ctv) cannot differ", {.key_type = INFER_CACHE_Q8_0, INFER_CACHE_Q4_0}},
        {"deepseek2-lite", "(-ctv) cannot differ", {.value_type = INFER_CACHE_Q8_0}},
        {"gpt2", "learned positions", {.flags = INFER_ENGINE_ENDLESS}},
        {"mistral-window", "eviction acts on layers of full attention", {.budget_share = 0.5f}},
        {"mistral-window", "sparse attention acts on layers of full", {.attention_sparsity = 0.5f}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_model *model = load_tiny_model(cases[i].model);
        infer_engine_options options = cases[i].options;
        options.size = sizeof options;
        infer_engine *engine;
        infer_error error;
        assert_int_not_equal(infer_engine_create(&engine, model, &options, &error), INFER_OK);
        assert_contains(error.message, cases[i].complaint);
        infer_model_free(model);
    }
}

static infer_status create_and_free(const infer_allocator *allocator, void *user) {
    (void)user;
    const infer_model_options loading = {sizeof loading, allocator, .n_threads = 1};
    const infer_engine_options options = {sizeof options, .max_step_tokens = 32, .key_type = INFER_CACHE_Q4_0,
                                          .budget_tokens = 64};
    infer_model *model;
    infer_engine *engine = NULL;
    infer_status status = infer_model_load(&model, tiny_model_path("qwen35").text, &loading, NULL);
    if (status == INFER_OK)
        status = infer_engine_create(&engine, model, &options, NULL);
    infer_engine_free(engine);
    infer_model_free(model);
    return status;
}

static void any_allocation_may_fail_as_keys_get_their_bases(void **state) {
    (void)state;
    sweep_allocation_failures(create_and_free, NULL);
}

int main(void) {
    struct CMUnitTest by_setting[COUNT(settings)];
    for (size_t i = 0; i < COUNT(settings); i++)
        by_setting[i] =
            (struct CMUnitTest){settings[i].model, a_setting_gives_the_same_bits_in_any_circumstance,
                                .initial_state = (void *)&settings[i]};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_budget_that_is_never_reached_changes_no_bit),
        cmocka_unit_test(several_texts_are_kept_until_the_limit),
        cmocka_unit_test(a_shared_start_does_not_lift_the_limit_from_the_rest),
        cmocka_unit_test(requests_that_arrive_together_read_their_prefix_once),
        cmocka_unit_test(windows_and_states_resume_from_snapshots),
        cmocka_unit_test(an_eviction_spares_the_prefix_that_it_started_from),
        cmocka_unit_test(a_saved_cache_serves_only_its_model_and_settings),
        cmocka_unit_test(an_evicted_cache_serves_only_contexts_with_the_same_windows),
        cmocka_unit_test(a_forged_length_takes_no_more_memory_than_the_file_has_bytes),
        cmocka_unit_test(a_file_has_no_more_caches_than_are_kept),
        cmocka_unit_test(the_hashes_in_saved_caches_stay_as_they_are),
        cmocka_unit_test(eviction_frees_pages_and_a_cap_holds_throughout),
        cmocka_unit_test(a_prompt_that_is_admitted_has_room_for_its_replay),
        cmocka_unit_test(a_stream_is_like_a_prompt_of_what_it_keeps),
        cmocka_unit_test(a_large_key_bias_does_not_ruin_quantized_keys),
        cmocka_unit_test(quantized_keys_serve_sinks_caps_latents_and_borrowers),
        cmocka_unit_test(keys_are_centred_unless_their_scores_are_capped),
        cmocka_unit_test(a_latent_cache_keeps_no_values),
        cmocka_unit_test(bad_options_are_named),
        cmocka_unit_test(any_allocation_may_fail_as_keys_get_their_bases),
    };
    return cmocka_run_group_tests(by_setting, NULL, NULL) + cmocka_run_group_tests(tests, NULL, NULL);
}
