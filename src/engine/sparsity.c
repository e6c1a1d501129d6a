#include "engine/sparsity.h"

#include <math.h>

#include "graph/compiled.h"

static float threshold_at(const gguf_entry *table, int32_t layer, int32_t step) {
    double threshold = 0;
    if (step > 0)
        infer_gguf_item_float(&threshold, table, (size_t)(layer * N_THRESHOLD_STEPS + step - 1));
    return (float)threshold;
}

static infer_status check_thresholds(const gguf_entry *table, int32_t n_layers, infer_error *error) {
    bool is_sound = table->type == GGUF_F32 && table->n_items == (size_t)n_layers * N_THRESHOLD_STEPS;
    for (int32_t i = 0; is_sound && i < n_layers * N_THRESHOLD_STEPS; i++) {
        const float threshold = threshold_at(table, i / N_THRESHOLD_STEPS, i % N_THRESHOLD_STEPS + 1);
        is_sound = threshold >= 0 && isfinite(threshold);
    }
    if (!is_sound)
        return FAIL(error, INFER_ERROR_FORMAT, "%s: expected %d finite floats for each layer, none negative",
                    MLP_THRESHOLDS_KEY, N_THRESHOLD_STEPS);
    return INFER_OK;
}

/* Past the table's last step, the share alone decides. */
static neuron_mask choose_mask(const gguf_entry *table, int32_t layer, float share) {
    const float place = share * (N_THRESHOLD_STEPS + 1);
    if (!table || place > N_THRESHOLD_STEPS)
        return (neuron_mask){share};
    const int32_t step = (int32_t)ceilf(place);
    const float below = threshold_at(table, layer, step - 1), above = threshold_at(table, layer, step);
    const float threshold = above - (above - below) * ((float)step - place);
    return (neuron_mask){threshold > 0 ? share : 0, threshold};
}

infer_status infer_mlp_sparsify(graph *g, const gguf_file *file, float share, infer_error *error) {
    const gguf_entry *table = infer_gguf_find(file, MLP_THRESHOLDS_KEY);
    if (table)
        TRY(check_thresholds(table, g->n_layers, error));
    const op *mlp = infer_graph_find_mlp(g, NULL);
    if (!mlp)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "MLP sparsity acts on dense MLPs, and this model has none (experts do not count, nor do "
                    "MLPs with a norm inside)");
    for (; mlp; mlp = infer_graph_find_mlp(g, mlp))
        infer_graph_mask_mlp(g, mlp, choose_mask(table, mlp->layer, share));
    return INFER_OK;
}
