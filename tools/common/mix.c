/* The mixes are llama-quantize's, so that a name gives the size and quality that people know it by. */
#include "common/mix.h"

#include <regex.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "common/flags.h"
#include "models/models.h"

enum {
    MAX_LAYERS = 1024
};

/* Which attention values and FFN outputs get more bits. */
typedef enum boost {
    BOOST_NONE,
    BOOST_EARLY, /* Q5_K in the first few layers */
    BOOST_SPREAD /* Q6_K in about half of the layers */
} boost;

typedef struct mix {
    const char *name, *alias;
    uint32_t file_type; /* the value of general.file_type */
    tensor_type base;
    boost boost;
} mix;

static const mix mixes[] = {
    {"F32", NULL, 0, TYPE_F32},
    {"F16", NULL, 1, TYPE_F16},
    {"BF16", NULL, 32, TYPE_BF16},
    {"Q8_0", NULL, 7, TYPE_Q8_0},
    {"Q6_K", NULL, 18, TYPE_Q6_K},
    {"Q5_K_M", "Q5_K", 17, TYPE_Q5_K, BOOST_SPREAD},
    {"Q5_K_S", NULL, 16, TYPE_Q5_K},
    {"Q5_1", NULL, 9, TYPE_Q5_1},
    {"Q5_0", NULL, 8, TYPE_Q5_0},
    {"Q4_K_M", "Q4_K", 15, TYPE_Q4_K, BOOST_SPREAD},
    {"Q4_K_S", NULL, 14, TYPE_Q4_K, BOOST_EARLY},
    {"Q4_1", NULL, 3, TYPE_Q4_1},
    {"Q4_0", NULL, 2, TYPE_Q4_0},
};

/* ---- What the user asks for ---- */

typedef struct type_rule {
    regex_t pattern;
    const type_info *type;
    bool has_matched;
} type_rule;

typedef struct recipe {
    const mix *mix;
    bool is_pure;
    const type_info *embedding_type, *output_type; /* or NULL */
    type_rule *rules;
    size_t n_rules;
} recipe;

/* llama-quantize also takes a file type's number. */
static const mix *find_mix(const char *name) {
    int64_t number = -1;
    infer_parse_int(&number, name, 0, UINT32_MAX);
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
    *out = (recipe){find_mix(options->type), options->pure};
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
    int32_t n_layers, n_experts;
    bool has_grouped_queries;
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
    out->n_layers = find_count(source, out->architecture, "block_count");
    out->n_experts = find_count(source, out->architecture, "expert_count");
    int32_t n_kv_heads = find_count(source, out->architecture, "attention.head_count_kv");
    out->has_grouped_queries =
        n_kv_heads > 0 && n_kv_heads < find_count(source, out->architecture, "attention.head_count");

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

/* The first and last eighth, and every third one between. */
static bool is_in_spread(int32_t index, int32_t count) {
    int32_t first_plain = count / 8, end_plain = 7 * count / 8;
    return index < first_plain || index >= end_plain || (index - first_plain) % 3 == 2;
}

static tensor_type boosted(const mix *m, int32_t index, int32_t count, int32_t n_early) {
    if (m->boost == BOOST_SPREAD && is_in_spread(index, count))
        return TYPE_Q6_K;
    return m->boost == BOOST_EARLY && index < n_early ? TYPE_Q5_K : m->base;
}

static tensor_type mixed_type(const mix *m, const model_outline *model, tensor_role role, int32_t layer) {
    /* In the shapes of Mixtral and of the 70B Llamas attention is a small share, so more bits cost little. */
    bool has_8_experts = model->n_experts == 8;
    bool is_70b = model->n_layers == 80 && model->has_grouped_queries;
    switch (role) {
    case ROLE_OUTPUT: return m->base == TYPE_Q8_0 ? TYPE_Q8_0 : TYPE_Q6_K;
    case ROLE_FFN_DOWN: return boosted(m, layer, model->n_layers, model->n_layers / 8);
    case ROLE_ATTENTION_KEY: return has_8_experts ? TYPE_Q8_0 : m->base;
    case ROLE_ATTENTION_OUTPUT: return has_8_experts && m->base == TYPE_Q4_K ? TYPE_Q5_K : m->base;
    case ROLE_ATTENTION_VALUE: {
        tensor_type type = boosted(m, model->n_values_before[layer], model->n_values_before[MAX_LAYERS], 4);
        return has_8_experts ? TYPE_Q8_0 : is_70b && type == TYPE_Q4_K ? TYPE_Q5_K : type;
    }
    default: return m->base;
    }
}

static const type_info *wanted_type(recipe *r, const model_outline *model, const gguf_tensor *tensor,
                                    tensor_role role) {
    const type_info *by_rule = NULL, *base = infer_type_info(r->mix->base);
    for (type_rule *rule = r->rules; !by_rule && rule < r->rules + r->n_rules; rule++) {
        if (regexec(&rule->pattern, tensor->name, 0, NULL, 0) == 0) {
            rule->has_matched = true;
            by_rule = rule->type;
        }
    }
    if (role == ROLE_TOKEN_EMBEDDING && r->embedding_type)
        return r->embedding_type;
    if (role == ROLE_TOKEN_EMBEDDING && !model->has_output)
        role = ROLE_OUTPUT;
    if (role == ROLE_OUTPUT && r->output_type)
        return r->output_type;
    if (by_rule)
        return by_rule;
    if (r->is_pure || base->codes.bits == 0)
        return base;
    return infer_type_info(mixed_type(r->mix, model, role, layer_of(tensor)));
}

/* The wanted type if its blocks divide the row, or else one with smaller blocks that is no less exact. */
static const type_info *fitting_type(const type_info *type, int64_t n_cols) {
    while (n_cols % type->block_size != 0) {
        switch (type->type) {
        case TYPE_Q4_K: type = infer_type_info(TYPE_Q5_0); break;
        case TYPE_Q5_K: type = infer_type_info(TYPE_Q5_1); break;
        case TYPE_Q6_K: type = infer_type_info(TYPE_Q8_0); break;
        default: type = infer_type_info(TYPE_F16);
        }
    }
    return type;
}

PRINTF_LIKE(2)
static void warn(const convert_options *options, const char *format, ...) {
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (options->log)
        options->log(options->user, INFER_LOG_WARNING, message);
}

static infer_status declare_tensors(gguf_writer *writer, const model_source *source, recipe *r,
                                    const convert_options *options, infer_error *error) {
    model_outline model;
    TRY(outline_model(&model, source, error));
    size_t n_fallbacks = 0, n_undeclared = 0;
    for (const gguf_tensor *tensor = source->tensors; tensor < source->tensors + source->n_tensors;
         tensor++) {
        tensor_role role;
        TRY(infer_models_tensor_role(&role, model.architecture, tensor->name, error));
        const type_info *type = infer_type_info(TYPE_F32);
        bool is_vector = tensor->shape[1] == 1 && tensor->shape[2] == 1 && tensor->shape[3] == 1;
        if (role == ROLE_UNDECLARED) {
            type = tensor->data ? tensor->type : type;
            n_undeclared++;
        } else if (role != ROLE_FLOAT && !is_vector) {
            const type_info *wanted = wanted_type(r, &model, tensor, role);
            type = fitting_type(wanted, tensor->shape[0]);
            n_fallbacks += type != wanted;
        }
        if (type != tensor->type && !tensor->type->is_supported)
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "%s has the type %s, which cannot be read; start from the model's F16 or BF16 file",
                        tensor->name, tensor->type->name);
        infer_gguf_add_tensor(writer, tensor->name, type, tensor->n_dims, tensor->shape);
    }
    infer_gguf_set_u32(writer, "general.file_type", r->mix->file_type);

    if (n_fallbacks > 0)
        warn(options, "matrices that get a larger type because their rows are not whole blocks: %zu",
             n_fallbacks);
    if (n_undeclared > 0)
        warn(options, "tensors that the architecture does not use, copied as they are: %zu", n_undeclared);
    for (size_t i = 0; i < r->n_rules; i++)
        if (!r->rules[i].has_matched)
            warn(options, "\"%s\" applies to no matrix", options->tensor_types[i]);
    return infer_gguf_writer_status(writer, error);
}

infer_status infer_mix_declare(gguf_writer *writer, const model_source *source,
                               const convert_options *options, infer_error *error) {
    recipe r;
    infer_status status = parse_recipe(&r, options, error);
    if (status == INFER_OK)
        status = declare_tensors(writer, source, &r, options, error);
    release_recipe(&r);
    return status;
}
