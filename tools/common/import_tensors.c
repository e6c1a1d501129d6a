#include "common/import_tensors.h"

#include <math.h>
#include <stdio.h>

#include "models/tensors.h"

/* A reordering of one axis: from `first` on, the source's [..][a][b][run] is wanted as [..][b][a][run].
 * Zeroed, it keeps the order. */
typedef struct regrouping {
    int64_t first, a, b, run;
} regrouping;

struct tensor_recipe {
    const float *computed;      /* the values of a vector that has no source */
    const safetensor **sources; /* one for all matrices, or one for each */
    int64_t n_sources;
    packed_matrix *packed;          /* NULL, or one for each source, zeroed where that is of floats */
    uint32_t traits;                /* of all those */
    int64_t source_rows, first_row; /* within one matrix */
    regrouping rows, cols;
    uint32_t transforms;
};

typedef struct source_name {
    char text[256];
} source_name;

/* ---- Finding ---- */

static bool is_ignored(const tensor_import *self, const char *name) {
    const char *parts = self->config->arch->checkpoint.ignored;
    for (str part; take_choice(&part, &parts);)
        if (memmem(name, strlen(name), part.data, part.length))
            return true;
    return false;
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

/* Tries each of the declared names. A parameter that is not a module's has no ".weight", and the output
 * matrix lies outside the model proper, under some shorter prefix. If none is found, `out` is the first. */
static bool locate(source_query *out, const tensor_import *self, const tensor_decl *decl, bool is_bias,
                   int32_t layer) {
    const char *choices = decl->source, *usual = is_bias ? ".bias" : ".weight";
    size_t shortest = decl->role == ROLE_OUTPUT ? 0 : self->prefix.length;
    for (str pattern; take_choice(&pattern, &choices);) {
        for (size_t length = shortest; length <= self->prefix.length; length++) {
            *out = (source_query){{self->prefix.data, length}, pattern, layer, usual};
            if (find_source(self, out, 0))
                return true;
            out->suffix = "";
            if (!is_bias && find_source(self, out, 0))
                return true;
        }
    }
    *out = (source_query){{self->prefix.data, shortest},
                          {decl->source, strcspn(decl->source, "|")},
                          layer,
                          decl->flags & FULL_NAME ? "" : usual};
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

static infer_status check_source(const safetensor *source, const tensor_recipe *recipe,
                                 const expected_tensor *wanted, infer_error *error) {
    if (!source->type)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: unsupported dtype %s; weights must be F32, F16 or BF16", source->name,
                    source->dtype);
    bool transposed = recipe->transforms & TRANSPOSE;
    const int64_t full[] = {wanted->shape[2], transposed ? wanted->shape[0] : recipe->source_rows,
                            transposed ? recipe->source_rows : wanted->shape[0]};
    int32_t n_dims = recipe->n_sources > 1 ? 2 : wanted->n_dims;
    const int64_t *shape = full + COUNT(full) - n_dims;
    if (!has_shape(source, shape, n_dims))
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %s by config.json, found %s", source->name,
                    infer_models_shape_text(shape, n_dims).text,
                    infer_models_shape_text(source->shape, source->n_dims).text);
    return INFER_OK;
}

/* The value heads are the last part of an axis of `length`, or all of it. */
static regrouping tile_heads(const hparams *hp, int64_t length) {
    int64_t span = length < hp->delta_value_width ? length : hp->delta_value_width;
    return (regrouping){length - span, hp->n_delta_key_heads, hp->n_delta_value_heads / hp->n_delta_key_heads,
                        span / hp->n_delta_value_heads};
}

static infer_status plan_order(tensor_recipe *recipe, const expected_tensor *wanted, const hparams *hp,
                               infer_error *error) {
    /* A vector is one row, so what moves a matrix's rows moves its columns. */
    regrouping *outputs = wanted->n_dims == 1 ? &recipe->cols : &recipe->rows;
    int64_t n_outputs = wanted->shape[wanted->n_dims == 1 ? 0 : 1];
    if (recipe->transforms & PAIR_HALVES)
        *outputs = (regrouping){0, 2, hp->key_size / 2, 1};
    if (recipe->transforms & GROUP_QKV)
        *outputs = (regrouping){0, hp->n_heads, 3, hp->key_size};
    if (recipe->transforms & TILE_HEADS)
        *outputs = tile_heads(hp, n_outputs);
    if (recipe->transforms & TILE_HEAD_COLS)
        recipe->cols = tile_heads(hp, wanted->shape[0]);
    if (outputs->run && (n_outputs - outputs->first) % (outputs->a * outputs->b * outputs->run) != 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: its rows do not divide into the heads of config.json",
                    recipe->sources[0]->name);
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
    if (wanted->n_dims == 1 || wanted->shape[2] != recipe->n_sources)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: only single matrices are read as GPTQ or AWQ; use the original checkpoint",
                    codes->name);
    if (!recipe->packed)
        recipe->packed = infer_arena_alloc(self->memory, (size_t)recipe->n_sources, sizeof *recipe->packed);
    if (!recipe->packed)
        return FAIL_MEMORY(error, "the list of tensors");
    packed_matrix *matrix = &recipe->packed[index];
    TRY(infer_packed_open(matrix, self->checkpoint, codes, &self->config->scheme, recipe->source_rows,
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
    bool is_whole = recipe->cols.first % PACKED_BLOCK_SIZE == 0 &&
                    recipe->cols.run % PACKED_BLOCK_SIZE == 0 &&
                    !(recipe->transforms & (ADD_ONE | NEGATE_EXP));
    for (int64_t i = 0; i < recipe->n_sources; i++)
        is_whole &= recipe->packed[i].codes != NULL;
    if (!is_whole)
        recipe->traits |= PACKED_SPLITS_BLOCKS;
    const type_info *type = infer_packed_type(recipe->traits);
    return type ? type : infer_type_info(TYPE_F16);
}

static infer_status plan_tensor(tensor_import *self, const expected_tensor *wanted, const source_query *query,
                                uint32_t transforms, const hparams *hp, infer_error *error) {
    bool is_per_expert = memchr(query->pattern.data, '*', query->pattern.length) != NULL;
    bool is_fused = !is_per_expert && transforms & (FIRST_IF_FUSED | SECOND_IF_FUSED);
    tensor_recipe recipe = {
        .n_sources = is_per_expert ? wanted->shape[2] : 1,
        .source_rows = wanted->shape[1] * (is_fused ? 2 : 1),
        .first_row = is_fused && transforms & SECOND_IF_FUSED ? wanted->shape[1] : 0,
        .transforms = wanted->n_dims == 1 ? transforms & ~(uint32_t)TRANSPOSE : transforms,
    };
    recipe.sources = infer_arena_alloc(self->memory, (size_t)recipe.n_sources, sizeof(const safetensor *));
    if (!recipe.sources)
        return FAIL_MEMORY(error, "the list of tensors");
    const type_info *type = NULL;
    for (int64_t i = 0; i < recipe.n_sources; i++) {
        const safetensor *source = recipe.sources[i] = find_source(self, query, i);
        if (!source)
            return FAIL(error, INFER_ERROR_FORMAT, "%s: this tensor is missing",
                        name_source(self, query, i).text);
        if (str_ends_with(str_from(source->name), str_from(PACKED_SUFFIX)))
            TRY(plan_packed(self, &recipe, i, wanted, error));
        else
            TRY(check_source(source, &recipe, wanted, error));
        mark_used(self, source);
        type = source->type;
    }
    TRY(plan_order(&recipe, wanted, hp, error));
    if (recipe.packed) {
        type = settle_packed_type(&recipe);
        infer_safetensors_discard(self->checkpoint); /* the scales and zero points have been read */
    }

    *add_tensor(self, wanted, type) = recipe;
    if (!is_per_expert && !recipe.transforms && !recipe.packed) {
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
    const source_query embedding = {self->prefix, str_from(self->embedding->name + self->prefix.length),
                                    NO_LAYER, ""};
    return wanted->is_required ? plan_tensor(self, wanted, &embedding, 0, hp, error) : INFER_OK;
}

static infer_status plan_stored(tensor_import *self, const tensor_decl *decl, bool is_bias, const hparams *hp,
                                int32_t layer, infer_error *error) {
    expected_tensor wanted;
    source_query query;
    if (!infer_models_expect_tensor(&wanted, decl, is_bias, hp, layer))
        return INFER_OK;
    const safetensor *found =
        locate(&query, self, decl, is_bias, layer) ? find_source(self, &query, 0) : NULL;
    bool is_output = decl->role == ROLE_OUTPUT && !is_bias;
    if (is_output && self->config->ties_output && (!found || is_copy(found, self->embedding)))
        return plan_tied_output(self, &wanted, found, hp, error);
    if (!found && !wanted.is_required && !is_output)
        return INFER_OK;
    return plan_tensor(self, &wanted, &query, decl->transforms, hp, error);
}

static void plan_computed(tensor_import *self, const tensor_decl *decl, const hparams *hp,
                          const imported_rope *rope) {
    expected_tensor wanted;
    for (size_t i = 0; i < COUNT(rope->divisors); i++)
        if (rope->divisors[i].name && strcmp(rope->divisors[i].name, decl->name) == 0 &&
            infer_models_expect_tensor(&wanted, decl, false, hp, NO_LAYER))
            add_tensor(self, &wanted, infer_type_info(TYPE_F32))->computed = rope->divisors[i].values;
}

static infer_status plan_table(tensor_import *self, const tensor_decl *decls, const hparams *hp,
                               int32_t layer, const imported_rope *rope, infer_error *error) {
    for (const tensor_decl *decl = decls; decl->name; decl++) {
        if (decl->source) {
            TRY(plan_stored(self, decl, false, hp, layer, error));
            TRY(plan_stored(self, decl, true, hp, layer, error));
        } else {
            plan_computed(self, decl, hp, rope);
        }
    }
    return INFER_OK;
}

static infer_status check_all_used(const tensor_import *self, infer_error *error) {
    for (size_t i = 0; i < self->checkpoint->n_tensors; i++) {
        const char *name = self->checkpoint->tensors[i].name;
        bool is_other_modality = self->config->is_multimodal &&
                                 !str_starts_with(str_from(name), self->prefix) && !strstr(name, "lm_head.");
        if (!self->is_used[i] && !is_other_modality && !is_ignored(self, name))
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
    return check_all_used(self, error);
}

/* ---- Reading ---- */

static int64_t source_index(const regrouping *order, int64_t index) {
    if (!order->run || index < order->first)
        return index;
    int64_t run = (index - order->first) / order->run, in_group = run % (order->a * order->b);
    int64_t source_run = run - in_group + in_group % order->a * order->b + in_group / order->a;
    return index + (source_run - run) * order->run;
}

typedef struct row_origin {
    int64_t source, row;
} row_origin;

static row_origin trace_row(const gguf_tensor *tensor, const tensor_recipe *recipe, int64_t row) {
    int64_t matrix = row / tensor->shape[1];
    int64_t in_matrix = recipe->first_row + source_index(&recipe->rows, row % tensor->shape[1]);
    return recipe->n_sources > 1 ? (row_origin){matrix, in_matrix}
                                 : (row_origin){0, matrix * recipe->source_rows + in_matrix};
}

static infer_status read_row(float *out, const gguf_tensor *tensor, const tensor_recipe *recipe, int64_t row,
                             infer_error *error) {
    int64_t n_cols = tensor->shape[0];
    row_origin from = trace_row(tensor, recipe, row);
    for (int64_t col = 0, count; col < n_cols; col += count) {
        count = !recipe->cols.run ? n_cols : col < recipe->cols.first ? recipe->cols.first : recipe->cols.run;
        int64_t source_col = source_index(&recipe->cols, col);
        if (recipe->packed && recipe->packed[from.source].codes)
            infer_packed_read(out + col, &recipe->packed[from.source], from.row, source_col, count);
        else
            TRY(infer_safetensors_read(out + col, recipe->sources[from.source],
                                       from.row * n_cols + source_col, count, error));
    }
    if (recipe->transforms & (ADD_ONE | NEGATE_EXP))
        for (int64_t col = 0; col < n_cols; col++)
            out[col] = recipe->transforms & ADD_ONE ? out[col] + 1 : -expf(out[col]);
    return INFER_OK;
}

/* The wanted rows are adjacent columns of the source, so a strip of them is read from each of its rows. */
static infer_status read_transposed(float *out, const gguf_tensor *tensor, const safetensor *source,
                                    int64_t first_row, int64_t n_rows, infer_error *error) {
    enum {
        STRIP = 64
    };
    float strip[STRIP];
    int64_t n_cols = tensor->shape[0];
    for (int64_t row = 0; row < n_rows; row += STRIP) {
        int64_t count = n_rows - row < STRIP ? n_rows - row : STRIP;
        for (int64_t col = 0; col < n_cols; col++) {
            TRY(infer_safetensors_read(strip, source, col * tensor->shape[1] + first_row + row, count,
                                       error));
            for (int64_t i = 0; i < count; i++)
                out[(row + i) * n_cols + col] = strip[i];
        }
    }
    return INFER_OK;
}

infer_status infer_import_read_rows(float *out, const tensor_import *self, size_t tensor, int64_t first_row,
                                    int64_t n_rows, infer_error *error) {
    const gguf_tensor *wanted = &self->tensors[tensor];
    const tensor_recipe *recipe = &self->recipes[tensor];
    if (recipe->computed) {
        memcpy(out, recipe->computed, (size_t)(n_rows * wanted->shape[0]) * sizeof *out);
        return INFER_OK;
    }
    if (recipe->transforms & TRANSPOSE)
        return read_transposed(out, wanted, recipe->sources[0], first_row, n_rows, error);
    for (int64_t i = 0; i < n_rows; i++)
        TRY(read_row(out + i * wanted->shape[0], wanted, recipe, first_row + i, error));
    return INFER_OK;
}

bool infer_import_is_packed(uint32_t *traits, const tensor_import *self, size_t tensor) {
    *traits = self->recipes[tensor].traits;
    return self->recipes[tensor].packed != NULL;
}

/* Neighbouring rows share the source's cache lines, so the inner loop is over rows. */
void infer_import_read_blocks(uint8_t *out, const type_info *type, const tensor_import *self, size_t tensor,
                              int64_t first_row, int64_t n_rows) {
    const gguf_tensor *wanted = &self->tensors[tensor];
    const tensor_recipe *recipe = &self->recipes[tensor];
    size_t row_bytes = type_row_bytes(type, (size_t)wanted->shape[0]);
    for (int64_t col = 0; col < wanted->shape[0]; col += PACKED_BLOCK_SIZE, out += type->block_bytes) {
        int64_t source_col = source_index(&recipe->cols, col);
        for (int64_t i = 0; i < n_rows; i++) {
            row_origin from = trace_row(wanted, recipe, first_row + i);
            infer_packed_read_block(out + (size_t)i * row_bytes, type, &recipe->packed[from.source], from.row,
                                    source_col);
        }
    }
}
