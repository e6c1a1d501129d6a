#include "common/import/tensors.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/import/recipe.h"
#include "models/tensors.h"

#define MXFP4_CODES_SUFFIX  "_blocks"
#define MXFP4_SCALES_SUFFIX "_scales"

typedef struct source_name {
    char text[256];
} source_name;

/* ---- Finding ---- */

static bool is_ignored(const tensor_import *self, const char *name) {
    return mentions(str_from(name), self->config->arch->checkpoint.ignored);
}

infer_status infer_import_find_text_model(tensor_import *self, infer_error *error) {
    const tensor_decl *decl =
        infer_models_find_tensor_decl(self->config->arch->tensors, str_from("token_embd"));
    source_name ending;
    snprintf(ending.text, sizeof ending.text, "%s.weight", decl->source);
    for (size_t i = 0; i < self->checkpoint->n_tensors; i++) {
        const safetensor *tensor = &self->checkpoint->tensors[i];
        str name = str_from(tensor->name);
        if (!str_ends_with(name, str_from(ending.text)) || is_ignored(self, tensor->name))
            continue;
        if (tensor->n_dims != 2 || tensor->shape[0] > MAX_DIMENSION)
            return FAIL(error, INFER_ERROR_FORMAT,
                        "%s: expected a matrix with a row for each token, found %s", tensor->name,
                        infer_models_shape_text(tensor->shape, tensor->n_dims).text);
        self->embedding = tensor;
        self->prefix = (str){name.data, name.length - strlen(ending.text)};
        return INFER_OK;
    }
    return FAIL(error, INFER_ERROR_FORMAT, "%s: this tensor is missing", ending.text);
}

/* The place of one of a declaration's tensors in the checkpoint. */
typedef struct source_query {
    str prefix, pattern;
    int32_t layer;
    const char *suffix;
    bool is_bias, may_be_ternary;
} source_query;

static source_name name_source(const tensor_import *self, const source_query *query, int64_t expert) {
    char layer[48] = "", number[24] = "";
    str before, after;
    if (query->layer != NO_LAYER)
        snprintf(layer, sizeof layer, "%s.%d.", self->config->arch->checkpoint.layers, query->layer);
    if (split_at(&before, &after, query->pattern, '*'))
        snprintf(number, sizeof number, "%lld", (long long)expert);
    source_name name;
    if (snprintf(name.text, sizeof name.text, "%.*s%s%.*s%s%.*s%s", STR_ARGS(query->prefix), layer,
                 STR_ARGS(before), number, STR_ARGS(after), query->suffix) < 0)
        name.text[0] = '\0';
    return name;
}

/* A module's weights, as floats or as the codes of GPTQ or AWQ, or its bias. */
static const safetensor *find_source(const tensor_import *self, const source_query *query, int64_t expert) {
    const safetensor *found = infer_safetensors_find(self->checkpoint, name_source(self, query, expert).text);
    if (found || strcmp(query->suffix, ".weight") != 0)
        return found;
    source_query packed = *query;
    packed.suffix = PACKED_SUFFIX;
    return infer_safetensors_find(self->checkpoint, name_source(self, &packed, expert).text);
}

/* Tries each of the declared names, with each ending that checkpoints give a weight or a bias. The output
 * matrix and a classifier may lie outside the model proper, under some shorter prefix. If none is found,
 * `out` is the first. */
static bool locate(source_query *out, const tensor_import *self, const tensor_decl *decl, bool is_bias,
                   int32_t layer) {
    static const char *const endings[2][5] = {{".weight", "", ".gamma", MXFP4_CODES_SUFFIX},
                                              {".bias", "_bias", ".beta"}};
    const char *choices = decl->source;
    size_t shortest = decl->role == ROLE_OUTPUT || decl->flags & CLASSIFIER ? 0 : self->prefix.length;
    for (str pattern; take_choice(&pattern, &choices);)
        for (size_t length = shortest; length <= self->prefix.length; length++)
            for (const char *const *ending = endings[is_bias]; *ending; ending++) {
                *out = (source_query){{self->prefix.data, length}, pattern, layer, *ending};
                if (find_source(self, out, 0))
                    return true;
            }
    *out = (source_query){{self->prefix.data, shortest},
                          {decl->source, strcspn(decl->source, "|")},
                          layer,
                          decl->flags & FULL_NAME ? "" : endings[is_bias][0]};
    return false;
}

/* ---- Planning ---- */

/* Axes of length 1 do not count: a convolution has one in the middle. */
static bool has_shape(const safetensor *source, const int64_t *shape, int32_t n_dims) {
    for (int32_t i = 0, j = 0;; i++, j++) {
        while (i < source->n_dims && source->shape[i] == 1)
            i++;
        while (j < n_dims && shape[j] == 1)
            j++;
        if (i == source->n_dims || j == n_dims)
            return i == source->n_dims && j == n_dims;
        if (source->shape[i] != shape[j])
            return false;
    }
}

static infer_status check_shape(const safetensor *source, const int64_t *shape, int32_t n_dims,
                                infer_error *error) {
    if (has_shape(source, shape, n_dims))
        return INFER_OK;
    return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %s by config.json, found %s", source->name,
                infer_models_shape_text(shape, n_dims).text,
                infer_models_shape_text(source->shape, source->n_dims).text);
}

static infer_status check_floats(const safetensor *source, const tensor_recipe *recipe,
                                 const expected_tensor *wanted, infer_error *error) {
    if (!source->type && !(recipe->fp8 && is_fp8(source)))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: unsupported dtype %s; weights must be F32, F16 or BF16", source->name,
                    source->dtype);
    const bool transposed = recipe->transforms & TRANSPOSE;
    int64_t shape[] = {wanted->shape[2], transposed ? recipe->cols.length : recipe->rows.length,
                       transposed ? recipe->rows.length : recipe->cols.length};
    int32_t n_dims = recipe->n_sources > 1 ? 2 : wanted->n_dims;
    if (recipe->transforms & (HEAD_KEYS | HEAD_VALUES)) { /* the heads' matrices are stacked into one */
        shape[1] *= shape[0];
        n_dims = 2;
    }
    return check_shape(source, shape + COUNT(shape) - n_dims, n_dims, error);
}

/* The value heads are the last part of an axis of `length`, or all of it. */
static regrouping tile_heads(const hparams *hp, int64_t length) {
    int64_t span = length < hp->delta_value_width ? length : hp->delta_value_width;
    return (regrouping){length - span, hp->n_delta_key_heads, hp->n_delta_value_heads / hp->n_delta_key_heads,
                        span / hp->n_delta_value_heads};
}

/* A bias or a gain is a row with a value for each output, so what acts on a matrix's rows acts on its
 * columns. */
static infer_status plan_axes(tensor_recipe *recipe, const expected_tensor *wanted, bool is_vector,
                              const hparams *hp, infer_error *error) {
    const uint32_t transforms = recipe->transforms;
    recipe->cols = (source_axis){wanted->shape[0], .step = 1};
    recipe->rows = (source_axis){wanted->shape[1], .step = 1};
    source_axis *outputs = is_vector ? &recipe->cols : &recipe->rows;
    const int64_t n_outputs = outputs->length;
    if (transforms & (FIRST_IF_FUSED | SECOND_IF_FUSED)) {
        const int64_t second = transforms & ALTERNATING ? 1 : n_outputs;
        *outputs = (source_axis){2 * n_outputs, transforms & SECOND_IF_FUSED ? second : 0,
                                 transforms & ALTERNATING ? 2 : 1};
    }
    if (transforms & HEAD_KEYS)
        recipe->cols.length += hp->latent.value_size;
    if (transforms & HEAD_VALUES) {
        outputs->first = infer_models_dimension(hp, DIM_UNTURNED_HEAD);
        outputs->length += outputs->first;
    }

    regrouping *order = &outputs->order;
    if (transforms & PAIR_HALVES)
        *order = (regrouping){0, 2, hp->key_size / 2, 1};
    if (transforms & GROUP_QKV)
        *order = (regrouping){0, hp->n_heads, 3, hp->key_size};
    if (transforms & TILE_HEADS)
        *order = tile_heads(hp, n_outputs);
    if (transforms & TILE_HEAD_COLS)
        recipe->cols.order = tile_heads(hp, wanted->shape[0]);
    if (order->run && (n_outputs - order->first) % (order->a * order->b * order->run) != 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: its rows do not divide into the heads of config.json",
                    wanted->name);
    return INFER_OK;
}

static tensor_recipe *add_tensor(tensor_import *self, const expected_tensor *wanted, const type_info *type) {
    gguf_tensor *tensor = &self->tensors[self->n_tensors];
    *tensor = (gguf_tensor){.type = type, .n_dims = wanted->n_dims};
    memcpy(tensor->name, wanted->name, sizeof tensor->name);
    memcpy(tensor->shape, wanted->shape, sizeof tensor->shape);
    return &self->recipes[self->n_tensors++];
}

static void mark_used(tensor_import *self, const safetensor *source) {
    if (source)
        self->is_used[source - self->checkpoint->tensors] = true;
}

static infer_status plan_packed(tensor_import *self, tensor_recipe *recipe, int64_t index,
                                const expected_tensor *wanted, infer_error *error) {
    const safetensor *codes = recipe->sources[index];
    if (wanted->n_dims == 1 || wanted->shape[2] != recipe->n_sources ||
        recipe->transforms & (HEAD_KEYS | HEAD_VALUES))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: only single matrices are read as GPTQ or AWQ; use the original checkpoint",
                    codes->name);
    if (!recipe->packed)
        recipe->packed = infer_arena_alloc(self->memory, (size_t)recipe->n_sources, sizeof *recipe->packed);
    if (!recipe->packed)
        return FAIL_MEMORY(error, "the list of tensors");
    packed_matrix *matrix = &recipe->packed[index];
    TRY(infer_packed_open(matrix, self->checkpoint, codes, &self->config->scheme, recipe->rows.length,
                          wanted->shape[0], error));
    mark_used(self, matrix->zeros);
    mark_used(self, matrix->scales);
    mark_used(self, matrix->groups);
    mark_used(self, matrix->zero_bias);
    recipe->traits |= matrix->traits;
    recipe->transforms &= ~(uint32_t)TRANSPOSE; /* GPT-2's matrices are turned before they are packed */
    return INFER_OK;
}

/* Codes are kept only if each matrix has them, and its blocks move whole. */
static const type_info *settle_packed_type(tensor_recipe *recipe) {
    bool is_whole = recipe->cols.order.first % PACKED_BLOCK_SIZE == 0 &&
                    recipe->cols.order.run % PACKED_BLOCK_SIZE == 0 &&
                    !(recipe->transforms & (ADD_ONE | NEGATE_EXP));
    for (int64_t i = 0; i < recipe->n_sources; i++)
        is_whole &= recipe->packed[i].codes != NULL;
    if (!is_whole)
        recipe->traits |= PACKED_SPLITS_BLOCKS;
    const type_info *type = infer_packed_type(recipe->traits);
    return type ? type : infer_type_info(TYPE_F16);
}

static infer_status plan_mxfp4(tensor_import *self, tensor_recipe *recipe, const source_query *query,
                               const expected_tensor *wanted, infer_error *error) {
    source_query beside = *query;
    beside.suffix = MXFP4_SCALES_SUFFIX;
    const safetensor *codes = recipe->sources[0], *scales = find_source(self, &beside, 0);
    const int32_t block_size = infer_type_info(TYPE_MXFP4)->block_size;
    if (!scales)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: this tensor is missing",
                    name_source(self, &beside, 0).text);
    if (!safetensor_holds_bytes(codes) || !safetensor_holds_bytes(scales) ||
        !(recipe->transforms & TRANSPOSE) || wanted->shape[0] % block_size != 0 ||
        recipe->cols.length != wanted->shape[0])
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: only stacked experts in whole blocks of U8 are read as MXFP4", codes->name);
    const int64_t shape[] = {wanted->shape[2], recipe->rows.length, wanted->shape[0] / block_size,
                             block_size / 2};
    TRY(check_shape(codes, shape, COUNT(shape), error));
    TRY(check_shape(scales, shape, COUNT(shape) - 1, error));
    mark_used(self, scales);
    recipe->mxfp4_scales = scales;
    recipe->transforms &= ~(uint32_t)TRANSPOSE; /* as with GPTQ, they are turned before they are packed */
    return INFER_OK;
}

static infer_status plan_fp8(tensor_import *self, tensor_recipe *recipe, int64_t index,
                             const expected_tensor *wanted, infer_error *error) {
    const safetensor *values = recipe->sources[index];
    if (!recipe->fp8)
        recipe->fp8 = infer_arena_alloc(self->memory, (size_t)recipe->n_sources, sizeof *recipe->fp8);
    if (!recipe->fp8)
        return FAIL_MEMORY(error, "the list of tensors");
    fp8_matrix *matrix = &recipe->fp8[index];
    TRY(infer_fp8_open(matrix, self->checkpoint, values, &self->config->scheme, error));
    TRY(check_floats(values, recipe, wanted, error));
    if (values->shape[1] != (recipe->transforms & TRANSPOSE ? recipe->rows : recipe->cols).length)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: its rows are of the wrong length", values->name);
    mark_used(self, matrix->scales);
    mark_used(self, matrix->input_scale);
    return INFER_OK;
}

/* Checks a source, and settles how its values are coded. */
static infer_status plan_source(tensor_import *self, tensor_recipe *recipe, const source_query *query,
                                int64_t index, const expected_tensor *wanted, infer_error *error) {
    const safetensor *source = recipe->sources[index];
    const quant_scheme *scheme = &self->config->scheme;
    if (str_ends_with(str_from(source->name), str_from(PACKED_SUFFIX)))
        return plan_packed(self, recipe, index, wanted, error);
    if (strcmp(query->suffix, MXFP4_CODES_SUFFIX) == 0)
        return plan_mxfp4(self, recipe, query, wanted, error);
    if (scheme->packing == PACKING_FP8 && is_fp8(source))
        return plan_fp8(self, recipe, index, wanted, error);
    if (query->may_be_ternary && is_ternary_packing(scheme->packing)) {
        TRY(infer_ternary_open(&recipe->ternary, self->checkpoint, source, scheme, recipe->rows.length,
                               recipe->cols.length, error));
        mark_used(self, recipe->ternary.stored_scale);
    }
    return recipe->ternary.source ? INFER_OK : check_floats(source, recipe, wanted, error);
}

static infer_status plan_tensor(tensor_import *self, const expected_tensor *wanted, const source_query *query,
                                uint32_t transforms, const hparams *hp, infer_error *error) {
    const bool is_per_expert = memchr(query->pattern.data, '*', query->pattern.length) != NULL;
    const bool is_vector = query->is_bias || wanted->n_dims == 1;
    if (is_per_expert)
        transforms &= ~(uint32_t)(FIRST_IF_FUSED | SECOND_IF_FUSED);
    if (is_vector)
        transforms &= ~(uint32_t)TRANSPOSE;
    tensor_recipe recipe = {.n_sources = is_per_expert ? wanted->shape[2] : 1, .transforms = transforms};
    TRY(plan_axes(&recipe, wanted, is_vector, hp, error));
    recipe.sources = infer_arena_alloc(self->memory, (size_t)recipe.n_sources, sizeof(const safetensor *));
    if (!recipe.sources)
        return FAIL_MEMORY(error, "the list of tensors");
    const type_info *type = NULL;
    for (int64_t i = 0; i < recipe.n_sources; i++) {
        const safetensor *source = recipe.sources[i] = find_source(self, query, i);
        if (!source)
            return FAIL(error, INFER_ERROR_FORMAT, "%s: this tensor is missing",
                        name_source(self, query, i).text);
        TRY(plan_source(self, &recipe, query, i, wanted, error));
        mark_used(self, source);
        type = source->type;
    }
    const bool is_coded = recipe.packed || recipe.fp8 || recipe.mxfp4_scales || recipe.ternary.source;
    if (recipe.packed)
        type = settle_packed_type(&recipe);
    else if (is_coded)
        type = infer_type_info(recipe.mxfp4_scales ? TYPE_MXFP4 : TYPE_F32);

    *add_tensor(self, wanted, type) = recipe;
    if (recipe.packed)
        infer_import_discard(self, self->n_tensors - 1); /* the scales and zero points have been read */
    if (!is_per_expert && !recipe.transforms && !is_coded) {
        self->tensors[self->n_tensors - 1].data = recipe.sources[0]->data;
        self->tensors[self->n_tensors - 1].n_bytes = recipe.sources[0]->n_bytes;
    }
    return INFER_OK;
}

static bool is_copy(const safetensor *a, const safetensor *b) {
    return a->type == b->type && a->n_bytes == b->n_bytes && memcmp(a->data, b->data, a->n_bytes) == 0;
}

/* A tied output matrix is left out if the architecture allows it, even where the checkpoint repeats it. */
static infer_status plan_tied_output(tensor_import *self, const expected_tensor *wanted,
                                     const safetensor *copy, const hparams *hp, infer_error *error) {
    mark_used(self, copy);
    if (copy)
        infer_safetensors_discard(self->checkpoint, copy); /* it was read only to compare */
    const source_query embedding = {self->prefix, str_from(self->embedding->name + self->prefix.length),
                                    NO_LAYER, ""};
    return wanted->is_required ? plan_tensor(self, wanted, &embedding, 0, hp, error) : INFER_OK;
}

/* Those of the declaration that apply to this architecture. */
static uint32_t transforms_of(const tensor_decl *decl, const architecture *arch) {
    uint32_t transforms = decl->transforms & ~(uint32_t)AS_STORED;
    if (arch->checkpoint.gains_lack_one && str_ends_with(str_from(decl->name), str_from("_norm")) &&
        !(decl->transforms & AS_STORED))
        transforms |= ADD_ONE;
    return arch->pairing == ROPE_ADJACENT ? transforms : transforms & ~(uint32_t)PAIR_HALVES;
}

infer_status infer_import_plan_matrix(tensor_recipe *out, const expected_tensor *wanted,
                                      const tensor_decl *decl, const architecture *arch, const hparams *hp,
                                      infer_error *error) {
    *out = (tensor_recipe){.transforms = transforms_of(decl, arch)};
    return plan_axes(out, wanted, false, hp, error);
}

static infer_status plan_stored(tensor_import *self, const tensor_decl *decl, bool is_bias, const hparams *hp,
                                int32_t layer, infer_error *error) {
    expected_tensor wanted;
    source_query query;
    const bool is_classifier = decl->flags & CLASSIFIER, is_output = decl->role == ROLE_OUTPUT && !is_bias;
    if (!infer_models_expect_tensor(&wanted, decl, is_bias, hp, layer) ||
        (is_classifier && hp->pooling != POOLING_RANK))
        return INFER_OK;
    const safetensor *found =
        locate(&query, self, decl, is_bias, layer) ? find_source(self, &query, 0) : NULL;
    if (wanted.is_idle) {
        mark_used(self, found);
        return INFER_OK;
    }
    if (is_output && self->config->ties_output && (!found || is_copy(found, self->embedding)))
        return plan_tied_output(self, &wanted, found, hp, error);
    /* A file may lack these two, but not a checkpoint that is meant to generate, or to classify. */
    const bool is_needed =
        wanted.is_required || (is_output && hp->pooling == POOLING_NONE) || (is_classifier && !is_bias);
    if (!found && !is_needed)
        return INFER_OK;
    query.is_bias = is_bias;
    query.may_be_ternary = !is_bias && layer != NO_LAYER && role_is_product(decl->role) &&
                           wanted.n_dims == 2 && !(decl->transforms & TRANSPOSE);
    return plan_tensor(self, &wanted, &query, transforms_of(decl, self->config->arch), hp, error);
}

static void plan_computed(tensor_import *self, const tensor_decl *decl, const hparams *hp,
                          const imported_rope *rope) {
    expected_tensor wanted;
    for (size_t i = 0; i < COUNT(rope->divisors); i++)
        if (rope->divisors[i].name && strcmp(rope->divisors[i].name, decl->name) == 0 &&
            infer_models_expect_tensor(&wanted, decl, false, hp, NO_LAYER))
            add_tensor(self, &wanted, infer_type_info(TYPE_F32))->computed = rope->divisors[i].values;
}

static infer_status plan_table(tensor_import *self, const tensor_tables tables, const hparams *hp,
                               int32_t layer, const imported_rope *rope, infer_error *error) {
    const tensor_decl *decl;
    for (size_t i = 0; (decl = infer_models_tensor_decl(tables, i)); i++) {
        if (decl->source) {
            TRY(plan_stored(self, decl, false, hp, layer, error));
            TRY(plan_stored(self, decl, true, hp, layer, error));
        } else {
            plan_computed(self, decl, hp, rope);
        }
    }
    return INFER_OK;
}

/* Layers that predict further tokens may follow the model's own. */
static bool is_of_draft_layer(const tensor_import *self, const char *name, int32_t n_layers) {
    const double n_drafting =
        json_number_value(infer_import_config_get(self->config, "num_nextn_predict_layers|num_mtp_layers"));
    source_name start;
    snprintf(start.text, sizeof start.text, "%.*s%s.", STR_ARGS(self->prefix),
             self->config->arch->checkpoint.layers);
    if (!str_starts_with(str_from(name), str_from(start.text)))
        return false;
    const long layer = strtol(name + strlen(start.text), NULL, 10);
    return layer >= n_layers && (double)layer < n_layers + n_drafting;
}

static infer_status check_all_used(const tensor_import *self, int32_t n_layers, infer_error *error) {
    for (size_t i = 0; i < self->checkpoint->n_tensors; i++) {
        const char *name = self->checkpoint->tensors[i].name;
        bool is_other_modality = self->config->is_multimodal &&
                                 !str_starts_with(str_from(name), self->prefix) &&
                                 !mentions(str_from(name), "lm_head.|score.");
        if (!self->is_used[i] && !is_other_modality && !is_ignored(self, name) &&
            !is_of_draft_layer(self, name, n_layers))
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "%s: a %s model with this config has no such tensor, and leaving it out could change "
                        "the results",
                        name, self->config->arch->name);
    }
    return INFER_OK;
}

infer_status infer_import_plan_tensors(tensor_import *self, const model_hparams *hp,
                                       const imported_rope *rope, infer_error *error) {
    const architecture *arch = self->config->arch;
    size_t n_decls = infer_models_count_tensor_decls(arch->tensors);
    for (sublayer_kind kind = 0; kind < N_SUBLAYERS; kind++)
        n_decls +=
            infer_models_count_tensor_decls(arch->sublayers[kind].tensors) * (size_t)hp->model.n_layers;
    const size_t capacity = 2 * n_decls; /* with biases */
    self->tensors = infer_arena_alloc(self->memory, capacity, sizeof *self->tensors);
    self->recipes = infer_arena_alloc(self->memory, capacity, sizeof *self->recipes);
    self->is_used = infer_arena_alloc(self->memory, self->checkpoint->n_tensors, sizeof *self->is_used);
    if (!self->tensors || !self->recipes || !self->is_used)
        return FAIL_MEMORY(error, "the list of tensors");

    TRY(plan_table(self, arch->tensors, &hp->model, NO_LAYER, rope, error));
    for (int32_t i = 0; i < hp->model.n_layers; i++)
        for (sublayer_kind kind = 0; kind < N_SUBLAYERS; kind++)
            TRY(plan_table(self, arch->sublayers[kind].tensors, &hp->layers[i], i, rope, error));
    return check_all_used(self, hp->model.n_layers, error);
}
