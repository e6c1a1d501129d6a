/* Reads hyperparameters by their declarations, and refuses those that no graph can be built from. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "models/architecture.h"

typedef struct named_value {
    const char *name;
    int32_t value;
} named_value;

static const named_value activations[] = {
    {"gelu", ACTIVATION_GELU_ERF},
    {"gelu_new", ACTIVATION_GELU},
    {"gelu_fast", ACTIVATION_GELU},
    {"gelu_pytorch_tanh", ACTIVATION_GELU},
    {"relu2", ACTIVATION_RELU_SQUARED},
    {"silu", ACTIVATION_SILU},
    {"swish", ACTIVATION_SILU},
    {"tanh", ACTIVATION_TANH},
    {0},
};

static const named_value rope_scalings[] = {
    {"none", ROPE_SCALING_NONE},
    {"linear", ROPE_SCALING_LINEAR},
    {"yarn", ROPE_SCALING_YARN},
    {"longrope", ROPE_SCALING_LONGROPE},
    {0},
};

/* ---- Keys ---- */

key_name infer_models_key_name(const char *architecture_name, const char *name) {
    key_name out;
    if (str_starts_with(str_from(name), str_from(OWN_KEY_PREFIX)) ||
        str_starts_with(str_from(name), str_from("tokenizer.")))
        snprintf(out.text, sizeof out.text, "%s", name);
    else
        snprintf(out.text, sizeof out.text, "%s.%s", architecture_name, name);
    return out;
}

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
        number = number == CLEARED ? 0 : number;
    } else if (key->kind == KEY_LABELS) {
        if (entry->type != GGUF_STRING || entry->n_items < 1 || entry->n_items > MAX_DIMENSION)
            return FAIL(error, INFER_ERROR_FORMAT, "expected a list of strings");
        number = (double)entry->n_items;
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

static const gguf_entry *find_entry(key_name *full_name, const key_reader *reader, const char *name) {
    *full_name = infer_models_key_name(reader->arch->name, name);
    return infer_gguf_scan(reader->entries, reader->n_entries, str_from(full_name->text));
}

static infer_status read_key_of_layers(hparams *layers, int32_t n_layers, const key_reader *reader,
                                       const key_decl *key, infer_error *error) {
    key_name name;
    const gguf_entry *entry = find_entry(&name, reader, key->name);
    if (!entry && key->alias)
        entry = find_entry(&name, reader, key->alias);
    for (int32_t layer = 0; layer < n_layers; layer++) {
        infer_status status = read_key(&layers[layer], key, entry, layer, error);
        if (status != INFER_OK) {
            infer_error_prefix(error, "%s", name.text);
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

static infer_status check_latent(const hparams *hp, infer_error *error) {
    const latent_hparams *latent = &hp->latent;
    TRY(check_range("attention.kv_lora_rank", latent->rank, MAX_HEAD_SIZE, error));
    TRY(check_range("attention.value_length_mla", latent->value_size, MAX_HEAD_SIZE, error));
    return check_range("attention.key_length_mla less rope.dimension_count",
                       infer_models_dimension(hp, DIM_UNTURNED_HEAD), MAX_HEAD_SIZE, error);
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
    if (hp->gating > GATING_SIGMOID)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "expert_gating_func is %d; only 1 (softmax) and 2 (sigmoid) are supported", hp->gating);
    TRY(check_range("expert_used_count", hp->n_experts_used, hp->n_experts, error));
    return check_range("expert_feed_forward_length", hp->expert_width, MAX_DIMENSION / 2, error);
}

static infer_status check_layer(const hparams *hp, const hparams *first, infer_error *error) {
    if (hp->width != first->width || hp->layer_input_width != first->layer_input_width)
        return FAIL(error, INFER_ERROR_FORMAT, "embedding_length differs between layers");
    if (hp->is_causal != first->is_causal || (!hp->is_causal && hp->cache != CACHE_FULL))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "attention.causal may be false only if every layer sees the whole text");
    if (hp->pooling > POOLING_RANK)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "pooling_type is %d, but must be 0 to %d", hp->pooling,
                    POOLING_RANK);
    TRY(check_range("embedding_length", hp->width, MAX_DIMENSION, error));
    TRY(hp->cache == CACHE_RECURRENT ? check_recurrence(hp, error) : check_attention(hp, error));
    if (hp->latent.rank)
        TRY(check_latent(hp, error));
    TRY(check_ffn(hp, error));
    for (dimension which = DIM_LAYER_INPUT; which < N_DIMENSIONS; which++)
        if (infer_models_dimension(hp, which) > MAX_DIMENSION)
            return FAIL(error, INFER_ERROR_FORMAT,
                        "attention.head_count or another size gives tensors of over %d rows", MAX_DIMENSION);
    return INFER_OK;
}

static infer_status find_lender(hparams *layers, int32_t borrower, infer_error *error) {
    hparams *hp = &layers[borrower];
    hp->lender = borrower - 1;
    while (hp->lender >= 0 && (is_borrower(&layers[hp->lender]) || layers[hp->lender].cache != hp->cache))
        hp->lender--;
    if (hp->lender < 0 || layers[hp->lender].is_dropped[SUBLAYER_ATTENTION])
        return FAIL(
            error, INFER_ERROR_FORMAT,
            "by attention.shared_kv_layers, layer %d reads the cache of an earlier layer of its kind, "
            "but there is none",
            borrower);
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
        layers[i] = (hparams){.biases = arch->biases, .layer = i, .n_vocab = n_vocab, .n_kv_heads = -1};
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
        TRY(check_layer(&layers[i], &layers[0], error));
        if (layers[i].is_dropped[SUBLAYER_ATTENTION])
            continue;
        has_attention = true;
        if (is_borrower(&layers[i]))
            TRY(find_lender(layers, i, error));
    }
    if (!has_attention)
        return FAIL(error, INFER_ERROR_FORMAT, "%s is true for every layer", DROPPED_ATTENTION_KEY);
    return INFER_OK;
}
