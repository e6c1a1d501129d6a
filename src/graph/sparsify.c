/* Finds the dense MLPs of a fused graph, and has them skip their quiet neurons. */
#include "graph/compiled.h"

/* An op with one product and an activation, or a gated pair. */
static bool makes_neurons(const op *node) {
    return node->kind == OP_LINEAR && node->linear.products[0].function != ACTIVATION_NONE &&
           !node->outputs[1] && !node->inputs[1];
}

/* The lone product that takes the neurons as they are, if nothing else reads them. */
static const op *find_down(const graph *g, const op *neurons) {
    const op *reader = NULL;
    for (const op *node = neurons + 1; node < g->ops + g->n_ops; node++)
        for (int i = 0; i < MAX_OP_VALUES; i++) {
            if (node->inputs[i] != neurons->outputs[0])
                continue;
            if (reader || i > 0 || node->kind != OP_LINEAR)
                return NULL;
            reader = node;
        }
    return reader && reader->linear.n_products == 1 && !reader->linear.norm.gain ? reader : NULL;
}

const op *infer_graph_find_mlp(const graph *g, const op *after) {
    for (const op *node = after ? after + 1 : g->ops; node < g->ops + g->n_ops; node++)
        if (makes_neurons(node) && find_down(g, node))
            return node;
    return NULL;
}

/* Only a tied embedding has a second use, and no MLP feeds the output matrix but through a norm. The graph
 * owns the weights that its ops only read. */
static void advise(const op_weight *matrix, weight_skips skips) {
    ((op_weight *)matrix)->skips = skips;
}

void infer_graph_mask_mlp(graph *g, const op *mlp, neuron_mask mask) {
    g->ops[mlp - g->ops].linear.mask = mask;
    if (mlp->linear.is_gated)
        advise(mlp->linear.products[1].matrix, SKIPS_ROWS);
    advise(find_down(g, mlp)->linear.products[0].matrix, SKIPS_COLUMNS);
}
