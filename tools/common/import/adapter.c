/* A module is found among the declared sources of the model's tensors. What importing does to the rows of
 * such a tensor it does to those of B, and what it does to the columns, to those of A. */
#include "common/import/adapter.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/import/adapter_config.h"
#include "common/import/recipe.h"
#include "common/json_file.h"
#include "low_rank.h"
#include "models/adapter_file.h"

#define WEIGHTS_NAME "adapter_model.safetensors"
#define PICKLE_NAME  "adapter_model.bin" /* what older releases of PEFT wrote */
#define PEFT_PREFIX  "base_model.model."

/* Of a multimodal model only the language model is imported, and these take no part in its results. */
#define OTHER_MODALITIES                                                                                     \
    "vision_tower.|vision_model.|visual.|embed_vision.|multi_modal_projector.|audio_tower.|embed_audio."

enum {
    MAX_NAME_BYTES = 256,
    PIECE_ROWS = 64
};

/* How the names of a pair end. */
typedef struct pair_form {
    const char *a, *b;
    bool is_table;
} pair_form;

static const pair_form forms[] = {{".lora_A.weight", ".lora_B.weight", false},
                                  {".lora_embedding_A", ".lora_embedding_B", true}};

typedef struct module_pair {
    str module; /* as the base model names it */
    const safetensor *a, *b;
    bool is_table;
} module_pair;

typedef struct adapter_import {
    arena memory;
    declared_model model;
    adapter_config *config;
    safetensors *weights;
    gguf_writer *writer;
    tensor_import plan; /* A, then B, of each target */
    double *factors;    /* by target */
    json_t *claims;     /* from each target's name to that of its A */
    size_t tensors_capacity, recipes_capacity, factors_capacity;
} adapter_import;

/* ---- From a module to its declarations ---- */

static bool ends_in_words(str name, str ending) {
    return str_ends_with(name, ending) &&
           (name.length == ending.length || name.data[name.length - ending.length - 1] == '.');
}

/* Moves `module` past "LAYERS.N." and returns N. The name is followed by a NUL, sooner or later. */
static int32_t take_layer(str *module, const char *layers) {
    for (size_t end = 0; end < module->length; end++) {
        if (module->data[end] != '.' || !ends_in_words((str){module->data, end}, str_from(layers)))
            continue;
        const char *number = module->data + end + 1;
        const size_t n_digits = strspn(number, "0123456789"), n_taken = end + n_digits + 2;
        if (n_digits == 0 || n_digits > 6 || number[n_digits] != '.' || n_taken > module->length)
            continue;
        *module = (str){module->data + n_taken, module->length - n_taken};
        return (int32_t)strtol(number, NULL, 10);
    }
    return NO_LAYER;
}

/* Outside the layers, any prefix may come first. */
static bool is_source_of(const tensor_decl *decl, str name, int32_t layer) {
    const char *choices = decl->source;
    for (str source; take_choice(&source, &choices);)
        if (layer == NO_LAYER ? ends_in_words(name, source) : str_equal(name, source))
            return true;
    return false;
}

/* ---- Planning ---- */

static infer_status check_shape(const safetensor *tensor, int64_t n_rows, int64_t n_cols,
                                infer_error *error) {
    const int64_t shape[] = {n_rows, n_cols};
    if (tensor->n_dims != 2 || memcmp(tensor->shape, shape, sizeof shape) != 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %s, found %s; is the adapter for another model?",
                    tensor->name, infer_models_shape_text(shape, 2).text,
                    infer_models_shape_text(tensor->shape, tensor->n_dims).text);
    if (!tensor->type)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: unsupported dtype %s; weights must be F32, F16 or BF16", tensor->name,
                    tensor->dtype);
    return INFER_OK;
}

static infer_status add_half(adapter_import *self, const char *target, const char *suffix,
                             const safetensor *source, tensor_recipe recipe, infer_error *error) {
    const bool is_transposed = recipe.transforms & TRANSPOSE;
    const int64_t n_rows = recipe.rows.length, n_cols = recipe.cols.length;
    TRY(check_shape(source, is_transposed ? n_cols : n_rows, is_transposed ? n_rows : n_cols, error));
    tensor_import *plan = &self->plan;
    gguf_tensor tensor = {.type = infer_type_info(TYPE_F32), 2, {n_cols, n_rows, 1, 1}};
    infer_text_append(tensor.name, sizeof tensor.name, "%s%s", target, suffix);
    recipe.n_sources = 1;
    recipe.sources = infer_arena_alloc(&self->memory, 1, sizeof(const safetensor *));
    if (!recipe.sources ||
        !infer_reserve(NULL, &plan->tensors, &self->tensors_capacity, plan->n_tensors + 1, sizeof tensor) ||
        !infer_reserve(NULL, &plan->recipes, &self->recipes_capacity, plan->n_tensors + 1, sizeof recipe))
        return FAIL_MEMORY(error, "the list of tensors");
    recipe.sources[0] = source;
    plan->tensors[plan->n_tensors] = tensor;
    plan->recipes[plan->n_tensors++] = recipe;
    return INFER_OK;
}

static infer_status claim_target(adapter_import *self, const char *target, const safetensor *source,
                                 infer_error *error) {
    const json_t *earlier = json_object_get(self->claims, target);
    if (earlier)
        return FAIL(error, INFER_ERROR_FORMAT, "%s and %s adapt the same matrix", json_string_value(earlier),
                    source->name);
    if (json_object_set_new(self->claims, target, json_string_nocheck(source->name)) != 0)
        return FAIL_MEMORY(error, "the list of tensors");
    return INFER_OK;
}

/* PEFT's A and B face the same way whether or not the module stores its matrix transposed. */
static infer_status add_pair(adapter_import *self, const module_pair *pair, const char *target,
                             const tensor_recipe *whole, infer_error *error) {
    const source_axis ranks = {pair->a->n_dims > 0 ? pair->a->shape[0] : 0, .step = 1};
    if (ranks.length < 1 || ranks.length > MAX_TOTAL_RANK)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: the rank must be from 1 to %d, not %lld",
                    pair->a->name, MAX_TOTAL_RANK, (long long)ranks.length);
    TRY(claim_target(self, target, pair->a, error));
    const size_t index = self->plan.n_tensors / 2;
    if (!infer_reserve(NULL, &self->factors, &self->factors_capacity, index + 1, sizeof *self->factors))
        return FAIL_MEMORY(error, "the list of tensors");
    TRY(infer_adapter_config_factor(&self->factors[index], self->config, pair->module, ranks.length, error));
    const tensor_recipe a = pair->is_table ? (tensor_recipe){.rows = whole->rows, ranks, TRANSPOSE}
                                           : (tensor_recipe){.rows = ranks, whole->cols},
                        b = {.rows = pair->is_table ? whole->cols : whole->rows, ranks};
    TRY(add_half(self, target, ADAPTER_A_SUFFIX, pair->a, a, error));
    return add_half(self, target, ADAPTER_B_SUFFIX, pair->b, b, error);
}

static infer_status plan_target(adapter_import *self, const module_pair *pair, const tensor_decl *decl,
                                const expected_tensor *wanted, const hparams *hp, infer_error *error) {
    matrix_place place;
    const infer_status status = infer_models_find_matrix(&place, &self->model, wanted->name, error);
    if (status != INFER_OK) {
        infer_error_prefix(error, "%.*s", STR_ARGS(pair->module));
        return status;
    }
    if (place.is_table != pair->is_table)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: %s is %s embedding", pair->a->name, wanted->name,
                    place.is_table ? "an" : "no");
    tensor_recipe whole;
    TRY(infer_import_plan_matrix(&whole, wanted, decl, self->model.arch, hp, error));
    if (whole.rows.length != wanted->shape[1] || whole.cols.length != wanted->shape[0])
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%.*s: the model has only a part of this module in %s",
                    STR_ARGS(pair->module), wanted->name);
    return add_pair(self, pair, wanted->name, &whole, error);
}

/* Whether importing the model left the module out. A classifier's are among those unless the model has it. */
static bool is_left_out(const adapter_import *self, str module, const tensor_decl *decl, const char *target) {
    return mentions(module, self->model.arch->checkpoint.ignored) &&
           !(decl && decl->flags & CLASSIFIER && infer_gguf_find_tensor(self->model.file, target));
}

static infer_status plan_module(adapter_import *self, const module_pair *pair, infer_error *error) {
    const declared_model *model = &self->model;
    str name = pair->module;
    const int32_t layer = take_layer(&name, model->arch->checkpoint.layers);
    for (sublayer_kind kind = 0; kind < N_SUBLAYERS && layer < model->hp.model.n_layers; kind++) {
        const hparams *hp = layer == NO_LAYER ? &model->hp.model : &model->hp.layers[layer];
        const tensor_decl *const *tables =
            layer == NO_LAYER ? model->arch->tensors : model->arch->sublayers[kind].tensors;
        const tensor_decl *decl;
        expected_tensor wanted;
        for (size_t i = 0; (decl = infer_models_tensor_decl(tables, i)); i++)
            if (is_source_of(decl, name, layer) &&
                infer_models_expect_tensor(&wanted, decl, false, hp, layer))
                return wanted.is_idle || is_left_out(self, pair->module, decl, wanted.name)
                           ? INFER_OK
                           : plan_target(self, pair, decl, &wanted, hp, error);
    }
    if (is_left_out(self, pair->module, NULL, NULL))
        return INFER_OK;
    if (mentions(pair->module, ".experts"))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%.*s: routed experts cannot be adapted",
                    STR_ARGS(pair->module));
    return FAIL(error, INFER_ERROR_FORMAT,
                "%.*s: this %s model has no such module; is the adapter for another?", STR_ARGS(pair->module),
                model->arch->name);
}

static str without_suffix(str name, const char *suffix) {
    return (str){name.data, name.length - strlen(suffix)};
}

/* Beside an adapted embedding or output matrix, PEFT saves a copy of the base's, which training left alone.
 */
static bool is_copy_of_base(str name) {
    return str_ends_with(name, str_from(".base_layer.weight")) ||
           str_ends_with(name, str_from(".base_layer.bias"));
}

static infer_status plan_source(adapter_import *self, const safetensor *tensor, infer_error *error) {
    const str name = str_from(tensor->name);
    if (name.length > MAX_NAME_BYTES)
        return FAIL(error, INFER_ERROR_FORMAT, "%.*s: the name is over %d bytes long", STR_ARGS(name),
                    MAX_NAME_BYTES);
    const char *replacing_key = infer_adapter_config_replacing_key(self->config);
    if ((is_copy_of_base(name) && !replacing_key) || mentions(name, OTHER_MODALITIES))
        return INFER_OK;
    for (const pair_form *form = forms; form < forms + COUNT(forms); form++) {
        const bool is_a = str_ends_with(name, str_from(form->a));
        if (!is_a && !str_ends_with(name, str_from(form->b)))
            continue;
        const str stem = without_suffix(name, is_a ? form->a : form->b);
        const size_t n_skipped = str_starts_with(stem, str_from(PEFT_PREFIX)) ? strlen(PEFT_PREFIX) : 0;
        const module_pair pair = {{stem.data + n_skipped, stem.length - n_skipped},
                                  infer_safetensors_find_part(self->weights, stem, form->a),
                                  infer_safetensors_find_part(self->weights, stem, form->b),
                                  form->is_table};
        if (!pair.a || !pair.b)
            return FAIL(error, INFER_ERROR_FORMAT, "%.*s%s: this tensor is missing", STR_ARGS(stem),
                        is_a ? form->b : form->a);
        return is_a ? plan_module(self, &pair, error) : INFER_OK;
    }
    if (replacing_key)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: replacing the model's tensors, as \"%s\" asks, is not supported; merge the adapter "
                    "into its model with PEFT, and convert that",
                    tensor->name, replacing_key);
    return FAIL(
        error, INFER_ERROR_UNSUPPORTED,
        "%s: an adapter may only have pairs of lora_A and lora_B, and leaving this tensor out could change "
        "the results",
        tensor->name);
}

static infer_status plan_sources(adapter_import *self, infer_error *error) {
    for (size_t i = 0; i < self->weights->n_tensors; i++)
        TRY(plan_source(self, &self->weights->tensors[i], error));
    return self->plan.n_tensors > 0
               ? INFER_OK
               : FAIL(error, INFER_ERROR_FORMAT, "it adapts nothing in the language model");
}

/* ---- Writing ---- */

static infer_status write_tensor(adapter_import *self, size_t index, float factor, infer_error *error) {
    const int64_t n_cols = self->plan.tensors[index].shape[0], n_rows = self->plan.tensors[index].shape[1];
    float *piece = infer_alloc(NULL, (size_t)n_cols, PIECE_ROWS * sizeof *piece);
    infer_status status = piece ? INFER_OK : FAIL_MEMORY(error, "the adapter");
    for (int64_t first = 0; status == INFER_OK && first < n_rows; first += PIECE_ROWS) {
        const int64_t n = n_rows - first < PIECE_ROWS ? n_rows - first : PIECE_ROWS;
        status = infer_import_read_rows(piece, &self->plan, index, first, n, error);
        for (int64_t i = 0; i < n * n_cols; i++)
            piece[i] *= factor;
        if (status == INFER_OK)
            status = infer_gguf_write_data(self->writer, piece, (size_t)(n * n_cols) * sizeof *piece, error);
    }
    infer_release(NULL, piece);
    return status;
}

static float alpha_of(const adapter_import *self, size_t target) {
    return (float)(self->factors[target] * (double)self->plan.tensors[2 * target + 1].shape[0]);
}

/* A file has one alpha, which is the first pair's. Where another's differs, its B makes up for that. */
static infer_status write_file(adapter_import *self, gguf_sink_fn *sink, void *user, infer_error *error) {
    const float alpha = alpha_of(self, 0) != 0 ? alpha_of(self, 0) : 1;
    TRY(infer_gguf_writer_create(&self->writer, NULL, error));
    infer_gguf_set_string(self->writer, "general.architecture", str_from(self->model.arch->name));
    infer_gguf_set_string(self->writer, "general.type", str_from("adapter"));
    infer_gguf_set_string(self->writer, "adapter.type", str_from("lora"));
    infer_gguf_set_f32(self->writer, ADAPTER_ALPHA_KEY, alpha);
    for (const gguf_tensor *t = self->plan.tensors; t < self->plan.tensors + self->plan.n_tensors; t++)
        infer_gguf_add_tensor(self->writer, t->name, t->type, t->n_dims, t->shape);
    TRY(infer_gguf_write_header(self->writer, sink, user, error));
    for (size_t i = 0; i < self->plan.n_tensors; i++)
        TRY(write_tensor(self, i, i % 2 ? alpha_of(self, i / 2) / alpha : 1, error));
    return infer_gguf_write_end(self->writer, error);
}

static infer_status import(adapter_import *self, const char *folder, const gguf_file *model,
                           infer_error *error) {
    TRY(infer_models_declare(&self->model, model, &self->memory, error));
    TRY(infer_adapter_config_load(&self->config, folder, error));
    if (!infer_folder_has(folder, WEIGHTS_NAME) && infer_folder_has(folder, PICKLE_NAME))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s/" PICKLE_NAME
                    ": PyTorch's .bin files are not read, so save the adapter as safetensors",
                    folder);
    TRY(infer_safetensors_open_file(&self->weights, folder, WEIGHTS_NAME, error));
    const infer_status status = plan_sources(self, error);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s", folder);
    return status;
}

infer_status infer_import_adapter(const char *folder, const gguf_file *model, gguf_sink_fn *sink, void *user,
                                  infer_error *error) {
    adapter_import self = {.claims = json_object()};
    infer_status status = import(&self, folder, model, error);
    if (status == INFER_OK)
        status = write_file(&self, sink, user, error);
    infer_gguf_writer_free(self.writer);
    infer_safetensors_close(self.weights);
    infer_adapter_config_free(self.config);
    infer_release(NULL, self.plan.tensors);
    infer_release(NULL, self.plan.recipes);
    infer_release(NULL, self.factors);
    json_decref(self.claims);
    infer_arena_release(&self.memory);
    return status;
}
