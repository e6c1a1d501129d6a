/* GGUF files as others write them, and as they go wrong: each test edits a copy of a tiny model. */
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "formats/half.h"
#include "gguf/writer.h"
#include "graph/compiled.h"
#include "models/column_map.h"
#include "models/models.h"
#include "support/support.h"

enum {
    N_VOCAB = 288,
    N_TOKENS = 40,
    MAX_TENSORS = 192
};

/* A model being edited. Keys go straight to the writer. */
typedef struct draft {
    gguf_file *original;
    gguf_writer *writer;
    gguf_tensor tensors[MAX_TENSORS];
    size_t n_tensors;
    arena memory;
} draft;

static test_path tiny_model(const char *name) {
    test_path path;
    snprintf(path.text, sizeof path.text, "%s/%s.gguf", TINY_MODELS_DIR, name);
    return path;
}

/* Keys that start with `dropped`, which may be NULL, are left out. */
static void begin(draft *d, const char *model, const char *dropped) {
    infer_error error;
    *d = (draft){0};
    assert_ok(infer_gguf_open(&d->original, tiny_model(model).text, NULL, &error), error);
    assert_ok(infer_gguf_writer_create(&d->writer, NULL, &error), error);
    for (size_t i = 0; i < d->original->n_entries; i++)
        if (!dropped || !str_starts_with(d->original->entries[i].key, str_from(dropped)))
            infer_gguf_set_entry(d->writer, &d->original->entries[i]);
    d->n_tensors = d->original->n_tensors;
    assert_true(d->n_tensors < MAX_TENSORS);
    memcpy(d->tensors, d->original->tensors, d->n_tensors * sizeof *d->tensors);
}

static test_path finish(draft *d) {
    infer_error error;
    str_buffer bytes = {0};
    for (const gguf_tensor *t = d->tensors; t < d->tensors + d->n_tensors; t++)
        infer_gguf_add_tensor(d->writer, t->name, t->type, t->n_dims, t->shape);
    assert_ok(infer_gguf_write_header(d->writer, infer_gguf_sink_buffer, &bytes, &error), error);
    for (const gguf_tensor *t = d->tensors; t < d->tensors + d->n_tensors; t++)
        assert_ok(infer_gguf_write_data(d->writer, t->data, t->n_bytes, &error), error);
    assert_ok(infer_gguf_write_end(d->writer, &error), error);

    test_path path = scratch_path("edited.gguf");
    write_file(path.text, bytes.data, bytes.length);
    infer_str_release(&bytes);
    infer_gguf_writer_free(d->writer);
    infer_gguf_close(d->original);
    infer_arena_release(&d->memory);
    return path;
}

static gguf_tensor take_tensor(draft *d, const char *name) {
    size_t i = 0;
    while (i < d->n_tensors && strcmp(d->tensors[i].name, name) != 0)
        i++;
    assert_true(i < d->n_tensors);
    gguf_tensor taken = d->tensors[i];
    d->tensors[i] = d->tensors[--d->n_tensors];
    return taken;
}

/* Adds a zeroed tensor, and returns its data. With 0 rows it is a vector. */
static void *add_tensor(draft *d, const char *name, const char *type, int64_t n_cols, int64_t n_rows,
                        int64_t n_matrices) {
    assert_true(d->n_tensors < MAX_TENSORS);
    gguf_tensor *t = &d->tensors[d->n_tensors++];
    *t = (gguf_tensor){.type = infer_type_named(type),
                       .n_dims = 1 + (n_rows > 0) + (n_matrices > 1),
                       .shape = {n_cols, n_rows ? n_rows : 1, n_matrices, 1}};
    snprintf(t->name, sizeof t->name, "%s", name);
    t->n_bytes = type_row_bytes(t->type, (size_t)n_cols) * (size_t)(t->shape[1] * n_matrices);
    void *data = infer_arena_alloc(&d->memory, t->n_bytes, 1);
    assert_non_null(data);
    t->data = data;
    return data;
}

/* Replaces two tensors with one that has, in each matrix, the rows of the first and then of the second. */
static void fuse(draft *d, const char *name, const char *first, const char *second) {
    gguf_tensor a = take_tensor(d, first), b = take_tensor(d, second);
    uint8_t *data = a.n_dims == 1
                        ? add_tensor(d, name, a.type->name, a.shape[0] + b.shape[0], 0, 1)
                        : add_tensor(d, name, a.type->name, a.shape[0], a.shape[1] + b.shape[1], a.shape[2]);
    size_t n = (size_t)a.shape[2], a_bytes = a.n_bytes / n, b_bytes = b.n_bytes / n;
    for (size_t i = 0; i < n; i++, data += a_bytes + b_bytes) {
        memcpy(data, (const uint8_t *)a.data + i * a_bytes, a_bytes);
        memcpy(data + a_bytes, (const uint8_t *)b.data + i * b_bytes, b_bytes);
    }
}

/* Multiplies each F16 matrix but the embedding by a power of 2, which is exact, and adds the NAME.scale that
 * undoes it. */
static void add_scales(draft *d) {
    const size_t n_before = d->n_tensors;
    for (size_t t = 0; t < n_before; t++) {
        gguf_tensor *tensor = &d->tensors[t];
        if (tensor->type->type != TYPE_F16 || strcmp(tensor->name, "token_embd.weight") == 0)
            continue;
        char name[GGUF_MAX_NAME];
        const int stem_length = (int)(strlen(tensor->name) - strlen(".weight"));
        snprintf(name, sizeof name, "%.*s.input_scale", stem_length, tensor->name);
        add_tensor(d, name, "F32", tensor->shape[2], 0, 1);
        snprintf(name, sizeof name, "%.*s.scale", stem_length, tensor->name);
        float *scales = add_tensor(d, name, "F32", tensor->shape[2], 0, 1);

        uint16_t *halves = infer_arena_alloc(&d->memory, tensor->n_bytes, 1);
        assert_non_null(halves);
        tensor->data = memcpy(halves, tensor->data, tensor->n_bytes);
        for (size_t matrix = 0; matrix < (size_t)tensor->shape[2]; matrix++) {
            scales[matrix] = 1 / (float)(2 << (t + matrix) % 7);
            for (int64_t i = 0; i < tensor->shape[0] * tensor->shape[1]; i++, halves++)
                *halves = f16_from_float(f16_to_float(*halves) / scales[matrix]);
        }
    }
    assert_true(d->n_tensors > n_before);
}

/* Rotates the columns by `shift`. Returns the map's data. */
static float *add_map(draft *d, const char *name, int64_t n_cols, int64_t shift) {
    float *map = add_tensor(d, name, "F32", n_cols, 2, 1);
    for (int64_t c = 0; c < n_cols; c++) {
        map[c] = (float)((c + shift) % n_cols);
        map[n_cols + c] = (c % 2 ? -1.0f : 1.0f) / (float)(1 << c % 3);
    }
    return map;
}

/* `override` may be NULL. */
static infer_status build(const char *path, const char *override, int32_t context_length,
                          const infer_allocator *allocator, infer_error *error) {
    const gguf_options options = {.overrides = &override, .n_overrides = override != NULL};
    gguf_file *file;
    model_graph model;
    assert_ok(infer_gguf_open(&file, path, &options, error), *error);
    infer_status status = infer_models_build(&model, file, context_length, OUTPUT_USUAL, allocator, error);
    assert_int_equal(model.graph != NULL, status == INFER_OK);
    infer_graph_free(model.graph);
    infer_gguf_close(file);
    return status;
}

static void assert_refused(draft *d, infer_status status, const char *message) {
    infer_error error;
    assert_int_equal(build(finish(d).text, NULL, 0, NULL, &error), status);
    assert_contains(error.message, message);
}

static void last_logits(float *out, const char *path) {
    infer_error error;
    infer_model *model;
    infer_engine *engine;
    infer_token tokens[N_TOKENS];
    for (int32_t i = 0; i < N_TOKENS; i++)
        tokens[i] = i * 37 % 256;
    const infer_model_options options = {sizeof options, .n_threads = 1};
    const infer_request request = {sizeof request, tokens, N_TOKENS, .flags = INFER_REQUEST_LOGITS,
                                   .max_tokens = 1};
    assert_ok(infer_model_load(&model, path, &options, &error), error);
    assert_ok(infer_engine_create(&engine, model, NULL, &error), error);
    assert_ok(infer_engine_submit(NULL, engine, &request, &error), error);
    assert_ok(infer_engine_step(engine, &error), error);
    const infer_event *event = infer_engine_next_event(engine);
    assert_true(event && event->kind == INFER_EVENT_TOKEN);
    if (event)
        memcpy(out, event->logits, N_VOCAB * sizeof *out);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void assert_same_logits(draft *d, const char *model) {
    float expected[N_VOCAB], found[N_VOCAB];
    last_logits(expected, tiny_model(model).text);
    last_logits(found, finish(d).text);
    assert_memory_equal(expected, found, sizeof expected);
}

/* ---- Other ways to write the same model ---- */

static void fused_attention_tensors_run(void **state) {
    (void)state;
    draft d;
    begin(&d, "qwen2", NULL);
    fuse(&d, "qk", "blk.0.attn_q.weight", "blk.0.attn_k.weight");
    fuse(&d, "blk.0.attn_qkv.weight", "qk", "blk.0.attn_v.weight");
    fuse(&d, "qk", "blk.1.attn_q.bias", "blk.1.attn_k.bias");
    fuse(&d, "blk.1.attn_qkv.bias", "qk", "blk.1.attn_v.bias");
    assert_same_logits(&d, "qwen2");
}

static void fused_experts_run(void **state) {
    (void)state;
    draft d;
    begin(&d, "qwen3moe", NULL);
    fuse(&d, "blk.0.ffn_gate_up_exps.weight", "blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight");
    assert_same_logits(&d, "qwen3moe");
}

static void fused_delta_net_tensors_run(void **state) {
    (void)state;
    draft d;
    begin(&d, "qwen35", NULL);
    fuse(&d, "blk.0.attn_qkv_gate.weight", "blk.0.attn_qkv.weight", "blk.0.attn_gate.weight");
    fuse(&d, "blk.1.ssm_beta_alpha.weight", "blk.1.ssm_beta.weight", "blk.1.ssm_alpha.weight");
    fuse(&d, "qk", "blk.3.attn_q.weight", "blk.3.attn_k.weight");
    fuse(&d, "blk.3.attn_qkv.weight", "qk", "blk.3.attn_v.weight");
    assert_same_logits(&d, "qwen35");
}

static void scales_multiply_their_matrices(void **state) {
    (void)state;
    static const char *const models[] = {"llama-tied-biases", "qwen3moe", "phi3", "gpt2", "qwen35"};
    for (size_t i = 0; i < COUNT(models); i++) {
        draft d;
        begin(&d, models[i], NULL);
        add_scales(&d);
        add_tensor(&d, "blk.0.attn_k.k_scale", "F32", 1, 0, 1);
        add_tensor(&d, "blk.0.attn_v.v_scale", "F32", 1, 0, 1);
        assert_same_logits(&d, models[i]);
    }
}

static void the_parts_of_a_fused_tensor_share_its_scales(void **state) {
    (void)state;
    draft d;
    begin(&d, "qwen3moe", NULL);
    fuse(&d, "qk", "blk.0.attn_q.weight", "blk.0.attn_k.weight");
    fuse(&d, "blk.0.attn_qkv.weight", "qk", "blk.0.attn_v.weight");
    fuse(&d, "blk.1.ffn_gate_up_exps.weight", "blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight");
    add_scales(&d);
    assert_same_logits(&d, "qwen3moe");
}

static void draft_layers_are_skipped(void **state) {
    (void)state;
    draft d;
    begin(&d, "qwen35", NULL);
    infer_gguf_set_u32(d.writer, "qwen35.block_count", 5);
    infer_gguf_set_u32(d.writer, "qwen35.nextn_predict_layers", 1);
    infer_gguf_set_array(d.writer, "qwen35.attention.head_count_kv", GGUF_I32, (int32_t[]){0, 0, 0, 2, 2}, 5);
    add_tensor(&d, "blk.4.nextn.eh_proj.weight", "IQ4_NL", 128, 64, 1);
    assert_same_logits(&d, "qwen35");
}

static void older_spellings_of_keys_run(void **state) {
    (void)state;
    draft d;
    begin(&d, "llama-linear", "llama.rope.");
    infer_gguf_set_f32(d.writer, "llama.rope.scale_linear", 4);
    infer_gguf_set_scalar(d.writer, "llama.block_count", GGUF_U64, &(uint64_t){2});
    assert_same_logits(&d, "llama-linear");
}

static void ollamas_names_of_keys_run(void **state) {
    (void)state;
    static const struct {
        const char *model, *usual, *ollamas;
    } cases[] = {
        {"gemma3", "gemma3.rope.freq_base", "gemma3.rope.global.freq_base"},
        {"gemma3", "gemma3.rope.freq_base_swa", "gemma3.rope.local.freq_base"},
        {"mistral3", "mistral3.attention.temperature_scale", "mistral3.rope.scaling_beta"},
        {"mistral3", "mistral3.rope.scaling.yarn_log_multiplier", "mistral3.rope.scaling.mscale_all_dim"},
        {"mistral3", "mistral3.rope.scaling.yarn_beta_fast", "mistral3.rope.scaling.beta_fast"},
        {"mistral3", "mistral3.rope.scaling.yarn_beta_slow", "mistral3.rope.scaling.beta_slow"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        /* By whether the usual name is there, and whether Ollama's is. The former prevails. */
        float logits[2][2][N_VOCAB];
        for (int has_usual = 0; has_usual < 2; has_usual++)
            for (int has_ollamas = 0; has_ollamas < 2; has_ollamas++) {
                draft d;
                begin(&d, cases[i].model, cases[i].usual);
                if (has_usual)
                    infer_gguf_set_f32(d.writer, cases[i].usual, 2);
                if (has_ollamas)
                    infer_gguf_set_f32(d.writer, cases[i].ollamas, has_usual ? 50 : 2);
                last_logits(logits[has_usual][has_ollamas], finish(&d).text);
            }
        assert_memory_not_equal(logits[1][0], logits[0][0], sizeof **logits);
        assert_memory_equal(logits[1][0], logits[0][1], sizeof **logits);
        assert_memory_equal(logits[1][0], logits[1][1], sizeof **logits);
    }
}

static void window_layers_turn_at_their_own_base(void **state) {
    (void)state;
    static const struct {
        const char *model, *key;
        float base;
    } cases[] = {{"gemma2", "gemma2.rope.freq_base", 10000}, {"gpt-oss", "gpt-oss.rope.freq_base", 1000}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        char window_key[64];
        snprintf(window_key, sizeof window_key, "%s_swa", cases[i].key);
        /* The first layer alone has a window. */
        draft d;
        begin(&d, cases[i].model, NULL);
        infer_gguf_set_array(d.writer, cases[i].key, GGUF_F32, (float[]){7, cases[i].base}, 2);
        infer_gguf_set_f32(d.writer, window_key, cases[i].base);
        assert_same_logits(&d, cases[i].model);
    }
}

/* The two graphs round their caches differently. */
static void latent_attention_runs_from_one_matrix_too(void **state) {
    (void)state;
    enum {
        N_HEADS = 4,
        RANK = 32,
        TURNED = 16,
        UNTURNED = 32,
        VALUE = 24
    };
    draft d;
    begin(&d, "deepseek2-lite", "deepseek2.attention.key_length");
    infer_gguf_set_u32(d.writer, "deepseek2.attention.head_count_kv", N_HEADS);
    infer_gguf_set_u32(d.writer, "deepseek2.attention.key_length", TURNED + UNTURNED);
    infer_gguf_set_u32(d.writer, "deepseek2.attention.value_length", VALUE);
    static const char *const names[][3] = {
        {"blk.0.attn_k_b.weight", "blk.0.attn_v_b.weight", "blk.0.attn_kv_b.weight"},
        {"blk.1.attn_k_b.weight", "blk.1.attn_v_b.weight", "blk.1.attn_kv_b.weight"}};
    for (size_t layer = 0; layer < COUNT(names); layer++) {
        const uint16_t *keys = take_tensor(&d, names[layer][0]).data,
                       *values = take_tensor(&d, names[layer][1]).data;
        uint16_t *both = add_tensor(&d, names[layer][2], "F16", RANK, N_HEADS * (UNTURNED + VALUE), 1);
        for (int head = 0; head < N_HEADS; head++)
            for (int row = 0; row < UNTURNED + VALUE; row++)
                for (int col = 0; col < RANK; col++)
                    *both++ = row < UNTURNED ? keys[(head * RANK + col) * UNTURNED + row]
                                             : values[(head * VALUE + row - UNTURNED) * RANK + col];
    }
    float expected[N_VOCAB] = {0}, found[N_VOCAB] = {0};
    last_logits(expected, tiny_model("deepseek2-lite").text);
    last_logits(found, finish(&d).text);
    for (int i = 0; i < N_VOCAB; i++)
        assert_float_equal(found[i], expected[i], 0.02f);
}

static void what_files_leave_unsaid_has_the_models_own_value(void **state) {
    (void)state;
    static const struct {
        const char *model, *key;
    } cases[] = {
        {"deepseek2-v3", "deepseek2.expert_gating_func"},
        {"gpt-oss-mxfp4", "gpt-oss.rope.scaling.yarn_truncate"},
        {"smollm3", "smollm3.attention.rope_pattern"},
        {"bitnet", "bitnet.hidden_activation"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        draft d;
        begin(&d, cases[i].model, cases[i].key);
        assert_non_null(infer_gguf_find(d.original, cases[i].key));
        assert_same_logits(&d, cases[i].model);
    }
}

static void microsofts_names_for_bitnet_imply_squared_relu(void **state) {
    (void)state;
    static const char *const names[] = {"bitnet-b1.58", "bitnet-25"};
    for (size_t n = 0; n < COUNT(names); n++) {
        draft d;
        begin(&d, "bitnet-packed", "bitnet.");
        infer_gguf_set_string(d.writer, "general.architecture", str_from(names[n]));
        for (size_t i = 0; i < d.original->n_entries; i++) {
            gguf_entry entry = d.original->entries[i];
            if (!str_starts_with(entry.key, str_from("bitnet.")) ||
                str_is(entry.key, "bitnet.hidden_activation"))
                continue;
            char key[128];
            snprintf(key, sizeof key, "%s%.*s", names[n], (int)entry.key.length - 6, entry.key.data + 6);
            entry.key = str_from(key);
            infer_gguf_set_entry(d.writer, &entry);
        }
        assert_same_logits(&d, "bitnet-packed");
    }
}

static void borrowing_layers_may_keep_tensors_for_keys_and_values(void **state) {
    (void)state;
    draft d;
    begin(&d, "gemma4-shared", NULL);
    add_tensor(&d, "blk.3.attn_k.weight", "F16", 64, 64, 1);
    add_tensor(&d, "blk.3.attn_v.weight", "F16", 64, 64, 1);
    add_tensor(&d, "blk.3.attn_k_norm.weight", "F32", 32, 0, 1);
    assert_same_logits(&d, "gemma4-shared");
}

static void an_output_bias_is_added(void **state) {
    (void)state;
    float plain[N_VOCAB] = {0}, biased[N_VOCAB] = {0};
    draft d;
    begin(&d, "qwen2", NULL);
    float *bias = add_tensor(&d, "output.bias", "F32", N_VOCAB, 0, 1);
    for (int i = 0; i < N_VOCAB; i++)
        bias[i] = (float)(i % 5);
    last_logits(plain, tiny_model("qwen2").text);
    last_logits(biased, finish(&d).text);
    for (int i = 0; i < N_VOCAB; i++)
        assert_float_equal(biased[i] - plain[i], (float)(i % 5), 1e-5f);
}

/* ---- Faults ---- */

static void bad_keys_are_named(void **state) {
    (void)state;
    static const struct {
        const char *model, *override, *message;
    } cases[] = {
        {"qwen3", "general.architecture=str:mamba",
         "architecture 'mamba'; the supported ones are bert, bitnet,"},
        {"qwen3", "general.type=str:adapter", "LoRA adapter"},
        {"qwen3", "general.type=str:imatrix", "importance matrix"},
        {"qwen3", "general.architecture=str:clip", "mmproj"},
        {"qwen3", "prism.hadamard.version=int:1", "stored rotated"},
        {"qwen3", "qwen3.block_count=int:0", "qwen3.block_count: expected 1 to 2147483647, found 0"},
        {"qwen3", "qwen3.block_count=int:5000", "block_count is 5000, but must be 1 to 1024"},
        {"qwen3", "qwen3.block_count=int:3", "blk.2.attn_norm.weight: this tensor is missing"},
        {"qwen3", "qwen3.block_count=int:1", "blk.1.attn_norm.weight: a qwen3 model"},
        {"qwen3", "qwen3.block_count=str:two", "qwen3.block_count: expected a number"},
        {"qwen3", "qwen3.embedding_length=float:64.5", "expected a whole number"},
        {"qwen3", "qwen3.feed_forward_length=int:128", "ffn_gate.weight: expected [64, 128], found [64, 96]"},
        {"qwen3", "qwen3.feed_forward_length=int:0", "feed_forward_length is 0"},
        {"qwen3", "qwen3.attention.head_count=int:0", "attention.head_count is 0"},
        {"qwen3", "qwen3.attention.head_count=int:16777216", "over 16777216 rows"},
        {"qwen3", "qwen3.attention.head_count_kv=int:0", "attention.head_count_kv is 0"},
        {"qwen3", "qwen3.attention.head_count_kv=int:3",
         "(4) is not a multiple of attention.head_count_kv (3)"},
        {"qwen3", "qwen3.attention.key_length=int:2147483647", "key_length is 2147483647"},
        {"gemma3", "gemma3.attention.causal=bool:false", "only if every layer sees the whole text"},
        {"qwen3", "qwen3.attention.layer_norm_rms_epsilon=float:-1", "not negative"},
        {"qwen3", "qwen3.rope.dimension_count=int:34", "at most the head size, 32"},
        {"qwen3", "qwen3.rope.freq_base=float:0", "freq_base: expected a finite number above 0"},
        {"qwen3", "qwen3.rope.scaling.factor=float:1e-37", "overflow"},
        {"qwen3", "qwen3.rope.scaling.type=str:ntk", "'ntk' is not supported; the choices are none, linear"},
        {"phi3", "phi3.rope.scaling.type=str:longrope", "longrope needs rope_factors_long"},
        {"qwen3moe", "qwen3moe.expert_used_count=int:7", "expert_used_count is 7, but must be 1 to 6"},
        {"qwen3moe", "qwen3moe.expert_count=int:0", "expert_count is 0"},
        {"qwen35", "qwen35.ssm.group_count=int:4", "(6) is not a multiple of ssm.group_count (4)"},
        {"qwen35", "qwen35.nextn_predict_layers=int:4", "nextn_predict_layers is 0"},
        {"gemma4-shared", "gemma4.attention.shared_kv_layers=int:4",
         "layer 2 reads the cache of an earlier layer"},
        {"gemma4-shared", "infer.dropped_attention=bool:true", "is true for every layer"},
        {"deepseek2-v3", "deepseek2.expert_gating_func=int:3", "only 1 (softmax) and 2 (sigmoid)"},
        {"deepseek2-v3", "deepseek2.expert_group_count=int:5", "3 of 12 experts from 2 of 5 groups"},
        {"deepseek2-v3", "deepseek2.attention.key_length_mla=int:16", "less rope.dimension_count is 0"},
        {"bert", "bert.pooling_type=int:5", "pooling_type is 5"},
        {"bert", "bert.pooling_type=int:4", "it has no classifier"},
        {"bert-reranker", "bert.classifier.pooling_type=int:1", "can read only the first token"},
        {"qwen3-reranker", "qwen3.classifier.pooling_type=int:1", "can read only the last token"},
        {"bert-reranker", "bert.classifier.activation=str:relu", "'relu' is not supported"},
        {"bert-reranker", "bert.classifier.output_labels=int:1", "expected a list of strings"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_error error;
        if (build(tiny_model(cases[i].model).text, cases[i].override, 0, NULL, &error) == INFER_OK)
            fail_msg("%s was accepted", cases[i].override);
        assert_contains(error.message, cases[i].message);
    }
}

static void absent_and_misshapen_keys_are_named(void **state) {
    (void)state;
    draft d;
    begin(&d, "qwen3", "qwen3.embedding_length");
    assert_refused(&d, INFER_ERROR_FORMAT, "qwen3.embedding_length: this key is missing");
    begin(&d, "qwen3", "general.architecture");
    assert_refused(&d, INFER_ERROR_FORMAT, "general.architecture: this key is missing");
    begin(&d, "qwen3", NULL);
    infer_gguf_set_f32(d.writer, "qwen3.rope.freq_base", NAN);
    assert_refused(&d, INFER_ERROR_FORMAT, "qwen3.rope.freq_base: expected a finite number");
    begin(&d, "qwen3", NULL);
    infer_gguf_set_array(d.writer, "qwen3.feed_forward_length", GGUF_I32, (int32_t[]){96}, 1);
    assert_refused(&d, INFER_ERROR_FORMAT, "expected a value for each layer, found 1");
    begin(&d, "qwen3", NULL);
    infer_gguf_set_array(d.writer, "qwen3.feed_forward_length", GGUF_I32, (int32_t[]){96, 32}, 2);
    assert_refused(&d, INFER_ERROR_FORMAT, "blk.1.ffn_gate.weight: expected [64, 32], found [64, 96]");
}

static void bad_tensors_are_named(void **state) {
    (void)state;
    static const struct {
        const char *model, *name;
        enum {
            ADDED,
            REPLACED
        } change;
        int32_t n_cols, n_rows;
        infer_status status;
        const char *type, *message;
    } cases[] = {
        {"qwen3", "blk.1.ffn_up.weight", REPLACED, 64, 96, INFER_ERROR_UNSUPPORTED, "Q8_1",
         "blk.1.ffn_up.weight: unsupported tensor type Q8_1; the supported ones are F32, F16, BF16"},
        {"qwen3", "output_norm.weight", REPLACED, 64, 0, INFER_ERROR_UNSUPPORTED, "Q8_0",
         "a vector must be of a float type"},
        {"qwen3", "token_embd.weight", REPLACED, 64, 287, INFER_ERROR_FORMAT, "F16",
         "token_embd.weight: expected [64, 288], found [64, 287]"},
        {"qwen3", "blk.0.ffn_up.scale", ADDED, 96, 0, INFER_ERROR_FORMAT, "F32",
         "blk.0.ffn_up.scale: expected [1], found [96]"},
        {"qwen3moe", "blk.0.ffn_up_exps.scale", ADDED, 1, 0, INFER_ERROR_FORMAT, "F32",
         "expected [6], found [1]"},
        {"qwen3", "blk.0.attn_norm.scale", ADDED, 1, 0, INFER_ERROR_UNSUPPORTED, "F32", "no such tensor"},
        {"qwen3", "blk.0.ffn_up.k_scale", ADDED, 1, 0, INFER_ERROR_UNSUPPORTED, "F32", "no such tensor"},
        {"qwen2", "token_embd.scale", ADDED, 1, 0, INFER_ERROR_UNSUPPORTED, "F32", "no such tensor"},
        {"qwen2", "output.scale", ADDED, 1, 0, INFER_ERROR_UNSUPPORTED, "F32", "output.scale: a qwen2"},
        {"qwen3", "blk.0.ffn_up.column_map", ADDED, 96, 2, INFER_ERROR_FORMAT, "F32",
         "blk.0.ffn_up.column_map: expected [64, 2], found [96, 2]"},
        {"qwen3", "blk.0.ffn_up.column_map", ADDED, 64, 2, INFER_ERROR_FORMAT, "F16",
         "expected the type F32, found F16"},
        {"qwen2", "token_embd.column_map", ADDED, 64, 2, INFER_ERROR_UNSUPPORTED, "F32", "no such tensor"},
        {"qwen3", "blk.0.attn_norm.bias", ADDED, 64, 0, INFER_ERROR_UNSUPPORTED, "F32", "no such tensor"},
        {"qwen3", "blk.0.attn_qkv.weight", ADDED, 64, 256, INFER_ERROR_UNSUPPORTED, "F16", "no such tensor"},
        {"qwen35", "blk.0.ssm_dt", ADDED, 6, 0, INFER_ERROR_UNSUPPORTED, "F32", "Ollama's own layout"},
        {"llama-rope-freqs", "rope_freqs.weight", REPLACED, 16, 0, INFER_ERROR_FORMAT, "F32",
         "is not above 0"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        draft d;
        begin(&d, cases[i].model, NULL);
        if (cases[i].change == REPLACED)
            take_tensor(&d, cases[i].name);
        add_tensor(&d, cases[i].name, cases[i].type, cases[i].n_cols, cases[i].n_rows, 1);
        assert_refused(&d, cases[i].status, cases[i].message);
    }
}

static void bad_column_maps_are_named(void **state) {
    (void)state;
    static const struct {
        int index;
        float value;
        const char *message;
    } cases[] = {
        {5, 64, "blk.0.ffn_up.column_map: the source of column 5 is not a whole number from 0 to 63"},
        {0, -1, "the source of column 0"},
        {63, 63.5f, "the source of column 63"},
        {5, NAN, "the source of column 5"},
        {5, INFINITY, "the source of column 5"},
        {5, 9, "two columns have the source 9"},
        {64, 0, "the factor of column 0"},
        {65, 1e-40f, "the factor of column 1"},
        {66, NAN, "the factor of column 2"},
        {127, -INFINITY, "the factor of column 63"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        draft d;
        begin(&d, "qwen3", NULL);
        add_map(&d, "blk.0.ffn_up.column_map", 64, 0)[cases[i].index] = cases[i].value;
        assert_refused(&d, INFER_ERROR_FORMAT, cases[i].message);
    }
}

static void equal_column_maps_become_one_weight(void **state) {
    (void)state;
    draft d;
    begin(&d, "qwen2", NULL);
    add_map(&d, "blk.0.attn_q.column_map", 64, 1);
    add_map(&d, "blk.0.attn_k.column_map", 64, 1)[127] = 3;
    add_map(&d, "blk.0.attn_v.column_map", 64, 1);
    infer_error error;
    gguf_file *file;
    model_graph model;
    assert_ok(infer_gguf_open(&file, finish(&d).text, NULL, &error), error);
    assert_ok(infer_models_build(&model, file, 0, OUTPUT_USUAL, NULL, &error), error);

    op *node = model.graph->ops;
    while (node->kind != OP_LINEAR)
        node++;
    const product_step *qkv = node->linear.products;
    assert_int_equal(node->linear.n_products, 3);
    int n_equal = 0;
    for (int i = 0; i < 3; i++) {
        assert_non_null(qkv[i].map);
        n_equal += qkv[i].map == qkv[(i + 1) % 3].map;
    }
    assert_int_equal(n_equal, 1);
    infer_graph_free(model.graph);
    infer_gguf_close(file);
}

static void count_warnings_of_a_pooler(void *count, infer_log_level level, const char *message) {
    *(int *)count += level == INFER_LOG_WARNING && strstr(message, "pooler");
}

static void a_reranker_without_its_pooler_draws_a_warning(void **state) {
    (void)state;
    for (int is_lost = 0; is_lost <= 1; is_lost++) {
        draft d;
        begin(&d, "bert-reranker", "bert.pooling_type");
        if (is_lost) {
            take_tensor(&d, "cls.weight");
            take_tensor(&d, "cls.bias");
        }
        int n_warnings = 0;
        const infer_model_options options = {sizeof options, .log = count_warnings_of_a_pooler,
                                             .user = &n_warnings};
        infer_error error;
        infer_model *model;
        assert_ok(infer_model_load(&model, finish(&d).text, &options, &error), error);
        assert_int_equal(infer_model_get_info(model)->output, INFER_OUTPUT_SCORES);
        assert_int_equal(n_warnings, is_lost);
        infer_model_free(model);
    }
}

static void missing_tensors_are_named(void **state) {
    (void)state;
    draft d;
    begin(&d, "gpt2", NULL);
    take_tensor(&d, "blk.1.attn_qkv.bias");
    assert_refused(&d, INFER_ERROR_FORMAT, "blk.1.attn_qkv.bias: this tensor is missing");
    begin(&d, "gpt2", NULL);
    d.n_tensors = 0;
    assert_refused(&d, INFER_ERROR_FORMAT, "a vocabulary without weights");
}

static void only_learned_positions_limit_the_context(void **state) {
    (void)state;
    infer_error error;
    assert_ok(build(tiny_model("qwen3").text, NULL, 100000, NULL, &error), error);
    assert_ok(build(tiny_model("gpt2").text, NULL, 1024, NULL, &error), error);
    assert_int_equal(build(tiny_model("gpt2").text, NULL, 1025, NULL, &error), INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "1025");
    assert_contains(error.message, "1024");
}

/* Whatever an architecture's key holds, the result is a graph or a message. */
static void extreme_keys_are_survived(void **state) {
    (void)state;
    static const char *const models[] = {
        "mixtral-stacked", "qwen3moe",           "qwen3-tuned-yarn", "gemma3",       "gpt2",
        "gptneox",         "phi3-longrope-long", "qwen35",           "qwen35moe",    "gemma2",
        "gemma4-shared",   "gemma4-experts",     "gpt-oss",          "deepseek2-v3", "mistral3",
        "smollm3",         "bert-reranker"};
    static const char *const values[] = {"int:0",          "int:1",      "int:-1",      "int:16777216",
                                         "int:2147483647", "float:3e38", "float:1e-37", "str:"};
    for (size_t m = 0; m < COUNT(models); m++) {
        infer_error error;
        gguf_file *file;
        assert_ok(infer_gguf_open(&file, tiny_model(models[m]).text, NULL, &error), error);
        for (size_t i = 0; i < file->n_entries * COUNT(values); i++) {
            char override[256];
            snprintf(override, sizeof override, "%.*s=%s", STR_ARGS(file->entries[i / COUNT(values)].key),
                     values[i % COUNT(values)]);
            infer_status status = build(tiny_model(models[m]).text, override, 0, NULL, &error);
            if (status != INFER_OK && status != INFER_ERROR_FORMAT && status != INFER_ERROR_UNSUPPORTED)
                fail_msg("%s: %s", override, error.message);
        }
        infer_gguf_close(file);
    }
}

static infer_status build_with(const infer_allocator *allocator, void *path) {
    infer_error error;
    return build(path, NULL, 0, allocator, &error);
}

static void allocations_may_fail(void **state) {
    (void)state;
    static const char *const models[] = {"qwen35moe", "gemma4-shared", "deepseek2-v3"};
    for (size_t i = 0; i < COUNT(models); i++)
        sweep_allocation_failures(build_with, tiny_model(models[i]).text);
    draft d;
    begin(&d, "qwen3moe", NULL);
    add_map(&d, "blk.0.ffn_up_exps.column_map", 64, 1);
    sweep_allocation_failures(build_with, finish(&d).text);
}

static void roles_follow_the_declarations(void **state) {
    (void)state;
    static const struct {
        const char *architecture, *tensor;
        tensor_role role;
    } cases[] = {
        {"llama", "token_embd.weight", ROLE_TOKEN_EMBEDDING},
        {"llama", "blk.12.attn_v.weight", ROLE_ATTENTION_VALUE},
        {"llama", "blk.12.attn_v.bias", ROLE_FLOAT},
        {"llama", "blk.12.attn_v.scale", ROLE_FLOAT},
        {"llama", "blk.12.attn_v.column_map", ROLE_FLOAT},
        {"llama", "output.input_scale", ROLE_FLOAT},
        {"llama", "blk.0.attn_qkv.weight", ROLE_ATTENTION_VALUE},
        {"llama", "blk.0.ffn_gate_inp.weight", ROLE_FLOAT},
        {"llama", "blk.0.ffn_down_exps.weight", ROLE_FFN_DOWN},
        {"llama", "blk.0.output.weight", ROLE_UNDECLARED},
        {"llama", "blk.", ROLE_UNDECLARED},
        {"gpt2", "position_embd.weight", ROLE_FLOAT},
        {"qwen35", "blk.1.ssm_a", ROLE_FLOAT},
        {"qwen35", "blk.1.ssm_conv1d.weight", ROLE_FLOAT},
    };
    infer_error error;
    tensor_role role;
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_ok(infer_models_tensor_role(&role, str_from(cases[i].architecture), cases[i].tensor, &error),
                  error);
        assert_int_equal(role, cases[i].role);
    }
    assert_int_equal(infer_models_tensor_role(&role, str_from("mamba"), "x", &error),
                     INFER_ERROR_UNSUPPORTED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fused_attention_tensors_run),
        cmocka_unit_test(fused_experts_run),
        cmocka_unit_test(fused_delta_net_tensors_run),
        cmocka_unit_test(scales_multiply_their_matrices),
        cmocka_unit_test(the_parts_of_a_fused_tensor_share_its_scales),
        cmocka_unit_test(draft_layers_are_skipped),
        cmocka_unit_test(older_spellings_of_keys_run),
        cmocka_unit_test(ollamas_names_of_keys_run),
        cmocka_unit_test(window_layers_turn_at_their_own_base),
        cmocka_unit_test(latent_attention_runs_from_one_matrix_too),
        cmocka_unit_test(what_files_leave_unsaid_has_the_models_own_value),
        cmocka_unit_test(microsofts_names_for_bitnet_imply_squared_relu),
        cmocka_unit_test(borrowing_layers_may_keep_tensors_for_keys_and_values),
        cmocka_unit_test(an_output_bias_is_added),
        cmocka_unit_test(bad_keys_are_named),
        cmocka_unit_test(absent_and_misshapen_keys_are_named),
        cmocka_unit_test(bad_tensors_are_named),
        cmocka_unit_test(bad_column_maps_are_named),
        cmocka_unit_test(equal_column_maps_become_one_weight),
        cmocka_unit_test(a_reranker_without_its_pooler_draws_a_warning),
        cmocka_unit_test(missing_tensors_are_named),
        cmocka_unit_test(only_learned_positions_limit_the_context),
        cmocka_unit_test(extreme_keys_are_survived),
        cmocka_unit_test(allocations_may_fail),
        cmocka_unit_test(roles_follow_the_declarations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
