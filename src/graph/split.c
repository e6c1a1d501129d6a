#include "graph/split.h"

#include "base/sorted_index.h"

typedef struct field_list {
    const op_weight ***fields;
    int32_t count;
} field_list;

static void add_field(field_list *list, const op_weight **field) {
    if (*field)
        list->fields[list->count++] = field;
}

static void add_norm(field_list *list, norm_step *norm) {
    add_field(list, &norm->gain);
    add_field(list, &norm->bias);
}

static void add_product(field_list *list, product_step *product) {
    add_field(list, &product->matrix);
    add_field(list, &product->bias);
    add_field(list, &product->scales);
    add_field(list, &product->map);
}

int32_t infer_op_weight_fields(const op_weight **fields[MAX_OP_WEIGHTS], op *node) {
    field_list list = {fields};
    switch (node->kind) {
    case OP_EMBED: add_field(&list, &node->embed.table); break;
    case OP_ROPE_ANGLES: add_field(&list, &node->angles.frequencies); break;
    case OP_NORM: add_norm(&list, &node->norm); break;
    case OP_LINEAR:
        add_norm(&list, &node->linear.norm);
        for (int32_t i = 0; i < node->linear.n_products; i++)
            add_product(&list, &node->linear.products[i]);
        break;
    case OP_GATHER: add_field(&list, &node->sources); break;
    case OP_LINEAR_BY_HEAD: add_product(&list, &node->by_head); break;
    case OP_EXPERTS:
        add_field(&list, &node->experts.routing.bias);
        add_product(&list, &node->experts.gate);
        add_product(&list, &node->experts.up);
        add_product(&list, &node->experts.down);
        break;
    case OP_ATTENTION:
        add_norm(&list, &node->attention.query_norm);
        add_norm(&list, &node->attention.key_norm);
        add_field(&list, &node->attention.scores.sinks);
        break;
    case OP_CONVOLVE: add_field(&list, &node->convolution.taps); break;
    case OP_DELTA_SCAN:
        add_field(&list, &node->scan.alpha_bias);
        add_field(&list, &node->scan.decay_rate);
        break;
    case OP_SELECT:
    case OP_ROPE:
    case OP_ADD:
    case OP_MUL:
    case OP_SCALE:
    case OP_ACTIVATE: break;
    }
    return list.count;
}

static int compare_addresses(const void *a, const void *b) {
    const uintptr_t x = (uintptr_t) * (const op_weight *const *)a,
                    y = (uintptr_t) * (const op_weight *const *)b;
    return (x > y) - (x < y);
}

/* `weights` indexes the graph's. A part's copies are in the same places. */
static void add_op(graph_part *part, const graph *g, const sorted_index *weights, const op *original) {
    op *node = &part->ops[part->n_ops++];
    *node = *original;
    const op_weight **fields[MAX_OP_WEIGHTS];
    for (int32_t i = 0, n = infer_op_weight_fields(fields, node); i < n; i++) {
        op_weight *const *known = infer_index_find(weights, fields[i]);
        op_weight *copy = &part->weights[known - g->weights];
        if (copy->use != WEIGHT_MATRIX)
            *copy = weight_as_used(*fields[i], node);
        *fields[i] = copy;
    }
}

typedef struct whereabouts {
    transfer source;
    uint32_t holders; /* a bit for each part */
} whereabouts;

static void add_ops(split_graph *s, const sorted_index *weights, const uint8_t *op_devices,
                    whereabouts *values, transfer *transfers) {
    const graph *g = s->graph;
    for (int32_t i = 0; i < (int32_t)g->n_ops; i++) {
        const op *node = &g->ops[i];
        const int32_t part = op_devices[i];
        if (i == 0 || part != op_devices[i - 1])
            s->ranges[s->n_ranges++] = (op_range){part, s->parts[part].n_ops, i, 0, transfers};
        op_range *range = &s->ranges[s->n_ranges - 1];
        range->n_ops++;
        add_op(&s->parts[part], g, weights, node);
        if (uses_cache(node) && !borrows_cache(node))
            s->cache_devices[node->layer] = s->parts[part].device;

        for (int j = 0; j < MAX_OP_VALUES; j++) {
            whereabouts *input = &values[node->inputs[j]];
            if (node->inputs[j] && !(input->holders >> part & 1)) {
                input->holders |= 1U << part;
                *transfers++ = input->source;
                range->n_arrivals++;
            }
            values[node->outputs[j]] =
                (whereabouts){{node->outputs[j], part, node->on_selected_rows}, 1U << part};
        }
    }
    s->logits_part = values[g->logits].source.from;
}

infer_status infer_graph_split(split_graph *out, const graph *g, const compute_device *devices,
                               int32_t n_devices, const uint8_t *op_devices, infer_error *error) {
    *out = (split_graph){{g->arena.allocator}, g, .n_parts = n_devices};
    arena *memory = &out->arena;
    for (int32_t d = 0; d < n_devices; d++) {
        size_t n_ops = 0;
        for (size_t i = 0; i < g->n_ops; i++)
            n_ops += op_devices[i] == d;
        graph_part *part = &out->parts[d];
        part->device = &devices[d];
        part->ops = infer_arena_alloc(memory, n_ops, sizeof(op));
        part->weights = infer_arena_alloc(memory, g->n_weights, sizeof(op_weight));
        if (!part->ops || !part->weights)
            return FAIL_MEMORY(error, "the graph");
    }
    out->ranges = infer_arena_alloc(memory, g->n_ops, sizeof *out->ranges);
    out->cache_devices = infer_arena_alloc(memory, (size_t)g->n_layers, sizeof(compute_device *));
    transfer *transfers = infer_arena_alloc(memory, g->n_ops * MAX_OP_VALUES, sizeof *transfers);
    whereabouts *values = infer_arena_alloc(memory, g->n_values, sizeof *values);
    sorted_index weights;
    if (!out->ranges || !out->cache_devices || !transfers || !values ||
        !infer_index_build(&weights, g->weights, g->n_weights, sizeof(op_weight *), compare_addresses,
                           memory))
        return FAIL_MEMORY(error, "the graph");
    for (int32_t layer = 0; layer < g->n_layers; layer++)
        out->cache_devices[layer] = devices;
    add_ops(out, &weights, op_devices, values, transfers);
    return INFER_OK;
}

void infer_split_release(split_graph *split) {
    infer_arena_release(&split->arena);
}
