/* Column maps in a conversion: those of the input are undone, and the output gets its own. */
#include "base/memory.h"
#include "common/convert/convert.h"
#include "common/convert/outliers.h"
#include "models/column_map.h"
#include "models/models.h"

/* ---- The input's ---- */

/* A file as a source of true weights. It has no maps among its tensors. */
typedef struct unmapped_source {
    model_source source;
    model_source *inner;
    arena memory;
    gguf_tensor *tensors;
    size_t *inner_indexes;
    encoded_tensor *mapped;
} unmapped_source;

static const unmapped_source *unmapped(const model_source *source) {
    return (const unmapped_source *)source;
}

static infer_status read_rows(float *out, const model_source *source, size_t tensor, int64_t first_row,
                              int64_t n_rows, infer_error *error) {
    const unmapped_source *self = unmapped(source);
    TRY(self->inner->read_rows(out, self->inner, self->inner_indexes[tensor], first_row, n_rows, error));
    const float *map = self->mapped[tensor].column_map;
    const size_t n_cols = (size_t)self->tensors[tensor].shape[0];
    return map ? infer_outliers_unmap_rows(out, (size_t)n_rows, n_cols, map, error) : INFER_OK;
}

static void discard(const model_source *source, size_t tensor) {
    const unmapped_source *self = unmapped(source);
    self->inner->discard(self->inner, self->inner_indexes[tensor]);
}

static void close_unmapped(model_source *source) {
    unmapped_source *self = (unmapped_source *)source;
    self->inner->close(self->inner);
    infer_arena_release(&self->memory);
    infer_release(NULL, self);
}

static bool is_map(const gguf_tensor *tensor) {
    return str_ends_with(str_from(tensor->name), str_from(COLUMN_MAP_SUFFIX));
}

static infer_status add_tensor(unmapped_source *self, size_t inner_index, infer_error *error) {
    const size_t index = self->source.n_tensors++;
    gguf_tensor *tensor = &self->tensors[index];
    *tensor = self->inner->tensors[inner_index];
    self->inner_indexes[index] = inner_index;

    char name[GGUF_MAX_NAME];
    const gguf_tensor *map = infer_models_name_column_map(name, tensor->name)
                                 ? infer_gguf_find_tensor(self->source.file, name)
                                 : NULL;
    if (!map)
        return INFER_OK;
    TRY(infer_models_check_column_map(map, tensor->shape[0], NULL, error));
    float *aligned = infer_arena_alloc(&self->memory, map->n_bytes, 1);
    if (!aligned)
        return FAIL_MEMORY(error, map->name);
    memcpy(aligned, map->data, map->n_bytes);
    self->inner->discard(self->inner, (size_t)(map - self->inner->tensors));
    self->mapped[index] = (encoded_tensor){tensor->type, tensor->data, aligned};
    tensor->data = NULL;
    return INFER_OK;
}

infer_status infer_source_undo_maps(model_source **source, infer_error *error) {
    model_source *inner = *source;
    const size_t n_tensors = inner->n_tensors;
    size_t n_maps = 0;
    for (size_t i = 0; i < n_tensors; i++)
        n_maps += is_map(&inner->tensors[i]);
    if (n_maps == 0)
        return INFER_OK;

    unmapped_source *self = infer_alloc(NULL, 1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "the list of tensors");
    self->inner = inner;
    self->tensors = infer_arena_alloc(&self->memory, n_tensors, sizeof *self->tensors);
    self->inner_indexes = infer_arena_alloc(&self->memory, n_tensors, sizeof *self->inner_indexes);
    self->mapped = infer_arena_alloc(&self->memory, n_tensors, sizeof *self->mapped);
    self->source =
        (model_source){inner->entries, inner->n_entries,    self->tensors,         0, read_rows, discard,
                       close_unmapped, .file = inner->file, .mapped = self->mapped};
    *source = &self->source;
    if (!self->tensors || !self->inner_indexes || !self->mapped)
        return FAIL_MEMORY(error, "the list of tensors");
    for (size_t i = 0; i < n_tensors; i++)
        if (!is_map(&inner->tensors[i]))
            TRY(add_tensor(self, i, error));
    return INFER_OK;
}

/* ---- The output's ---- */

encoded_tensor infer_convert_unchanged(const conversion *c, size_t index, const type_info *type) {
    const model_source *source = c->source;
    if (source->mapped && source->mapped[index].type == type && type_wants_map(type))
        return source->mapped[index];
    const gguf_tensor *stored = &source->tensors[index];
    return stored->data && stored->type == type ? (encoded_tensor){type, stored->data} : (encoded_tensor){0};
}

bool infer_convert_keeps_values(const conversion *c, size_t index, const type_info *type) {
    const gguf_tensor *stored = &c->source->tensors[index];
    const type_info *dense = type_dense(type);
    return !is_pruned_as(c, index, type) &&
           (infer_convert_unchanged(c, index, dense).data || holds_sparse_form(stored, dense) ||
            source_keeps_codes(c->source, stored, dense));
}

static bool can_have_map(const conversion *c, const gguf_tensor *tensor) {
    tensor_role role;
    return infer_models_tensor_role(&role, infer_convert_architecture(c), tensor->name, NULL) == INFER_OK &&
           role_is_product(role);
}

static const imatrix_entry *find_importance(const conversion *c, size_t index) {
    return c->imatrix ? infer_imatrix_find(c->imatrix, &c->source->tensors[index]) : NULL;
}

bool infer_convert_has_map(const conversion *c, size_t index, const type_info *type) {
    if (!type_wants_map(type) || !can_have_map(c, &c->source->tensors[index]))
        return false;
    const encoded_tensor unchanged = infer_convert_unchanged(c, index, type);
    return c->options->calibration_text || unchanged.column_map ||
           (!unchanged.type && find_importance(c, index));
}

infer_status infer_convert_choose_map(float *map, const conversion *c, size_t index, const type_info *type,
                                      infer_error *error) {
    const gguf_tensor *tensor = &c->source->tensors[index];
    const encoded_tensor unchanged = infer_convert_unchanged(c, index, type);
    if (unchanged.column_map) {
        memcpy(map, unchanged.column_map, column_map_bytes(tensor));
        return INFER_OK;
    }
    const size_t n_cols = (size_t)tensor->shape[0],
                 n_matrices = (size_t)(tensor->shape[2] * tensor->shape[3]);
    float *squares = infer_alloc(NULL, n_matrices * n_cols, sizeof *squares);
    if (!squares)
        return FAIL_MEMORY(error, tensor->name);
    const imatrix_entry *entry = unchanged.type ? NULL : find_importance(c, index);
    if (entry) /* else the map changes nothing */
        infer_imatrix_importance(squares, entry, tensor);
    infer_status status = infer_outliers_choose_map(map, squares, n_cols, n_matrices, error);
    infer_release(NULL, squares);
    return status;
}
