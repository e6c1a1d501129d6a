#include "cost.h"

#include <math.h>

#include "cache_rows.h"
#include "low_rank.h"

int32_t infer_op_matrices(const op_weight *matrices[MAX_OP_VALUES], const op *node) {
    int32_t n = 0;
    if (node->kind == OP_LINEAR) {
        for (; n < node->linear.n_products; n++)
            matrices[n] = node->linear.products[n].matrix;
    } else if (node->kind == OP_LINEAR_BY_HEAD) {
        matrices[n++] = node->by_head.matrix;
    } else if (node->kind == OP_EXPERTS) {
        const op_weight *all[] = {node->experts.gate.matrix, node->experts.up.matrix,
                                  node->experts.down.matrix};
        for (int i = 0; i < 3; i++)
            if (all[i])
                matrices[n++] = all[i];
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

static bool is_first_use(const step_batch *batch, int32_t segment, const adapter_part *adapter) {
    for (const batch_segment *s = batch->segments; s < batch->segments + segment; s++)
        for (int32_t i = 0; s->adapters && i < s->adapters->count; i++)
            if (s->adapters->parts[i] == adapter)
                return false;
    return true;
}

static void add_adapters(op_cost *cost, const program *p, const op *node, const step_batch *batch) {
    for (int32_t s = 0, row = 0; s < batch->n_segments; s++) {
        const batch_segment *segment = &batch->segments[s];
        const int32_t first = row;
        while (row < op_rows(node, batch) &&
               step_row(node, batch, row) < segment->first_row + segment->n_rows)
            row++;
        for (int32_t i = 0; segment->adapters && i < segment->adapters->count; i++) {
            double n_weights = 0;
            for (int32_t j = 0; j < node->linear.n_products; j++) {
                const tensor_rows *m = &node->linear.products[j].matrix->rows;
                n_weights +=
                    (double)find_low_rank(segment->adapters, i, p, node, j)->rank * (m->n_rows + m->n_cols);
            }
            cost->macs[ARITHMETIC_FLOAT] += (row - first) * n_weights;
            cost->bytes +=
                is_first_use(batch, s, segment->adapters->parts[i]) ? n_weights * sizeof(uint16_t) : 0;
        }
    }
}

static op_cost products_cost(const backend *device, const program *p, const op *node,
                             const step_batch *batch) {
    const int32_t n_rows = op_rows(node, batch);
    op_cost cost = {0};
    const op_weight *matrices[MAX_OP_VALUES];
    for (int32_t i = 0, n = infer_op_matrices(matrices, node); i < n; i++) {
        const tensor_rows *m = &matrices[i]->rows;
        const double n_met = count_matrices_met(node) * loud_share(p, node, matrices[i], batch);
        product_kernel kernel = device->product_kernel(device, matrices[i], &p->options);
        cost.macs[kernel.arithmetic] += n_rows * n_met * m->n_rows * multiplied_cols(m);
        double unread_share = pow(1 - n_met / m->n_matrices, n_rows);
        cost.bytes += (1 - unread_share) * m->n_matrices * m->n_rows * row_bytes(m);
    }
    if (node->kind == OP_LINEAR)
        add_adapters(&cost, p, node, batch);
    return cost;
}

/* Of the slots from earlier steps, those that a list's rows read. */
static int32_t count_old_slots(const cache_spec *cache, const page_list *list) {
    if (!list->choice)
        return list->end_slot - list->first_slot;
    const int32_t n_chosen = count_chosen_pages(cache->sparsity, list->end_slot / PAGE_SLOTS + 1);
    return (n_chosen - 1) * PAGE_SLOTS + list->end_slot % PAGE_SLOTS;
}

typedef struct slot_counts {
    double n_pairs; /* of a row and a slot that it sees */
    double n_slots; /* that any row sees */
} slot_counts;

/* Adds those of the op's rows that lie in a segment. Each sees one slot more than the one before it, until
 * the window is full. */
static void count_seen_slots(slot_counts *counts, const cache_spec *cache, const op *node,
                             const step_batch *batch, const batch_segment *s, int32_t n_old) {
    const double window = cache->kind == CACHE_WINDOW ? (double)cache->window : INFINITY;
    double first_slot = INFINITY, end_slot = 0;
    for (int32_t row = 0; row < op_rows(node, batch); row++) {
        const int32_t place = step_row(node, batch, row) - s->first_row;
        if (place < 0 || place >= s->n_rows)
            continue;
        const double end = (double)n_old + (cache->is_mutual ? s->n_rows : place + 1),
                     n_seen = fmin(end, window);
        counts->n_pairs += n_seen;
        first_slot = fmin(first_slot, end - n_seen);
        end_slot = fmax(end_slot, end);
    }
    counts->n_slots += fmax(0, end_slot - first_slot);
}

static op_cost attention_cost(const program *p, const op *node, const step_batch *batch) {
    const int32_t layer = cache_layer(node);
    const cache_spec *cache = &p->caches[layer];
    slot_counts counts = {0};
    for (const batch_segment *s = batch->segments; s < batch->segments + batch->n_segments; s++)
        for (int32_t head = 0; head < cache->n_heads; head++)
            count_seen_slots(&counts, cache, node, batch, s, count_old_slots(cache, &s->lists[layer][head]));
    const int32_t widths = p->values[node->inputs[0]].width + p->values[node->outputs[0]].width;
    return (op_cost){.macs[ARITHMETIC_FLOAT] = counts.n_pairs * widths / cache->n_heads,
                     .bytes = counts.n_slots * stored_slot_bytes(cache)};
}

op_cost infer_op_cost(const backend *device, const program *p, const op *node, const step_batch *batch) {
    const int32_t n_rows = op_rows(node, batch);
    switch (node->kind) {
    case OP_EMBED: return (op_cost){.bytes = n_rows * row_bytes(&node->embed.table->rows)};
    case OP_LINEAR:
    case OP_LINEAR_BY_HEAD:
    case OP_EXPERTS: return products_cost(device, p, node, batch);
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
