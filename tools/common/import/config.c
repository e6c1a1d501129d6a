#include "common/import/config.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "common/json_file.h"

static json_t *get(const json_t *object, str key) {
    json_t *value = json_object_getn(object, key.data, key.length);
    return json_is_null(value) ? NULL : value;
}

json_t *infer_import_config_get(const import_config *config, const char *keys) {
    json_t *value = NULL;
    for (str key; !value && take_choice(&key, &keys);)
        value = get(config->values, key);
    return value;
}

/* A value as a declaration spells it: JSON, or a bare word. */
static json_t *parse_declared(str text) {
    json_t *value;
    return infer_json_read(&value, text, NULL) == INFER_ERROR_ARGUMENT ? json_stringn(text.data, text.length)
                                                                       : value;
}

static infer_status fail_value(infer_status status, str key, const json_t *value, const char *expected,
                               infer_error *error) {
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    infer_error_set(error, status, "%.*s is %.100s, but must be %s", STR_ARGS(key), text ? text : "?",
                    expected);
    free(text);
    return status;
}

/* ---- One flat object ---- */

static infer_status merge(json_t *values, json_t *other, infer_error *error) {
    if (json_is_object(other) && json_object_update(values, other) != 0)
        return FAIL_MEMORY(error, "the config");
    return INFER_OK;
}

static infer_status copy_key(json_t *values, const char *key, json_t *value, infer_error *error) {
    if (value && json_object_set(values, key, value) != 0)
        return FAIL_MEMORY(error, "the config");
    return INFER_OK;
}

/* The settings are either given once, or for each kind of layer. */
static infer_status merge_rope(json_t *values, json_t *rope, infer_error *error) {
    json_t *full = json_object_get(rope, "full_attention");
    json_t *windowed = json_object_get(rope, "sliding_attention");
    json_t *windowed_type = json_object_get(windowed, "rope_type");
    if (windowed_type && !str_is(json_text(windowed_type), "default"))
        return fail_value(INFER_ERROR_UNSUPPORTED, str_from("the rope_type of sliding_attention"),
                          windowed_type, "default", error);
    TRY(copy_key(values, "rope_local_base_freq", json_object_get(windowed, "rope_theta"), error));

    rope = full ? full : rope;
    TRY(copy_key(values, "rope_type", json_object_get(rope, "type"), error));
    return merge(values, rope, error);
}

/* `text` is the text model's part of the config. */
static infer_status flatten_rope(json_t *values, json_t *text, const char *default_rope, infer_error *error) {
    json_t *parameters = get(text, str_from("rope_parameters")),
           *scaling = get(text, str_from("rope_scaling"));
    if (json_is_string(parameters) || json_is_string(scaling))
        return FAIL(error, INFER_ERROR_FORMAT, "rope_parameters and rope_scaling must be objects or null");
    if (default_rope && !parameters && json_object_size(scaling) == 0) {
        json_t *assumed = parse_declared(str_from(default_rope));
        const infer_status status =
            assumed ? merge(values, assumed, error) : FAIL_MEMORY(error, "the config");
        json_decref(assumed);
        TRY(status);
    }
    TRY(merge_rope(values, parameters, error));
    TRY(merge_rope(values, scaling, error));
    /* This one alone outranks its namesake among the RoPE settings. */
    const char *original = "original_max_position_embeddings";
    return copy_key(values, original, get(text, str_from(original)), error);
}

/* ---- The architecture and its rules ---- */

static bool is_among(str word, const char *choices) {
    for (str choice; take_choice(&choice, &choices);)
        if (str_equal(choice, word))
            return true;
    return false;
}

static const architecture *architecture_of(str model_type) {
    const architecture *const *arch = infer_models_architectures;
    while (*arch && !is_among(model_type, (*arch)->checkpoint.model_types))
        arch++;
    return *arch;
}

/* Gives the type that rules go by, which is the checkpoint's class if an architecture names that. */
static infer_status find_architecture(import_config *config, str *model_type, infer_error *error) {
    *model_type = json_text(json_array_get(infer_import_config_get(config, "architectures"), 0));
    if (!architecture_of(*model_type))
        *model_type = json_text(infer_import_config_get(config, "model_type"));
    if (model_type->length == 0)
        return FAIL(error, INFER_ERROR_FORMAT, "model_type is missing");
    if ((config->arch = architecture_of(*model_type)))
        return INFER_OK;
    name_list known = {0};
    for (const architecture *const *arch = infer_models_architectures; *arch; arch++) {
        const char *types = (*arch)->checkpoint.model_types;
        for (str type; take_choice(&type, &types);)
            if (type.data[0] >= 'a') /* not a class */
                infer_models_list_name(&known, type);
    }
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "unsupported model_type '%.*s'; the supported ones are %s",
                STR_ARGS(*model_type), known.text);
}

static bool is_one_of(const json_t *value, const char *choices) {
    bool found = false;
    for (str choice; !found && take_choice(&choice, &choices);) {
        json_t *allowed = parse_declared(choice);
        found = json_is_number(value) && json_is_number(allowed)
                    ? json_number_value(value) == json_number_value(allowed)
                    : json_equal(value, allowed);
        json_decref(allowed);
    }
    return found;
}

static infer_status apply_rule(json_t *values, const config_rule *rule, infer_error *error) {
    const json_t *value = json_object_get(values, rule->key);
    if (rule->kind == IS_IGNORED)
        json_object_del(values, rule->key);
    else if (rule->kind == MUST_BE && value && !json_is_null(value) && !is_one_of(value, rule->value))
        return fail_value(INFER_ERROR_UNSUPPORTED, str_from(rule->key), value, rule->value, error);
    else if (rule->kind == DEFAULTS_TO && !value &&
             json_object_set_new(values, rule->key, parse_declared(str_from(rule->value))) != 0)
        return FAIL_MEMORY(error, "the config");
    return INFER_OK;
}

static infer_status interpret(import_config *config, json_t *root, infer_error *error) {
    json_t *inner = json_object_get(root, "text_config");
    config->is_multimodal = json_is_object(inner);
    if (!(config->values = json_object()))
        return FAIL_MEMORY(error, "the config");
    TRY(merge(config->values, root, error));
    TRY(merge(config->values, inner, error));
    str model_type;
    TRY(find_architecture(config, &model_type, error));
    const checkpoint_decl *decl = &config->arch->checkpoint;
    TRY(flatten_rope(config->values, config->is_multimodal ? inner : root, decl->default_rope, error));
    for (const config_rule *rule = decl->rules; rule->key; rule++)
        if (!rule->model_types || is_among(model_type, rule->model_types))
            TRY(apply_rule(config->values, rule, error));
    if (decl->complete && !decl->complete(config->values))
        return FAIL_MEMORY(error, "the config");
    config->ties_output = json_is_true(json_object_get(root, "tie_word_embeddings")) ||
                          json_is_true(json_object_get(config->values, "tie_word_embeddings"));
    return INFER_OK;
}

infer_status infer_import_config_load(import_config *out, const char *folder, infer_error *error) {
    json_t *root;
    *out = (import_config){0};
    TRY(infer_json_file_load(&root, folder, "config.json", FILE_REQUIRED, error));
    infer_status status = interpret(out, root, error);
    json_decref(root);
    if (status == INFER_OK)
        return infer_import_scheme_load(&out->scheme, out->values, folder, error);
    infer_error_prefix(error, "%s/config.json", folder);
    return status;
}

/* ---- Keys ---- */

static bool is_count(const json_t *value) {
    double number = json_number_value(value);
    return json_is_number(value) && number == floor(number) && number >= 0 && number <= INT32_MAX;
}

static infer_status set_sections(gguf_writer *writer, const char *name, str source, const json_t *list,
                                 infer_error *error) {
    int32_t sections[4] = {0};
    bool is_valid = json_is_array(list) && json_array_size(list) <= COUNT(sections);
    for (size_t i = 0; is_valid && i < json_array_size(list); i++)
        if ((is_valid = is_count(json_array_get(list, i))))
            sections[i] = (int32_t)json_number_value(json_array_get(list, i));
    if (!is_valid)
        return fail_value(INFER_ERROR_FORMAT, source, list, "a list of up to 4 counts", error);
    infer_gguf_set_array(writer, name, GGUF_I32, sections, COUNT(sections));
    return INFER_OK;
}

static infer_status set_matches(gguf_writer *writer, const char *name, str source, const json_t *list,
                                str word, infer_error *error) {
    uint8_t matches[MAX_LAYERS];
    if (!json_is_array(list) || json_array_size(list) > MAX_LAYERS)
        return fail_value(INFER_ERROR_FORMAT, source, list, "a list with an item for each layer", error);
    for (size_t i = 0; i < json_array_size(list); i++)
        matches[i] = str_equal(json_text(json_array_get(list, i)), word);
    infer_gguf_set_array(writer, name, GGUF_BOOL, matches, json_array_size(list));
    return INFER_OK;
}

/* A count, or for a period a 0 or 1, for each layer. Equal counts are written as one. */
static infer_status set_by_layer(gguf_writer *writer, const char *name, key_kind kind, str source,
                                 const json_t *list, infer_error *error) {
    const size_t n_items = json_array_size(list);
    int32_t counts[MAX_LAYERS];
    uint8_t flags[MAX_LAYERS];
    bool is_valid = n_items > 0 && n_items <= MAX_LAYERS, are_equal = true;
    for (size_t i = 0; is_valid && i < n_items; i++) {
        is_valid = is_count(json_array_get(list, i));
        counts[i] = is_valid ? (int32_t)json_number_value(json_array_get(list, i)) : 0;
        flags[i] = counts[i] != 0;
        are_equal &= counts[i] == counts[0];
    }
    if (!is_valid)
        return fail_value(INFER_ERROR_FORMAT, source, list, "a whole number, or one for each layer", error);
    if (kind == KEY_PERIOD)
        infer_gguf_set_array(writer, name, GGUF_BOOL, flags, n_items);
    else if (are_equal)
        infer_gguf_set_u32(writer, name, (uint32_t)counts[0]);
    else
        infer_gguf_set_array(writer, name, GGUF_I32, counts, n_items);
    return INFER_OK;
}

/* From an object with the keys "0", "1" and so on. transformers leaves out its default, which is two. */
static infer_status set_labels(gguf_writer *writer, const char *name, const json_t *by_number,
                               infer_error *error) {
    const size_t n_labels = by_number ? json_object_size(by_number) : 2;
    str *labels = infer_alloc(NULL, n_labels, sizeof *labels);
    if (!labels)
        return FAIL_MEMORY(error, "the labels");
    for (size_t i = 0; i < n_labels; i++) {
        char number[24];
        snprintf(number, sizeof number, "%zu", i);
        labels[i] =
            by_number ? json_text(json_object_get(by_number, number)) : str_from(i ? "LABEL_1" : "LABEL_0");
    }
    infer_gguf_set_array(writer, name, GGUF_STRING, labels, n_labels);
    infer_release(NULL, labels);
    return INFER_OK;
}

static infer_status set_value(gguf_writer *writer, const char *name, key_kind kind, str source,
                              const json_t *value, infer_error *error) {
    switch (kind) {
    case KEY_SECTIONS: return set_sections(writer, name, source, value, error);
    case KEY_LABELS: return set_labels(writer, name, value, error);
    case KEY_SIZE:
    case KEY_COUNT:
    case KEY_PERIOD:
        if (json_is_array(value))
            return set_by_layer(writer, name, kind, source, value, error);
        if (!is_count(value))
            return fail_value(INFER_ERROR_FORMAT, source, value, "a whole number from 0 to 2147483647",
                              error);
        infer_gguf_set_u32(writer, name, (uint32_t)json_number_value(value));
        break;
    case KEY_POSITIVE:
    case KEY_REAL:
        if (!json_is_number(value))
            return fail_value(INFER_ERROR_FORMAT, source, value, "a number", error);
        infer_gguf_set_f32(writer, name, (float)json_number_value(value));
        break;
    case KEY_FLAG:
        if (!json_is_boolean(value))
            return fail_value(INFER_ERROR_FORMAT, source, value, "true or false", error);
        infer_gguf_set_bool(writer, name, json_is_true(value));
        break;
    case KEY_ACTIVATION:
    case KEY_ROPE_SCALING:
        if (!json_is_string(value))
            return fail_value(INFER_ERROR_FORMAT, source, value, "a string", error);
        infer_gguf_set_string(writer, name, json_text(value));
        break;
    }
    return INFER_OK;
}

/* A factor is a key or a digit. NaN if it is not a count. */
static double factor_of(const json_t *values, str term) {
    const json_t *value = get(values, term);
    if (term.length == 1 && term.data[0] >= '0' && term.data[0] <= '9')
        return term.data[0] - '0';
    return is_count(value) ? json_number_value(value) : NAN;
}

static infer_status set_key(gguf_writer *writer, const import_config *config, const key_decl *key,
                            infer_error *error) {
    key_name name = infer_import_key_name(config, key->name);
    const char *choices = key->config;
    if (key->kind == KEY_LABELS)
        return config->classifies
                   ? set_labels(writer, name.text, infer_import_config_get(config, choices), error)
                   : INFER_OK;
    for (str choice, left, right; take_choice(&choice, &choices);) {
        if (split_at(&left, &right, choice, '*')) {
            double product = factor_of(config->values, left) * factor_of(config->values, right);
            if (!(product <= INT32_MAX))
                continue;
            infer_gguf_set_u32(writer, name.text, (uint32_t)product);
            return INFER_OK;
        }
        bool is_match = split_at(&left, &right, choice, '=');
        const json_t *value = get(config->values, left);
        if (value)
            return is_match ? set_matches(writer, name.text, left, value, right, error)
                            : set_value(writer, name.text, key->kind, left, value, error);
    }
    if (key->fallback == REQUIRED)
        return FAIL(error, INFER_ERROR_FORMAT, "%s is missing", key->config);
    /* In a config null turns a window or a cap off, where a file's silence would mean the default. */
    if (key->fallback > 0 && (key->kind == KEY_COUNT || key->kind == KEY_REAL) &&
        json_is_null(json_object_get(config->values, key->config))) {
        if (key->kind == KEY_COUNT)
            infer_gguf_set_u32(writer, name.text, 0);
        else
            infer_gguf_set_f32(writer, name.text, 0);
    }
    return INFER_OK;
}

infer_status infer_import_config_keys(gguf_writer *writer, const import_config *config, infer_error *error) {
    for (const key_decl *const *list = config->arch->keys; *list; list++)
        for (const key_decl *key = *list; key->name; key++)
            if (key->config)
                TRY(set_key(writer, config, key, error));
    return INFER_OK;
}
