/* Adapters through infer.h: the same bits in any company, reuse, lifetimes, failures and bad files. */
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "engine/fake_gpus.h"
#include "engine/host.h"
#include "gguf/writer.h"

enum {
    N_PROMPT = 45,
    N_REPLY = 6,
    N_MIXES = 6
};

static infer_adapter *load_adapter(const infer_model *model, const char *name) {
    char relative[64];
    snprintf(relative, sizeof relative, "adapters/%s", name);
    infer_adapter *adapter;
    infer_error error;
    assert_ok(infer_adapter_load(&adapter, model, tiny_model_path(relative).text, 0, &error), error);
    return adapter;
}

/* A model with two adapters, which may be the same file's, and the ways in which requests mix them. */
typedef struct adapted_model {
    infer_model *model;
    infer_adapter *adapters[2];
    infer_scaled_adapter mixes[N_MIXES][2];
} adapted_model;

static adapted_model open_at(const char *path, const char *first, const char *second,
                             infer_model_options options) {
    infer_model *model = load_model(path, options);
    infer_adapter *a = load_adapter(model, first), *b = load_adapter(model, second);
    return (adapted_model){model,
                           {a, b},
                           {{{a, 0}, {b, 0}},
                            {{a, 1}, {b, 0}},
                            {{a, 0}, {b, 0.75f}},
                            {{a, 0.5f}, {b, 0}},
                            {{a, 1}, {b, -0.75f}},
                            {{a, 1}, {a, 1}}}};
}

static adapted_model open_llama(infer_model_options options) {
    return open_at(tiny_model_path("llama").text, "llama", "llama-patterns", options);
}

static adapted_model open_tiny(const char *name, infer_model_options options) {
    return strcmp(name, "llama") == 0 ? open_llama(options)
                                      : open_at(tiny_model_path(name).text, name, name, options);
}

static void close_model(const adapted_model *m) {
    infer_adapter_free(m->adapters[0]);
    infer_adapter_free(m->adapters[1]);
    infer_model_free(m->model);
}

/* What each mix gives for one and the same prompt. */
typedef struct results {
    float logits[N_MIXES][N_REPLY][N_VOCAB];
    int32_t n_cached[N_MIXES];
} results;

static void submit_mix(infer_engine *engine, const adapted_model *m, size_t mix) {
    infer_request request = make_request(0, N_PROMPT, N_REPLY);
    request.flags |= INFER_REQUEST_LOGITS;
    request.adapters = m->mixes[mix];
    request.n_adapters = 2;
    request.user = (void *)&m->mixes[mix];
    submit(engine, &request);
}

static void collect(results *out, infer_engine *engine, const adapted_model *m) {
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        step(engine);
        for (const infer_event *event; (event = infer_engine_next_event(engine));) {
            const ptrdiff_t mix = ((const infer_scaled_adapter *)event->user - m->mixes[0]) / 2;
            assert_null(event->error);
            out->n_cached[mix] = event->n_cached_tokens;
            if (event->kind == INFER_EVENT_TOKEN)
                memcpy(out->logits[mix][event->n_generated_tokens - 1], event->logits,
                       sizeof out->logits[0][0]);
        }
    }
}

static void run_apart(results *out, const adapted_model *m) {
    for (size_t mix = 0; mix < N_MIXES; mix++) {
        infer_engine *engine = create_engine(m->model, (infer_engine_options){0});
        submit_mix(engine, m, mix);
        collect(out, engine, m);
        infer_engine_free(engine);
        for (size_t other = 0; other < mix; other++)
            assert_memory_not_equal(out->logits[mix], out->logits[other], sizeof out->logits[0]);
    }
}

/* Returns the fewest tokens that any took from a cache. */
static int32_t expect_together(const results *expected, infer_engine *engine, const adapted_model *m) {
    static results found;
    memset(&found, 0, sizeof found);
    for (size_t mix = 0; mix < N_MIXES; mix++)
        submit_mix(engine, m, mix);
    collect(&found, engine, m);
    assert_memory_equal(found.logits, expected->logits, sizeof found.logits);
    int32_t fewest = INT32_MAX;
    for (size_t mix = 0; mix < N_MIXES; mix++)
        fewest = found.n_cached[mix] < fewest ? found.n_cached[mix] : fewest;
    return fewest;
}

static void expect_in_new_engine(const results *expected, const adapted_model *m,
                                 infer_engine_options options) {
    infer_engine *engine = create_engine(m->model, options);
    expect_together(expected, engine, m);
    infer_engine_free(engine);
}

/* ---- The same bits ---- */

static void mates_threads_steps_and_drafts_change_no_bit(void **state) {
    (void)state;
    static const char *const names[] = {"llama", "qwen35", "gemma3", "phi3"};
    static results expected;
    for (size_t i = 0; i < COUNT(names); i++) {
        const adapted_model m = open_tiny(names[i], (infer_model_options){.mlp_sparsity = i == 3 ? 0.5f : 0});
        run_apart(&expected, &m);
        expect_in_new_engine(&expected, &m, (infer_engine_options){0});
        expect_in_new_engine(&expected, &m, (infer_engine_options){.n_threads = 3, .max_step_tokens = 13});

        infer_engine *engine =
            create_engine(m.model, (infer_engine_options){.draft_model = m.model, .draft_token_cost = 0.01f});
        expect_together(&expected, engine, &m);
        assert_true(infer_engine_get_stats(engine)->n_drafted_tokens > 0);
        infer_engine_free(engine);
        close_model(&m);
    }
}

static void placement_changes_no_bit(void **state) {
    (void)state;
    static const infer_model_options placements[] = {{.devices = "CUDA0,CUDA1"}, {.n_gpu_layers = 2}};
    static results expected;
    fake_gpus_reset(2, 1 << 30);
    adapted_model m = open_llama((infer_model_options){.isa = FAKE_ISA, .devices = "none"});
    run_apart(&expected, &m);
    close_model(&m);
    for (size_t i = 0; i < COUNT(placements); i++) {
        infer_model_options options = placements[i];
        options.isa = FAKE_ISA;
        m = open_llama(options);
        assert_true(infer_model_get_info(m.model)->n_gpu_layers > 0);
        expect_in_new_engine(&expected, &m, (infer_engine_options){0});
        close_model(&m);
    }
    fake_gpus_reset(0, 0);
}

static void a_full_or_failing_gpu_is_an_error(void **state) {
    (void)state;
    fake_gpus_reset(1, 1 << 30);
    infer_model *model = load_model(tiny_model_path("llama").text, (infer_model_options){.isa = FAKE_ISA});
    const test_path path = tiny_model_path("adapters/llama");
    infer_adapter *adapter;
    infer_error error;
    fake_gpus.memory_bytes = fake_gpus.used_bytes[0];
    assert_int_equal(infer_adapter_load(&adapter, model, path.text, 0, &error), INFER_ERROR_MEMORY);
    assert_contains(error.message, "-ngl");
    fake_gpus.memory_bytes = 1 << 30;
    fake_gpus.fail_at = fake_gpus.n_calls + 3;
    assert_int_equal(infer_adapter_load(&adapter, model, path.text, 0, &error), INFER_ERROR_DEVICE);
    infer_model_free(model);
    fake_gpus_reset(0, 0);
}

/* In the tiny llama, each layer's attn_q, attn_k and attn_v follow one another. */
static test_path write_fused_llama(void) {
    gguf_file *file;
    gguf_writer *writer;
    infer_error error;
    assert_ok(infer_gguf_open(&file, tiny_model_path("llama").text, NULL, &error), error);
    assert_ok(infer_gguf_writer_create(&writer, NULL, &error), error);
    for (size_t i = 0; i < file->n_entries; i++)
        infer_gguf_set_entry(writer, &file->entries[i]);
    for (size_t i = 0; i < file->n_tensors; i++) {
        gguf_tensor t = file->tensors[i];
        char *query = strstr(t.name, "attn_q.");
        for (int n = 0; query && n < 2; n++) {
            assert_non_null(strstr(file->tensors[++i].name, n ? "attn_v." : "attn_k."));
            t.shape[1] += file->tensors[i].shape[1];
            snprintf(query, sizeof t.name - (size_t)(query - t.name), "attn_qkv.weight");
        }
        infer_gguf_add_tensor(writer, t.name, t.type, t.n_dims, t.shape);
    }
    str_buffer bytes = {0};
    assert_ok(infer_gguf_write_header(writer, infer_gguf_sink_buffer, &bytes, &error), error);
    for (size_t i = 0; i < file->n_tensors; i++)
        assert_ok(infer_gguf_write_data(writer, file->tensors[i].data, file->tensors[i].n_bytes, &error),
                  error);
    const test_path path = scratch_path("fused.gguf");
    write_file(path.text, bytes.data, bytes.length);
    infer_str_release(&bytes);
    infer_gguf_writer_free(writer);
    infer_gguf_close(file);
    return path;
}

static void targets_are_found_inside_fused_matrices(void **state) {
    (void)state;
    static results expected;
    adapted_model m = open_llama((infer_model_options){0});
    run_apart(&expected, &m);
    close_model(&m);
    m = open_at(write_fused_llama().text, "llama", "llama-patterns", (infer_model_options){0});
    expect_in_new_engine(&expected, &m, (infer_engine_options){0});
    close_model(&m);
}

/* ---- Reuse ---- */

static void kept_and_saved_caches_serve_only_their_own_mix(void **state) {
    (void)state;
    static results expected;
    adapted_model m = open_llama((infer_model_options){0});
    run_apart(&expected, &m);
    infer_engine *engine = create_engine(m.model, (infer_engine_options){0});
    assert_int_equal(expect_together(&expected, engine, &m), 0);
    assert_int_equal(expect_together(&expected, engine, &m), N_PROMPT - 1);
    str_buffer saved = {0};
    infer_error error;
    assert_ok(infer_engine_save_cache(engine, append_bytes, &saved, 0, &error), error);
    infer_engine_free(engine);
    close_model(&m);

    m = open_llama((infer_model_options){0});
    for (size_t mix = 0; mix < N_MIXES; mix++) { /* the order does not count */
        const infer_scaled_adapter first = m.mixes[mix][0];
        m.mixes[mix][0] = m.mixes[mix][1];
        m.mixes[mix][1] = first;
    }
    engine = create_engine(m.model, (infer_engine_options){0});
    assert_ok(infer_engine_load_cache(engine, take_bytes, &(str){saved.data, saved.length}, 0, &error),
              error);
    assert_int_equal(expect_together(&expected, engine, &m), N_PROMPT - 1);
    infer_request request = make_request(0, N_PROMPT, 1);
    request.adapters = &(infer_scaled_adapter){m.adapters[0], nextafterf(1, 2)};
    request.n_adapters = 1;
    assert_int_equal(run_request(engine, request).n_cached_tokens, 0);
    infer_engine_free(engine);
    infer_str_release(&saved);
    close_model(&m);
}

/* A recurrent model's prompts are shared through snapshots, which only long ones get. */
static void snapshots_keep_their_adapters(void **state) {
    (void)state;
    const adapted_model m = open_tiny("qwen35", (infer_model_options){0});
    infer_engine *engine = create_engine(m.model, (infer_engine_options){0});
    infer_request plain = make_request(0, 150, 3), adapted = plain;
    adapted.adapters = m.mixes[1];
    adapted.n_adapters = 2;
    const reply first = run_request(engine, adapted);
    assert_int_equal(run_request(engine, plain).n_cached_tokens, 0);
    const reply again = run_request(engine, adapted);
    assert_true(again.n_cached_tokens > 0);
    assert_same_reply(&again, &first);
    infer_engine_free(engine);
    close_model(&m);
}

/* ---- Lifetimes and memory ---- */

static void requests_keep_an_adapter_alive_and_decode_without_allocating(void **state) {
    (void)state;
    counting_allocator allocator;
    counting_allocator_init(&allocator);
    infer_model *model =
        load_model(tiny_model_path("llama").text, (infer_model_options){.allocator = &allocator.hook});
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    infer_adapter *adapter = load_adapter(model, "llama-patterns");
    const infer_adapter_info *info = infer_adapter_get_info(adapter);
    assert_true(info->rank == 40 && info->n_matrices == 8 && info->weight_bytes > 2 * info->n_parameters);
    infer_request request = make_request(0, 5, 8);
    request.adapters = &(infer_scaled_adapter){adapter, 1};
    request.n_adapters = 1;
    const reply expected = run_request(engine, request);

    reply found = {0};
    request.user = &found;
    submit(engine, &request);
    infer_adapter_free(adapter);
    for (int32_t i = 0; i < 8; i++) {
        const size_t n_calls = allocator.n_calls;
        step(engine);
        read_events(engine);
        assert_true(i == 0 || allocator.n_calls == n_calls);
    }
    assert_same_reply(&found, &expected);
    infer_engine_free(engine);
    infer_model_free(model);
    assert_int_equal(allocator.n_live, 0);
}

static infer_status load_and_generate(const infer_allocator *allocator, void *bytes) {
    const infer_model_options options = {sizeof options, allocator, .n_threads = 1};
    const str_buffer *file = bytes;
    infer_model *model;
    infer_adapter *a = NULL, *b = NULL;
    infer_status status = infer_model_load(&model, tiny_model_path("gemma3").text, &options, NULL);
    if (status == INFER_OK)
        status = infer_adapter_load(&a, model, tiny_model_path("adapters/gemma3").text, 0, NULL);
    if (status == INFER_OK)
        status = infer_adapter_from_memory(&b, model, file->data, file->length, 0, NULL);
    const infer_request settings = {sizeof settings, .max_tokens = 2,
                                    .adapters = (infer_scaled_adapter[]){{a, 1}, {b, 2}}, .n_adapters = 2};
    if (status == INFER_OK)
        status = infer_generate(model, "Hi", 2, &settings, ignore_text, NULL);
    infer_adapter_free(a);
    infer_adapter_free(b);
    infer_model_free(model);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    str_buffer bytes = read_file(tiny_model_path("adapters/gemma3").text);
    sweep_allocation_failures(load_and_generate, &bytes);
    infer_str_release(&bytes);
}

/* ---- Bad input ---- */

typedef struct file_spec {
    const char *words;                 /* of the error; NULL if there is none */
    const char *target;                /* NULL: blk.0.attn_q.weight */
    int64_t n_in, rank, n_out;         /* 0: as that has them, with a rank of 2 */
    const char *b_suffix, *key, *text; /* the key is set to the text */
    const char *model;                 /* NULL: llama */
    float weight;
} file_spec;

static infer_status load_spec(infer_adapter **out, const infer_model *model, file_spec s,
                              infer_error *error) {
    gguf_writer *writer;
    assert_ok(infer_gguf_writer_create(&writer, NULL, error), *error);
    infer_gguf_set_string(writer, "general.architecture",
                          str_from(infer_model_get_info(model)->architecture));
    infer_gguf_set_string(writer, "general.type", str_from("adapter"));
    infer_gguf_set_string(writer, "adapter.type", str_from("lora"));
    if (s.key)
        infer_gguf_set_string(writer, s.key, str_from(s.text));
    const int64_t rank = s.rank ? s.rank : 2, n_in = s.n_in ? s.n_in : 256, n_out = s.n_out ? s.n_out : 256;
    const char *suffixes[] = {"lora_a", s.b_suffix ? s.b_suffix : "lora_b"};
    for (int i = 0; i < 2; i++) {
        char name[GGUF_MAX_NAME];
        snprintf(name, sizeof name, "%s.%s", s.target ? s.target : "blk.0.attn_q.weight", suffixes[i]);
        infer_gguf_add_tensor(writer, name, infer_type_info(TYPE_F32), 2,
                              (int64_t[]){i ? rank : n_in, i ? n_out : rank});
    }
    str_buffer bytes = {0};
    assert_ok(infer_gguf_write_header(writer, infer_gguf_sink_buffer, &bytes, error), *error);
    for (int64_t i = 0; i < rank * (n_in + n_out); i++)
        assert_ok(infer_gguf_write_data(writer, &s.weight, sizeof s.weight, error), *error);
    assert_int_equal(infer_adapter_from_memory(out, model, bytes.data, bytes.length / 2, 0, NULL),
                     INFER_ERROR_FORMAT);
    const infer_status status = infer_adapter_from_memory(out, model, bytes.data, bytes.length, 0, error);
    infer_str_release(&bytes);
    infer_gguf_writer_free(writer);
    return status;
}

static void bad_files_are_refused_by_name(void **state) {
    (void)state;
    static const file_spec specs[] = {
        {NULL},
        {NULL, .weight = 1e30f},
        {"lora_a has a value that is not finite", .weight = NAN},
        {"expected [256, 2], found [128, 2]", .n_in = 128},
        {"expected [2, 256], found [2, 255]", .n_out = 255},
        {"from 1 to 512, not 513", .rank = 513},
        {"attn_q.weight.lora_b: this tensor is missing", .b_suffix = "lora_c"},
        {"blk.2.attn_q.weight: the model has no such tensor", "blk.2.attn_q.weight"},
        {"blk.0.attn_qkv.weight: the model has no such tensor", "blk.0.attn_qkv.weight"},
        {"only a matrix", "output_norm.weight", .n_out = 1},
        {"token_embd.weight.lora_a: expected [2, 288]", "token_embd.weight"},
        {"routed experts", "blk.0.ffn_up_exps.weight", .model = "mixtral"},
        {"for heads", "blk.0.attn_v_b.weight", .model = "deepseek2-v3"},
        {"general.type is \"model\"", .key = "general.type", "model"},
        {"adapter.type is \"control_vector\"", .key = "adapter.type", "control_vector"},
        {"for the architecture \"gemma3\"", .key = "general.architecture", "gemma3"},
        {"activated LoRA", .key = "adapter.alora.invocation_tokens", "1"},
        {"adapter.lora.alpha", .key = "adapter.lora.alpha", "16"},
    };
    for (const file_spec *s = specs; s < specs + COUNT(specs); s++) {
        infer_model *model = load_tiny_model(s->model ? s->model : "llama");
        infer_adapter *adapter;
        infer_error error = {0};
        const infer_status status = load_spec(&adapter, model, *s, &error);
        assert_contains(error.message, s->words ? s->words : "");
        assert_true(s->words ? status != INFER_OK && !adapter : status == INFER_OK);
        infer_adapter_free(adapter);
        infer_model_free(model);
    }
}

static void expect_refusal(infer_engine *engine, const infer_scaled_adapter *adapters, size_t n,
                           const char *words) {
    infer_request request = make_request(0, 5, 1);
    request.adapters = adapters;
    request.n_adapters = n;
    infer_error error;
    assert_int_equal(infer_engine_submit(NULL, engine, &request, &error), INFER_ERROR_ARGUMENT);
    assert_contains(error.message, words);
}

static void bad_arguments_are_refused(void **state) {
    (void)state;
    const adapted_model m = open_llama((infer_model_options){0}),
                        other = open_llama((infer_model_options){0});
    infer_engine *engine = create_engine(m.model, (infer_engine_options){0});
    infer_adapter *a = m.adapters[0], *wide;
    infer_error error;
    assert_ok(load_spec(&wide, m.model, (file_spec){.rank = INFER_MAX_TOTAL_RANK - 15}, &error), error);
    infer_scaled_adapter many[INFER_MAX_ADAPTERS + 1];
    for (size_t i = 0; i < COUNT(many); i++)
        many[i] = (infer_scaled_adapter){a, 1};
    expect_refusal(engine, many, COUNT(many), "at most 8");
    expect_refusal(engine, (infer_scaled_adapter[]){{wide, 1}, {a, 1}}, 2, "add up to 528");
    expect_refusal(engine, NULL, 1, "adapters is NULL");
    expect_refusal(engine, (infer_scaled_adapter[]){{a, 1}, {NULL, 1}}, 2, "adapters[1] is NULL");
    expect_refusal(engine, &(infer_scaled_adapter){a, INFINITY}, 1, "not finite");
    const infer_request later = {sizeof later, (infer_token[]){1}, 1,
                                 .adapters = &(infer_scaled_adapter){a, 1, 1}, .n_adapters = 1};
    assert_int_equal(infer_engine_submit(NULL, engine, &later, NULL), INFER_ERROR_UNSUPPORTED);
    assert_int_equal(infer_adapter_get_info(a)->size, sizeof(infer_adapter_info));
    expect_refusal(engine, other.mixes[1], 1, "another model");
    infer_adapter_free(wide);
    infer_engine_free(engine);
    close_model(&other);
    close_model(&m);

    const test_path path = tiny_model_path("adapters/llama");
    infer_model *vocabulary = load_model(tiny_model_path("llama").text,
                                         (infer_model_options){.flags = INFER_MODEL_VOCABULARY_ONLY});
    assert_int_equal(infer_adapter_load(&a, vocabulary, path.text, 0, NULL), INFER_ERROR_ARGUMENT);
    assert_int_equal(infer_adapter_load(&a, NULL, path.text, 0, NULL), INFER_ERROR_ARGUMENT);
    assert_null(infer_adapter_get_info(a));
    infer_model_free(vocabulary);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mates_threads_steps_and_drafts_change_no_bit),
        cmocka_unit_test(placement_changes_no_bit),
        cmocka_unit_test(a_full_or_failing_gpu_is_an_error),
        cmocka_unit_test(targets_are_found_inside_fused_matrices),
        cmocka_unit_test(kept_and_saved_caches_serve_only_their_own_mix),
        cmocka_unit_test(snapshots_keep_their_adapters),
        cmocka_unit_test(requests_keep_an_adapter_alive_and_decode_without_allocating),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(bad_files_are_refused_by_name),
        cmocka_unit_test(bad_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
