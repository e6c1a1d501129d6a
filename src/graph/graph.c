/* The life of a graph, and its storage. */
#include "graph/compiled.h"

#include <string.h>

infer_status infer_graph_create(graph **out, const cache_spec *caches, int32_t n_layers,
                                const infer_allocator *allocator, infer_error *error) {
    graph *g = *out = infer_alloc(allocator, 1, sizeof *g);
    if (!g)
        return FAIL_MEMORY(error, "the graph");
    g->arena.allocator = allocator;
    g->n_layers = n_layers;
    g->caches = infer_arena_alloc(&g->arena, (size_t)n_layers, sizeof *caches);
    infer_graph_new_value(g, 0); /* takes id 0, which means none */
    if (!g->caches || g->error.status != INFER_OK) {
        infer_graph_free(g);
        *out = NULL;
        return FAIL_MEMORY(error, "the graph");
    }
    for (int32_t layer = 0; layer < n_layers; layer++)
        g->caches[layer] = caches[layer];
    return INFER_OK;
}

void infer_graph_free(graph *g) {
    if (!g)
        return;
    const infer_allocator *allocator = g->arena.allocator;
    infer_arena_release(&g->arena);
    infer_release(allocator, g->ops);
    infer_release(allocator, g->widths);
    infer_release(allocator, g->weights);
    infer_release(allocator, g);
}

void infer_graph_begin_layer(graph *g, int32_t layer) {
    g->layer = layer;
}

int32_t infer_graph_new_value(graph *g, int32_t width) {
    if (!infer_reserve(g->arena.allocator, &g->widths, &g->widths_capacity, g->n_values + 1,
                       sizeof *g->widths)) {
        (void)FAIL_MEMORY(&g->error, "the graph");
        return 0;
    }
    g->widths[g->n_values] = width;
    return (int32_t)g->n_values++;
}

bool infer_graph_insert(graph *g, size_t index, const op *node) {
    if (!infer_reserve(g->arena.allocator, &g->ops, &g->ops_capacity, g->n_ops + 1, sizeof *g->ops)) {
        (void)FAIL_MEMORY(&g->error, "the graph");
        return false;
    }
    memmove(&g->ops[index + 1], &g->ops[index], (g->n_ops - index) * sizeof *g->ops);
    g->ops[index] = *node;
    g->n_ops++;
    return true;
}

infer_status infer_graph_finish(graph *g, value logits, infer_error *error) {
    void (*const passes[])(graph *) = {infer_graph_fuse, infer_graph_select_rows};
    g->logits = logits.id;
    if (g->error.status == INFER_OK && logits.id == 0)
        infer_error_set(&g->error, INFER_ERROR_FORMAT, "the model has no output");
    for (size_t i = 0; i < COUNT(passes) && g->error.status == INFER_OK; i++)
        passes[i](g);
    if (error && g->error.status != INFER_OK)
        *error = g->error;
    return g->error.status;
}
