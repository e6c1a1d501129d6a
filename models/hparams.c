/* Reads hyperparameters by their declarations, and refuses those that no graph can be built from. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "models/architecture.h"

enum {
    MAX_CONV_TAPS = 64
};

const key_decl infer_models_common_keys[] = {
    {"block_count", KEY_SIZE, FIELD(n_layers), REQUIRED, "num_hidden_layers|n_layer"},
    {"context_length", KEY_SIZE, FIELD(context_length), REQUIRED, "max_position_embeddings|n_positions"},
    {"embedding_length", KEY_SIZE, FIELD(width), REQUIRED, "hidden_size|n_embd"},
    {"feed_forward_length", KEY_COUNT, FIELD(ffn_width), 0, "intermediate_size|n_inner|4*n_embd"},
    {"attention.head_count", KEY_COUNT, FIELD(n_heads), REQUIRED, "num_attention_heads|n_head"},
    {"attention.head_count_kv", KEY_COUNT, FIELD(n_kv_heads), 0, "num_key_value_heads"},
    {"attention.key_length", KEY_SIZE, FIELD(key_size), 0, "head_dim"},
    {"attention.value_length", KEY_SIZE, FIELD(value_size), 0, "head_dim"},
    {"attention.causal", KEY_FLAG, FIELD(is_causal), true},
    {DROPPED_ATTENTION_KEY, KEY_FLAG, FIELD(is_dropped[SUBLAYER_ATTENTION])},
    {DROPPED_MLP_KEY, KEY_FLAG, FIELD(is_dropped[SUBLAYER_MLP])},
    {0},
};

const key_decl infer_models_rope_keys[] = {
    {"rope.dimension_count", KEY_SIZE, FIELD(rope.width)},
    {"rope.freq_base", KEY_POSITIVE, FIELD(rope.base), 10000, "rope_theta|rotary_emb_base"},
    {"rope.scale_linear", KEY_REAL, FIELD(rope.factor)},
    {"rope.scaling.type", KEY_ROPE_SCALING, FIELD(rope.scaling)},
    {"rope.scaling.factor", KEY_REAL, FIELD(rope.factor)},
    {"rope.scaling.attn_factor", KEY_POSITIVE, FIELD(rope.magnitude), 1},
    {"rope.scaling.original_context_length", KEY_COUNT, FIELD(rope.original_context_length), 0,
     "original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", KEY_POSITIVE, FIELD(rope.yarn_beta_fast), 32, "beta_fast"},
    {"rope.scaling.yarn_beta_slow", KEY_POSITIVE, FIELD(rope.yarn_beta_slow), 1, "beta_slow"},
    {"rope.scaling.yarn_truncate", KEY_FLAG, FIELD(rope.yarn_truncates), true, "truncate"},
    {0},
};

const key_decl infer_models_rms_norm_keys[] = {
    {"attention.layer_norm_rms_epsilon", KEY_REAL, FIELD(epsilon), REQUIRED, "rms_norm_eps"},
    {0},
};

const key_decl infer_models_layer_norm_keys[] = {
    {"attention.layer_norm_epsilon", KEY_REAL, FIELD(epsilon), REQUIRED, "layer_norm_eps|layer_norm_epsilon"},
    {0},
};

const key_decl infer_models_expert_keys[] = {
    {"expert_count", KEY_COUNT, FIELD(n_experts), 0, "num_local_experts|num_experts"},
    {"expert_used_count", KEY_COUNT, FIELD(n_experts_used), 0, "num_experts_per_tok"},
    {"expert_feed_forward_length", KEY_COUNT, FIELD(expert_width), 0, "moe_intermediate_size"},
    {"expert_weights_norm", KEY_FLAG, FIELD(renormalizes_experts), true, "norm_topk_prob"},
    {0},
};

typedef struct named_value {
    const char *name;
    int32_t value;
} named_value;

static const named_value activations[] = {
    {"gelu", ACTIVATION_GELU_ERF},
    {"gelu_new", ACTIVATION_GELU},
    {"gelu_fast", ACTIVATION_GELU},
    {"gelu_pytorch_tanh", ACTIVATION_GELU},
    {"silu", ACTIVATION_SILU},
    {"swish", ACTIVATION_SILU},
    {0},
};

static const named_value rope_scalings[] = {
    {"none", ROPE_SCALING_NONE},
    {"linear", ROPE_SCALING_LINEAR},
    {"yarn", ROPE_SCALING_YARN},
    {"longrope", ROPE_SCALING_LONGROPE},
    {0},
};

/* ---- Dimensions ---- */

int64_t infer_models_dimension(const hparams *hp, dimension which) {
    int64_t recurs = hp->cache == CACHE_RECURRENT, attends = !recurs;
    int64_t q = attends * hp->n_heads * hp->key_size;
    int64_t k = attends * hp->n_kv_heads * hp->key_size;
    int64_t v = attends * hp->n_kv_heads * hp->value_size;
    int64_t delta_k = recurs * hp->n_delta_key_heads * hp->delta_key_size;
    int64_t delta_v = recurs * hp->delta_value_width;
    switch (which) {
    case DIM_VOCAB: return hp->n_vocab;
    case DIM_CONTEXT: return hp->context_length;
    case DIM_MODEL: return hp->width;
    case DIM_ROPE_PAIRS: return hp->rope.width / 2;
    case DIM_HEAD: return attends * hp->key_size;
    case DIM_Q: return q;
    case DIM_GATED_Q: return 2 * q;
    case DIM_K: return k;
    case DIM_V: return v;
    case DIM_QKV: return q + k + v;
    case DIM_ATTENDED: return attends * hp->n_heads * hp->value_size;
    case DIM_DELTA_HEADS: return recurs * hp->n_delta_value_heads;
    case DIM_DELTA_HEAD: return recurs ? delta_v / hp->n_delta_value_heads : 0;
    case DIM_DELTA_V: return delta_v;
    case DIM_DELTA_QKV: return 2 * delta_k + delta_v;
    case DIM_TAPS: return recurs * hp->conv_taps;
    case DIM_FFN: return hp->ffn_width;
    case DIM_GATE_UP: return 2 * (int64_t)hp->ffn_width;
    case DIM_EXPERTS: return hp->n_experts;
    case DIM_EXPERT_FFN: return hp->expert_width;
    default: return 1;
    }
}

cache_spec infer_models_cache(const hparams *hp) {
    if (hp->is_dropped[SUBLAYER_ATTENTION])
        return (cache_spec){CACHE_NONE};
    if (hp->cache != CACHE_RECURRENT)
        return (cache_spec){hp->cache, hp->n_kv_heads, hp->key_size, hp->value_size,
                            .window = hp->cache == CACHE_WINDOW ? hp->window : 0};
    return (cache_spec){CACHE_RECURRENT,
                        hp->n_delta_value_heads,
                        hp->delta_key_size,
                        (int32_t)infer_models_dimension(hp, DIM_DELTA_HEAD),
                        .conv_channels = (int32_t)infer_models_dimension(hp, DIM_DELTA_QKV),
                        .conv_taps = hp->conv_taps};
}

/* ---- Keys ---- */

static infer_status read_word(double *out, const gguf_entry *entry, const named_value *words,
                              infer_error *error) {
    if (entry->type != GGUF_STRING || entry->is_array)
        return FAIL(error, INFER_ERROR_FORMAT, "expected a string");
    name_list known = {0};
    for (; words->name; words++) {
        if (str_is(entry->strings[0], words->name)) {
            *out = words->value;
            return INFER_OK;
        }
        infer_models_list_name(&known, str_from(words->name));
    }
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "'%.*s' is not supported; the choices are %s",
                STR_ARGS(entry->strings[0]), known.text);
}

static infer_status read_number(double *out, const gguf_entry *entry, key_kind kind, size_t item,
                                infer_error *error) {
    if (!infer_gguf_item_float(out, entry, item))
        return FAIL(error, INFER_ERROR_FORMAT, "expected a number, found a string");
    if (kind == KEY_POSITIVE || kind == KEY_REAL) {
        if (*out >= (kind == KEY_POSITIVE ? FLT_MIN : 0) && *out <= FLT_MAX)
            return INFER_OK;
        return FAIL(error, INFER_ERROR_FORMAT, "expected a finite number %s",
                    kind == KEY_POSITIVE ? "above 0" : "that is not negative");
    }
    int min = kind == KEY_SIZE, max = kind == KEY_FLAG ? 1 : INT32_MAX;
    if (*out != floor(*out))
        return FAIL(error, INFER_ERROR_FORMAT, "expected a whole number");
    if (*out < min || *out > max)
        return FAIL(error, INFER_ERROR_FORMAT, "expected %d to %d, found %.0f", min, max, *out);
    return INFER_OK;
}

/* `entry` is NULL if the key is absent. An array may go on past the layers that are run. */
static infer_status read_key(hparams *hp, const key_decl *key, const gguf_entry *entry, int32_t layer,
                             infer_error *error) {
    double number = key->fallback;
    if (key->kind == KEY_SECTIONS || (!entry && number == 0))
        return INFER_OK;
    if (!entry) {
        if (number == REQUIRED)
            return FAIL(error, INFER_ERROR_FORMAT, "this key is missing");
    } else if (key->kind == KEY_ACTIVATION || key->kind == KEY_ROPE_SCALING) {
        TRY(read_word(&number, entry, key->kind == KEY_ACTIVATION ? activations : rope_scalings, error));
    } else if (entry->is_array && entry->n_items <= (size_t)layer) {
        return FAIL(error, INFER_ERROR_FORMAT, "expected a value for each layer, found %zu", entry->n_items);
    } else {
        TRY(read_number(&number, entry, key->kind, entry->is_array ? (size_t)layer : 0, error));
    }

    void *field = (char *)hp + key->field;
    if (key->kind == KEY_PERIOD && !(entry && entry->is_array))
        *(bool *)field = number == 0 || (layer + 1) % (int32_t)number != 0;
    else if (key->kind == KEY_PERIOD || key->kind == KEY_FLAG)
        *(bool *)field = number != 0;
    else if (key->kind == KEY_POSITIVE || key->kind == KEY_REAL)
        *(float *)field = (float)number;
    else
        *(int32_t *)field = (int32_t)number;
    return INFER_OK;
}

typedef struct key_reader {
    const architecture *arch;
    const gguf_entry *entries;
    size_t n_entries;
} key_reader;

static infer_status read_key_of_layers(hparams *layers, int32_t n_layers, const key_reader *reader,
                                       const key_decl *key, infer_error *error) {
    char name[128];
    if (str_starts_with(str_from(key->name), str_from(OWN_KEY_PREFIX)))
        snprintf(name, sizeof name, "%s", key->name);
    else
        snprintf(name, sizeof name, "%s.%s", reader->arch->name, key->name);
    const gguf_entry *entry = NULL;
    for (size_t i = 0; i < reader->n_entries && !entry; i++)
        if (str_is(reader->entries[i].key, name))
            entry = &reader->entries[i];

    for (int32_t layer = 0; layer < n_layers; layer++) {
        infer_status status = read_key(&layers[layer], key, entry, layer, error);
        if (status != INFER_OK) {
            infer_error_prefix(error, "%s", name);
            return status;
        }
    }
    return INFER_OK;
}

/* ---- Consistency ---- */

static void fill_defaults(hparams *hp) {
    int32_t head_size = hp->n_heads ? hp->width / hp->n_heads : 0;
    hp->cache = CACHE_FULL;
    if (hp->n_kv_heads < 0)
        hp->n_kv_heads = hp->n_heads;
    if (!hp->key_size)
        hp->key_size = head_size;
    if (!hp->value_size)
        hp->value_size = head_size;
    if (!hp->rope.width && hp->rope.base > 0)
        hp->rope.width = hp->key_size;
    if (!hp->rope.original_context_length)
        hp->rope.original_context_length = hp->context_length;
}

static infer_status check_range(const char *what, int64_t number, int32_t max, infer_error *error) {
    if (number < 1 || number > max)
        return FAIL(error, INFER_ERROR_FORMAT, "%s is %lld, but must be 1 to %d", what, (long long)number,
                    max);
    return INFER_OK;
}

static infer_status check_multiple(const char *what, int32_t number, const char *of, int32_t divisor,
                                   infer_error *error) {
    TRY(check_range(what, number, MAX_DIMENSION, error));
    TRY(check_range(of, divisor, MAX_DIMENSION, error));
    if (number % divisor != 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s (%d) is not a multiple of %s (%d)", what, number, of,
                    divisor);
    return INFER_OK;
}

static infer_status check_attention(const hparams *hp, infer_error *error) {
    if (!hp->is_causal)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "attention.causal is false, as in an embedding model; only causal models are supported");
    TRY(check_multiple("attention.head_count", hp->n_heads, "attention.head_count_kv", hp->n_kv_heads,
                       error));
    TRY(check_range("attention.key_length", hp->key_size, MAX_HEAD_SIZE, error));
    TRY(check_range("attention.value_length", hp->value_size, MAX_HEAD_SIZE, error));
    if (hp->rope.width % 2 != 0 || hp->rope.width > hp->key_size)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "rope.dimension_count is %d, but must be even and at most the head size, %d",
                    hp->rope.width, hp->key_size);
    return INFER_OK;
}

static infer_status check_recurrence(const hparams *hp, infer_error *error) {
    TRY(check_multiple("ssm.time_step_rank", hp->n_delta_value_heads, "ssm.group_count",
                       hp->n_delta_key_heads, error));
    TRY(check_multiple("ssm.inner_size", hp->delta_value_width, "ssm.time_step_rank", hp->n_delta_value_heads,
                       error));
    TRY(check_range("ssm.state_size", hp->delta_key_size, MAX_HEAD_SIZE, error));
    TRY(check_range("ssm.inner_size per head", infer_models_dimension(hp, DIM_DELTA_HEAD), MAX_HEAD_SIZE,
                    error));
    return check_range("ssm.conv_kernel", hp->conv_taps, MAX_CONV_TAPS, error);
}

static infer_status check_ffn(const hparams *hp, infer_error *error) {
    if (!hp->n_experts && !hp->expert_width)
        return check_range("feed_forward_length", hp->ffn_width, MAX_DIMENSION / 2, error);
    TRY(check_range("expert_count", hp->n_experts, MAX_EXPERTS, error));
    TRY(check_range("expert_used_count", hp->n_experts_used, hp->n_experts, error));
    return check_range("expert_feed_forward_length", hp->expert_width, MAX_DIMENSION / 2, error);
}

static infer_status check_layer(const hparams *hp, const hparams *model, infer_error *error) {
    if (hp->width != model->width)
        return FAIL(error, INFER_ERROR_FORMAT, "embedding_length differs between layers");
    TRY(check_range("embedding_length", hp->width, MAX_DIMENSION, error));
    TRY(hp->cache == CACHE_RECURRENT ? check_recurrence(hp, error) : check_attention(hp, error));
    TRY(check_ffn(hp, error));
    for (dimension which = DIM_HEAD; which < N_DIMENSIONS; which++)
        if (infer_models_dimension(hp, which) > MAX_DIMENSION)
            return FAIL(error, INFER_ERROR_FORMAT,
                        "attention.head_count or another size gives tensors of over %d rows", MAX_DIMENSION);
    return INFER_OK;
}

static infer_status count_layers(int32_t *out, const key_reader *reader, infer_error *error) {
    hparams hp = {0};
    for (const key_decl *const *list = reader->arch->keys; *list; list++)
        for (const key_decl *key = *list; key->name; key++)
            if (key->field == FIELD(n_layers) || key->field == FIELD(n_draft_layers))
                TRY(read_key_of_layers(&hp, 1, reader, key, error));
    TRY(check_range("block_count", hp.n_layers, MAX_LAYERS, error));
    *out = hp.n_layers - hp.n_draft_layers;
    return check_range("block_count less nextn_predict_layers", *out, MAX_LAYERS, error);
}

infer_status infer_models_read_hparams(model_hparams *out, const architecture *arch,
                                       const gguf_entry *entries, size_t n_entries, int32_t n_vocab,
                                       arena *memory, infer_error *error) {
    const key_reader reader = {arch, entries, n_entries};
    int32_t n_layers;
    TRY(count_layers(&n_layers, &reader, error));
    TRY(check_range("the vocabulary's size", n_vocab, MAX_DIMENSION, error));
    hparams *layers = infer_arena_alloc(memory, (size_t)n_layers, sizeof *layers);
    if (!layers)
        return FAIL_MEMORY(error, "the hyperparameters");

    for (int32_t i = 0; i < n_layers; i++)
        layers[i] = (hparams){.n_vocab = n_vocab, .n_kv_heads = -1};
    for (const key_decl *const *list = arch->keys; *list; list++)
        for (const key_decl *key = *list; key->name; key++)
            TRY(read_key_of_layers(layers, n_layers, &reader, key, error));
    for (int32_t i = 0; i < n_layers; i++) {
        layers[i].n_layers = n_layers;
        fill_defaults(&layers[i]);
    }

    *out = (model_hparams){layers[0], layers};
    bool has_attention = false;
    for (int32_t i = 0; i < n_layers; i++) {
        if (arch->shape_layer)
            arch->shape_layer(&layers[i]);
        TRY(check_layer(&layers[i], &out->model, error));
        has_attention |= !layers[i].is_dropped[SUBLAYER_ATTENTION];
    }
    if (!has_attention)
        return FAIL(error, INFER_ERROR_FORMAT, "%s is true for every layer", DROPPED_ATTENTION_KEY);
    return INFER_OK;
}
