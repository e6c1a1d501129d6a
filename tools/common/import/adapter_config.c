#include "common/import/adapter_config.h"

#include <math.h>

#include "base/memory.h"
#include "common/import/module_patterns.h"
#include "common/json_file.h"
#include "models/config.h"

#define CONFIG_NAME "adapter_config.json"
#define MAX_ALPHA   1e9

enum {
    DEFAULT_ALPHA = 8
};

struct adapter_config {
    double alpha;
    bool is_rank_stabilized;
    const char *replacing_key;
    module_patterns *patterns;
    double *alphas; /* by pattern */
};

/* ---- What cannot be run ---- */

static const struct {
    const char *key, *meaning;
} unsupported[] = {
    {"use_dora", "DoRA"},
    {"alora_invocation_tokens", "an activated LoRA (aLoRA)"},
    {"trainable_token_indices", "replacing rows of the embedding"},
    {"target_parameters", "adapting parameters such as routed experts"},
    {"layer_replication", "repeating layers"},
    {"ensure_weight_tying", "sharing a pair between tied matrices"},
    {"lora_bias", "a bias after B"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "block-diagonal LoRA"},
    {"arrow_config", "Arrow's routing"},
    {"kasa_config", "KaSA"},
};

/* As Python sees it. */
static bool is_set(const json_t *value) {
    return json_is_true(value) || json_array_size(value) > 0 || json_object_size(value) > 0 ||
           json_string_length(value) > 0 || json_number_value(value) != 0;
}

/* PiSSA, OLoRA, LoftQ and others change the base's weights as PEFT loads them. */
static bool leaves_base_alone(const json_t *initialization) {
    static const char *const harmless[] = {"gaussian", "eva", "orthogonal", "mica", "nora"};
    for (size_t i = 0; i < COUNT(harmless); i++)
        if (is_config_word(initialization, harmless[i]))
            return true;
    return !json_is_string(initialization);
}

static infer_status check_is_plain_lora(const json_t *values, infer_error *error) {
    const json_t *type = json_object_get(values, "peft_type"),
                 *initialization = json_object_get(values, "init_lora_weights");
    if (!is_config_word(type, "LORA"))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "peft_type is \"%.*s\", and only LORA is supported",
                    STR_ARGS(json_text(type)));
    for (size_t i = 0; i < COUNT(unsupported); i++)
        if (is_set(json_object_get(values, unsupported[i].key)))
            return FAIL(
                error, INFER_ERROR_UNSUPPORTED,
                "%s: %s is not supported; merge the adapter into its model with PEFT, and convert that",
                unsupported[i].key, unsupported[i].meaning);
    if (!leaves_base_alone(initialization))
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "init_lora_weights is \"%.*s\", which may change the model's own weights; save the adapter "
            "as a plain LoRA, with path_initial_model_for_weight_conversion",
            STR_ARGS(json_text(initialization)));
    return INFER_OK;
}

static const char *find_replacing_key(const json_t *values) {
    const json_t *bias = json_object_get(values, "bias");
    if (is_set(json_object_get(values, "modules_to_save")))
        return "modules_to_save";
    return is_set(bias) && !is_config_word(bias, "none") ? "bias" : NULL;
}

const char *infer_adapter_config_replacing_key(const adapter_config *config) {
    return config->replacing_key;
}

/* ---- Scaling. A rank is that of the tensors, so `r` and `rank_pattern` need no reading. ---- */

static infer_status read_alpha(double *out, const json_t *value, const char *name, infer_error *error) {
    *out = json_number_value(value);
    if (!json_is_number(value) || fabs(*out) > MAX_ALPHA)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected a number of at most %g", name, MAX_ALPHA);
    return INFER_OK;
}

static infer_status within_patterns(infer_status status, infer_error *error) {
    if (status != INFER_OK)
        infer_error_prefix(error, "alpha_pattern");
    return status;
}

static infer_status read_values(adapter_config *self, const json_t *values, infer_error *error) {
    TRY(check_is_plain_lora(values, error));
    self->replacing_key = find_replacing_key(values);
    const json_t *alpha = json_object_get(values, "lora_alpha");
    self->alpha = DEFAULT_ALPHA;
    if (alpha)
        TRY(read_alpha(&self->alpha, alpha, "lora_alpha", error));
    self->is_rank_stabilized = is_set(json_object_get(values, "use_rslora"));

    json_t *patterns = json_object_get(values, "alpha_pattern"), *value;
    if ((is_set(patterns) && !json_is_object(patterns)) || json_object_size(patterns) > MAX_MODULE_PATTERNS)
        return FAIL(error, INFER_ERROR_FORMAT, "alpha_pattern: expected an object of up to %d patterns",
                    MAX_MODULE_PATTERNS);
    self->patterns = infer_module_patterns_create();
    double *next_alpha = self->alphas = infer_alloc(NULL, json_object_size(patterns), sizeof *self->alphas);
    if (!self->patterns || !self->alphas)
        return FAIL_MEMORY(error, "the adapter's config");
    const char *pattern;
    json_object_foreach(patterns, pattern, value) {
        TRY(read_alpha(next_alpha++, value, "alpha_pattern", error));
        TRY(within_patterns(infer_module_patterns_add(self->patterns, pattern, error), error));
    }
    return INFER_OK;
}

infer_status infer_adapter_config_load(adapter_config **out, const char *folder, infer_error *error) {
    *out = infer_alloc(NULL, 1, sizeof **out);
    if (!*out)
        return FAIL_MEMORY(error, "the adapter's config");
    json_t *values;
    TRY(infer_json_file_load(&values, folder, CONFIG_NAME, FILE_REQUIRED, error));
    const infer_status status = read_values(*out, values, error);
    json_decref(values);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s/" CONFIG_NAME, folder);
    return status;
}

void infer_adapter_config_free(adapter_config *config) {
    if (!config)
        return;
    infer_module_patterns_free(config->patterns);
    infer_release(NULL, config->alphas);
    infer_release(NULL, config);
}

infer_status infer_adapter_config_factor(double *out, const adapter_config *config, str module, int64_t rank,
                                         infer_error *error) {
    int32_t pattern;
    TRY(within_patterns(infer_module_patterns_find(&pattern, config->patterns, module, error), error));
    const double alpha = pattern == NO_PATTERN ? config->alpha : config->alphas[pattern];
    *out = alpha / (config->is_rank_stabilized ? sqrt((double)rank) : (double)rank);
    return INFER_OK;
}
