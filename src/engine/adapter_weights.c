#include "engine/adapter_weights.h"

#include <math.h>

#include "base/sorted_index.h"
#include "formats/half.h"

enum {
    /* Each matrix is scaled by a power of 2 that brings its largest value just below 2^15. So none overflows
     * F16, and values that came as F16 or BF16 stay exact unless they are 2^29 times smaller than that. */
    TOP_EXPONENT = 15
};

/* ---- Which pair goes with which product ---- */

static size_t row_bytes_of(const gguf_tensor *tensor) {
    return type_row_bytes(tensor->type, (size_t)tensor->shape[0]);
}

static const void *start_of(const matrix_place *target) {
    return (const char *)target->tensor->data + (size_t)target->first_row * row_bytes_of(target->tensor);
}

/* The row of the target at which a weight of the graph starts, or -1 if that is elsewhere. */
static int32_t find_first_row(const matrix_place *target, const op_weight *w) {
    const uintptr_t row =
        ((uintptr_t)w->rows.data - (uintptr_t)start_of(target)) / row_bytes_of(target->tensor);
    return row < (uintptr_t)target->n_rows ? (int32_t)row : -1;
}

static const op_weight *adaptable_weight(const op *node, int32_t index) {
    return node->kind == OP_EMBED ? node->embed.table : node->linear.products[index].matrix;
}

/* A damaged model's tensors may overlap, so an address alone does not show that the shapes agree. */
static bool is_cut_from(const matrix_place *target, const op_weight *w) {
    const tensor_rows *rows = &w->rows;
    const int32_t first = find_first_row(target, w);
    const int64_t n_spanned =
        (int64_t)(rows->n_rows / rows->run_rows - 1) * rows->period_rows + rows->run_rows;
    return first >= 0 && rows->n_cols == target->tensor->shape[0] && first + n_spanned <= target->n_rows;
}

/* Where an op reads a weight. */
typedef struct weight_site {
    const op_weight *weight;
    int32_t slot; /* in [n_ops][MAX_OP_VALUES], or -1 if the op adapts nothing */
    bool is_table;
} weight_site;

static int compare_addresses(const void *a, const void *b) {
    const uintptr_t left = (uintptr_t)((const weight_site *)a)->weight->rows.data;
    const uintptr_t right = (uintptr_t)((const weight_site *)b)->weight->rows.data;
    return (left > right) - (left < right);
}

/* Returns how many an op has. */
static size_t list_sites(weight_site *out, const graph_part *part, int32_t index) {
    op node = part->ops[index];
    const op_weight **fields[MAX_OP_WEIGHTS];
    const bool adapts = count_adaptable(&node) > 0;
    const int32_t n = adapts ? count_adaptable(&node) : infer_op_weight_fields(fields, &node);
    for (int32_t i = 0; i < n; i++)
        out[i] = adapts ? (weight_site){adaptable_weight(&node, i), index * MAX_OP_VALUES + i,
                                        node.kind == OP_EMBED}
                        : (weight_site){*fields[i], -1};
    return (size_t)n;
}

/* By address, which makes the sites of a target neighbours. False if memory ran out. */
static bool index_sites(sorted_index *out, const graph_part *part, arena *scratch) {
    size_t n_sites = 0;
    for (int32_t i = 0; i < part->n_ops; i++)
        n_sites += list_sites((weight_site[MAX_OP_WEIGHTS]){0}, part, i);
    weight_site *sites = infer_arena_alloc(scratch, n_sites, sizeof *sites), *next = sites;
    if (!sites)
        return false;
    for (int32_t i = 0; i < part->n_ops; i++)
        next += list_sites(next, part, i);
    return infer_index_build(out, sites, n_sites, sizeof *sites, compare_addresses, scratch);
}

/* `pairs` is [n_ops][MAX_OP_VALUES]. A target that no op reads, such as the output matrix of a model that
 * only embeds, needs no adapting. */
static infer_status assign_pair(const adapter_pair **pairs, const sorted_index *sites,
                                const adapter_pair *pair, infer_error *error) {
    const matrix_place *target = &pair->target;
    const weight_site start = {&(op_weight){.rows.data = start_of(target)}};
    for (size_t i = infer_index_count_below(sites, &start); i < sites->n_items; i++) {
        const weight_site *site = sites->items[i];
        if (find_first_row(target, site->weight) < 0)
            break;
        if (site->slot < 0)
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "%s: only a matrix that is multiplied or looked up can be adapted", pair->name);
        if (site->is_table != target->is_table || !is_cut_from(target, site->weight))
            continue;
        if (pairs[site->slot])
            return FAIL(error, INFER_ERROR_FORMAT, "%s and %s adapt the same rows", pairs[site->slot]->name,
                        pair->name);
        pairs[site->slot] = pair;
    }
    return INFER_OK;
}

/* ---- Packing ---- */

static tensor_rows rows_of(const gguf_tensor *t) {
    return infer_weight_whole(t->name, t->type, t->data, (int32_t)t->shape[0], (int32_t)t->shape[1], 1).rows;
}

/* One half of a pair, as a product needs it. */
typedef struct strip_source {
    const char *name;
    tensor_rows rows;
    tensor_rows whole; /* its scale is that of the whole tensor, so it rounds alike however that is sliced */
    bool is_transposed;
} strip_source;

/* The half that has a row for each of the target's is sliced as the op's weight is. */
static tensor_rows sliced_like(const gguf_tensor *half, const adapter_pair *pair, const op_weight *w) {
    tensor_rows rows = rows_of(half);
    rows.data = tensor_row(&rows, (size_t)find_first_row(&pair->target, w));
    rows.n_rows = w->rows.n_rows;
    rows.run_rows = w->rows.run_rows;
    rows.period_rows = w->rows.period_rows;
    return rows;
}

static strip_source source_of_a(const adapter_pair *pair, const op_weight *w) {
    const bool is_table = pair->target.is_table;
    return (strip_source){pair->a->name, is_table ? sliced_like(pair->a, pair, w) : rows_of(pair->a),
                          rows_of(pair->a), is_table};
}

static strip_source source_of_b(const adapter_pair *pair, const op_weight *w) {
    return (strip_source){pair->b->name,
                          pair->target.is_table ? rows_of(pair->b) : sliced_like(pair->b, pair, w),
                          rows_of(pair->b)};
}

static size_t packed_bytes(const strip_source *s, const compute_device *device) {
    const tensor_rows *rows = &s->rows;
    return device_align(device, s->is_transposed ? strips_bytes(rows->n_cols, rows->n_rows)
                                                 : strips_bytes(rows->n_rows, rows->n_cols));
}

/* `row` has room for one of the source's. */
static infer_status find_exponent(int *out, float *row, const strip_source *s, infer_error *error) {
    uint32_t largest = 0; /* as bits, where a NaN is above all */
    for (int32_t i = 0; i < s->whole.n_rows; i++) {
        infer_decode_row(row, s->whole.type, tensor_row(&s->whole, (size_t)i), (size_t)s->whole.n_cols);
        for (int32_t j = 0; j < s->whole.n_cols; j++) {
            const uint32_t magnitude = float_to_bits(fabsf(row[j]));
            largest = magnitude > largest ? magnitude : largest;
        }
    }
    if (!isfinite(float_from_bits(largest)))
        return FAIL(error, INFER_ERROR_FORMAT, "%s has a value that is not finite", s->name);
    frexpf(fmaxf(float_from_bits(largest), 0x1p-100f), out);
    *out -= TOP_EXPONENT;
    return INFER_OK;
}

static void pack_strips(uint16_t *out, float *row, const strip_source *s, float factor) {
    const tensor_rows *rows = &s->rows;
    for (int32_t i = 0; i < rows->n_rows; i++) {
        infer_decode_row(row, rows->type, tensor_row(rows, (size_t)i), (size_t)rows->n_cols);
        for (int32_t j = 0; j < rows->n_cols; j++)
            out[s->is_transposed ? strip_index(j, i, rows->n_rows) : strip_index(i, j, rows->n_cols)] =
                f16_from_float(row[j] * factor);
    }
}

/* Fills a device's memory in order. Without a base it only measures. */
typedef struct uploader {
    const compute_device *device;
    const infer_allocator *allocator;
    char *base;
    size_t n_used;
} uploader;

static infer_status upload(uploader *u, const void *bytes, size_t n_bytes, infer_error *error) {
    const backend *device = u->device->backend;
    u->n_used += n_bytes;
    return device_status(u->device, device->copy(device, u->base + u->n_used - n_bytes, bytes, n_bytes),
                         error);
}

/* Multiplies `*factor` by what the scaling took from the values. */
static infer_status upload_strips(const uint16_t **out, float *factor, uploader *u, strip_source s,
                                  infer_error *error) {
    const size_t n_bytes = packed_bytes(&s, u->device);
    if (!u->base) {
        u->n_used += n_bytes;
        return INFER_OK;
    }
    uint16_t *strips = infer_alloc(u->allocator, 1, n_bytes + (size_t)s.rows.n_cols * sizeof(float));
    if (!strips)
        return FAIL_MEMORY(error, "the adapter");
    float *row = (void *)((char *)strips + n_bytes);
    int exponent;
    infer_status status = find_exponent(&exponent, row, &s, error);
    if (status == INFER_OK) {
        pack_strips(strips, row, &s, ldexpf(1, -exponent));
        *factor = ldexpf(*factor, exponent);
        *out = (const void *)(u->base + u->n_used);
        status = upload(u, strips, n_bytes, error);
    }
    infer_release(u->allocator, strips);
    return status;
}

static infer_status upload_pairs(low_rank *terms, uploader *u, const graph_part *part,
                                 const adapter_pair *const *pairs, infer_error *error) {
    for (int32_t slot = 0; slot < part->n_ops * MAX_OP_VALUES; slot++) {
        const adapter_pair *pair = pairs[slot];
        if (!pair)
            continue;
        const op_weight *matrix = adaptable_weight(&part->ops[slot / MAX_OP_VALUES], slot % MAX_OP_VALUES);
        low_rank *term = &terms[slot];
        *term = (low_rank){.rank = pair->rank, .factor = pair->factor};
        TRY(upload_strips(&term->a, &term->factor, u, source_of_a(pair, matrix), error));
        TRY(upload_strips(&term->b, &term->factor, u, source_of_b(pair, matrix), error));
    }
    return INFER_OK;
}

static infer_status fail_room(const compute_device *device, size_t n_bytes, infer_error *error) {
    if (!device->backend->has_own_memory)
        return FAIL_MEMORY(error, "the adapter");
    return FAIL(error, INFER_ERROR_MEMORY,
                "the adapter needs %zu MB on %s, which has %llu MB free; put fewer layers there (-ngl)",
                (n_bytes + 999999) / 1000000, device->name,
                (unsigned long long)device->backend->free_bytes(device->backend) / 1000000);
}

static infer_status load_part(infer_adapter *adapter, int32_t index, const adapter_file *file, arena *scratch,
                              infer_error *error) {
    const graph_part *part = &adapter->model->placement.split.parts[index];
    const size_t n_slots = (size_t)part->n_ops * MAX_OP_VALUES;
    const adapter_pair **pairs = infer_arena_alloc(scratch, n_slots, sizeof(const adapter_pair *));
    low_rank *terms = infer_arena_alloc(&adapter->memory, n_slots, sizeof *terms);
    sorted_index sites;
    if (!pairs || !terms || !index_sites(&sites, part, scratch))
        return FAIL_MEMORY(error, "the adapter");
    for (int32_t i = 0; i < file->n_pairs; i++)
        TRY(assign_pair(pairs, &sites, &file->pairs[i], error));

    uploader u = {part->device, scratch->allocator};
    TRY(upload_pairs(terms, &u, part, pairs, error));
    const size_t n_bytes = u.n_used + n_slots * sizeof *terms;
    const backend *device = part->device->backend;
    u.base = adapter->weights[index] = device->allocate(device, n_bytes, true);
    if (!u.base)
        return fail_room(part->device, n_bytes, error);
    u.n_used = 0;
    TRY(upload_pairs(terms, &u, part, pairs, error));
    adapter->parts[index] = (adapter_part){terms, (const void *)(u.base + u.n_used)};
    adapter->info.weight_bytes += n_bytes;
    return upload(&u, terms, n_slots * sizeof *terms, error);
}

infer_status infer_adapter_weights_load(infer_adapter *adapter, const adapter_file *file, arena *scratch,
                                        infer_error *error) {
    const split_graph *split = &adapter->model->placement.split;
    for (int32_t i = 0; i < split->n_parts; i++)
        if (split->parts[i].n_ops > 0)
            TRY(load_part(adapter, i, file, scratch, error));
    return INFER_OK;
}

void infer_adapter_weights_release(infer_adapter *adapter) {
    const split_graph *split = &adapter->model->placement.split;
    for (int32_t i = 0; i < split->n_parts; i++) {
        const backend *device = split->parts[i].device->backend;
        if (adapter->weights[i])
            device->release(device, adapter->weights[i]);
    }
}
