#include "quantize/sparse_types.h"

#include "common/convert/mix.h"
#include "models/models.h"

static const double kept_size_limit = 0.875; /* of the twin's; to save less is not worth a slower product */

static const sparse_kind kinds[] = {SPARSE_BITMASK, SPARSE_BLOCKS}; /* a share takes the first that it can */

static bool is_possible(const convert_options *options, sparse_kind kind) {
    const pruning *p = &options->pruning;
    return (p->kind == SPARSE_NONE || p->kind == kind) &&
           (p->pattern != PRUNE_FOURS || kind == SPARSE_BITMASK) &&
           infer_sparse_type(kind, infer_mix_base_type(options->type), FULL_CAPACITY);
}

static sparse_kind first_possible(const convert_options *options) {
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (is_possible(options, kinds[i]))
            return kinds[i];
    return SPARSE_NONE;
}

infer_status infer_sparse_types_check(const convert_options *options, infer_error *error) {
    const pruning *p = &options->pruning;
    if (p->pattern == PRUNE_NOTHING || (!infer_mix_is_automatic(options->type) && first_possible(options)))
        return INFER_OK;
    return FAIL(error, INFER_ERROR_ARGUMENT,
                "%s cannot be pruned that way; a bitmask, which 2:4 needs, goes with Q8_0, F16 or BF16, and "
                "blocks with Q4_0 or Q8_0",
                infer_convert_type_named(options->type));
}

/* ---- One matrix ---- */

/* Tiles must not straddle the halves of a fused matrix, so blocks need rows in multiples of two tiles. */
static bool can_be_sparse(const conversion *c, size_t index, sparse_kind kind) {
    const gguf_tensor *tensor = &c->source->tensors[index];
    sublayer_place place;
    if (!c->is_free[index] || tensor->shape[0] % SPARSE_GROUP_COLS != 0 ||
        !infer_models_find_sublayer(&place, infer_convert_architecture(c), tensor->name))
        return false;
    return kind == SPARSE_BITMASK ||
           (place.kind == SUBLAYER_MLP && tensor->shape[1] % (2 * (int64_t)SPARSE_TILE_ROWS) == 0);
}

/* The least with room for that many units in a row. */
static const type_info *type_for(const conversion *c, size_t index, sparse_kind kind, size_t n_units) {
    const type_info *twin = infer_mix_base_type(c->options->type), *type = infer_sparse_type(kind, twin, 1);
    while (sparse_room(&type->sparse, (size_t)c->source->tensors[index].shape[0]) < n_units)
        type = infer_sparse_type(kind, twin, type->sparse.capacity + 1);
    return type;
}

/* Returns whether the share rounds to the whole matrix. One of which it takes nothing stays dense. */
static bool choose_for_share(conversion *c, size_t index) {
    const sparse_kind kind = first_possible(c->options);
    const size_t n_units = sparse_units(&(sparse_format){kind}, (size_t)c->source->tensors[index].shape[0]);
    const size_t n_pruned = count_pruned(c->options->pruning.share, n_units);
    if (!can_be_sparse(c, index, kind) || n_pruned == 0)
        return false;
    c->types[index] = type_for(c, index, kind, n_units - n_pruned);
    c->changes_model = true;
    return n_pruned == n_units;
}

/* `floats` holds SPARSE_TILE_ROWS rows. Gives up as soon as the type would take more than `max_bytes`. */
static infer_status try_kind(conversion *c, size_t index, sparse_kind kind, size_t *max_bytes, float *floats,
                             infer_error *error) {
    const gguf_tensor *tensor = &c->source->tensors[index];
    const int64_t n_rows = count_tensor_rows(tensor), height = (int64_t)prune_tile_rows(kind);
    const type_info *type = type_for(c, index, kind, 0);
    for (int64_t row = 0; row < n_rows && tensor_bytes_as(tensor, type) <= *max_bytes; row += height) {
        TRY(c->source->read_rows(floats, c->source, index, row, height, error));
        const size_t n_used = infer_prune_count_used(
            &(prune_rows){floats, NULL, (size_t)height, (size_t)tensor->shape[0], kind});
        if (n_used > sparse_room(&type->sparse, (size_t)tensor->shape[0]))
            type = type_for(c, index, kind, n_used);
    }
    if (tensor_bytes_as(tensor, type) <= *max_bytes) {
        *max_bytes = tensor_bytes_as(tensor, type);
        c->types[index] = type;
    }
    return INFER_OK;
}

static infer_status choose_for_zeros(conversion *c, size_t index, float *floats, infer_error *error) {
    const size_t dense_bytes =
        tensor_bytes_as(&c->source->tensors[index], infer_mix_base_type(c->options->type));
    size_t max_bytes = (size_t)(kept_size_limit * (double)dense_bytes);
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (is_possible(c->options, kinds[i]) && can_be_sparse(c, index, kinds[i]))
            TRY(try_kind(c, index, kinds[i], &max_bytes, floats, error));
    return INFER_OK;
}

/* By its first rows. Coarse rounding makes many zeros too, so a quantized matrix does not count. */
static infer_status looks_pruned(bool *out, const conversion *c, size_t index, float *floats,
                                 infer_error *error) {
    const gguf_tensor *tensor = &c->source->tensors[index];
    const bool is_quantized =
        tensor->type->codes.bits > 0 || source_keeps_codes(c->source, tensor, infer_type_info(TYPE_Q8_0));
    *out = false;
    if (is_quantized || !tensor->type->is_supported || tensor->shape[1] < SPARSE_TILE_ROWS)
        return INFER_OK;
    TRY(c->source->read_rows(floats, c->source, index, 0, SPARSE_TILE_ROWS, error));
    const size_t n_cols = (size_t)tensor->shape[0];
    const size_t n_used =
        infer_prune_count_used(&(prune_rows){floats, NULL, SPARSE_TILE_ROWS, n_cols, SPARSE_BITMASK});
    *out = n_used > 0 && n_used <= n_cols / 4 * 3;
    return INFER_OK;
}

/* ---- All of them ---- */

typedef struct outcome {
    size_t n_sparse, n_dense; /* of the matrices that could have a bitmask */
    size_t n_larger;          /* than their twins */
    size_t n_erased, n_looking_pruned;
} outcome;

static infer_status choose_one(outcome *counts, conversion *c, size_t index, float *floats,
                               infer_error *error) {
    const gguf_tensor *tensor = &c->source->tensors[index];
    const pruning *p = &c->options->pruning;
    bool is_pruned = false;
    if (prune_changes_weights(p))
        counts->n_erased += choose_for_share(c, index);
    else if (p->pattern == PRUNE_ZEROS)
        TRY(choose_for_zeros(c, index, floats, error));
    else
        TRY(looks_pruned(&is_pruned, c, index, floats, error));
    c->source->discard(c->source, index);

    const type_info *type = c->types[index];
    ++*(type_is_sparse(type) ? &counts->n_sparse : &counts->n_dense);
    counts->n_larger += tensor_bytes_as(tensor, type) > tensor_bytes_as(tensor, type_dense(type));
    counts->n_looking_pruned += is_pruned;
    return INFER_OK;
}

/* The layer in which this is the gate or the up matrix, and is sparse. Else -1. */
static int32_t layer_of_gate_or_up(const conversion *c, size_t index) {
    const str architecture = infer_convert_architecture(c);
    const char *name = c->source->tensors[index].name;
    sublayer_place place;
    tensor_role role;
    const bool is_one =
        type_is_sparse(c->types[index]) && infer_models_find_sublayer(&place, architecture, name) &&
        place.kind == SUBLAYER_MLP && infer_models_tensor_role(&role, architecture, name, NULL) == INFER_OK &&
        role == ROLE_MATRIX;
    return is_one ? place.layer : -1;
}

/* A GPU fuses the two only if they have one type. */
static void match_gates_and_ups(conversion *c) {
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const int32_t layer = layer_of_gate_or_up(c, i);
        for (size_t other = 0; layer >= 0 && other < c->source->n_tensors; other++) {
            const sparse_format *own = &c->types[i]->sparse, *its = &c->types[other]->sparse;
            if (its->kind == own->kind && its->capacity > own->capacity &&
                layer_of_gate_or_up(c, other) == layer)
                c->types[i] = c->types[other];
        }
    }
}

static void tell(const outcome *counts, const convert_options *options) {
    const prune_pattern pattern = options->pruning.pattern;
    if (counts->n_looking_pruned > 0)
        infer_convert_inform(options,
                             "matrices that look pruned: %zu; with Q8_0, F16 or BF16, or Q4_0 for whole "
                             "tiles, --prune keep may make them smaller",
                             counts->n_looking_pruned);
    if (pattern == PRUNE_ZEROS && counts->n_sparse == 0)
        infer_convert_warn(options, "no matrix has enough zeros in every row%s, so all stay dense",
                           is_possible(options, SPARSE_BITMASK)
                               ? ""
                               : " in whole tiles (Q8_0, F16 and BF16 take any pattern)");
    else if (pattern == PRUNE_ZEROS && counts->n_dense > 0)
        infer_convert_inform(options, "matrices that stay dense, as they have too few zeros: %zu",
                             counts->n_dense);
    else if (pattern != PRUNE_NOTHING && counts->n_sparse == 0)
        infer_convert_warn(options,
                           "no matrix is pruned: the share must come to a weight or a tile in each row, "
                           "their sizes must be multiples of 32, and no flag may set their types");
    if (counts->n_erased > 0)
        infer_convert_warn(options,
                           "matrices that lose all their weights, as the share rounds to whole rows: %zu",
                           counts->n_erased);
    if (counts->n_larger > 0)
        infer_convert_warn(options,
                           "pruned matrices that are larger than dense ones, as the share is so small: %zu",
                           counts->n_larger);
}

infer_status infer_sparse_types_choose(conversion *c, infer_error *error) {
    outcome counts = {0};
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        if (!can_be_sparse(c, i, SPARSE_BITMASK))
            continue;
        const gguf_tensor *tensor = &c->source->tensors[i];
        float *floats = infer_alloc(NULL, SPARSE_TILE_ROWS * (size_t)tensor->shape[0], sizeof *floats);
        const infer_status status =
            floats ? choose_one(&counts, c, i, floats, error) : FAIL_MEMORY(error, tensor->name);
        infer_release(NULL, floats);
        TRY(status);
    }
    match_gates_and_ups(c);
    tell(&counts, c->options);
    return INFER_OK;
}
