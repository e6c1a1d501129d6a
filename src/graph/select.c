/* After the last op that writes to a cache, only the rows whose logits are wanted matter. For a prompt that
 * spares the output matrix, most of the last layer, and whole layers that only borrow a cache. */
#include "graph/compiled.h"

static bool needs_every_row(const op *node) {
    return node->kind == OP_EMBED || node->kind == OP_ROPE_ANGLES ||
           (uses_cache(node) && !borrows_cache(node));
}

/* Points a reader of `id` at `*selected`, which is made on first use. */
static void redirect(graph *g, int32_t *reader, int32_t id, int32_t *selected) {
    if (*reader != id)
        return;
    if (!*selected)
        *selected = infer_graph_new_value(g, g->widths[id]);
    *reader = *selected;
}

/* If ops from `cut` on read the value, or it is the logits, gives them its selected rows instead. */
static void select_value(graph *g, size_t cut, int32_t id) {
    int32_t selected = 0;
    for (size_t i = cut; i < g->n_ops; i++)
        for (int j = 0; j < MAX_OP_VALUES; j++)
            redirect(g, &g->ops[i].inputs[j], id, &selected);
    redirect(g, &g->logits, id, &selected);
    if (selected)
        infer_graph_insert(g, cut,
                           &(op){OP_SELECT, g->ops[cut - 1].layer, .inputs = {id}, .outputs = {selected}});
}

void infer_graph_select_rows(graph *g) {
    size_t cut = g->n_ops;
    while (cut > 0 && !needs_every_row(&g->ops[cut - 1]))
        cut--;
    for (size_t i = 0; i < cut; i++)
        for (int j = 0; j < MAX_OP_VALUES && g->ops[i].outputs[j]; j++)
            select_value(g, cut, g->ops[i].outputs[j]);
    for (size_t i = cut; i < g->n_ops; i++)
        g->ops[i].on_selected_rows = true;
}
