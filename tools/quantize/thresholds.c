/* Silencing a neuron of magnitude m is taken to add sensitivity * m² to the KL divergence. A probe that
 * silences the quieter half of one layer's neurons gives that layer's sensitivity. A share of all neurons
 * then loses least if the last one to go costs the same in every layer. */
#include "quantize/thresholds.h"

#include <float.h>
#include <math.h>

#include "engine/sparsity.h"
#include "quantize/probes.h"

enum {
    BIN_SHIFT = 16, /* a bin is a magnitude cut to BF16; those of SiLU crowd just below 0.28 */
    N_BINS = 1 << (31 - BIN_SHIFT),
    N_BISECTIONS = 60
};

typedef struct mlp_profile {
    const op *node;
    double n_below[N_BINS + 1]; /* neurons in the bins before each */
    double silenced;            /* by the probe: the sum of m² */
    double tolerance;           /* 1 / sqrt(sensitivity) */
} mlp_profile;

typedef struct mlp_list {
    const calibration *calibrated;
    mlp_profile *items;
    size_t n_items;
} mlp_list;

/* ---- Histograms ---- */

static uint32_t bin_of(float neuron) {
    uint32_t bits;
    memcpy(&bits, &neuron, sizeof bits);
    return (bits >> BIN_SHIFT) % N_BINS;
}

static float start_of(uint32_t bin) {
    const uint32_t bits = bin << BIN_SHIFT;
    float magnitude;
    memcpy(&magnitude, &bits, sizeof magnitude);
    return magnitude;
}

static double count_below(const mlp_profile *mlp, float threshold) {
    const uint32_t bin = bin_of(threshold);
    const double within = (threshold - start_of(bin)) / (start_of(bin + 1) - start_of(bin));
    return mlp->n_below[bin] + within * (mlp->n_below[bin + 1] - mlp->n_below[bin]);
}

static void count_neurons(mlp_profile *mlp, const float *neurons, size_t n_neurons) {
    for (size_t i = 0; i < n_neurons; i++)
        mlp->n_below[bin_of(neurons[i]) + 1]++;
    for (uint32_t bin = 0; bin < N_BINS; bin++)
        mlp->n_below[bin + 1] += mlp->n_below[bin];
}

/* ---- Probing ---- */

static void silence_half(float *outputs, mlp_profile *mlp, const float *neurons, size_t n_neurons) {
    uint32_t median = 0;
    while (mlp->n_below[median + 1] < (double)n_neurons / 2)
        median++;
    for (size_t i = 0; i < n_neurons; i++)
        if (bin_of(neurons[i]) <= median) {
            mlp->silenced += (double)neurons[i] * neurons[i];
            outputs[i] = 0;
        }
}

/* The op's first product alone. */
static infer_status find_neurons(float *out, const calibration *c, const op *node, const stream *s,
                                 infer_error *error) {
    op first = *node;
    first.linear.n_products = 1;
    first.linear.is_gated = false;
    bound_op *bound;
    TRY(infer_stage_bind(&bound, c->model, &first, c->tensors, false, error));
    infer_stage_apply((float *[MAX_OP_VALUES]){out}, bound,
                      (const float *[MAX_OP_VALUES]){s->values[node->inputs[0]]}, count_tokens(s->text));
    infer_stage_unbind(bound);
    return INFER_OK;
}

static infer_status pass_half(void *owner, size_t index, stream *s, infer_error *error) {
    const mlp_list *list = owner;
    const calibration *c = list->calibrated;
    mlp_profile *mlp = &list->items[index];
    const size_t n_bytes = infer_stream_value_bytes(s, c->model, mlp->node->outputs[0]);
    float *neurons = infer_alloc_aligned(NULL, n_bytes, BACKEND_ALIGNMENT);
    infer_status status =
        neurons ? find_neurons(neurons, c, mlp->node, s, error) : FAIL_MEMORY(error, "the neurons");
    if (status == INFER_OK)
        status = infer_stage_step(s, c->model, (size_t)(mlp->node - c->model->graph->ops), c->tensors, false,
                                  error);
    if (status == INFER_OK) {
        count_neurons(mlp, neurons, n_bytes / sizeof *neurons);
        silence_half(s->values[mlp->node->outputs[0]], mlp, neurons, n_bytes / sizeof *neurons);
    }
    infer_release(NULL, neurons);
    return status;
}

static infer_status profile_mlps(mlp_list *list, probe *probes, const convert_options *options,
                                 infer_error *error) {
    const calibration *c = list->calibrated;
    const graph *g = c->model->graph;
    for (const op *node = NULL;
         list->n_items < (size_t)g->n_layers && (node = infer_graph_find_mlp(g, node));) {
        const size_t index = (size_t)(node - g->ops);
        if (infer_sublayers_dropping(c->sublayers, c->model, index))
            continue;
        probes[list->n_items].op = index;
        list->items[list->n_items++].node = node;
    }
    const probing plan = {c->model,  c->sublayers,  c->tensors,        probes,       list->n_items,
                          pass_half, .owner = list, options->progress, options->user};
    TRY(infer_probes_run(&plan, c->text, error));
    const double least = 1e-12; /* keeps the tolerance of an idle or a silent layer in range */
    for (size_t i = 0; i < list->n_items; i++)
        list->items[i].tolerance =
            sqrt(fmax(list->items[i].silenced, least) / fmax(probes[i].divergence, least));
    return INFER_OK;
}

/* ---- Sharing ---- */

/* A level is the root of what the last neuron costs. */
static float threshold_at(const mlp_profile *mlp, double level) {
    return (float)fmin(fmax(level * mlp->tolerance, FLT_MIN), FLT_MAX / 2);
}

static double share_at(const mlp_list *list, double level) {
    double n_quiet = 0, n_all = 0;
    for (const mlp_profile *mlp = list->items; mlp < list->items + list->n_items; mlp++) {
        n_quiet += count_below(mlp, threshold_at(mlp, level));
        n_all += mlp->n_below[N_BINS];
    }
    return n_quiet / n_all;
}

static double find_level(const mlp_list *list, double share) {
    double low = 1e-60, high = 1e60;
    for (int i = 0; i < N_BISECTIONS; i++) {
        const double middle = sqrt(low * high);
        *(share_at(list, middle) < share ? &low : &high) = middle;
    }
    return high;
}

/* Layers that are not in the list get zeros. */
static infer_status set_table(conversion *c, const graph *g, const mlp_list *list, infer_error *error) {
    float(*table)[N_THRESHOLD_STEPS] = infer_alloc(NULL, (size_t)g->n_layers, sizeof *table);
    if (!table)
        return FAIL_MEMORY(error, "the thresholds");
    for (int32_t step = 0; step < N_THRESHOLD_STEPS && list->n_items > 0; step++) {
        const double level = find_level(list, (step + 1.0) / (N_THRESHOLD_STEPS + 1));
        for (const mlp_profile *mlp = list->items; mlp < list->items + list->n_items; mlp++)
            table[mlp->node->layer][step] = threshold_at(mlp, level);
    }
    if (infer_graph_find_mlp(g, NULL))
        infer_gguf_set_array(c->new_keys, MLP_THRESHOLDS_KEY, GGUF_F32, table,
                             (size_t)g->n_layers * N_THRESHOLD_STEPS);
    infer_release(NULL, table);
    return INFER_OK;
}

infer_status infer_thresholds_reserve(conversion *c, const staged_model *model, infer_error *error) {
    return set_table(c, model->graph, &(mlp_list){0}, error);
}

infer_status infer_thresholds_measure(conversion *c, const calibration *calibrated, infer_error *error) {
    const graph *g = calibrated->model->graph;
    mlp_list list = {calibrated, infer_alloc(NULL, (size_t)g->n_layers, sizeof(mlp_profile))};
    probe *probes = infer_alloc(NULL, (size_t)g->n_layers, sizeof *probes);
    infer_status status = list.items && probes ? profile_mlps(&list, probes, c->options, error)
                                               : FAIL_MEMORY(error, "the thresholds");
    if (status == INFER_OK)
        status = set_table(c, g, &list, error);
    infer_release(NULL, list.items);
    infer_release(NULL, probes);
    return status;
}
