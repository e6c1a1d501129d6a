/* One request gives the same logits, bit for bit, in whatever circumstances it runs.
 *
 * By default a few models each meet some of the circumstances. With --full they meet them all, and every
 * step size with every thread count, while every model, type and activation width meets some. A kernel
 * layer's name may follow. */
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "common/convert/convert.h"
#include "cpu/cpu.h"
#include "engine/model.h"
#include "graph/compiled.h"
#include "host.h"
#include "kv/sequence.h"

enum {
    N_PROMPT = 610, /* reaches the third split of attention */
    N_CONTEXT = 500,
    N_REPLY = 24,
    N_POSITIONS = N_PROMPT + N_REPLY - 1,
    N_SHARED = 403 /* with an earlier request */
};

typedef struct subject {
    const char *model, *type;
    int32_t activation_bits;
    float mlp_sparsity;
} subject;

typedef enum company {
    ALONE,
    MATES,        /* others arrive, finish and are cancelled */
    AFTER_PREFIX, /* an earlier request read the start of the prompt */
    AFTER_BRANCH, /* likewise, and went on differently */
    PREEMPTED
} company;

typedef struct circumstance {
    const char *name;
    int32_t n_threads, step_tokens;
    company company;
    int32_t first_position; /* whose logits are wanted */
    uint32_t model_flags;
    int rounding; /* if not 0, the host sets it and flushes subnormals */
} circumstance;

static const circumstance plain = {"alone", 1, 512};
static const circumstance circumstances[] = {
    {"a token at a time", 1, 1},
    {"mates", 2, 33, MATES},
    {"a cached prefix", 3, 7, AFTER_PREFIX, N_SHARED},
    {"no repacking", 8, 512, .model_flags = INFER_MODEL_NO_REPACK},
    {"preemption", 1, 7, PREEMPTED},
    {"rounding upward", 2, 512, .rounding = FE_UPWARD},
    {"a cached branch", 1, 33, AFTER_BRANCH, N_SHARED},
    {"no mapping, and no logits for the prompt", 3, 512, ALONE, N_PROMPT - 1, INFER_MODEL_NO_MMAP},
    {"rounding toward zero", 1, 33, ALONE, 0, INFER_MODEL_NO_MMAP | INFER_MODEL_NO_REPACK, FE_TOWARDZERO},
};

typedef struct prediction {
    float logits[N_VOCAB], logprob;
    infer_token token;
} prediction;

typedef struct trial {
    const subject *subject;
    const circumstance *circumstance;
    const infer_model *model;
    prediction *predictions; /* [N_POSITIONS] */
} trial;

/* Fresh memory reads as NaN, so that whatever uses it shows. */
static void *allocate_poisoned(void *user, size_t size, size_t alignment) {
    (void)user;
    void *memory = infer_alloc_aligned(NULL, size, alignment);
    return memory ? memset(memory, 0xff, size) : NULL;
}

static void release_poisoned(void *user, void *memory) {
    (void)user;
    free(memory);
}

static bool has_only_full_caches(const infer_model *model) {
    for (int32_t layer = 0; layer < model->graph->n_layers; layer++)
        if (model->graph->caches[layer].kind != CACHE_FULL)
            return false;
    return true;
}

static infer_engine *set_the_scene(const trial *t) {
    const circumstance *c = t->circumstance;
    infer_engine_options options = {.n_threads = c->n_threads, .max_step_tokens = c->step_tokens};
    options.activation_bits = t->subject->activation_bits;
    infer_request earlier = make_request(0, N_SHARED, c->company == AFTER_BRANCH ? 45 : 1);
    earlier.n_context_tokens = N_SHARED;
    if (c->company == PREEMPTED) { /* both prompts fit, but the older request grows */
        kv_store store = {{NULL},
                          t->model->graph->caches,
                          t->model->placement.split.cache_devices,
                          t->model->graph->n_layers};
        options.max_cache_bytes = infer_kv_bytes_at(&store, N_PROMPT) + infer_kv_bytes_at(&store, 30);
        earlier = make_request(9, 30, 170);
    }
    infer_engine *engine = create_engine(t->model, options);
    if (c->company == PREEMPTED)
        submit(engine, &earlier);
    else if (c->company != ALONE && c->company != MATES)
        run_request(engine, earlier);
    return engine;
}

static void come_and_go(infer_engine *engine, int32_t n_steps, infer_request_id *last_mate) {
    if (n_steps % 7 == 5)
        infer_engine_cancel(engine, *last_mate);
    infer_request mate = make_request(n_steps + 1, (size_t)(1 + n_steps * 5 % 13), 2 + n_steps % 9);
    if (n_steps % 4 == 0)
        *last_mate = submit(engine, &mate);
}

static void *run_trial(void *argument) {
    const trial *t = argument;
    const circumstance *c = t->circumstance;
    infer_engine *engine = set_the_scene(t);
    infer_request_id mate = 0;
    if (c->company == MATES)
        come_and_go(engine, 0, &mate);
    infer_request request = make_request(0, N_PROMPT, N_REPLY);
    request.sampling =
        &(infer_sampling){sizeof(infer_sampling), 7, 0.9f, .top_p = 0.9f, .repeat_penalty = 1.1f};
    request.flags |= INFER_REQUEST_PROMPT_LOGITS | INFER_REQUEST_LOGPROBS;
    request.first_prompt_event = c->first_position;
    request.n_context_tokens = N_CONTEXT;
    const infer_request_id id = submit(engine, &request);

    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    int32_t position = c->first_position, n_cached = 0;
    bool was_preempted = false;
    for (int32_t n_steps = 1; position < N_POSITIONS; n_steps++) {
        assert_true(n_steps < 5000);
        step(engine);
        was_preempted |= position > 0 && stats->n_running < stats->n_requests && stats->n_requests == 2;
        for (const infer_event *event; (event = infer_engine_next_event(engine));) {
            if (event->request != id || event->kind == INFER_EVENT_FINISHED)
                continue;
            assert_int_equal(event->position, position);
            prediction *p = &t->predictions[position++];
            memcpy(p->logits, event->logits, sizeof p->logits);
            p->logprob = event->logprob;
            p->token = event->token;
            n_cached = event->n_cached_tokens;
        }
        if (c->company == MATES)
            come_and_go(engine, n_steps, &mate);
    }
    infer_engine_free(engine);
    assert_int_equal(was_preempted, c->company == PREEMPTED);
    if (c->company == AFTER_PREFIX || (c->company == AFTER_BRANCH && has_only_full_caches(t->model)))
        assert_int_equal(n_cached, N_SHARED);
    return NULL;
}

static void set_float_mode(int rounding) {
    assert_int_equal(fesetround(rounding), 0);
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040); /* flush to zero, and denormals are zero */
#endif
}

static bool rounds_to_nearest(void) {
    volatile float one = 1, tiny = 0x1p-30f;
    return one + tiny == one - tiny;
}

static prediction *predict(const char *path, const char *layer, const subject *s, const circumstance *c) {
    static const infer_allocator poisoning = {allocate_poisoned, release_poisoned};
    if (c->rounding)
        set_float_mode(c->rounding);
    infer_model *model = load_model(path, (infer_model_options){.allocator = &poisoning,
                                                                .isa = layer,
                                                                .flags = c->model_flags,
                                                                .n_threads = c->n_threads,
                                                                .mlp_sparsity = s->mlp_sparsity});
    trial t = {s, c, model, calloc(N_POSITIONS, sizeof(prediction))};
    assert_non_null(t.predictions);
    run_trial(&t);
    infer_model_free(model);
    const bool kept_host_mode = rounds_to_nearest() == !c->rounding;
    fesetenv(FE_DFL_ENV);
    assert_true(kept_host_mode);
    return t.predictions;
}

static void compare(const prediction *expected, prediction *found, const subject *s, const circumstance *c) {
    int32_t position = c->first_position;
    while (position < N_POSITIONS && isfinite(found[position].logprob) &&
           memcmp((const char *)&expected[position], (const char *)&found[position], sizeof *found) == 0)
        position++;
    free(found);
    if (position < N_POSITIONS)
        fail_msg("%s %s A%d, %s, %d threads, steps of %d: position %d differs", s->model, s->type,
                 s->activation_bits, c->name, c->n_threads, c->step_tokens, position);
}

static bool is_full;

/* Unless thorough, it meets every fourth circumstance, from number `turn` on. */
static void check_subject(const subject *s, const char *layer, size_t turn, bool is_thorough) {
    const test_path path = scratch_path("model.gguf");
    infer_error error;
    convert_options conversion = {s->type, .pure = true, .n_threads = 1};
    assert_ok(infer_convert(path.text, tiny_model_path(s->model).text, &conversion, &error), error);

    prediction *expected = predict(path.text, layer, s, &plain);
    for (size_t i = is_thorough ? 0 : turn % 4; i < COUNT(circumstances); i += is_thorough ? 1 : 4)
        compare(expected, predict(path.text, layer, s, &circumstances[i]), s, &circumstances[i]);
    static const int32_t thread_counts[] = {1, 2, 3, 8}, step_sizes[] = {1, 7, 33, 512};
    for (size_t i = 0; is_thorough && i < COUNT(thread_counts) * COUNT(step_sizes); i++) {
        circumstance c = {"alone", thread_counts[i / COUNT(step_sizes)], step_sizes[i % COUNT(step_sizes)]};
        compare(expected, predict(path.text, layer, s, &c), s, &c);
    }
    free(expected);
}

static void check_every_subject(const char *layer) {
    size_t turn = 0;
    static const char *const models[] = {"llama", "mixtral", "gemma3", "qwen35"}; /* two take K types */
    static const char *const types[] = {"F16", "Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"};
    for (size_t model = 0; model < COUNT(models); model++)
        for (size_t type = 0; type < (model < 2 ? COUNT(types) : 4); type++)
            for (int32_t bits = type == 0 ? 16 : 8; bits <= 16; bits += 8)
                check_subject(&(subject){models[model], types[type], bits}, layer, turn++, false);
}

static void check_layer(void **state) {
    static const subject subjects[] = {
        {"qwen3moe", "F16", 16}, {"gemma3", "Q5_1", 16}, {"qwen35", "Q8_0", 8}, {"llama", "Q4_K", 8}};
    const char *layer = *state;
    const cpu_layer *best = cpu_best_layer(layer);
    if (strcmp(best->name, layer) != 0)
        skip();
    if (is_full)
        check_every_subject(layer);
    for (size_t i = 0; i < COUNT(subjects); i++)
        check_subject(&subjects[i], layer, i + (size_t)(best - infer_cpu_layers()), is_full);
}

static void a_sparse_mlp_meets_every_circumstance(void **state) {
    (void)state;
    for (size_t turn = 0; turn < 4; turn++)
        check_subject(&(subject){"llama", turn % 2 ? "Q4_K" : "Q4_0", 8, 0.5f}, NULL, turn, false);
}

/* On the best layer alone, and unless thoroughly, in a few circumstances each. */
static void other_kinds_of_attention_and_experts(void **state) {
    (void)state;
    static const subject subjects[] = {
        {"gemma4-shared", "Q8_0", 8}, {"gemma4-shared", "F16", 16},  {"gemma4-experts", "Q8_0", 8},
        {"deepseek2-v3", "Q8_0", 8},  {"deepseek2-lite", "F16", 16}, {"gpt-oss", "Q4_0", 8},
        {"gemma2", "F16", 16},        {"mistral3", "Q8_0", 8},       {"qwen35moe", "Q8_0", 8}};
    for (size_t i = 0; i < COUNT(subjects); i++)
        check_subject(&subjects[i], NULL, 3 * i, is_full);
}

static void two_threads_run_engines_on_one_model(void **state) {
    (void)state;
    const subject s = {"qwen35", "F16", 16};
    const test_path path = tiny_model_path(s.model);
    prediction *expected = predict(path.text, NULL, &s, &plain);
    infer_model *model = load_tiny_model(s.model);
    trial trials[2];
    pthread_t threads[2];
    for (size_t i = 0; i < 2; i++) {
        trials[i] = (trial){&s, &circumstances[i], model, calloc(N_POSITIONS, sizeof(prediction))};
        assert_int_equal(pthread_create(&threads[i], NULL, run_trial, &trials[i]), 0);
    }
    for (size_t i = 0; i < 2; i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    for (size_t i = 0; i < 2; i++)
        compare(expected, trials[i].predictions, &s, &circumstances[i]);
    infer_model_free(model);
    free(expected);
}

int main(int argc, char **argv) {
    is_full = argc > 1 && strcmp(argv[1], "--full") == 0;
    int n_failed = 0;
    for (const cpu_layer *row = infer_cpu_layers(); row->name; row++) {
        const char *layer = row->name;
        const struct CMUnitTest on_layer[] = {{layer, check_layer, .initial_state = (void *)layer}};
        if (argc < 3 || strcmp(argv[2], layer) == 0)
            n_failed += cmocka_run_group_tests(on_layer, NULL, NULL);
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_sparse_mlp_meets_every_circumstance),
                                       cmocka_unit_test(other_kinds_of_attention_and_experts),
                                       cmocka_unit_test(two_threads_run_engines_on_one_model)};
    return n_failed + cmocka_run_group_tests(tests, NULL, NULL);
}
