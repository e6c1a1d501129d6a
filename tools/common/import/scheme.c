#include "common/import/scheme.h"

#include <strings.h>

#include "base/error.h"
#include "common/import/config.h"
#include "common/json_file.h"

#define WAY_OUT "; use the original checkpoint, or a GGUF file"

/* The same settings from up to three places. Any may be NULL. */
typedef struct settings {
    const json_t *in_config;
    json_t *gptq_file, *awq_file;
} settings;

static bool is_word(const json_t *value, const char *word) {
    return json_is_string(value) && strcasecmp(json_string_value(value), word) == 0;
}

/* The value of the synonyms "a|b", or NULL. Where they disagree there is no telling which one is true. */
static infer_status find(const json_t **out, const settings *s, const char *keys, infer_error *error) {
    const json_t *const places[] = {s->in_config, s->gptq_file, s->awq_file};
    *out = NULL;
    for (str key; take_choice(&key, &keys);) {
        for (size_t i = 0; i < COUNT(places); i++) {
            const json_t *value = json_object_getn(places[i], key.data, key.length);
            if (!value || json_is_null(value))
                continue;
            if (*out && !json_equal(*out, value) && !is_word(*out, json_text(value).data))
                return FAIL(error, INFER_ERROR_FORMAT,
                            "%.*s is given twice with different values; correct the wrong one",
                            STR_ARGS(key));
            *out = value;
        }
    }
    return INFER_OK;
}

/* Whether any place has a value for `key` other than null, false or an empty object. */
static bool is_set(const settings *s, const char *key) {
    const json_t *const places[] = {s->in_config, s->gptq_file, s->awq_file};
    for (size_t i = 0; i < COUNT(places); i++) {
        const json_t *value = json_object_get(places[i], key);
        if (json_is_true(value) || json_string_length(value) > 0 || json_object_size(value) > 0)
            return true;
    }
    return false;
}

/* meta.quantizer is "NAME:VERSION", or a list of them. */
static bool is_by_gptqmodel(const json_t *place) {
    const json_t *names = json_object_get(json_object_get(place, "meta"), "quantizer");
    bool found = str_starts_with(json_text(names), str_from("gptqmodel"));
    for (size_t i = 0; i < json_array_size(names); i++)
        found |= str_starts_with(json_text(json_array_get(names, i)), str_from("gptqmodel"));
    return found;
}

static infer_status fail_packing(const char *method, str name, const char *known, infer_error *error) {
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "the %s packing '%.*s' is not read, only %s" WAY_OUT, method,
                STR_ARGS(name), known);
}

static infer_status read_gptq(quant_scheme *out, const settings *s, infer_error *error) {
    const json_t *format, *symmetric;
    TRY(find(&format, s, "checkpoint_format|format", error));
    TRY(find(&symmetric, s, "sym", error));
    bool is_v2 = is_word(format, "gptq_v2"), is_marlin = is_set(s, "is_marlin_format");
    if (is_marlin || (format && !is_v2 && !is_word(format, "gptq")))
        return fail_packing("GPTQ", is_marlin ? str_from("marlin") : json_text(format), "gptq and gptq_v2",
                            error);
    bool borrows = is_by_gptqmodel(s->in_config) || is_by_gptqmodel(s->gptq_file);
    out->packing = is_v2 ? PACKING_GPTQ_V2 : borrows ? PACKING_GPTQ_V1_BORROWED : PACKING_GPTQ_V1;
    out->is_symmetric = json_is_true(symmetric);
    out->is_act_order = is_set(s, "desc_act") && !is_set(s, "static_groups");
    out->varies = is_set(s, "dynamic");
    return INFER_OK;
}

static infer_status read_awq(quant_scheme *out, const settings *s, infer_error *error) {
    const json_t *format, *backend;
    TRY(find(&format, s, "version|checkpoint_format|format", error));
    TRY(find(&backend, s, "backend", error));
    if (is_word(backend, "llm-awq"))
        format = backend;
    if (format && !is_word(format, "gemm"))
        return fail_packing("AWQ", json_text(format), "gemm", error);
    out->packing = PACKING_AWQ_GEMM;
    return INFER_OK;
}

static infer_status read_bitnet(quant_scheme *out, const json_t *settings, infer_error *error) {
    const bool is_latent = is_word(json_object_get(settings, "quantization_mode"), "online");
    if (is_latent && json_array_size(json_object_get(settings, "modules_to_not_convert")) > 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "modules_to_not_convert is not read for BitNet's online mode");
    out->packing = is_latent ? PACKING_TERNARY_LATENT
                   : is_word(json_object_get(settings, "linear_class"), "autobitlinear")
                       ? PACKING_TERNARY_MULTIPLIED
                       : PACKING_TERNARY_DIVIDED;
    return INFER_OK;
}

static infer_status read_sizes(quant_scheme *out, const settings *s, infer_error *error) {
    const json_t *bits, *group_size;
    TRY(find(&bits, s, "bits|w_bit", error));
    TRY(find(&group_size, s, "group_size|q_group_size", error));
    if (!json_is_integer(bits))
        return FAIL(error, INFER_ERROR_FORMAT, "bits must be a whole number");
    json_int_t n_bits = json_integer_value(bits);
    if (n_bits != 4 && (n_bits != 8 || out->packing == PACKING_AWQ_GEMM))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "bits is %lld, but only 4 and GPTQ's 8 are read" WAY_OUT,
                    (long long)n_bits);
    out->bits = (int32_t)n_bits;
    out->group_size = json_integer_value(group_size);
    if (out->group_size != -1 && (out->group_size < 1 || out->group_size > INT32_MAX))
        return FAIL(error, INFER_ERROR_FORMAT, "group_size must be a whole number above 0, or -1");
    out->is_act_order &= out->group_size != -1;
    return INFER_OK;
}

static infer_status read_scheme(quant_scheme *out, const settings *s, infer_error *error) {
    const json_t *method;
    TRY(find(&method, s, "quant_method", error));
    if (is_word(method, "bitnet"))
        return read_bitnet(out, s->in_config, error);
    if (is_word(method, "fp8")) {
        const json_t *block = json_object_get(s->in_config, "weight_block_size");
        const json_int_t n_rows = json_integer_value(json_array_get(block, 0)),
                         n_cols = json_integer_value(json_array_get(block, 1));
        *out = (quant_scheme){PACKING_FP8, .group_size = n_cols <= INT32_MAX ? n_cols : 0,
                              .block_rows = n_rows <= INT32_MAX ? n_rows : 0};
        return INFER_OK;
    }
    if (is_word(method, "mxfp4")) {
        out->packing = PACKING_MXFP4;
        return INFER_OK;
    }
    if (method ? is_word(method, "gptq") : s->gptq_file != NULL)
        TRY(read_gptq(out, s, error));
    else if (method ? is_word(method, "awq") : s->awq_file != NULL)
        TRY(read_awq(out, s, error));
    else
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "this checkpoint is already quantized with %.40s, and only GPTQ, AWQ, FP8, MXFP4 and BitNet "
            "are read" WAY_OUT,
            json_is_string(method) ? json_string_value(method) : "an unnamed method");
    if (is_set(s, "rotation"))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "weights with a rotation are not read" WAY_OUT);
    return read_sizes(out, s, error);
}

infer_status infer_import_scheme_load(quant_scheme *out, const json_t *config, const char *folder,
                                      infer_error *error) {
    *out = (quant_scheme){PACKING_NONE};
    settings s = {json_object_get(config, "quantization_config")};
    if (!json_is_object(s.in_config))
        s.in_config = json_object_get(config, "quantization"); /* MLX's */
    infer_status status =
        infer_json_file_load(&s.gptq_file, folder, GPTQ_SETTINGS_FILE, FILE_OPTIONAL, error);
    if (status == INFER_OK)
        status = infer_json_file_load(&s.awq_file, folder, AWQ_SETTINGS_FILE, FILE_OPTIONAL, error);
    if (status == INFER_OK && (json_is_object(s.in_config) || s.gptq_file || s.awq_file)) {
        status = read_scheme(out, &s, error);
        if (status != INFER_OK)
            infer_error_prefix(error, "%s: the quantization settings", folder);
    }
    json_decref(s.gptq_file);
    json_decref(s.awq_file);
    return status;
}

const type_info *infer_import_scheme_type(const quant_scheme *scheme) {
    if (scheme->packing == PACKING_NONE)
        return NULL;
    if (scheme->packing == PACKING_FP8)
        return infer_type_info(TYPE_Q8_0);
    if (!is_gptq_or_awq(scheme->packing))
        return infer_type_info(scheme->packing == PACKING_MXFP4 ? TYPE_MXFP4 : TYPE_TQ2_0);
    bool splits_blocks = scheme->is_act_order || (scheme->group_size > 0 && scheme->group_size % 32 != 0);
    if (scheme->bits == 8 || splits_blocks)
        return infer_type_info(TYPE_Q8_0);
    return infer_type_info(scheme->is_symmetric ? TYPE_Q4_0 : TYPE_Q4_1);
}
