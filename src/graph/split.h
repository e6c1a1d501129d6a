/* A graph divided among devices. Each has a part: its ops in their order, bound to its own copies of the
 * weights. A step runs the ranges one after another, and before each copies the values that it lacks. */
#ifndef INFER_GRAPH_SPLIT_H
#define INFER_GRAPH_SPLIT_H

#include "base/device.h"
#include "graph/compiled.h"

typedef struct graph_part {
    const compute_device *device;
    op *ops;
    int32_t n_ops;
    op_weight *weights; /* in step with the graph's; those that it does not use are zeroed */
} graph_part;

typedef struct transfer {
    int32_t value;
    int32_t from; /* a part */
    bool on_selected_rows;
} transfer;

/* Consecutive ops of the graph that share a device. */
typedef struct op_range {
    int32_t part;
    int32_t first_op, first_graph_op, n_ops;
    const transfer *arrivals;
    int32_t n_arrivals;
} op_range;

typedef struct split_graph {
    arena arena;
    const graph *graph;
    graph_part parts[MAX_DEVICES]; /* by device; some may have no ops */
    int32_t n_parts;
    op_range *ranges;
    int32_t n_ranges;
    const compute_device **cache_devices; /* by layer */
    int32_t logits_part;

    /* For one rank's share of a graph, which has one part; else NULL. */
    const struct model_share *share;
    const compute_device *const *const *list_devices; /* as in kv_store */
} split_graph;

/* `op_devices` has an index into `devices` for each op; those that use one layer's cache share a device. The
 * graph and the devices are borrowed. Release the split even after a failure. */
infer_status infer_graph_split(split_graph *out, const graph *g, const compute_device *devices,
                               int32_t n_devices, const uint8_t *op_devices, infer_error *error);

/* Accepts a zeroed struct. */
void infer_split_release(split_graph *split);

enum {
    MAX_OP_WEIGHTS = 2 + 4 * MAX_OP_VALUES
};

/* Lists the fields of an op that point to a weight, and returns how many. */
int32_t infer_op_weight_fields(const op_weight **fields[MAX_OP_WEIGHTS], op *node);

/* The weight as a device holds it for this op alone: a matrix that is only looked up is a table. */
static inline op_weight weight_as_used(const op_weight *w, const op *node) {
    return (op_weight){w->rows, node->kind == OP_EMBED ? WEIGHT_TABLE : w->use, w->skips};
}

#endif
