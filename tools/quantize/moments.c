#include "quantize/moments.h"

#include <math.h>

#include "quantize/algebra.h"

enum {
    CHUNK_TOKENS = 1024
};

typedef struct gathering {
    input_moments *moments;
    const input_query *query;
    const stream *quantized, *exact;
    input_rows inputs, exact_inputs;
    float *xs, *goals; /* a chunk of each, times the tokens' weights */
} gathering;

/* An error counts by how much of it the next norm will see, and an expert's by its share too. So the few
 * tokens with huge values do not decide everything. */
static float weight_of_token(const gathering *g, int64_t token) {
    const input_query *query = g->query;
    const op *node = query->node;
    if (node->kind == OP_EXPERTS)
        return query->routes->shares[query->routes->starts[query->matrix] + token];
    if (g->moments->goal != GOAL_OUTPUTS)
        return 1;
    const int32_t width = g->moments->goal_cols;
    const float *output = g->exact->values[node->outputs[0]] + token * width;
    double squares = 0;
    for (int32_t i = 0; i < width; i++)
        squares += (double)output[i] * output[i];
    return squares > 0x1p-80 ? (float)(1 / sqrt(squares)) : 0;
}

static void load_goal(float *out, const gathering *g, int64_t token, float weight) {
    const int32_t width = g->moments->goal_cols;
    if (g->moments->goal == GOAL_INPUTS) {
        for (int32_t i = 0; i < width; i++)
            out[i] = weight * g->exact_inputs.data[token * width + i];
        return;
    }
    const op *node = g->query->node;
    const op_weight *bias = node->linear.products[0].bias;
    const float *wanted = g->exact->values[node->outputs[0]] + token * width;
    const float *residual = g->quantized->values[node->inputs[1]] + token * width;
    for (int32_t i = 0; i < width; i++)
        out[i] = weight * (wanted[i] - residual[i] - (bias ? ((const float *)bias->rows.data)[i] : 0));
}

static void add_chunk(const gathering *g, int64_t first, int32_t n_tokens) {
    const input_moments *m = g->moments;
    const int32_t n_threads = g->query->model->n_threads;
#pragma omp parallel for num_threads(n_threads)
    for (int64_t t = 0; t < n_tokens; t++) {
        const float weight = weight_of_token(g, first + t), *x = g->inputs.data + (first + t) * m->n_cols;
        for (int32_t i = 0; i < m->n_cols; i++)
            g->xs[t * m->n_cols + i] = weight * x[i];
        if (m->goal != GOAL_NONE)
            load_goal(g->goals + t * m->goal_cols, g, first + t, weight);
    }
    infer_algebra_add_products(m->squares, g->xs, m->n_cols, g->xs, m->n_cols, n_tokens, n_threads);
    infer_algebra_add_products(m->with_goal, g->xs, m->n_cols, g->goals, m->goal_cols, n_tokens, n_threads);
}

static bool is_finite(const float *values, size_t n) {
    int all_finite = 1;
    for (size_t i = 0; i < n; i++)
        all_finite &= fabsf(values[i]) < INFINITY;
    return all_finite;
}

static infer_status gather(gathering *g, infer_error *error) {
    input_moments *m = g->moments;
    input_query exact_query = *g->query;
    exact_query.stand_ins = NULL;
    exact_query.rounds_activations = false;
    TRY(infer_inputs_gather(&g->inputs, g->query, g->quantized, error));
    if (m->goal == GOAL_INPUTS)
        TRY(infer_inputs_gather(&g->exact_inputs, &exact_query, g->exact, error));

    m->n_tokens = g->inputs.n_rows;
    m->n_cols = g->inputs.n_cols;
    m->goal_cols = m->goal == GOAL_OUTPUTS ? g->query->model->graph->widths[g->query->node->outputs[0]]
                                           : g->exact_inputs.n_cols;
    const size_t n_cols = (size_t)m->n_cols, goal_cols = (size_t)m->goal_cols;
    m->squares = infer_alloc(NULL, n_cols * n_cols, sizeof(float));
    m->with_goal = infer_alloc(NULL, n_cols * goal_cols, sizeof(float));
    g->xs = infer_alloc(NULL, CHUNK_TOKENS * n_cols, sizeof(float));
    g->goals = infer_alloc(NULL, CHUNK_TOKENS * goal_cols, sizeof(float));
    if (!m->squares || !m->with_goal || !g->xs || !g->goals)
        return FAIL_MEMORY(error, "calibration");
    for (int64_t first = 0; first < m->n_tokens; first += CHUNK_TOKENS)
        add_chunk(g, first,
                  (int32_t)(m->n_tokens - first < CHUNK_TOKENS ? m->n_tokens - first : CHUNK_TOKENS));
    if (!is_finite(m->squares, n_cols * n_cols) || !is_finite(m->with_goal, n_cols * goal_cols))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the model overflows on the calibration text, in layer %d; quantize it without --calib",
                    g->query->node->layer);
    return INFER_OK;
}

infer_status infer_moments_gather(input_moments *out, moment_goal goal, const input_query *query,
                                  const stream *quantized, const stream *exact, infer_error *error) {
    *out = (input_moments){.goal = goal};
    TRY(infer_algebra_start(error));
    gathering g = {out, query, quantized, exact};
    const infer_status status = gather(&g, error);
    infer_inputs_release(&g.inputs);
    infer_inputs_release(&g.exact_inputs);
    infer_release(NULL, g.xs);
    infer_release(NULL, g.goals);
    return status;
}

void infer_moments_release(input_moments *moments) {
    infer_release(NULL, moments->squares);
    infer_release(NULL, moments->with_goal);
    *moments = (input_moments){0};
}
