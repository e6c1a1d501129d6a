#include "cost.h"

#include <math.h>

#include "cache_rows.h"

int32_t infer_op_matrices(const op_weight *matrices[MAX_OP_VALUES], const op *node) {
    int32_t n = 0;
    if (node->kind == OP_LINEAR) {
        for (; n < node->linear.n_products; n++)
            matrices[n] = node->linear.products[n].matrix;
    } else if (node->kind == OP_EXPERTS) {
        matrices[n++] = node->experts.gate.matrix;
        matrices[n++] = node->experts.up.matrix;
        matrices[n++] = node->experts.down.matrix;
    }
    return n;
}

static double row_bytes(const tensor_rows *rows) {
    return (double)type_row_bytes(rows->type, (size_t)rows->n_cols);
}

/* At most, where blocks are dropped. */
static double multiplied_cols(const tensor_rows *rows) {
    const sparse_format *format = &rows->type->sparse;
    return format->kind == SPARSE_BLOCKS
               ? (double)sparse_room(format, (size_t)rows->n_cols) * SPARSE_GROUP_COLS
               : rows->n_cols;
}

/* The share of a matrix's rows or columns that a row of the step needs, on average. The mask of the columns
 * is that of the op that makes the input. */
static double loud_share(const program *p, const op *node, const op_weight *matrix, const step_batch *batch) {
    const op *masking = node;
    while (matrix->skips == SKIPS_COLUMNS && masking > p->ops && masking->outputs[0] != node->inputs[0])
        masking--;
    const int32_t n_rows = matrix->skips == SKIPS_NOTHING ? 0 : op_rows(masking, batch);
    double quiet_share = 0;
    for (int32_t row = 0; row < n_rows; row++)
        quiet_share += is_masked(masking, batch, row) ? (double)masking->linear.mask.share / n_rows : 0;
    return 1 - quiet_share;
}

/* Each row of the step meets `n_used` of a weight's matrices. */
static op_cost products_cost(const backend *device, const program *p, const op *node, int32_t n_used,
                             const step_batch *batch) {
    const int32_t n_rows = op_rows(node, batch);
    op_cost cost = {0};
    const op_weight *matrices[MAX_OP_VALUES];
    for (int32_t i = 0, n = infer_op_matrices(matrices, node); i < n; i++) {
        const tensor_rows *m = &matrices[i]->rows;
        const double n_met = n_used * loud_share(p, node, matrices[i], batch);
        product_kernel kernel = device->product_kernel(device, matrices[i], &p->options);
        cost.macs[kernel.arithmetic] += n_rows * n_met * m->n_rows * multiplied_cols(m);
        double unread_share = pow(1 - n_met / m->n_matrices, n_rows);
        cost.bytes += (1 - unread_share) * m->n_matrices * m->n_rows * row_bytes(m);
    }
    return cost;
}

/* Of the slots from earlier steps, those that a list's rows read. */
static int32_t count_old_slots(const cache_spec *cache, const page_list *list) {
    if (!list->choice)
        return list->end_slot - list->first_slot;
    const int32_t n_chosen = count_chosen_pages(cache->sparsity, list->end_slot / PAGE_SLOTS + 1);
    return (n_chosen - 1) * PAGE_SLOTS + list->end_slot % PAGE_SLOTS;
}

static op_cost attention_cost(const program *p, const op *node, const step_batch *batch) {
    const cache_spec *cache = &p->caches[node->layer];
    const double window = cache->kind == CACHE_WINDOW ? (double)cache->window : INFINITY;
    double n_pairs = 0, n_slots = 0; /* of a row and a slot that it sees; that any row sees */
    for (const batch_segment *s = batch->segments; s < batch->segments + batch->n_segments; s++) {
        for (int32_t head = 0; head < cache->n_heads; head++) {
            /* Each row sees one slot more than the last, until the window is full. */
            double n_old = fmin(count_old_slots(cache, &s->lists[node->layer][head]), window - 1);
            double n_growing = fmin(s->n_rows, window - n_old), n_most = n_old + n_growing;
            n_pairs += n_growing * (n_old + 1 + n_most) / 2 + (s->n_rows - n_growing) * n_most;
            n_slots += n_old + s->n_rows;
        }
    }
    const int32_t widths = p->values[node->inputs[0]].width + p->values[node->outputs[0]].width;
    const int32_t slot_bytes =
        stored_bytes(cache->key_type, cache->key_size) + stored_bytes(cache->value_type, cache->value_size);
    return (op_cost){.macs[ARITHMETIC_FLOAT] = n_pairs * widths / cache->n_heads,
                     .bytes = n_slots * slot_bytes};
}

op_cost infer_op_cost(const backend *device, const program *p, const op *node, const step_batch *batch) {
    const int32_t n_rows = op_rows(node, batch);
    switch (node->kind) {
    case OP_EMBED: return (op_cost){.bytes = n_rows * row_bytes(&node->embed.table->rows)};
    case OP_LINEAR: return products_cost(device, p, node, 1, batch);
    case OP_EXPERTS: return products_cost(device, p, node, node->experts.routing.n_used, batch);
    case OP_ATTENTION: return attention_cost(p, node, batch);
    case OP_CONVOLVE: {
        const cache_spec *cache = &p->caches[node->layer];
        const double n_taps = (double)cache->conv_taps * cache->conv_channels;
        const double n_kept = n_taps - cache->conv_channels;
        return (op_cost){.macs[ARITHMETIC_FLOAT] = n_rows * n_taps,
                         .bytes = (n_taps + batch->n_segments * n_kept) * sizeof(float)};
    }
    case OP_DELTA_SCAN: { /* the state meets the key, the update and the query */
        const cache_spec *cache = &p->caches[node->layer];
        const double n_floats = (double)cache->n_heads * cache->key_size * cache->value_size;
        return (op_cost){.macs[ARITHMETIC_FLOAT] = 3 * n_floats * n_rows,
                         .bytes = batch->n_segments * n_floats * sizeof(float)};
    }
    default: return (op_cost){0};
    }
}
