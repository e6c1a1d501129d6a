#include "common/import/rope.h"

#include <float.h>
#include <math.h>

#include "common/json_file.h"
#include "models/rope.h"

typedef struct rope_import {
    imported_rope *out;
    gguf_writer *writer;
    const import_config *config;
    rope_hparams rope;
    double context_ratio; /* of the trained context to the original one */
} rope_import;

static bool is_positive(const json_t *value) {
    return json_number_value(value) >= FLT_MIN && json_number_value(value) <= FLT_MAX;
}

/* An absent key leaves `*out` as it is, unless that is REQUIRED. */
static infer_status get_positive(double *out, const rope_import *self, const char *key, infer_error *error) {
    const json_t *value = infer_import_config_get(self->config, key);
    if (value ? !is_positive(value) : *out == REQUIRED)
        return FAIL(error, INFER_ERROR_FORMAT, "the RoPE setting %s must be a number above 0", key);
    if (value)
        *out = json_number_value(value);
    return INFER_OK;
}

/* 0 if the key is absent. */
static infer_status get_number(double *out, const rope_import *self, const char *key, infer_error *error) {
    const json_t *value = infer_import_config_get(self->config, key);
    *out = json_number_value(value);
    if (value && !json_is_number(value))
        return FAIL(error, INFER_ERROR_FORMAT, "the RoPE setting %s must be a number", key);
    return INFER_OK;
}

static void set_number(const rope_import *self, const char *key, double number) {
    infer_gguf_set_f32(self->writer, infer_import_key_name(self->config, key).text, (float)number);
}

static void set_type(const rope_import *self, const char *type) {
    infer_gguf_set_string(self->writer, infer_import_key_name(self->config, "rope.scaling.type").text,
                          str_from(type));
}

static infer_status import_linear(const rope_import *self, infer_error *error) {
    double factor = REQUIRED;
    TRY(get_positive(&factor, self, "factor", error));
    set_type(self, "linear");
    set_number(self, "rope.scaling.factor", factor);
    return INFER_OK;
}

static infer_status import_yarn(const rope_import *self, infer_error *error) {
    double factor = self->context_ratio;
    TRY(get_positive(&factor, self, "factor", error));
    double usual = 1 + YARN_LOG_MULTIPLIER * log(fmax(factor, 1)), magnitude = usual;
    double mscale, mscale_all;
    TRY(get_number(&mscale, self, "mscale", error));
    TRY(get_number(&mscale_all, self, "mscale_all_dim", error));
    if (mscale != 0 && mscale_all != 0)
        magnitude = (1 + mscale * (usual - 1)) / (1 + mscale_all * (usual - 1));
    TRY(get_positive(&magnitude, self, "attention_factor", error));

    set_type(self, "yarn");
    set_number(self, "rope.scaling.factor", factor);
    self->out->yarn_magnitude = magnitude;
    return INFER_OK;
}

/* The pairs after a share of the first stand still, but the frequencies are those of a whole head. */
static infer_status import_proportional(const rope_import *self, double share, infer_error *error) {
    const float standstill = 1e30f;
    double factor = 1;
    TRY(get_positive(&factor, self, "factor", error));
    rope_divisors *divisors = &self->out->divisors[0];
    divisors->name = "rope_freqs";
    for (int32_t pair = 0; pair < self->rope.width / 2; pair++)
        divisors->values[pair] = pair < (int32_t)(share * self->rope.width / 2) ? (float)factor : standstill;
    return INFER_OK;
}

/* Pairs that make fewer than `low` turns over the original context are slowed by the factor, those that make
 * more than `high` are kept, and the frequencies between are blended. */
static infer_status import_llama3(const rope_import *self, infer_error *error) {
    double factor = REQUIRED, low = REQUIRED, high = REQUIRED;
    TRY(get_positive(&factor, self, "factor", error));
    TRY(get_positive(&low, self, "low_freq_factor", error));
    TRY(get_positive(&high, self, "high_freq_factor", error));

    rope_divisors *divisors = &self->out->divisors[0];
    divisors->name = "rope_freqs";
    for (int32_t pair = 0; pair < self->rope.width / 2; pair++) {
        double turns =
            self->rope.original_context_length * infer_models_rope_frequency(&self->rope, pair) / TWO_PI;
        double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
        divisors->values[pair] = (float)(1 / (kept + (1 - kept) / factor));
    }
    return INFER_OK;
}

static infer_status copy_divisors(rope_divisors *out, const rope_import *self, const char *key,
                                  const char *tensor_name, infer_error *error) {
    const json_t *list = infer_import_config_get(self->config, key);
    size_t n_pairs = (size_t)self->rope.width / 2;
    out->name = tensor_name;
    for (size_t pair = 0; pair < n_pairs; pair++) {
        if (json_array_size(list) != n_pairs || !is_positive(json_array_get(list, pair)))
            return FAIL(error, INFER_ERROR_FORMAT, "%s must be a list of %zu numbers above 0", key, n_pairs);
        out->values[pair] = (float)json_number_value(json_array_get(list, pair));
    }
    return INFER_OK;
}

static infer_status import_longrope(const rope_import *self, infer_error *error) {
    double factor = self->context_ratio;
    TRY(get_positive(&factor, self, "factor", error));
    double magnitude = factor > 1 ? sqrt(1 + log(factor) / log(self->rope.original_context_length)) : 1;
    TRY(get_positive(&magnitude, self, "attention_factor", error));

    set_type(self, "longrope");
    set_number(self, "rope.scaling.attn_factor", magnitude);
    TRY(copy_divisors(&self->out->divisors[0], self, "long_factor", "rope_factors_long", error));
    return copy_divisors(&self->out->divisors[1], self, "short_factor", "rope_factors_short", error);
}

static infer_status import_scaling(const rope_import *self, infer_error *error) {
    const json_t *given = infer_import_config_get(self->config, "rope_type");
    str type = given ? json_text(given) : str_from("default");
    /* Early Phi-3 checkpoints call longrope "su" or "yarn". */
    bool has_factors = infer_import_config_get(self->config, "long_factor") != NULL;
    if (str_is(type, "longrope") || str_is(type, "su") || (str_is(type, "yarn") && has_factors))
        return import_longrope(self, error);
    if (str_is(type, "linear"))
        return import_linear(self, error);
    if (str_is(type, "yarn"))
        return import_yarn(self, error);
    if (str_is(type, "llama3"))
        return import_llama3(self, error);
    if (str_is(type, "default"))
        return INFER_OK;
    return FAIL(error, INFER_ERROR_UNSUPPORTED,
                "unsupported rope_type '%.*s'; the supported ones are default, linear, llama3, longrope, "
                "proportional, yarn",
                STR_ARGS(type));
}

infer_status infer_import_rope(imported_rope *out, gguf_writer *writer, const import_config *config,
                               const hparams *hp, infer_error *error) {
    out->divisors[0].name = out->divisors[1].name = NULL;
    out->yarn_magnitude = 0;
    if (hp->rope.width == 0)
        return INFER_OK;

    rope_import self = {out, writer, config, hp->rope,
                        (double)hp->context_length / hp->rope.original_context_length};
    double share = 1;
    TRY(get_positive(&share, &self, "partial_rotary_factor|rotary_pct", error));
    if (share > 1 || hp->rope.width > MAX_HEAD_SIZE)
        return FAIL(error, INFER_ERROR_FORMAT, "partial_rotary_factor or head_dim is too large");
    const bool is_proportional =
        str_is(json_text(infer_import_config_get(config, "rope_type")), "proportional");
    if (!is_proportional)
        self.rope.width = (int32_t)(hp->rope.width * share);
    infer_gguf_set_u32(writer, infer_import_key_name(config, "rope.dimension_count").text,
                       (uint32_t)self.rope.width);
    TRY(is_proportional ? import_proportional(&self, share, error) : import_scaling(&self, error));

    const char *needed = out->divisors[0].name;
    if (needed && !infer_models_find_tensor_decl(config->arch->tensors, str_from(needed)))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "this rope_type needs %s, which a %s file cannot hold",
                    needed, config->arch->name);
    return INFER_OK;
}

void infer_import_rope_magnitude(gguf_writer *writer, const imported_rope *rope, const import_config *config,
                                 const model_hparams *hp) {
    for (const hparams *layer = hp->layers; layer < hp->layers + hp->model.n_layers; layer++) {
        const double missing = rope->yarn_magnitude / infer_models_rope_magnitude(&layer->rope);
        if (layer->rope.scaling == ROPE_SCALING_YARN && fabs(missing - 1) > 4 * FLT_EPSILON)
            infer_gguf_set_f32(writer, infer_import_key_name(config, "rope.scaling.attn_factor").text,
                               (float)missing);
    }
}
