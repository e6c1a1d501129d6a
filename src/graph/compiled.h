/* A graph as the passes and the engine see it. Models see only graph.h. */
#ifndef INFER_GRAPH_COMPILED_H
#define INFER_GRAPH_COMPILED_H

#include "base/memory.h"
#include "graph/graph.h"

struct graph {
    arena arena;
    infer_error error; /* the first fault */
    cache_spec *caches;
    int32_t n_layers;
    int32_t layer; /* being built */

    op *ops; /* each after the ops that make its inputs */
    size_t n_ops, ops_capacity;
    int32_t *widths; /* by value id */
    size_t n_values, widths_capacity;
    op_weight **weights; /* each once, in order of first use */
    size_t n_weights, weights_capacity;
    int32_t logits;
};

static inline bool same_rows(const tensor_rows *a, const tensor_rows *b) {
    return a->data == b->data && a->type == b->type && a->n_cols == b->n_cols && a->n_rows == b->n_rows &&
           a->n_matrices == b->n_matrices && a->run_rows == b->run_rows && a->period_rows == b->period_rows;
}

/* Returns the new value's id, or 0 after noting that memory ran out. */
int32_t infer_graph_new_value(graph *g, int32_t width);

/* Inserts an op before ops[index]. False after noting that memory ran out. */
bool infer_graph_insert(graph *g, size_t index, const op *node);

/* The passes, in the order that infer_graph_finish runs them. */
void infer_graph_fuse(graph *g);
void infer_graph_select_rows(graph *g);

/* In a finished graph, the op that makes the neurons of the next dense MLP, or of the first after NULL. */
const op *infer_graph_find_mlp(const graph *g, const op *after);
void infer_graph_mask_mlp(graph *g, const op *mlp, neuron_mask mask);

#endif
