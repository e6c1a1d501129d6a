/* The caches that release 1.0.0 saved, which every later one must continue as that did.
 * `test_saved_caches FOLDER` writes such files instead, beside the models of write_stored.py. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "cpu/cpu.h"
#include "engine/host.h"
#include "engine/origin.h"
#include "kv/lists.h"

enum {
    WRITING_RELEASE = 1000000,
    CONTEXT = 256,
    MAX_TOKENS = 384,
    BRANCH_AT = 40
};

typedef struct saved_case {
    const char *name, *model;
    int32_t n_tokens;
    infer_engine_options engine;
    float mlp_sparsity;
    bool has_adapters, has_branch;
    const char *scaling; /* the override that names a RoPE scaling */
} saved_case;

static const saved_case cases[] = {
    {"shared-pages", "plain", 50, .has_branch = true},
    {"q8-keys", "plain", 70, {.key_type = INFER_CACHE_Q8_0, INFER_CACHE_Q4_0}},
    {"q4-keys", "plain", 70, {.key_type = INFER_CACHE_Q4_0, INFER_CACHE_Q8_0, .attention_sparsity = 0.25f}},
    {"adapters", "plain", 20, .has_adapters = true},
    {"masks", "w4a4", 20, .mlp_sparsity = 0.33f},
    {"evicted", "plain", 140, {.eviction_policy = "auto", .budget_share = 0.4f}},
    {"tallied", "plain", 96, {.eviction_policy = "auto", .budget_tokens = 128}},
    {"renumbered", "plain", 300, {.budget_tokens = 64, .flags = INFER_ENGINE_ENDLESS}},
    {"sepllm", "plain", 70, {.eviction_policy = "sepllm", .budget_share = 0.5f}},
    {"fastgen", "plain", 70, {.eviction_policy = "fastgen", .budget_share = 0.5f}},
    {"kvcompose", "plain", 70, {.eviction_policy = "kvcompose", .budget_share = 0.5f}},
    {"random", "plain", 70, {.eviction_policy = "random", .budget_share = 0.5f}},
    {"linear-rope", "plain", 12, .scaling = "llama.rope.scaling.type=str:linear"},
    {"yarn", "plain", 12, .scaling = "llama.rope.scaling.type=str:yarn"},
    {"longrope", "longrope", 12},
    {"window", "gemma3", 70},
    {"recurrent", "qwen35", 10},
    {"latent", "deepseek2", 40, {.key_type = INFER_CACHE_Q8_0}},
};

/* ---- Playing another release ---- */

static int32_t release = WRITING_RELEASE;
static bool fits_other_bases;

/* NOLINTBEGIN(bugprone-reserved-identifier) */
bool __real_infer_kv_fit_basis(float *out, const kv_sequence *sample, int32_t layer);
bool __wrap_infer_kv_fit_basis(float *out, const kv_sequence *sample, int32_t layer);
int32_t __wrap_infer_version_number(void);

int32_t __wrap_infer_version_number(void) {
    return release;
}

bool __wrap_infer_kv_fit_basis(float *out, const kv_sequence *sample, int32_t layer) {
    const bool is_done = __real_infer_kv_fit_basis(out, sample, layer);
    const cache_spec *cache = &sample->store->caches[layer];
    for (int32_t i = 0; fits_other_bases && i < cache->n_heads * 2 * cache->key_size; i++)
        out[i] *= i % 3 ? 1.5f : 0.6f;
    return is_done;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* ---- A host ---- */

static const char *folder;

typedef struct host {
    const saved_case *c;
    infer_model *model;
    infer_adapter *adapter;
    infer_engine *engine;
} host;

static test_path stored_path(const char *name, const char *suffix) {
    test_path path;
    snprintf(path.text, sizeof path.text, "%s/%s.%s", folder, name, suffix);
    return path;
}

/* No activation is rounded, so that the kernel layers agree closely. */
static host open_host(const saved_case *c, const char *isa, const char *devices) {
    const char *overrides[] = {c->scaling, "llama.rope.scaling.factor=float:3",
                               "llama.rope.scaling.original_context_length=int:64"};
    const infer_model_options options = {.isa = isa,
                                         .overrides = overrides,
                                         .n_overrides = c->scaling ? COUNT(overrides) : 0,
                                         .context_length = CONTEXT,
                                         .mlp_sparsity = c->mlp_sparsity,
                                         .devices = devices};
    host h = {c, load_model(stored_path(c->model, "gguf").text, options)};
    infer_error error;
    if (c->has_adapters)
        assert_ok(infer_adapter_load(&h.adapter, h.model, stored_path("adapter", "gguf").text, 0, &error),
                  error);
    infer_engine_options engine = c->engine;
    engine.activation_bits = 16;
    h.engine = create_engine(h.model, engine);
    return h;
}

static void close_host(const host *h) {
    infer_engine_free(h->engine);
    infer_adapter_free(h->adapter);
    infer_model_free(h->model);
}

/* Reads a context, and with `logits` a question after it. Returns how many tokens were cached. */
static int32_t read_text(float *logits, const host *h, bool is_branch) {
    infer_token tokens[MAX_TOKENS];
    for (int32_t i = 0; i < MAX_TOKENS; i++)
        tokens[i] = (i * i * 5 + i * 17 + (is_branch && i >= BRANCH_AT)) % 277;
    const int32_t n_question = h->c->engine.budget_tokens ? 40 : 3; /* past the next eviction */
    const int32_t n_tokens = h->c->n_tokens + (logits ? n_question : 0);
    const infer_request request = {
        sizeof request,
        tokens,
        (size_t)n_tokens,
        .flags = INFER_REQUEST_PROMPT_ONLY | (logits ? INFER_REQUEST_PROMPT_LOGITS : 0),
        .first_prompt_event = n_tokens - 1,
        .n_context_tokens = h->c->n_tokens,
        .adapters = (infer_scaled_adapter[]){{h->adapter, 0.5f}, {h->adapter, 0.25f}},
        .n_adapters = h->adapter ? 2 : 0};
    submit(h->engine, &request);
    int32_t n_cached = 0;
    while (infer_engine_get_stats(h->engine)->n_requests > 0) {
        step(h->engine);
        for (const infer_event *event; (event = infer_engine_next_event(h->engine));) {
            assert_null(event->error);
            n_cached = event->n_cached_tokens;
            if (logits && event->logits)
                memcpy(logits, event->logits, N_VOCAB * sizeof *logits);
        }
    }
    return n_cached;
}

static void write_case(const saved_case *c) {
    const host h = open_host(c, "generic", "none");
    for (int branch = 0; branch <= c->has_branch; branch++)
        read_text(NULL, &h, branch);
    str_buffer saved = {0};
    assert_int_equal(infer_engine_save_cache(h.engine, append_bytes, &saved, 0, NULL), INFER_OK);
    write_file(stored_path(c->name, "cache").text, saved.data, saved.length);
    infer_str_release(&saved);
    float logits[2][N_VOCAB];
    for (int branch = 0; branch <= c->has_branch; branch++)
        assert_int_equal(read_text(logits[branch], &h, branch), c->n_tokens);
    write_file(stored_path(c->name, "cache.logits").text, logits, (1u + c->has_branch) * sizeof *logits);
    close_host(&h);
}

static infer_status load_stored(const host *h, infer_error *error) {
    str_buffer saved = read_file(stored_path(h->c->name, "cache").text);
    const infer_status status =
        infer_engine_load_cache(h->engine, take_bytes, &(str){saved.data, saved.length}, 0, error);
    infer_str_release(&saved);
    return status;
}

/* As a share of the RMS of `expected`. */
static double distance(const float *found, const float *expected) {
    double errors = 0, squares = 0;
    for (int32_t i = 0; i < N_VOCAB; i++) {
        errors += ((double)found[i] - expected[i]) * ((double)found[i] - expected[i]);
        squares += (double)expected[i] * expected[i];
    }
    return sqrt(errors / squares);
}

/* Other last bits move a few cached values by one step: of F16, or of the quantized types. */
static void expect_continuation(const saved_case *c, const char *isa, const char *devices) {
    const double tolerance = c->engine.key_type == INFER_CACHE_F16 ? 0.003 : 0.03;
    const host h = open_host(c, isa, devices);
    infer_error error;
    assert_ok(load_stored(&h, &error), error);
    str_buffer stored = read_file(stored_path(c->name, "cache.logits").text);
    for (size_t branch = 0; branch <= c->has_branch; branch++) {
        float found[N_VOCAB] = {0}, expected[N_VOCAB];
        memcpy(expected, stored.data + branch * sizeof expected, sizeof expected);
        assert_int_equal(read_text(found, &h, branch), c->n_tokens);
        if (!(distance(found, expected) < tolerance))
            fail_msg("%s on %s: the logits are off by %g", c->name, infer_model_get_info(h.model)->placement,
                     distance(found, expected));
    }
    infer_str_release(&stored);
    close_host(&h);
}

/* ---- Tests ---- */

static int play_the_writing_release(void **state) {
    (void)state;
    release = WRITING_RELEASE;
    fits_other_bases = false;
    return 0;
}

static void their_own_release_continues_them(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_continuation(&cases[i], "generic", "none");
}

/* Of the first cache in a file without bases. */
static kv_history stored_history(const char *name) {
    kv_history history;
    str_buffer saved = read_file(stored_path(name, "cache").text);
    memcpy(&history, saved.data + 72, sizeof history);
    infer_str_release(&saved);
    return history;
}

static void they_hold_what_they_are_named_for(void **state) {
    (void)state;
    const char *const evicted[] = {"evicted", "sepllm", "fastgen", "kvcompose", "random"};
    for (size_t i = 0; i < COUNT(evicted); i++)
        assert_true(stored_history(evicted[i]).evicted_at > 0);
    assert_true(stored_history("tallied").n_tallied > 0 && stored_history("tallied").evicted_at == 0);
    assert_true(stored_history("renumbered").shift > 0);
}

static void their_own_release_keeps_to_their_kernels(void **state) {
    (void)state;
    if (cpu_best_layer(NULL) == cpu_best_layer("generic"))
        skip();
    const host h = open_host(&cases[0], NULL, "none");
    infer_error error;
    assert_int_equal(load_stored(&h, &error), INFER_ERROR_FORMAT);
    assert_contains(error.message, "another kernel layer");
    close_host(&h);
}

static void a_later_release_continues_them_on_any_layer(void **state) {
    (void)state;
    release++;
    for (const cpu_layer *layer = infer_cpu_layers(); layer->name; layer++)
        for (size_t i = 0; cpu_best_layer(layer->name) == layer && i < COUNT(cases); i++)
            expect_continuation(&cases[i], layer->name, "none");
}

static void a_later_release_may_fit_other_bases(void **state) {
    (void)state;
    release++;
    fits_other_bases = true;
    for (size_t i = 0; i < COUNT(cases); i++)
        if (cases[i].engine.key_type == INFER_CACHE_Q8_0)
            expect_continuation(&cases[i], NULL, "none");
}

static void a_later_release_continues_them_on_a_gpu(void **state) {
    (void)state;
    const char *plugin = getenv("INFER_TEST_PLUGIN");
    if (!plugin)
        skip();
    setenv("INFER_CUDA_PLUGIN", plugin ? plugin : "", 1);
    release++;
    /* One of each kind of page, since an emulated load is slow. */
    for (size_t i = 0; i < COUNT(cases); i++)
        if (strcmp(cases[i].model, "plain") != 0 && strcmp(cases[i].model, "longrope") != 0)
            expect_continuation(&cases[i], NULL, "CUDA0");
}

/* Then a program leaves the file alone, where it would replace a damaged one. */
static void a_later_format_is_told_from_damage(void **state) {
    (void)state;
    struct {
        char magic[8];
        int32_t version, release;
        uint64_t checksum;
    } start = {{'i', 'n', 'f', 'e', 'r', 'k', 'v', '\n'}, 1000, 9000000};
    start.checksum = infer_hash(0, &start, sizeof start - sizeof start.checksum);
    const host h = open_host(&cases[0], NULL, "none");
    infer_error error;
    assert_int_equal(
        infer_engine_load_cache(h.engine, take_bytes, &(str){(char *)&start, sizeof start}, 0, &error),
        INFER_ERROR_UNSUPPORTED);
    assert_contains(error.message, "format version 1000");
    close_host(&h);
}

/* ---- What the hashes of 1.0.0 were, at sizes too large to store ---- */

static void expect_hash(uint64_t found, uint64_t expected, const char *what) {
    if (found != expected)
        fail_msg("%s hashes to %#llx, so stored caches would be refused; docs/formats.md says what to do",
                 what, (unsigned long long)found);
}

static void a_large_tensor_hashes_as_it_did(void **state) {
    (void)state;
    const size_t n_floats = 9 << 20;
    void *zeros = calloc(n_floats, sizeof(float));
    assert_non_null(zeros);
    const gguf_tensor tensor = {.name = "large",
                                .type = infer_type_info(TYPE_F32),
                                .shape = {(int64_t)n_floats, 1, 1, 1},
                                .data = zeros,
                                .n_bytes = n_floats * sizeof(float)};
    gguf_file *file;
    infer_error error;
    assert_ok(infer_gguf_assemble(&file, NULL, 0, &tensor, 1, &error), error);
    const uint64_t hash = infer_hash_model(file);
    infer_gguf_close(file);
    free(zeros);
    expect_hash(hash, 0xd85bd02a76a710c9, "a large tensor");
}

static uint64_t hash_settings(uint64_t seed, const infer_model *model, int32_t context_length,
                              infer_engine_options options) {
    cache_setup setup = {0};
    infer_error error;
    assert_ok(infer_caches_set_up(&setup, model->graph, context_length, &options, &error), error);
    const uint64_t hash = infer_hash_settings(model, &setup, 0);
    infer_arena_release(&setup.memory);
    return infer_hash(seed, &hash, sizeof hash);
}

/* The stored caches have such small budgets that every schedule comes to a period of one page. */
static void each_budget_keeps_its_schedule(void **state) {
    (void)state;
    static const struct {
        const char *policy;
        uint64_t hash;
    } schedules[] = {{NULL, 0xc18456046da5ac40},      {"auto", 0x5a759890cf9efd93},
                     {"window", 0x3bc92c702ad9579b},  {"sepllm", 0x91040c0ea5d4855f},
                     {"fastgen", 0xa968dacc296a33c3}, {"compactor", 0x5a759890cf9efd93},
                     {"random", 0x381534bb1a9dc789}};
    const host h = open_host(&cases[0], "generic", "none");
    for (size_t i = 0; i < COUNT(schedules); i++) {
        uint64_t hash = 0;
        for (int32_t context = 1000; context < 1000000; context *= 8)
            for (int32_t budget = 64; budget < 2 * context; budget += budget / 8) {
                infer_engine_options options = {.eviction_policy = schedules[i].policy,
                                                .budget_tokens = budget};
                hash = hash_settings(hash, h.model, context, options);
                options.flags = INFER_ENGINE_ENDLESS;
                hash = hash_settings(hash, h.model, context, options);
            }
        expect_hash(hash, schedules[i].hash,
                    schedules[i].policy ? schedules[i].policy : "the default policy");
    }
    close_host(&h);
}

int main(int argc, char **argv) {
    static test_path stored;
    stored = fixture_path("compatibility/stored/1.0");
    folder = argc > 1 ? argv[1] : stored.text;
    if (argc > 1) {
        release = INFER_VERSION_NUMBER;
        for (size_t i = 0; i < COUNT(cases); i++)
            write_case(&cases[i]);
        return 0;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(their_own_release_continues_them, play_the_writing_release),
        cmocka_unit_test(they_hold_what_they_are_named_for),
        cmocka_unit_test_setup(their_own_release_keeps_to_their_kernels, play_the_writing_release),
        cmocka_unit_test_setup(a_later_release_continues_them_on_any_layer, play_the_writing_release),
        cmocka_unit_test_setup(a_later_release_may_fit_other_bases, play_the_writing_release),
        cmocka_unit_test_setup(a_later_release_continues_them_on_a_gpu, play_the_writing_release),
        cmocka_unit_test_setup(a_later_format_is_told_from_damage, play_the_writing_release),
        cmocka_unit_test(a_large_tensor_hashes_as_it_did),
        cmocka_unit_test(each_budget_keeps_its_schedule),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
