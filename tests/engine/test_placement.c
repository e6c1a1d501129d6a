/* Models on several devices, through infer.h, with fake GPUs that must give the CPU's bits. */
#include <malloc.h>
#include <stdlib.h>

#include "engine/model.h"
#include "engine/plan.h"
#include "fake_gpus.h"
#include "host.h"
#include "kv/pool.h"

enum {
    PLENTY = 1 << 30,
    N_PROMPT = 40,
    N_REPLY = 4,
    MAX_LOG_BYTES = 1024
};

static const infer_engine_options small_steps = {sizeof small_steps, .max_step_tokens = 16, .max_running = 4};

static infer_model_options complete(infer_model_options options) {
    options.size = sizeof options;
    options.isa = FAKE_ISA;
    options.n_threads = 1;
    options.engine_options = &small_steps;
    return options;
}

static infer_model *load(const char *name, infer_model_options options) {
    return load_model(tiny_model_path(name).text, complete(options));
}

static infer_error fail_to_load(const char *name, infer_model_options options, infer_status expected) {
    options = complete(options);
    infer_model *model;
    infer_error error;
    assert_int_equal(infer_model_load(&model, tiny_model_path(name).text, &options, &error), expected);
    return error;
}

static void append_log(void *log, infer_log_level level, const char *message) {
    infer_text_append(log, MAX_LOG_BYTES, "%s: %s\n", level == INFER_LOG_INFO ? "info" : "warning", message);
}

/* ---- The same bits ---- */

typedef struct logit_rows {
    float at[N_PROMPT + N_REPLY][N_VOCAB];
} logit_rows;

/* The first step has no logits, and the second has those of some rows. Frees the model. */
static void record(logit_rows *out, infer_model *model) {
    memset(out, 0, sizeof *out);
    infer_engine *engine = create_engine(model, small_steps);
    infer_request request = make_request(3, N_PROMPT, N_REPLY);
    request.flags |= INFER_REQUEST_PROMPT_LOGITS;
    request.first_prompt_event = 20;
    submit(engine, &request);
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        step(engine);
        for (const infer_event *event; (event = infer_engine_next_event(engine));)
            if (event->kind != INFER_EVENT_FINISHED)
                memcpy(out->at[event->position], event->logits, sizeof out->at[0]);
    }
    assert_true(out->at[N_PROMPT + N_REPLY - 2][0] != 0);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void every_placement_gives_the_bits_of_the_cpu(void **state) {
    (void)state;
    static const char *const models[] = {
        "llama-tied-biases", "qwen3moe",     "gemma3", "gpt2", "gptneox", "qwen35",
        "gemma4-shared",     "deepseek2-v3", "gpt-oss"};
    static const infer_model_options placements[] = {
        {.devices = NULL},
        {.devices = "CUDA1", .flags = INFER_MODEL_NO_REPACK | INFER_MODEL_NO_MMAP},
        {.devices = "CUDA2,CUDA0", .n_cpu_expert_layers = INFER_ALL_LAYERS},
        {.n_gpu_layers = 1, .flags = INFER_MODEL_NO_MMAP},
        {.n_gpu_layers = 2, .flags = INFER_MODEL_NO_REPACK | INFER_MODEL_NO_MMAP},
        {.devices = "CUDA0", .n_cpu_expert_layers = 1},
    };
    static logit_rows expected, found;
    fake_gpus_reset(MAX_FAKE_GPUS, PLENTY);
    for (size_t m = 0; m < COUNT(models); m++) {
        record(&expected, load(models[m], (infer_model_options){.devices = "none"}));
        for (size_t p = 0; p < COUNT(placements); p++) {
            const size_t n_calls = fake_gpus.n_calls;
            record(&found, load(models[m], placements[p]));
            assert_true(fake_gpus.n_calls > n_calls + N_REPLY);
            assert_memory_equal(&found, &expected, sizeof found);
        }
    }
}

/* The two share the first one's cache, so one of them copies a page on each device. */
static infer_status run_forks(reply replies[3], infer_engine *engine, infer_error *error) {
    for (int i = 0; i < 3; i++) {
        infer_request request = make_request(0, 10 + (size_t)i, 2);
        request.user = &replies[i];
        request.flags |= i == 0 ? INFER_REQUEST_PROMPT_ONLY : 0;
        TRY(infer_engine_submit(NULL, engine, &request, error));
        while (i != 1 && infer_engine_get_stats(engine)->n_requests > 0) {
            TRY(infer_engine_step(engine, error));
            read_events(engine);
        }
    }
    return INFER_OK;
}

static void shared_pages_are_copied_on_their_own_device(void **state) {
    (void)state;
    fake_gpus_reset(2, PLENTY);
    reply replies[2][3] = {0};
    for (int i = 0; i < 2; i++) {
        infer_model *model =
            load("qwen35", (infer_model_options){.devices = i ? NULL : "none", .n_gpu_layers = 4});
        infer_engine *engine = create_engine(model, small_steps);
        assert_int_equal(run_forks(replies[i], engine, NULL), INFER_OK);
        infer_engine_free(engine);
        infer_model_free(model);
    }
    for (int i = 1; i < 3; i++) {
        assert_int_equal(replies[1][i].n_cached_tokens, 10);
        assert_same_reply(&replies[0][i], &replies[1][i]);
    }
}

/* ---- What a host is told ---- */

static void the_model_says_where_it_runs(void **state) {
    (void)state;
    fake_gpus_reset(3, PLENTY);
    char log[MAX_LOG_BYTES] = "";
    infer_model *model = load("qwen3moe", (infer_model_options){.log = append_log,
                                                                .user = log,
                                                                .n_gpu_layers = 2,
                                                                .n_cpu_expert_layers = 2,
                                                                .devices = "cuda:2"});
    const char *expected =
        "CPU (generic): embedding, layer 0, experts of layer 1; CUDA2 (fake GPU): layer 1, output";
    assert_string_equal(infer_model_get_info(model)->placement, expected);
    assert_contains(log, expected);
    assert_int_equal(infer_model_get_info(model)->n_gpu_layers, 2);
    const infer_device_info *gpu = infer_model_get_device(model, 1);
    assert_true(gpu->first_layer == 1 && gpu->n_layers == 1 && gpu->weight_bytes == fake_gpus.used_bytes[2]);
    assert_null(infer_model_get_device(model, 2));
    assert_int_equal(fake_gpus.n_checked, 1);

    infer_engine *engine = create_engine(model, small_steps);
    assert_int_equal(infer_engine_start_profile(engine, NULL), INFER_OK);
    run_request(engine, make_request(0, 3, 1));
    char work[2][MAX_LOG_BYTES] = {""};
    const infer_profile_entry *entry;
    for (size_t i = 0; (entry = infer_engine_get_profile_entry(engine, i)); i++) {
        assert_true(entry->n_calls == 1 && entry->seconds > 0);
        assert_true(!*entry->kernel || entry->device == (strcmp(entry->kernel, "fake") == 0));
        infer_text_append(work[entry->device], MAX_LOG_BYTES, "%s;", entry->op);
    }
    assert_contains(work[0], "experts;experts;schedule;");
    assert_contains(work[1], "attention;");
    infer_engine_free(engine);
    infer_model_free(model);
}

static void expect_placement(const char *name, infer_model_options options, const char *expected) {
    infer_model *model = load(name, options);
    assert_string_equal(infer_model_get_info(model)->placement, expected);
    infer_model_free(model);
}

/* Its layers 3 to 5 read the caches of layers 1 and 2. */
static void borrowers_follow_their_caches_and_a_second_table_stays(void **state) {
    (void)state;
    fake_gpus_reset(1, PLENTY);
    expect_placement("gemma4-shared", (infer_model_options){.n_gpu_layers = 5},
                     "CPU (generic): embedding, layers 0-1, attention of layers 3-4; "
                     "CUDA0 (fake GPU): layers 2-5, output");
    expect_placement("gemma4-shared", (infer_model_options){0},
                     "CPU (generic): per-layer embedding; CUDA0 (fake GPU): embedding, layers 0-5, output");
}

static void gpus_without_work_are_closed(void **state) {
    (void)state;
    fake_gpus_reset(3, PLENTY);
    infer_model *model = load("qwen3", (infer_model_options){.n_gpu_layers = 1});
    assert_int_equal(fake_gpus.n_open, 1);
    assert_string_equal(infer_model_get_device(model, 1)->work, "output");
    infer_model_free(model);
}

static void activation_bits_reach_a_gpu_as_given(void **state) {
    (void)state;
    fake_gpus_reset(1, PLENTY);
    infer_model *model = load("qwen3", (infer_model_options){0});
    for (int32_t bits = 0; bits <= 16; bits += 8) {
        infer_engine_free(create_engine(model, (infer_engine_options){.activation_bits = bits}));
        assert_int_equal(fake_gpus.activation_bits, bits);
    }
    infer_model_free(model);
}

static void a_plan_matches_the_load_and_skips_the_self_check(void **state) {
    (void)state;
    fake_gpus_reset(2, PLENTY);
    const infer_model_options options = complete((infer_model_options){0});
    gguf_file *file;
    model_plan plan = {0};
    assert_int_equal(infer_gguf_open(&file, tiny_model_path("qwen35").text, &(gguf_options){0}, NULL),
                     INFER_OK);
    assert_int_equal(infer_plan_model(&plan, file, &options, NULL), INFER_OK);
    assert_true(fake_gpus.n_checked == 0 && fake_gpus.n_allocations == 0);

    infer_model *model = load("qwen35", options);
    infer_engine *engine = create_engine(model, small_steps);
    assert_string_equal(plan.info.placement, infer_model_get_info(model)->placement);
    for (int gpu = 0; gpu < 2; gpu++)
        assert_int_equal(fake_gpus.used_bytes[gpu],
                         plan.memory[1 + gpu].packed_bytes + plan.memory[1 + gpu].step_bytes);
    infer_engine_free(engine);
    infer_model_free(model);
    infer_plan_release(&plan);
    infer_gguf_close(file);
}

static void names_are_checked(void **state) {
    (void)state;
    fake_gpus_reset(2, PLENTY);
    static const char *const bad[] = {"",      "Vulkan0", "CUDA0,",          "CUDA-1",    "CUDA0x",
                                      "cuda:", ":1",      "CUDA99999999999", "CUDA0,cuda"};
    for (size_t i = 0; i < COUNT(bad); i++)
        fail_to_load("qwen3", (infer_model_options){.devices = bad[i]}, INFER_ERROR_ARGUMENT);
    static const char *const good[] = {"CUDA1", "cuda1", "cuda:1", "1", " CUDA1 , cpu"};
    for (size_t i = 0; i < COUNT(good); i++) {
        infer_model *model = load("qwen3", (infer_model_options){.devices = good[i]});
        assert_string_equal(infer_model_get_device(model, 1)->name, "CUDA1");
        infer_model_free(model);
    }
    assert_contains(
        fail_to_load("qwen3", (infer_model_options){.devices = "CUDA0,CUDA2"}, INFER_ERROR_DEVICE).message,
        "cannot use CUDA2: the last GPU here is CUDA1");
    fail_to_load("qwen3", (infer_model_options){.n_gpu_layers = -1}, INFER_ERROR_ARGUMENT);
    fail_to_load("qwen3", (infer_model_options){.n_cpu_expert_layers = -1}, INFER_ERROR_ARGUMENT);
}

static void expect_cpu_with_log(const char *line) {
    char log[MAX_LOG_BYTES] = "";
    infer_model *model = load("qwen3", (infer_model_options){.log = append_log, .user = log});
    assert_int_equal(infer_model_get_info(model)->n_gpu_layers, 0);
    assert_int_equal(fake_gpus.n_open, 0);
    assert_contains(log, line);
    infer_model_free(model);
}

static void without_a_usable_gpu_only_a_named_one_is_an_error(void **state) {
    (void)state;
    const infer_model_options named = {.devices = "CUDA0"};
    fake_gpus_reset(0, PLENTY);
    expect_cpu_with_log("info: no GPU is used: no fake GPU");
    assert_contains(fail_to_load("qwen3", named, INFER_ERROR_DEVICE).message,
                    "cannot use CUDA0: no fake GPU");
    fake_gpus_reset(1, PLENTY);
    fake_gpus.fail_at = 1;
    expect_cpu_with_log("warning: CUDA0 is not used: a staged fault");
    fail_to_load("qwen3", named, INFER_ERROR_DEVICE);
    fake_gpus_reset(1, 1000);
    expect_cpu_with_log("warning: no GPU is used: no layer fits");
    assert_contains(fail_to_load("qwen3", named, INFER_ERROR_MEMORY).message, "--device none");
}

/* ---- The highest logits ---- */

static void sampling_copies_whole_rows_only_if_it_must(void **state) {
    (void)state;
    static const infer_logit_bias bias = {'a', 50};
    static const struct {
        infer_sampling sampling;
        uint32_t flags;
        bool copies, has_grammar;
    } cases[] = {
        {{0}},
        {{.temperature = 2, .top_k = 40, .top_p = 0.95f, .min_p = 0.01f}},
        {{.temperature = 1, .top_k = 5, .repeat_penalty = 1.5f, .presence_penalty = 1}},
        {{.frequency_penalty = 2, .penalty_window = -1}},
        {{.temperature = 1, .top_k = FAKE_MAX_TOP + 1}, .copies = true},
        {{.temperature = 1, .top_p = 0.9f}, .copies = true},
        {{.presence_penalty = -1}, .copies = true},
        {{0}, INFER_REQUEST_LOGPROBS, true},
        {{0}, INFER_REQUEST_LOGITS, true},
        {{.logit_biases = &bias, .n_logit_biases = 1}, .copies = true},
        {{0}, .copies = true, .has_grammar = true},
    };
    fake_gpus_reset(1, PLENTY);
    infer_model *cpu = load("qwen3", (infer_model_options){.devices = "none"}),
                *gpu = load("qwen3", (infer_model_options){0});
    infer_engine *on_cpu = create_engine(cpu, small_steps), *on_gpu = create_engine(gpu, small_steps);
    const reply greedy = run_request(on_cpu, make_request(9, 5, 20));
    const str digits = str_from("root ::= [0-9]{99}");
    infer_grammar *grammars[2];
    for (int i = 0; i < 2; i++)
        assert_int_equal(
            infer_grammar_from_gbnf(&grammars[i], i ? gpu : cpu, digits.data, digits.length, 0, NULL),
            INFER_OK);
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_sampling sampling = cases[i].sampling;
        sampling.size = sizeof sampling;
        infer_request request = make_request(1, 8, 20), mate = make_request(9, 5, 20);
        request.sampling = &sampling;
        request.flags |= cases[i].flags;
        reply beside = {0};
        mate.user = &beside;
        submit(on_gpu, &mate);
        fake_gpus.bytes_to_host = 0;
        request.grammar = cases[i].has_grammar ? grammars[0] : NULL;
        const reply expected = run_request(on_cpu, request);
        request.grammar = cases[i].has_grammar ? grammars[1] : NULL;
        const reply found = run_request(on_gpu, request);
        assert_same_reply(&found, &expected);
        assert_same_reply(&beside, &greedy);
        assert_int_equal(fake_gpus.bytes_to_host > 0, cases[i].copies);
    }
    infer_grammar_free(grammars[0]);
    infer_grammar_free(grammars[1]);
    infer_engine_free(on_cpu);
    infer_engine_free(on_gpu);
    infer_model_free(cpu);
    infer_model_free(gpu);
}

static void events_have_logits_only_on_request(void **state) {
    (void)state;
    fake_gpus_reset(0, 0);
    infer_model *model = load("qwen3", (infer_model_options){0});
    infer_engine *engine = create_engine(model, small_steps);
    for (int asks = 0; asks < 2; asks++) {
        infer_request request = make_request(0, 3, 1);
        request.flags |= asks ? INFER_REQUEST_LOGITS : INFER_REQUEST_LOGPROBS;
        submit(engine, &request);
        step(engine);
        assert_int_equal(infer_engine_next_event(engine)->logits != NULL, asks);
    }
    infer_engine_free(engine);
    infer_model_free(model);
}

/* ---- Too little memory ---- */

/* Whatever is placed must then serve a request that fills the context. */
static void more_memory_takes_more_layers_and_what_is_placed_fits(void **state) {
    (void)state;
    static const char *const models[] = {"gemma3", "qwen35"};
    for (size_t m = 0; m < COUNT(models); m++) {
        int32_t n_before = 0, n_placements = 0;
        for (uint64_t n_bytes = 100000; n_bytes < 2000000; n_bytes += 5000) {
            fake_gpus_reset(1, n_bytes);
            infer_model *model = load(models[m], (infer_model_options){.context_length = 128});
            const infer_model_info info = *infer_model_get_info(model);
            assert_true(info.n_gpu_layers >= n_before && info.context_length == 128);
            if (info.n_gpu_layers > n_before) {
                infer_engine *engine = create_engine(model, small_steps);
                assert_int_equal(infer_engine_get_stats(engine)->max_step_tokens,
                                 small_steps.max_step_tokens);
                assert_int_equal(run_request(engine, make_request(0, 125, 0)).n_tokens, 3);
                infer_engine_free(engine);
                n_placements++;
            }
            infer_model_free(model);
            n_before = info.n_gpu_layers;
            if (n_before > info.n_layers)
                break;
        }
        assert_int_equal(n_placements, 4 + (int)m);
    }
}

static void layers_that_do_not_fit_are_refused_with_a_count_that_does(void **state) {
    (void)state;
    fake_gpus_reset(1, 2000000);
    const infer_error error = fail_to_load(
        "qwen3", (infer_model_options){.n_gpu_layers = 99, .context_length = 4096}, INFER_ERROR_MEMORY);
    assert_contains(error.message,
                    "3 layers at a context of 4096 would need 3 MB on CUDA0, where 2 MB are free");
    assert_contains(error.message, "(-ngl 2), or shorten the context (-c)");
    infer_model_free(load("qwen3", (infer_model_options){.n_gpu_layers = 2, .context_length = 4096}));
}

/* Its cache takes 512 bytes a token, and a little more for the positions. */
static void a_default_context_is_lowered_to_keep_the_layers(void **state) {
    (void)state;
    static const char *const longer = "qwen3.context_length=int:1000000";
    char log[MAX_LOG_BYTES] = "";
    fake_gpus_reset(1, 10000000);
    infer_model *model =
        load("qwen3",
             (infer_model_options){.overrides = &longer, .n_overrides = 1, .log = append_log, .user = log});
    const infer_model_info *info = infer_model_get_info(model);
    assert_int_equal(info->n_gpu_layers, 3);
    assert_in_range(info->context_length, 15000, 10000000 / 512);
    assert_contains(log, "info: the context is lowered from 1000000");
    infer_model_free(model);

    model = load("qwen3", (infer_model_options){.context_length = 24000});
    assert_true(infer_model_get_info(model)->n_gpu_layers == 2 &&
                infer_model_get_info(model)->context_length == 24000);
    infer_model_free(model);
}

static void on_a_full_gpu_requests_wait_and_only_one_too_long_fails(void **state) {
    (void)state;
    fake_gpus_reset(1, PLENTY);
    infer_model *model = load("qwen3", (infer_model_options){0});
    infer_engine *roomy = create_engine(model, small_steps), *engine = create_engine(model, small_steps);
    reply expected[4], found[4] = {0}, too_long = {0};
    for (int32_t i = 0; i < 4; i++)
        expected[i] = run_request(roomy, make_request(i, 50, 30));
    infer_engine_free(roomy);

    /* Another program leaves room for about 140 tokens, beside what is kept for the driver. */
    fake_gpus.memory_bytes = fake_gpus.used_bytes[0] + PLENTY / 32 + 80000;
    for (int32_t i = 0; i < 5; i++) {
        infer_request request = make_request(i, i == 4 ? 200 : 50, 30);
        request.user = i == 4 ? &too_long : &found[i];
        submit(engine, &request);
    }
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        step(engine);
        read_events(engine);
    }
    for (int32_t i = 0; i < 4; i++)
        assert_same_reply(&found[i], &expected[i]);
    assert_int_equal(too_long.error.status, INFER_ERROR_MEMORY);
    assert_contains(too_long.error.message, "CUDA0 has no room for the cache of more than 128 tokens");

    /* What it gives back serves a request that began while the GPU was full. */
    reply late[2] = {0};
    for (int32_t i = 0; i < 2; i++) {
        infer_request request = make_request(i, 60, 150);
        request.user = &late[i];
        submit(engine, &request);
    }
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        if (late[0].n_tokens == 50) {
            assert_int_equal(infer_engine_get_stats(engine)->n_running, 1);
            fake_gpus.memory_bytes = PLENTY;
        }
        step(engine);
        read_events(engine);
    }
    assert_true(late[0].n_tokens == 150 && late[1].n_tokens == 150);
    infer_engine_free(engine);
    infer_model_free(model);
}

/* The penalty's window grows inside a draft, and with it the logits that the GPU must send. */
static void drafts_are_checked_on_a_gpu_and_give_way_when_it_is_full(void **state) {
    (void)state;
    fake_gpus_reset(1, PLENTY);
    infer_model *model = load("qwen35", (infer_model_options){0});
    infer_engine_options drafting = small_steps;
    drafting.draft_model = model;
    infer_engine *engine = create_engine(model, small_steps);
    infer_request request = make_request(0, 20, 200);
    request.sampling =
        &(infer_sampling){sizeof(infer_sampling), 1, 0.8f, 5, .repeat_penalty = 2, .penalty_window = -1};
    const reply expected = run_request(engine, request);
    const uint64_t needed = infer_engine_get_stats(engine)->cache_bytes;
    infer_engine_free(engine);

    for (int is_full = 0; is_full < 2; is_full++) {
        engine = create_engine(model, drafting);
        if (is_full)
            fake_gpus.memory_bytes = fake_gpus.used_bytes[0] + PLENTY / 32 + needed * 2;
        const reply found = run_request(engine, request);
        assert_same_reply(&found, &expected);
        const infer_engine_stats *stats = infer_engine_get_stats(engine);
        assert_true(stats->n_accepted_tokens > 0 && (stats->draft_cache_bytes == 0) == is_full);
        infer_engine_free(engine);
    }
    infer_model_free(model);
}

static void a_gpu_gives_its_pages_in_few_allocations(void **state) {
    (void)state;
    fake_gpus_reset(1, 1ULL << 40);
    infer_model *model = load("qwen3", (infer_model_options){0});
    page_pool pool = {0};
    fake_gpus.n_allocations = 0;
    for (int32_t id; pool.bytes_in_use < 1 << 30;)
        assert_int_equal(infer_pool_take(&id, &pool, 1, &model->placement.devices.all[1], 16 << 10), 1);
    assert_int_equal(fake_gpus.n_allocations, 7); /* 32, 32, 64, 128 and three times 256 MiB */
    infer_pool_release(&pool);
    infer_model_free(model);
}

/* ---- Failures ---- */

static infer_status load_and_run(const infer_allocator *allocator, void *error) {
    const infer_model_options options = complete(
        (infer_model_options){.allocator = allocator, .devices = "CUDA0,CUDA1", .n_cpu_expert_layers = 1});
    infer_model *model;
    TRY(infer_model_load(&model, tiny_model_path("qwen3moe").text, &options, error));
    infer_engine *engine;
    reply replies[3] = {0};
    infer_status status = infer_engine_create(&engine, model, &small_steps, error);
    if (status == INFER_OK)
        status = run_forks(replies, engine, error);
    if (engine && status == INFER_ERROR_DEVICE) {
        const infer_request request = make_request(0, 1, 1);
        const infer_engine_stats *stats = infer_engine_get_stats(engine);
        assert_true(stats->n_requests == 0 && !infer_engine_next_event(engine));
        fake_gpus.fail_at = 0;
        assert_int_equal(infer_engine_submit(NULL, engine, &request, NULL), INFER_ERROR_DEVICE);
        assert_int_equal(infer_engine_step(engine, error), INFER_ERROR_DEVICE);
    }
    infer_engine_free(engine);
    infer_model_free(model);
    return status;
}

static void a_fault_at_any_call_is_an_error_that_leaks_nothing(void **state) {
    (void)state;
    fake_gpus_reset(2, PLENTY);
    assert_int_equal(load_and_run(NULL, NULL), INFER_OK);
    for (size_t call = fake_gpus.n_calls; call > 0; call--) {
        fake_gpus_reset(2, PLENTY);
        fake_gpus.fail_at = call;
        counting_allocator allocator;
        counting_allocator_init(&allocator);
        infer_error error;
        assert_int_equal(load_and_run(&allocator.hook, &error), INFER_ERROR_DEVICE);
        assert_contains(error.message, "a staged fault");
        assert_contains(error.message, "CUDA");
        assert_int_equal(allocator.n_live, 0);
    }
}

static void a_fault_while_drafting_ends_the_engine(void **state) {
    (void)state;
    fake_gpus_reset(1, PLENTY);
    infer_model *model = load("qwen35", (infer_model_options){0});
    const infer_request request = make_request(0, 3, 8);
    size_t call = 0;
    for (infer_status status = INFER_ERROR_DEVICE; status != INFER_OK;) {
        infer_engine *engine =
            create_engine(model, (infer_engine_options){.max_step_tokens = 8, .draft_model = model});
        submit(engine, &request);
        fake_gpus.fail_at = fake_gpus.n_calls + ++call;
        while (infer_engine_get_stats(engine)->n_requests > 0)
            status = infer_engine_step(engine, NULL);
        assert_int_equal(status, fake_gpus.n_calls >= fake_gpus.fail_at ? INFER_ERROR_DEVICE : INFER_OK);
        fake_gpus.fail_at = 0;
        infer_engine_free(engine);
    }
    assert_true(call > 10);
    infer_model_free(model);
}

static void wipe_and_free(void *user, void *memory) {
    (void)user;
    explicit_bzero(memory, malloc_usable_size(memory));
    free(memory);
}

static void events_outlast_a_fault_in_saving(void **state) {
    (void)state;
    fake_gpus_reset(1, PLENTY);
    counting_allocator allocator;
    counting_allocator_init(&allocator);
    allocator.hook.release = wipe_and_free;
    infer_model *model = load("llama", (infer_model_options){.allocator = &allocator.hook});
    infer_engine *engine = create_engine(model, small_steps);
    run_request(engine, make_request(0, 3, 1));
    const infer_sampling only_a = {sizeof only_a, .logit_biases = &(infer_logit_bias){'a', 1000}, 1};
    infer_request request = make_request(1, 3, 8);
    request.sampling = &only_a;
    submit(engine, &request);
    step(engine);

    fake_gpus.fail_at = fake_gpus.n_calls + 1;
    str_buffer saved = {0};
    assert_int_equal(infer_engine_save_cache(engine, append_bytes, &saved, 0, NULL), INFER_ERROR_DEVICE);
    assert_int_equal(infer_engine_get_stats(engine)->n_requests, 0);
    assert_memory_equal(infer_engine_next_event(engine)->text, "a", 1);
    infer_str_release(&saved);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void a_lack_of_host_memory_is_an_error_that_leaks_nothing(void **state) {
    (void)state;
    fake_gpus_reset(2, PLENTY);
    sweep_allocation_failures(load_and_run, NULL);
    fake_gpus_reset(0, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_placement_gives_the_bits_of_the_cpu),
        cmocka_unit_test(shared_pages_are_copied_on_their_own_device),
        cmocka_unit_test(the_model_says_where_it_runs),
        cmocka_unit_test(borrowers_follow_their_caches_and_a_second_table_stays),
        cmocka_unit_test(gpus_without_work_are_closed),
        cmocka_unit_test(activation_bits_reach_a_gpu_as_given),
        cmocka_unit_test(a_plan_matches_the_load_and_skips_the_self_check),
        cmocka_unit_test(names_are_checked),
        cmocka_unit_test(without_a_usable_gpu_only_a_named_one_is_an_error),
        cmocka_unit_test(sampling_copies_whole_rows_only_if_it_must),
        cmocka_unit_test(events_have_logits_only_on_request),
        cmocka_unit_test(more_memory_takes_more_layers_and_what_is_placed_fits),
        cmocka_unit_test(layers_that_do_not_fit_are_refused_with_a_count_that_does),
        cmocka_unit_test(a_default_context_is_lowered_to_keep_the_layers),
        cmocka_unit_test(on_a_full_gpu_requests_wait_and_only_one_too_long_fails),
        cmocka_unit_test(drafts_are_checked_on_a_gpu_and_give_way_when_it_is_full),
        cmocka_unit_test(a_gpu_gives_its_pages_in_few_allocations),
        cmocka_unit_test(a_fault_at_any_call_is_an_error_that_leaks_nothing),
        cmocka_unit_test(a_fault_while_drafting_ends_the_engine),
        cmocka_unit_test(events_outlast_a_fault_in_saving),
        cmocka_unit_test(a_lack_of_host_memory_is_an_error_that_leaks_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
