/* Writes a Llama or a Qwen3.5 of random weights in the shape of a real model. Encoding billions of weights
 * would take minutes, so each matrix is put together from runs of a small pool of encoded ones. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/convert/mix.h"
#include "common/flags.h"

enum {
    POOL_RUNS = 4096,
    RUN_WEIGHTS = MAX_BLOCK_SIZE,
    BATCH_RUNS = 1 << 18,
    MAX_POOLS = 32,
    COPY_BYTES = 1 << 20,
    N_BYTE_TOKENS = 256,
    NORMAL_TOKEN_TYPE = 1,
    BYTE_TOKEN_TYPE = 6,
    ATTENTION_INTERVAL = 4, /* these three are Qwen3.5's */
    DELTA_HEAD_SIZE = 128,
    DELTA_TAPS = 4
};

typedef struct model_shape {
    const char *name;
    uint32_t n_layers, width, n_heads, n_kv_heads, head_size, ffn_width, n_vocab, n_experts, n_used;
    uint32_t n_delta_key_heads, n_delta_heads; /* they make it a Qwen3.5 */
    bool is_tied;
} model_shape;

static const model_shape shapes[] = {
    {"llama-2-7b", 32, 4096, 32, 32, 128, 11008, 32000},
    {"llama-3-8b", 32, 4096, 32, 8, 128, 14336, 128256},
    {"llama-3-70b", 80, 8192, 64, 8, 128, 28672, 128256},
    {"mixtral-8x7b", 32, 4096, 32, 8, 128, 14336, 32000, 8, 2},
    {"moe-30b-a3b", 48, 2048, 32, 4, 128, 768, 151936, 128, 8}, /* the sizes of Qwen3's */
    {"qwen3.5-0.8b", 24, 1024, 8, 2, 256, 3584, 248320, 0, 0, 16, 16, true},
    {"qwen3.5-9b", 32, 4096, 16, 4, 256, 12288, 248320, 0, 0, 16, 32},
    {"tiny", 2, 256, 4, 2, 64, 512, 512},
    {"tiny-qwen3.5", 4, 256, 2, 1, 256, 512, 512, 0, 0, 1, 2, true},
    {NULL},
};

/* ---- The header ---- */

static void set_count(gguf_writer *w, const char *architecture, const char *suffix, uint32_t count) {
    char key[GGUF_MAX_NAME];
    snprintf(key, sizeof key, "%s.%s", architecture, suffix);
    infer_gguf_set_u32(w, key, count);
}

static void set_llama_keys(gguf_writer *w, const model_shape *s) {
    infer_gguf_set_f32(w, "llama.attention.layer_norm_rms_epsilon", 1e-5f);
    infer_gguf_set_u32(w, "llama.expert_count", s->n_experts);
    infer_gguf_set_u32(w, "llama.expert_used_count", s->n_used);
}

static void set_qwen35_keys(gguf_writer *w, const model_shape *s) {
    infer_gguf_set_f32(w, "qwen35.attention.layer_norm_rms_epsilon", 1e-6f);
    infer_gguf_set_f32(w, "qwen35.rope.freq_base", 1e7f);
    infer_gguf_set_u32(w, "qwen35.rope.dimension_count", s->head_size / 4);
    infer_gguf_set_array(w, "qwen35.rope.dimension_sections", GGUF_I32, (int32_t[]){11, 11, 10, 0}, 4);
    infer_gguf_set_u32(w, "qwen35.full_attention_interval", ATTENTION_INTERVAL);
    infer_gguf_set_u32(w, "qwen35.ssm.group_count", s->n_delta_key_heads);
    infer_gguf_set_u32(w, "qwen35.ssm.time_step_rank", s->n_delta_heads);
    infer_gguf_set_u32(w, "qwen35.ssm.state_size", DELTA_HEAD_SIZE);
    infer_gguf_set_u32(w, "qwen35.ssm.inner_size", s->n_delta_heads * DELTA_HEAD_SIZE);
    infer_gguf_set_u32(w, "qwen35.ssm.conv_kernel", DELTA_TAPS);
}

static void set_keys(gguf_writer *w, const model_shape *s) {
    const char *architecture = s->n_delta_heads ? "qwen35" : "llama";
    infer_gguf_set_string(w, "general.architecture", str_from(architecture));
    infer_gguf_set_string(w, "general.name", str_from(s->name));
    set_count(w, architecture, "context_length", 32768);
    set_count(w, architecture, "block_count", s->n_layers);
    set_count(w, architecture, "embedding_length", s->width);
    set_count(w, architecture, "feed_forward_length", s->ffn_width);
    set_count(w, architecture, "attention.head_count", s->n_heads);
    set_count(w, architecture, "attention.head_count_kv", s->n_kv_heads);
    set_count(w, architecture, "attention.key_length", s->head_size);
    set_count(w, architecture, "attention.value_length", s->head_size);
    (s->n_delta_heads ? set_qwen35_keys : set_llama_keys)(w, s);
}

/* Token b is byte b, and the others spell their number. */
static infer_status set_vocabulary(gguf_writer *w, uint32_t n_tokens, infer_error *error) {
    char(*spellings)[16] = malloc(n_tokens * sizeof *spellings);
    str *tokens = malloc(n_tokens * sizeof *tokens);
    int32_t *types = malloc(n_tokens * sizeof *types);
    const bool has_memory = spellings && tokens && types;
    for (uint32_t i = 0; i < n_tokens && has_memory; i++) {
        snprintf(spellings[i], sizeof spellings[i], i < N_BYTE_TOKENS ? "<0x%02X>" : "[%u]", i);
        tokens[i] = str_from(spellings[i]);
        types[i] = i < N_BYTE_TOKENS ? BYTE_TOKEN_TYPE : NORMAL_TOKEN_TYPE;
    }
    if (has_memory) {
        infer_gguf_set_string(w, "tokenizer.ggml.model", str_from("llama"));
        infer_gguf_set_array(w, "tokenizer.ggml.tokens", GGUF_STRING, tokens, n_tokens);
        infer_gguf_set_array(w, "tokenizer.ggml.token_type", GGUF_I32, types, n_tokens);
    }
    free(spellings);
    free(tokens);
    free(types);
    return has_memory ? INFER_OK : FAIL_MEMORY(error, "the vocabulary");
}

/* `layer` is -1 for a tensor of the whole model. Dimensions that are 0 are left out. */
static void declare_named(gguf_writer *w, int32_t layer, const char *name, const char *ending,
                          const int64_t shape[3]) {
    char full[GGUF_MAX_NAME];
    const int start = layer < 0 ? 0 : snprintf(full, sizeof full, "blk.%d.", layer);
    snprintf(full + start, sizeof full - (size_t)start, "%s%s", name, ending);
    infer_gguf_add_tensor(w, full, infer_type_info(TYPE_F32), 1 + (shape[1] > 0) + (shape[2] > 0), shape);
}

static void declare(gguf_writer *w, int32_t layer, const char *name, int64_t n_cols, int64_t n_rows,
                    int64_t n_matrices) {
    declare_named(w, layer, name, n_matrices ? "_exps.weight" : ".weight",
                  (int64_t[]){n_cols, n_rows, n_matrices});
}

static void declare_attention(gguf_writer *w, int32_t layer, const model_shape *s) {
    const bool is_gated = s->n_delta_heads > 0;
    declare(w, layer, "attn_q", s->width, (1 + is_gated) * s->n_heads * s->head_size, 0);
    declare(w, layer, "attn_k", s->width, s->n_kv_heads * s->head_size, 0);
    declare(w, layer, "attn_v", s->width, s->n_kv_heads * s->head_size, 0);
    declare(w, layer, "attn_output", s->n_heads * s->head_size, s->width, 0);
    if (is_gated) {
        declare(w, layer, "attn_q_norm", s->head_size, 0, 0);
        declare(w, layer, "attn_k_norm", s->head_size, 0, 0);
    }
}

static void declare_delta_net(gguf_writer *w, int32_t layer, const model_shape *s) {
    const uint32_t values_width = s->n_delta_heads * DELTA_HEAD_SIZE,
                   n_channels = 2 * s->n_delta_key_heads * DELTA_HEAD_SIZE + values_width;
    declare(w, layer, "attn_qkv", s->width, n_channels, 0);
    declare(w, layer, "attn_gate", s->width, values_width, 0);
    declare(w, layer, "ssm_alpha", s->width, s->n_delta_heads, 0);
    declare(w, layer, "ssm_beta", s->width, s->n_delta_heads, 0);
    declare(w, layer, "ssm_conv1d", DELTA_TAPS, n_channels, 0);
    declare_named(w, layer, "ssm_dt", ".bias", (int64_t[3]){s->n_delta_heads});
    declare_named(w, layer, "ssm_a", "", (int64_t[3]){s->n_delta_heads});
    declare(w, layer, "ssm_norm", DELTA_HEAD_SIZE, 0, 0);
    declare(w, layer, "ssm_out", values_width, s->width, 0);
}

static void declare_tensors(gguf_writer *w, const model_shape *s) {
    declare(w, -1, "token_embd", s->width, s->n_vocab, 0);
    for (int32_t layer = 0; layer < (int32_t)s->n_layers; layer++) {
        const bool is_recurrent = s->n_delta_heads && (layer + 1) % ATTENTION_INTERVAL != 0;
        declare(w, layer, "attn_norm", s->width, 0, 0);
        (is_recurrent ? declare_delta_net : declare_attention)(w, layer, s);
        declare(w, layer, s->n_delta_heads ? "post_attention_norm" : "ffn_norm", s->width, 0, 0);
        if (s->n_experts)
            declare(w, layer, "ffn_gate_inp", s->width, s->n_experts, 0);
        declare(w, layer, "ffn_gate", s->width, s->ffn_width, s->n_experts);
        declare(w, layer, "ffn_up", s->width, s->ffn_width, s->n_experts);
        declare(w, layer, "ffn_down", s->ffn_width, s->width, s->n_experts);
    }
    declare(w, -1, "output_norm", s->width, 0, 0);
    if (!s->is_tied)
        declare(w, -1, "output", s->width, s->n_vocab, 0);
}

/* The tensors get the types that `quantize` would give them. */
static infer_status declare_as_mixed(gguf_writer *out, model_source *source, const convert_options *options,
                                     infer_error *error) {
    conversion c = {.options = options,
                    .source = source,
                    .types = calloc(source->n_tensors, sizeof(const type_info *)),
                    .is_free = calloc(source->n_tensors, sizeof(bool))};
    const infer_status status =
        c.types && c.is_free ? infer_mix_choose(&c, error) : FAIL_MEMORY(error, "the types");
    if (status == INFER_OK) {
        infer_gguf_set_u32(out, "general.file_type", infer_mix_file_type(&c));
        for (size_t i = 0; i < source->n_tensors; i++) {
            const gguf_tensor *tensor = &source->tensors[i];
            infer_gguf_add_tensor(out, tensor->name, c.types[i], tensor->n_dims, tensor->shape);
        }
    }
    free(c.types);
    free(c.is_free);
    return status;
}

static infer_status plan_file(gguf_writer *out, const model_shape *shape, const convert_options *options,
                              infer_error *error) {
    TRY(set_vocabulary(out, shape->n_vocab, error));
    gguf_writer *floats;
    TRY(infer_gguf_writer_create(&floats, NULL, error));
    set_keys(floats, shape);
    declare_tensors(floats, shape);
    model_source source = {0};
    source.entries = infer_gguf_writer_entries(&source.n_entries, floats);
    source.tensors = infer_gguf_writer_tensors(&source.n_tensors, floats);
    set_keys(out, shape);
    infer_status status = infer_gguf_writer_status(floats, error);
    if (status == INFER_OK)
        status = declare_as_mixed(out, &source, options, error);
    infer_gguf_writer_free(floats);
    return status;
}

/* ---- The weights ---- */

static uint64_t hash(uint64_t n) {
    for (int round = 0; round < 3; round++)
        n = (n ^ n >> 31) * 0x9E3779B97F4A7C15u + 1;
    return n ^ n >> 32;
}

/* Nearly: it is the sum of four uniform numbers. */
static float normal_number(uint64_t seed) {
    const uint64_t bits = hash(seed);
    const uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return ((float)sum / 0xFFFF - 2) * sqrtf(3);
}

typedef struct pool {
    const type_info *type;
    float mean, deviation;
    uint8_t *runs;
} pool;

/* Products keep the size of their input, as after the usual initialization. The last norm makes the logits as
 * far apart as a trained model's, for KL divergence says little about a flat distribution. */
static pool pool_for(const gguf_tensor *tensor, const model_shape *shape) {
    if (tensor->n_dims == 1 && strstr(tensor->name, "ssm_a"))
        return (pool){tensor->type, -0.1f, 0.02f}; /* rates of decay: a state lasts some ten tokens */
    if (tensor->n_dims == 1)
        return (pool){tensor->type, strcmp(tensor->name, "output_norm.weight") == 0 ? 3 : 1, 0.1f};
    const bool is_table = strcmp(tensor->name, "token_embd.weight") == 0 && !shape->is_tied;
    return (pool){tensor->type, 0, is_table ? 1 : 1 / sqrtf((float)tensor->shape[0])};
}

/* NULL if memory ran out. */
static const uint8_t *find_runs(pool *pools, pool wanted) {
    pool *p = pools;
    for (; p->runs && p < pools + MAX_POOLS - 1; p++)
        if (p->type == wanted.type && p->mean == wanted.mean && p->deviation == wanted.deviation)
            return p->runs;
    const size_t run_bytes = type_row_bytes(wanted.type, RUN_WEIGHTS);
    free(p->runs);
    *p = wanted;
    p->runs = malloc(POOL_RUNS * run_bytes);
    if (!p->runs)
        return NULL;
#pragma omp parallel for
    for (size_t run = 0; run < POOL_RUNS; run++) {
        float weights[RUN_WEIGHTS];
        for (size_t i = 0; i < RUN_WEIGHTS; i++) /* runs come in opposite pairs, so the pool has no bias */
            weights[i] =
                p->mean + (run % 2 ? -1.0f : 1.0f) * p->deviation * normal_number(run / 2 * RUN_WEIGHTS + i);
        infer_encode_row(p->runs + run * run_bytes, p->type, weights, RUN_WEIGHTS);
    }
    return p->runs;
}

/* Where rows have a header, the first run's stands for all. */
static void join_runs(uint8_t *row, const type_info *type, const uint8_t *runs, size_t n_runs,
                      uint64_t seed) {
    const size_t run_bytes = type_row_bytes(type, RUN_WEIGHTS);
    for (size_t i = 0; i < n_runs; i++) {
        const size_t skipped = i > 0 ? type_header_bytes(type) : 0;
        memcpy(row, runs + hash(seed + i) % POOL_RUNS * run_bytes + skipped, run_bytes - skipped);
        row += run_bytes - skipped;
    }
}

/* `runs` is NULL if memory ran out. */
static infer_status write_tensor(gguf_writer *w, const gguf_tensor *tensor, uint64_t seed,
                                 const uint8_t *runs, uint8_t *batch, infer_error *error) {
    if (!runs)
        return FAIL_MEMORY(error, tensor->name);
    if (tensor->shape[0] < RUN_WEIGHTS) /* such tensors are floats, and smaller than a pool */
        return infer_gguf_write_data(w, runs, tensor->n_bytes, error);
    const size_t n_cols = (size_t)tensor->shape[0], row_runs = n_cols / RUN_WEIGHTS;
    const size_t row_bytes = type_row_bytes(tensor->type, n_cols), n_rows = tensor->n_bytes / row_bytes;
    for (size_t first = 0, n_taken; first < n_rows; first += n_taken) {
        n_taken = n_rows - first < BATCH_RUNS / row_runs ? n_rows - first : BATCH_RUNS / row_runs;
#pragma omp parallel for
        for (size_t i = 0; i < n_taken; i++)
            join_runs(batch + i * row_bytes, tensor->type, runs, row_runs, seed + (first + i) * row_runs);
        TRY(infer_gguf_write_data(w, batch, n_taken * row_bytes, error));
    }
    return INFER_OK;
}

/* ---- The file ---- */

typedef struct growing_file {
    const char *path;
    int descriptor;
    size_t n_bytes;
} growing_file;

/* Through a mapping, since the system lets only one thread at a time `write` to a file. */
static infer_status append(void *user, const void *bytes, size_t n_bytes, infer_error *error) {
    growing_file *file = user;
    struct statvfs disk;
    if (fstatvfs(file->descriptor, &disk) == 0 && disk.f_bavail * disk.f_frsize < n_bytes + COPY_BYTES)
        return FAIL(error, INFER_ERROR_IO, "%s: %s", file->path, strerror(ENOSPC));
    const size_t start = file->n_bytes;
    file->n_bytes += n_bytes;
    uint8_t *all = ftruncate(file->descriptor, (off_t)file->n_bytes) == 0
                       ? mmap(NULL, file->n_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file->descriptor, 0)
                       : MAP_FAILED;
    if (all == MAP_FAILED)
        return FAIL(error, INFER_ERROR_IO, "%s: %s", file->path, strerror(errno));
#pragma omp parallel for schedule(dynamic) if (n_bytes > COPY_BYTES)
    for (size_t done = 0; done < n_bytes; done += COPY_BYTES)
        memcpy(all + start + done, (const uint8_t *)bytes + done,
               n_bytes - done < COPY_BYTES ? n_bytes - done : COPY_BYTES);
    munmap(all, file->n_bytes);
    return INFER_OK;
}

static infer_status write_file(gguf_writer *w, const model_shape *shape, const char *path,
                               infer_error *error) {
    growing_file file = {path, open(path, O_RDWR | O_CREAT | O_EXCL, 0666)};
    if (file.descriptor < 0)
        return FAIL(error, INFER_ERROR_IO, "%s: %s", path, strerror(errno));
    pool pools[MAX_POOLS] = {0};
    uint8_t *batch = malloc(BATCH_RUNS * type_row_bytes(infer_type_info(TYPE_F32), RUN_WEIGHTS));
    size_t n_tensors;
    const gguf_tensor *tensors = infer_gguf_writer_tensors(&n_tensors, w);
    infer_status status = batch ? infer_gguf_write_header(w, append, &file, error) : FAIL_MEMORY(error, path);
    for (size_t i = 0; i < n_tensors && status == INFER_OK; i++)
        status = write_tensor(w, &tensors[i], (uint64_t)i << 40,
                              find_runs(pools, pool_for(&tensors[i], shape)), batch, error);
    if (status == INFER_OK)
        status = infer_gguf_write_end(w, error);
    for (size_t i = 0; i < MAX_POOLS; i++)
        free(pools[i].runs);
    free(batch);
    close(file.descriptor);
    if (status != INFER_OK)
        unlink(path);
    return status;
}

static int make_model(const flag_command *command, int32_t n_layers, convert_options *options) {
    if (command->positionals.n_items != 3)
        return infer_usage_error(command, "give a file, a shape and a type");
    const char *const *words = command->positionals.items;
    const model_shape *known = shapes;
    while (known->name && strcmp(known->name, words[1]) != 0)
        known++;
    if (!known->name)
        return infer_usage_error(command, "unknown shape \"%s\"", words[1]);
    model_shape shape = *known;
    shape.n_layers = n_layers ? (uint32_t)n_layers : shape.n_layers;
    options->type = words[2];

    infer_error error;
    gguf_writer *writer;
    const bool is_made = infer_gguf_writer_create(&writer, NULL, &error) == INFER_OK &&
                         plan_file(writer, &shape, options, &error) == INFER_OK &&
                         write_file(writer, &shape, words[0], &error) == INFER_OK;
    infer_gguf_writer_free(writer);
    if (!is_made)
        fprintf(stderr, "%s: %s\n", command->name, error.message);
    return !is_made;
}

int main(int argc, char **argv) {
    struct settings {
        int32_t n_layers;
        convert_options options;
    } settings = {0};
    static const flag flags[] = {
        {"--layers", "N", "instead of the shape's own number", FLAG_INT, offsetof(struct settings, n_layers),
         1, 512},
        {"--pure", NULL, "give all matrices the type itself, not its mix", FLAG_SWITCH,
         offsetof(struct settings, options.pure)},
        {NULL},
    };
    flag_command command = {"make_model",
                            "NEW.gguf SHAPE TYPE [flags]",
                            "Writes a model of random weights, which shows speed but never quality.\n"
                            "SHAPE is llama-2-7b, llama-3-8b, llama-3-70b, mixtral-8x7b, moe-30b-a3b,\n"
                            "qwen3.5-0.8b, qwen3.5-9b, tiny or tiny-qwen3.5.\n"
                            "TYPE is one of quantize's, such as Q4_0 or Q4_K_M.",
                            .groups = &(flag_group){"Flags", flags, &settings},
                            .n_groups = 1,
                            .max_positionals = 3};
    int status = infer_flags_parse(&command, argc, argv);
    if (status == FLAGS_PARSED)
        status = make_model(&command, settings.n_layers, &settings.options);
    infer_flags_release(&command);
    return status;
}
