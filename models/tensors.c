#include "models/tensors.h"

#include <stdio.h>

#include "models/column_map.h"

/* Converters may store several matrices that share an input as one, with the parts' rows in this order. */
typedef struct fusion {
    const char *name;
    const char *parts[4];
    tensor_role role;
} fusion;

static const fusion fusions[] = {
    {"attn_qkv", {"attn_q", "attn_k", "attn_v"}, ROLE_ATTENTION_VALUE},
    {"attn_qkv_gate", {"attn_qkv", "attn_gate"}, ROLE_ATTENTION_VALUE},
    {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}, ROLE_MATRIX},
    {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}, ROLE_MATRIX},
};

const tensor_decl *infer_models_tensor_decl(const tensor_tables tables, size_t index) {
    for (const tensor_decl *const *table = tables; table && *table; table++)
        for (const tensor_decl *decl = *table; decl->name; decl++)
            if (index-- == 0)
                return decl;
    return NULL;
}

size_t infer_models_count_tensor_decls(const tensor_tables tables) {
    size_t count = 0;
    while (infer_models_tensor_decl(tables, count))
        count++;
    return count;
}

/* The count of declarations, if none has the name. */
static size_t find_index(const tensor_tables tables, str name) {
    size_t index = 0;
    for (const tensor_decl *const *table = tables; table && *table; table++)
        for (const tensor_decl *decl = *table; decl->name; decl++, index++)
            if (str_is(name, decl->name))
                return index;
    return index;
}

const tensor_decl *infer_models_find_tensor_decl(const tensor_tables tables, str name) {
    return infer_models_tensor_decl(tables, find_index(tables, name));
}

parameter infer_models_parameter(const tensor_set *set, const char *name) {
    const size_t index = find_index(set->tables, str_from(name));
    return infer_models_tensor_decl(set->tables, index) ? set->parameters[index] : (parameter){0};
}

/* ---- Names and shapes ---- */

static void name_tensor(expected_tensor *out, const char *name, const char *suffix, int32_t layer) {
    if (layer == NO_LAYER)
        snprintf(out->name, sizeof out->name, "%s%s", name, suffix);
    else
        snprintf(out->name, sizeof out->name, "blk.%d.%s%s", layer, name, suffix);
}

/* Moves `name` past "blk.N." and returns N. */
static int32_t take_layer(str *name) {
    if (!str_starts_with(*name, str_from("blk.")))
        return NO_LAYER;
    int32_t layer = 0;
    size_t end = strlen("blk.");
    for (; end < name->length && name->data[end] >= '0' && name->data[end] <= '9' && layer < MAX_LAYERS;
         end++)
        layer = layer * 10 + (name->data[end] - '0');
    if (end == name->length || name->data[end] != '.')
        return NO_LAYER;
    *name = (str){name->data + end + 1, name->length - end - 1};
    return layer;
}

/* Files of FP4 and FP8 weights may say how to round activations or the cache to those types. Ours are finer
 * and find their own scales. */
static bool is_calibration(str name) {
    return str_take_suffix(&name, ".input_scale") || str_take_suffix(&name, "attn_k.k_scale") ||
           str_take_suffix(&name, "attn_v.v_scale");
}

bool infer_models_expect_tensor(expected_tensor *out, const tensor_decl *decl, bool is_bias,
                                const hparams *hp, int32_t layer) {
    if (is_bias && !(decl->flags & (BIAS | ANY_BIAS | hp->biases)))
        return false;
    if (infer_models_dimension(hp, decl->only_with) == 0)
        return false;
    *out = (expected_tensor){.shape = {1, 1, 1, 1},
                             .is_idle = decl->flags & UNLESS_BORROWING && is_borrower(hp)};
    out->is_required = !out->is_idle && !(decl->flags & OPTIONAL) && (!is_bias || decl->flags & BIAS);
    name_tensor(out, decl->name, is_bias ? ".bias" : decl->flags & FULL_NAME ? "" : ".weight", layer);
    for (size_t i = 0; i < COUNT(decl->shape) && decl->shape[i] != DIM_NONE; i++) {
        int64_t size = infer_models_dimension(hp, decl->shape[i]);
        if (size == 0)
            return false;
        bool is_input = i == 0 && decl->shape[1] != DIM_NONE;
        if (!(is_bias && is_input))
            out->shape[out->n_dims++] = size;
    }
    return true;
}

shape_text infer_models_shape_text(const int64_t *shape, int32_t n_dims) {
    name_list sizes = {0};
    for (int32_t i = 0; i < n_dims; i++) {
        char size[24];
        snprintf(size, sizeof size, "%lld", (long long)shape[i]);
        infer_models_list_name(&sizes, str_from(size));
    }
    shape_text out;
    snprintf(out.text, sizeof out.text, "[%.120s]", sizes.text);
    return out;
}

/* ---- Binding ---- */

static infer_status fail_type(const gguf_tensor *tensor, infer_error *error) {
    name_list supported = {0};
    for (const type_info *type = infer_type_next(NULL); type; type = infer_type_next(type))
        infer_models_list_name(&supported, str_from(type->name));
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: unsupported tensor type %s; the supported ones are %s",
                tensor->name, tensor->type->name, supported.text);
}

/* A vector is a column: one row for each value. */
static infer_status bind_whole(weight *out, const tensor_binder *binder, const gguf_tensor *tensor,
                               const expected_tensor *expected, infer_error *error) {
    const bool is_column = expected->n_dims == 1;
    if (memcmp(tensor->shape, expected->shape, sizeof tensor->shape) != 0)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %s, found %s", tensor->name,
                    infer_models_shape_text(expected->shape, expected->n_dims).text,
                    infer_models_shape_text(tensor->shape, tensor->n_dims).text);
    if (!tensor->type->is_supported)
        return fail_type(tensor, error);
    if (is_column && tensor->type->block_size != 1)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: a vector must be of a float type, not %s",
                    tensor->name, tensor->type->name);

    const int64_t *rows = is_column ? tensor->shape : tensor->shape + 1;
    *out = infer_weight_whole(tensor->name, tensor->type, tensor->data,
                              is_column ? 1 : (int32_t)tensor->shape[0], (int32_t)rows[0], (int32_t)rows[1]);
    binder->is_bound[tensor - binder->file->tensors] = true;
    return INFER_OK;
}

/* NAME.scale, if the file has it, multiplies each matrix of NAME.weight by a number. */
static infer_status bind_scales(weight *matrices, const tensor_binder *binder, infer_error *error) {
    str stem = str_from(matrices->name);
    if (!str_take_suffix(&stem, ".weight"))
        return INFER_OK;
    expected_tensor expected = {.n_dims = 1, .shape = {matrices->rows.n_matrices, 1, 1, 1}};
    snprintf(expected.name, sizeof expected.name, "%.*s.scale", STR_ARGS(stem));
    const gguf_tensor *tensor = infer_gguf_find_tensor(binder->file, expected.name);
    weight scales = NO_WEIGHT;
    if (tensor)
        TRY(bind_whole(&scales, binder, tensor, &expected, error));
    matrices->scales = scales.rows;
    return INFER_OK;
}

static infer_status bind_map(weight *matrices, const tensor_binder *binder, infer_error *error) {
    char name[GGUF_MAX_NAME];
    const gguf_tensor *map = infer_models_name_column_map(name, matrices->name)
                                 ? infer_gguf_find_tensor(binder->file, name)
                                 : NULL;
    if (!map)
        return INFER_OK;
    const int32_t n_cols = matrices->rows.n_cols;
    TRY(infer_models_check_column_map(map, n_cols, binder->memory->allocator, error));
    matrices->map = infer_weight_whole(map->name, map->type, map->data, n_cols, COLUMN_MAP_ROWS, 1).rows;
    binder->is_bound[map - binder->file->tensors] = true;
    return INFER_OK;
}

typedef struct tensor_scope {
    const tensor_decl *const *tables;
    const hparams *hp;
    int32_t layer;
} tensor_scope;

/* `out->tensor` is NULL unless the file has this fused tensor and `decl` is one of its parts. */
static void find_part(matrix_place *out, expected_tensor *whole, const gguf_file *file,
                      const tensor_scope *scope, const tensor_decl *decl, bool is_bias, const fusion *fused) {
    *out = (matrix_place){0};
    int32_t axis = is_bias ? 0 : 1, n_rows = 0;
    for (const char *const *name = fused->parts; *name; name++) {
        const tensor_decl *part = infer_models_find_tensor_decl(scope->tables, str_from(*name));
        if (!part || !infer_models_expect_tensor(whole, part, is_bias, scope->hp, scope->layer) ||
            (is_bias && whole->n_dims > 1))
            return;
        if (part == decl) {
            out->first_row = n_rows;
            out->n_rows = (int32_t)whole->shape[axis];
        }
        n_rows += (int32_t)whole->shape[axis];
    }
    whole->shape[axis] = n_rows;
    name_tensor(whole, fused->name, is_bias ? ".bias" : ".weight", scope->layer);
    out->tensor = out->n_rows ? infer_gguf_find_tensor(file, whole->name) : NULL;
}

/* Leaves `out` absent if there is no such part. */
static infer_status bind_part(weight *out, const tensor_binder *binder, const tensor_scope *scope,
                              const tensor_decl *decl, bool is_bias, const fusion *fused,
                              infer_error *error) {
    expected_tensor whole = {0};
    matrix_place part;
    find_part(&part, &whole, binder->file, scope, decl, is_bias, fused);
    if (!part.tensor)
        return INFER_OK;
    TRY(bind_whole(out, binder, part.tensor, &whole, error));
    *out = infer_weight_slice(binder->g, *out, part.first_row, part.n_rows,
                              (int32_t)whole.shape[is_bias ? 0 : 1]);
    if (out->rows.n_matrices == 1) /* one run of rows, which the model may want to slice again */
        out->rows.period_rows = out->rows.run_rows;
    return INFER_OK;
}

static infer_status bind_tensor(weight *out, const tensor_binder *binder, const tensor_scope *scope,
                                const tensor_decl *decl, bool is_bias, infer_error *error) {
    expected_tensor expected;
    if (!infer_models_expect_tensor(&expected, decl, is_bias, scope->hp, scope->layer))
        return INFER_OK;
    const gguf_tensor *tensor = infer_gguf_find_tensor(binder->file, expected.name);
    if (tensor)
        return bind_whole(out, binder, tensor, &expected, error);

    for (size_t i = 0; i < COUNT(fusions) && !weight_present(*out); i++)
        TRY(bind_part(out, binder, scope, decl, is_bias, &fusions[i], error));
    if (expected.is_required && !weight_present(*out))
        return FAIL(error, INFER_ERROR_FORMAT, "%s: this tensor is missing", expected.name);
    return INFER_OK;
}

infer_status infer_models_bind(tensor_set *out, const tensor_binder *binder, const tensor_tables tables,
                               const hparams *hp, int32_t layer, infer_error *error) {
    const tensor_scope scope = {tables, hp, layer};
    size_t n_decls = infer_models_count_tensor_decls(tables);
    *out = (tensor_set){tables, infer_arena_alloc(binder->memory, n_decls, sizeof(parameter))};
    if (!out->parameters)
        return FAIL_MEMORY(error, "the list of tensors");

    for (size_t i = 0; i < n_decls; i++) {
        const tensor_decl *decl = infer_models_tensor_decl(tables, i);
        parameter *bound = &out->parameters[i];
        TRY(bind_tensor(&bound->weight, binder, &scope, decl, false, error));
        TRY(bind_tensor(&bound->bias, binder, &scope, decl, true, error));
        if (weight_present(bound->weight) && role_is_product(decl->role)) {
            TRY(bind_scales(&bound->weight, binder, error));
            TRY(bind_map(&bound->weight, binder, error));
        }
    }
    return INFER_OK;
}

infer_status infer_models_check_all_bound(const tensor_binder *binder, const architecture *arch,
                                          const hparams *hp, infer_error *error) {
    for (size_t i = 0; i < binder->file->n_tensors; i++) {
        str name = str_from(binder->file->tensors[i].name);
        int32_t layer = take_layer(&name);
        bool is_draft = layer >= hp->n_layers && layer < hp->n_layers + hp->n_draft_layers;
        if (!binder->is_bound[i] && !is_draft && !is_calibration(name))
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "%s: a %s model with these keys has no such tensor, and ignoring it could change the "
                        "results",
                        binder->file->tensors[i].name, arch->name);
    }
    return INFER_OK;
}

/* ---- Finding a matrix by name ---- */

static const tensor_decl *find_decl(tensor_scope *scope, const declared_model *model, str name) {
    const int32_t layer = take_layer(&name);
    if (!str_take_suffix(&name, ".weight") || layer >= model->hp.model.n_layers)
        return NULL;
    const tensor_decl *decl = NULL;
    for (sublayer_kind kind = 0; !decl && kind < N_SUBLAYERS; kind++) {
        *scope = layer == NO_LAYER
                     ? (tensor_scope){model->arch->tensors, &model->hp.model, layer}
                     : (tensor_scope){model->arch->sublayers[kind].tensors, &model->hp.layers[layer], layer};
        decl = infer_models_find_tensor_decl(scope->tables, name);
    }
    return decl;
}

static bool is_table(const tensor_decl *decl) {
    return decl->role == ROLE_TOKEN_EMBEDDING || decl->shape[1] == DIM_CONTEXT ||
           decl->shape[1] == DIM_TOKEN_TYPES;
}

infer_status infer_models_find_matrix(matrix_place *out, const declared_model *model, const char *name,
                                      infer_error *error) {
    tensor_scope scope;
    const tensor_decl *decl = find_decl(&scope, model, str_from(name));
    const gguf_tensor *whole = infer_gguf_find_tensor(model->file, name);
    if (!whole && decl && decl->role == ROLE_OUTPUT)
        whole = infer_gguf_find_tensor(model->file, "token_embd.weight");
    *out = (matrix_place){whole, 0, whole ? (int32_t)whole->shape[1] : 0, decl && is_table(decl)};
    for (size_t i = 0; decl && !out->tensor && i < COUNT(fusions); i++)
        find_part(out, &(expected_tensor){0}, model->file, &scope, decl, false, &fusions[i]);
    if (!out->tensor)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: the model has no such tensor", name);
    if (out->tensor->shape[2] > 1)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s: a stack of matrices, for routed experts or for heads, cannot be adapted", name);
    if (!str_ends_with(str_from(name), str_from(".weight")) || (decl && decl->shape[1] == DIM_NONE) ||
        out->tensor->shape[0] * out->n_rows == 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s: only a matrix can be adapted", name);
    return INFER_OK;
}

/* ---- Roles ---- */

static tensor_role role_of(const architecture *arch, str name) {
    const bool is_in_layer = take_layer(&name) != NO_LAYER;
    if (str_take_suffix(&name, ".bias") || str_take_suffix(&name, ".scale") ||
        str_take_suffix(&name, COLUMN_MAP_SUFFIX) || is_calibration(name))
        return ROLE_FLOAT;
    str_take_suffix(&name, ".weight");
    const tensor_decl *decl = is_in_layer ? NULL : infer_models_find_tensor_decl(arch->tensors, name);
    for (sublayer_kind kind = 0; is_in_layer && !decl && kind < N_SUBLAYERS; kind++)
        decl = infer_models_find_tensor_decl(arch->sublayers[kind].tensors, name);
    if (decl)
        return decl->role;
    for (size_t i = 0; i < COUNT(fusions); i++)
        if (str_is(name, fusions[i].name))
            return fusions[i].role;
    return ROLE_UNDECLARED;
}

infer_status infer_models_tensor_role(tensor_role *out, str architecture_name, const char *tensor_name,
                                      infer_error *error) {
    const architecture *arch;
    TRY(infer_models_find_architecture(&arch, architecture_name, error));
    *out = role_of(arch, str_from(tensor_name));
    return INFER_OK;
}

/* ---- Sublayers ---- */

static str stem_of(const char *name) {
    return (str){name, strcspn(name, ".")};
}

static bool declares_stem(const tensor_tables tables, str stem) {
    const tensor_decl *decl;
    for (size_t i = 0; (decl = infer_models_tensor_decl(tables, i)); i++)
        if (str_equal(stem_of(decl->name), stem))
            return true;
    return false;
}

bool infer_models_find_sublayer(sublayer_place *out, str architecture_name, const char *tensor_name) {
    const architecture *arch;
    str name = str_from(tensor_name);
    out->layer = take_layer(&name);
    if (out->layer == NO_LAYER || infer_models_find_architecture(&arch, architecture_name, NULL) != INFER_OK)
        return false;
    const str stem = stem_of(name.data);
    str first_part = stem;
    for (size_t i = 0; i < COUNT(fusions); i++)
        first_part = str_is(stem, fusions[i].name) ? str_from(fusions[i].parts[0]) : first_part;
    for (out->kind = 0; out->kind < N_SUBLAYERS; out->kind++) {
        const sublayer_decl *sublayer = &arch->sublayers[out->kind];
        if (declares_stem(sublayer->tensors, stem) || declares_stem(sublayer->tensors, first_part))
            return true;
    }
    return false;
}
