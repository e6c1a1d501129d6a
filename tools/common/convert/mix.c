/* The mixes are llama-quantize's, so that a name gives the size and quality that people know it by. */
#include "common/convert/mix.h"

#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "common/flags.h"
#include "models/architecture.h"

enum {
    MAX_EXCEPTIONS = 6
};

/* What may be true of a matrix. Its place is counted among the layers that have its role. */
typedef enum condition {
    IN_FIRST_2 = 1 << 0,
    IN_FIRST_4 = 1 << 1,
    IN_FIRST_16TH = 1 << 2,
    IN_FIRST_8TH = 1 << 3,
    IN_SPREAD = 1 << 4,              /* the first and last eighth, and every third one between */
    WITH_4_QUERIES_PER_KEY = 1 << 5, /* or more */
    WITH_8_EXPERTS = 1 << 6,
    WITHOUT_8_EXPERTS = 1 << 7,
    WITH_IMATRIX = 1 << 8,
    WITHOUT_IMATRIX = 1 << 9
} condition;

typedef struct exception {
    tensor_role role;
    tensor_type type;
    unsigned conditions; /* all must hold */
} exception;

typedef struct mix {
    const char *name, *alias;
    uint32_t file_type; /* the value of general.file_type */
    tensor_type base;
    exception exceptions[MAX_EXCEPTIONS]; /* the first that applies wins */
    bool is_for_experts;                  /* all other matrices are Q8_0 */
    bool wants_imatrix;                   /* llama-quantize refuses to go without */
} mix;

/* clang-format off */
static const mix mixes[] = {
    {"F32", NULL, 0, TYPE_F32},
    {"F16", NULL, 1, TYPE_F16},
    {"BF16", NULL, 32, TYPE_BF16},
    {"Q8_0", NULL, 7, TYPE_Q8_0, {
        {ROLE_OUTPUT, TYPE_Q8_0}}},
    {"Q6_K", NULL, 18, TYPE_Q6_K},
    {"Q5_K_M", "Q5_K", 17, TYPE_Q5_K, {
        {ROLE_ATTENTION_VALUE, TYPE_Q6_K, IN_SPREAD},
        {ROLE_FFN_DOWN, TYPE_Q6_K, IN_SPREAD}}},
    {"Q5_K_S", NULL, 16, TYPE_Q5_K},
    {"Q5_1", NULL, 9, TYPE_Q5_1},
    {"Q5_0", NULL, 8, TYPE_Q5_0, {
        {ROLE_FFN_DOWN, TYPE_Q5_1, IN_FIRST_8TH | WITH_IMATRIX}}},
    {"Q4_K_M", "Q4_K", 15, TYPE_Q4_K, {
        {ROLE_ATTENTION_VALUE, TYPE_Q6_K, IN_SPREAD},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITH_8_EXPERTS},
        {ROLE_FFN_DOWN, TYPE_Q6_K, IN_SPREAD}}},
    {"Q4_K_S", NULL, 14, TYPE_Q4_K, {
        {ROLE_ATTENTION_VALUE, TYPE_Q5_K, IN_FIRST_4},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITH_8_EXPERTS},
        {ROLE_FFN_DOWN, TYPE_Q5_K, IN_FIRST_8TH}}},
    {"Q4_1", NULL, 3, TYPE_Q4_1},
    {"Q4_0", NULL, 2, TYPE_Q4_0, {
        {ROLE_FFN_DOWN, TYPE_Q4_1, IN_FIRST_8TH | WITH_IMATRIX}}},
    {"IQ4_NL", NULL, 25, TYPE_IQ4_NL, {
        {ROLE_ATTENTION_VALUE, TYPE_Q5_K, WITH_4_QUERIES_PER_KEY},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITH_8_EXPERTS},
        {ROLE_FFN_DOWN, TYPE_Q5_K, IN_FIRST_8TH | WITHOUT_IMATRIX}}},
    {"IQ4_XS", NULL, 30, TYPE_IQ4_XS, {
        {ROLE_ATTENTION_VALUE, TYPE_Q5_K, WITH_4_QUERIES_PER_KEY},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITH_8_EXPERTS},
        {ROLE_FFN_DOWN, TYPE_Q5_K, IN_FIRST_8TH | WITHOUT_IMATRIX}}},
    {"MXFP4_MOE", "MXFP4", 38, TYPE_MXFP4, .is_for_experts = true},
    {"Q3_K_L", NULL, 13, TYPE_Q3_K, {
        {ROLE_ATTENTION_VALUE, TYPE_Q5_K},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITHOUT_8_EXPERTS},
        {ROLE_FFN_DOWN, TYPE_Q5_K}}},
    {"Q3_K_M", "Q3_K", 12, TYPE_Q3_K, {
        {ROLE_ATTENTION_VALUE, TYPE_Q5_K, IN_FIRST_2},
        {ROLE_ATTENTION_VALUE, TYPE_Q4_K},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITH_8_EXPERTS},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q4_K},
        {ROLE_FFN_DOWN, TYPE_Q5_K, IN_FIRST_16TH},
        {ROLE_FFN_DOWN, TYPE_Q4_K}}},
    {"Q3_K_S", NULL, 11, TYPE_Q3_K, {
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITH_8_EXPERTS}}},
    {"Q2_K", NULL, 10, TYPE_Q2_K, {
        {ROLE_ATTENTION_VALUE, TYPE_Q4_K, WITH_4_QUERIES_PER_KEY},
        {ROLE_ATTENTION_VALUE, TYPE_Q3_K},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q5_K, WITH_8_EXPERTS},
        {ROLE_ATTENTION_OUTPUT, TYPE_Q3_K},
        {ROLE_FFN_DOWN, TYPE_Q3_K}}},
    {"Q2_K_S", NULL, 21, TYPE_Q2_K, {
        {ROLE_ATTENTION_VALUE, TYPE_Q4_K, WITH_4_QUERIES_PER_KEY},
        {ROLE_FFN_DOWN, TYPE_Q4_K, IN_FIRST_8TH}}, .wants_imatrix = true},
    {"TQ2_0", NULL, 37, TYPE_TQ2_0, {
        {ROLE_TOKEN_EMBEDDING, TYPE_Q4_K}}},
    /* infer's own, numbered like their types */
    {"W4A8", NULL, TYPE_W4A8, TYPE_W4A8},
    {"W4A4", NULL, TYPE_W4A4, TYPE_W4A4, {
        {ROLE_TOKEN_EMBEDDING, TYPE_W4A8}}},
    {"NF4", NULL, TYPE_NF4, TYPE_NF4},
    {"HIGGS4", NULL, TYPE_HIGGS4, TYPE_HIGGS4},
    {"HIGGS3", NULL, TYPE_HIGGS3, TYPE_HIGGS3},
    {"HIGGS2", NULL, TYPE_HIGGS2, TYPE_HIGGS2},
    {AUTOMATIC_MIX, NULL, UINT32_MAX, TYPE_Q8_0}, /* where the search starts */
};
/* clang-format on */

/* ---- What the user asks for ---- */

typedef struct type_rule {
    regex_t pattern;
    const type_info *type;
    bool has_matched;
} type_rule;

typedef struct recipe {
    const mix *mix;
    bool is_pure, has_imatrix;
    const type_info *embedding_type, *output_type; /* or NULL */
    type_rule *rules;
    size_t n_rules;
} recipe;

/* llama-quantize also takes a file type's number. */
static const mix *find_mix(const char *name) {
    int64_t number = -1;
    infer_parse_int(&number, name, 0, INT32_MAX);
    for (const mix *m = mixes; m < mixes + COUNT(mixes); m++)
        if (strcasecmp(name, m->name) == 0 || (m->alias && strcasecmp(name, m->alias) == 0) ||
            number == m->file_type)
            return m;
    return NULL;
}

const char *infer_convert_type_named(const char *name) {
    const mix *found = find_mix(name);
    return found ? found->name : NULL;
}

const type_info *infer_mix_base_type(const char *name) {
    return infer_type_info(find_mix(name)->base);
}

bool infer_mix_is_automatic(const char *name) {
    return name && strcasecmp(name, AUTOMATIC_MIX) == 0;
}

static infer_status fail_unknown_mix(const char *name, infer_error *error) {
    char list[sizeof error->message] = "";
    for (size_t i = 0, at = 0; i < COUNT(mixes); i++)
        at += (size_t)snprintf(list + at, sizeof list - at, " %s", mixes[i].name);
    return FAIL(error, INFER_ERROR_ARGUMENT, "cannot write the type \"%.64s\"; choose one of%s", name, list);
}

static infer_status find_type(const type_info **out, const char *name, infer_error *error) {
    *out = name ? infer_type_named(name) : NULL;
    if (name && !(*out && type_can_encode(*out)))
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "cannot write the tensor type \"%.64s\"; a tensor has a plain type, such as Q4_K or F16",
                    name);
    return INFER_OK;
}

static infer_status parse_rule(type_rule *rule, const char *text, infer_error *error) {
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return FAIL(error, INFER_ERROR_ARGUMENT, "\"%s\" is not of the form PATTERN=TYPE", text);
    TRY(find_type(&rule->type, equals + 1, error));
    char *pattern = strndup(text, (size_t)(equals - text));
    if (!pattern)
        return FAIL_MEMORY(error, "a pattern");
    int fault = regcomp(&rule->pattern, pattern, REG_EXTENDED | REG_ICASE | REG_NOSUB);
    free(pattern);
    if (fault == 0)
        return INFER_OK;
    char cause[128];
    regerror(fault, &rule->pattern, cause, sizeof cause);
    return FAIL(error, INFER_ERROR_ARGUMENT, "the pattern in \"%s\" is not a regular expression: %s", text,
                cause);
}

/* Release the recipe even if this fails. */
static infer_status parse_recipe(recipe *out, const convert_options *options, infer_error *error) {
    *out = (recipe){find_mix(options->type), options->pure, options->imatrix || options->calibration_text};
    if (!out->mix)
        return fail_unknown_mix(options->type, error);
    TRY(find_type(&out->embedding_type, options->embedding_type, error));
    TRY(find_type(&out->output_type, options->output_type, error));
    out->rules = infer_alloc(NULL, options->n_tensor_types, sizeof *out->rules);
    if (!out->rules)
        return FAIL_MEMORY(error, "the patterns");
    for (; out->n_rules < options->n_tensor_types; out->n_rules++)
        TRY(parse_rule(&out->rules[out->n_rules], options->tensor_types[out->n_rules], error));
    return INFER_OK;
}

static void release_recipe(recipe *r) {
    for (size_t i = 0; i < r->n_rules; i++)
        regfree(&r->rules[i].pattern);
    infer_release(NULL, r->rules);
}

infer_status infer_convert_check(const convert_options *options, infer_error *error) {
    recipe r;
    infer_status status = parse_recipe(&r, options, error);
    release_recipe(&r);
    return status;
}

/* ---- What the mixes depend on ---- */

typedef struct model_outline {
    str architecture;
    int32_t n_layers, n_experts, n_queries_per_key;
    bool is_ternary;
    bool has_output;                         /* else the embedding serves as the output */
    int32_t n_values_before[MAX_LAYERS + 1]; /* attention value matrices in the layers below each */
} model_outline;

static str find_string(const model_source *source, const char *key, const char *fallback) {
    const gguf_entry *entry = infer_gguf_scan(source->entries, source->n_entries, str_from(key));
    return entry && entry->type == GGUF_STRING && !entry->is_array ? entry->strings[0] : str_from(fallback);
}

/* Of a value for each layer, the first. 0 if there is none. */
static int32_t find_count(const model_source *source, str architecture, const char *suffix) {
    char key[256];
    snprintf(key, sizeof key, "%.*s.%s", STR_ARGS(architecture), suffix);
    const gguf_entry *entry = infer_gguf_scan(source->entries, source->n_entries, str_from(key));
    int64_t count;
    bool is_usable = entry && entry->n_items > 0 && infer_gguf_item_int(&count, entry, 0);
    return is_usable && count >= 0 && count <= UINT16_MAX ? (int32_t)count : 0;
}

static int32_t layer_of(const gguf_tensor *tensor) {
    long layer = strncmp(tensor->name, "blk.", 4) == 0 ? strtol(tensor->name + 4, NULL, 10) : 0;
    return layer >= 0 && layer < MAX_LAYERS ? (int32_t)layer : 0;
}

static infer_status outline_model(model_outline *out, const model_source *source, infer_error *error) {
    str kind = find_string(source, "general.type", "model");
    if (!str_is(kind, "model"))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "is not a model: its general.type is \"%.*s\"",
                    STR_ARGS(kind));
    *out = (model_outline){find_string(source, "general.architecture", "")};
    if (out->architecture.length == 0)
        return FAIL(error, INFER_ERROR_FORMAT, "is not a model: it has no general.architecture");
    const architecture *arch;
    TRY(infer_models_find_architecture(&arch, out->architecture, error));
    out->is_ternary = arch->is_ternary || source->is_ternary;
    out->n_layers = find_count(source, out->architecture, "block_count");
    out->n_experts = find_count(source, out->architecture, "expert_count");
    int32_t n_kv_heads = find_count(source, out->architecture, "attention.head_count_kv");
    int32_t n_heads = find_count(source, out->architecture, "attention.head_count");
    out->n_queries_per_key = n_kv_heads > 0 ? n_heads / n_kv_heads : 1;

    bool has_matrices = false;
    for (size_t i = 0; i < source->n_tensors; i++) {
        tensor_role role;
        TRY(infer_models_tensor_role(&role, out->architecture, source->tensors[i].name, error));
        has_matrices |= role != ROLE_UNDECLARED && role != ROLE_FLOAT;
        out->has_output |= role == ROLE_OUTPUT;
        out->n_values_before[layer_of(&source->tensors[i]) + 1] += role == ROLE_ATTENTION_VALUE;
    }
    for (int32_t layer = 0; layer < MAX_LAYERS; layer++)
        out->n_values_before[layer + 1] += out->n_values_before[layer];
    return has_matrices ? INFER_OK : FAIL(error, INFER_ERROR_FORMAT, "holds no weight matrices to convert");
}

/* ---- Choosing ---- */

static unsigned conditions_met(const recipe *r, const model_outline *model, tensor_role role, int32_t layer) {
    bool is_value = role == ROLE_ATTENTION_VALUE;
    int32_t index = is_value ? model->n_values_before[layer] : layer;
    int32_t count = is_value ? model->n_values_before[MAX_LAYERS] : model->n_layers;
    bool is_in_spread = index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
    unsigned met = r->has_imatrix ? WITH_IMATRIX : WITHOUT_IMATRIX;
    met |= model->n_experts == 8 ? WITH_8_EXPERTS : WITHOUT_8_EXPERTS;
    met |= model->n_queries_per_key >= 4 ? WITH_4_QUERIES_PER_KEY : 0;
    met |= index < 2 ? IN_FIRST_2 : 0;
    met |= index < 4 ? IN_FIRST_4 : 0;
    met |= index < count / 16 ? IN_FIRST_16TH : 0;
    met |= index < count / 8 ? IN_FIRST_8TH : 0;
    met |= is_in_spread ? IN_SPREAD : 0;
    return met;
}

static tensor_type listed_type(const mix *m, tensor_role role, unsigned met) {
    for (const exception *e = m->exceptions; e < m->exceptions + MAX_EXCEPTIONS; e++)
        if (e->role == role && (e->conditions & met) == e->conditions)
            return e->type;
    return role == ROLE_OUTPUT ? TYPE_Q6_K : m->base;
}

static tensor_type mixed_type(const recipe *r, const model_outline *model, const gguf_tensor *tensor,
                              tensor_role role) {
    if (role == ROLE_FINE_MATRIX)
        return TYPE_Q8_0;
    if (r->mix->is_for_experts)
        return tensor->shape[2] > 1 ? r->mix->base : TYPE_Q8_0;
    /* In the shapes of Mixtral and of the 70B Llamas attention is a small share, so more bits cost little. */
    if (model->n_experts == 8 && (role == ROLE_ATTENTION_KEY || role == ROLE_ATTENTION_VALUE))
        return TYPE_Q8_0;
    tensor_type type = listed_type(r->mix, role, conditions_met(r, model, role, layer_of(tensor)));
    bool is_70b = model->n_layers == 80 && model->n_queries_per_key > 1;
    return is_70b && role == ROLE_ATTENTION_VALUE && (type == TYPE_Q3_K || type == TYPE_Q4_K) ? TYPE_Q5_K
                                                                                              : type;
}

static tensor_role role_in_mix(const model_outline *model, tensor_role role) {
    return role == ROLE_TOKEN_EMBEDDING && !model->has_output ? ROLE_OUTPUT : role;
}

/* The type that a flag gives a matrix, or NULL. */
static const type_info *pinned_type(recipe *r, const model_outline *model, const gguf_tensor *tensor,
                                    tensor_role role) {
    const type_info *by_rule = NULL;
    for (type_rule *rule = r->rules; !by_rule && rule < r->rules + r->n_rules; rule++) {
        if (regexec(&rule->pattern, tensor->name, 0, NULL, 0) == 0) {
            rule->has_matched = true;
            by_rule = rule->type;
        }
    }
    if (role == ROLE_TOKEN_EMBEDDING && r->embedding_type)
        return r->embedding_type;
    return role_in_mix(model, role) == ROLE_OUTPUT && r->output_type ? r->output_type : by_rule;
}

static const type_info *wanted_type(const recipe *r, const model_source *source, const model_outline *model,
                                    const gguf_tensor *tensor, tensor_role role) {
    const type_info *base = infer_type_info(r->mix->base);
    if (r->is_pure || base->codes.bits == 0 || source_keeps_codes(source, tensor, base))
        return base;
    const type_info *mixed = infer_type_info(mixed_type(r, model, tensor, role_in_mix(model, role)));
    /* Experts that were trained in MXFP4 could only lose by taking more room. */
    const bool keeps_mxfp4 =
        tensor->type->type == TYPE_MXFP4 && tensor->shape[2] > 1 && mixed->codes.bits >= 4;
    return keeps_mxfp4 ? tensor->type : mixed;
}

/* The wanted type if its blocks divide the row, or else one with smaller blocks that is no less exact. */
static const type_info *fitting_type(const type_info *type, int64_t n_cols) {
    while (n_cols % type->block_size != 0) {
        switch (type->type) {
        case TYPE_TQ2_0:
        case TYPE_Q2_K:
        case TYPE_HIGGS2:
        case TYPE_HIGGS3:
        case TYPE_W4A8:
        case TYPE_W4A4:
        case TYPE_Q3_K: type = infer_type_info(TYPE_Q4_0); break;
        case TYPE_HIGGS4:
        case TYPE_NF4:
        case TYPE_IQ4_XS: type = infer_type_info(TYPE_IQ4_NL); break;
        case TYPE_Q4_K: type = infer_type_info(TYPE_Q5_0); break;
        case TYPE_Q5_K: type = infer_type_info(TYPE_Q5_1); break;
        case TYPE_Q6_K: type = infer_type_info(TYPE_Q8_0); break;
        default: type = infer_type_info(TYPE_F16);
        }
    }
    return type;
}

static void warn_of_poor_choice(const recipe *r, const model_outline *model, const convert_options *options) {
    if (r->mix->wants_imatrix && !r->has_imatrix)
        infer_convert_warn(options, "%s loses much without an importance matrix; give --calib or --imatrix",
                           r->mix->name);
    if (r->mix->is_for_experts && !r->is_pure && model->n_experts == 0)
        infer_convert_warn(options, "%s leaves a model without experts at Q8_0; --pure gives every matrix %s",
                           r->mix->name, infer_type_info(r->mix->base)->name);
    if (r->mix->base == TYPE_TQ2_0 && !model->is_ternary)
        infer_convert_warn(options, "%s ruins a model that was not trained with ternary weights",
                           r->mix->name);
}

static infer_status choose_types(conversion *c, recipe *r, infer_error *error) {
    const model_source *source = c->source;
    const convert_options *options = c->options;
    model_outline model;
    TRY(outline_model(&model, source, error));
    size_t n_fallbacks = 0, n_undeclared = 0;
    for (size_t i = 0; i < source->n_tensors; i++) {
        const gguf_tensor *tensor = &source->tensors[i];
        tensor_role role;
        TRY(infer_models_tensor_role(&role, model.architecture, tensor->name, error));
        const type_info *type = infer_type_info(TYPE_F32);
        if (role == ROLE_UNDECLARED) {
            type = tensor->data ? tensor->type : type;
            n_undeclared++;
        } else if (role != ROLE_FLOAT && count_tensor_rows(tensor) > 1) {
            const type_info *pinned = pinned_type(r, &model, tensor, role);
            const type_info *wanted = pinned ? pinned : wanted_type(r, source, &model, tensor, role);
            c->is_free[i] = !pinned;
            type = fitting_type(wanted, tensor->shape[0]);
            n_fallbacks += type != wanted;
        }
        if (type != tensor->type && !tensor->type->is_supported)
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "%s has the type %s, which cannot be read; start from the model's F16 or BF16 file",
                        tensor->name, tensor->type->name);
        c->types[i] = type;
    }

    warn_of_poor_choice(r, &model, options);
    if (n_fallbacks > 0)
        infer_convert_warn(options,
                           "matrices that get a larger type because their rows are not whole blocks: %zu",
                           n_fallbacks);
    if (n_undeclared > 0)
        infer_convert_warn(options, "tensors that the architecture does not use, copied as they are: %zu",
                           n_undeclared);
    for (size_t i = 0; i < r->n_rules; i++)
        if (!r->rules[i].has_matched)
            infer_convert_warn(options, "\"%s\" applies to no matrix", options->tensor_types[i]);
    return INFER_OK;
}

infer_status infer_mix_choose(conversion *c, infer_error *error) {
    recipe r;
    infer_status status = parse_recipe(&r, c->options, error);
    if (status == INFER_OK)
        status = choose_types(c, &r, error);
    release_recipe(&r);
    return status;
}

uint32_t infer_mix_file_type(const conversion *c) {
    const mix *chosen = find_mix(c->options->type);
    if (!infer_mix_is_automatic(chosen->name))
        return chosen->file_type;
    int64_t most_weights = -1;
    for (const mix *m = mixes; m < mixes + COUNT(mixes); m++) {
        int64_t n_weights = 0;
        for (size_t i = 0; i < c->source->n_tensors; i++)
            if (c->types[i] == infer_type_info(m->base))
                n_weights += c->source->tensors[i].shape[0] * count_tensor_rows(&c->source->tensors[i]);
        if (n_weights > most_weights) {
            most_weights = n_weights;
            chosen = m;
        }
    }
    return chosen->file_type;
}
