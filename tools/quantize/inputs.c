#include "quantize/inputs.h"

#include <math.h>

#include "routing.h"

/* ---- Routing ---- */

static void sort_by_expert(routing *out, const expert_choice *choices, int64_t n_choices, int32_t n_used,
                           int32_t n_experts) {
    for (int64_t i = 0; i < n_choices; i++)
        out->starts[choices[i].expert]++;
    for (int32_t expert = 1; expert <= n_experts; expert++)
        out->starts[expert] += out->starts[expert - 1];
    for (int64_t i = n_choices; i-- > 0;) { /* each start moves down from its expert's end */
        const int64_t at = --out->starts[choices[i].expert];
        out->rows[at] = i / n_used;
        out->shares[at] = choices[i].share;
    }
}

infer_status infer_inputs_route(routing *out, const staged_model *model, const op *node, const stream *s,
                                infer_error *error) {
    *out = (routing){0};
    if (node->kind != OP_EXPERTS)
        return INFER_OK;
    const routing_step *step = &node->experts.routing;
    const int32_t n_experts = model->graph->widths[node->inputs[2]], n_used = step->n_used;
    const int64_t n_choices = count_tokens(s->text) * n_used;
    out->starts = infer_alloc(NULL, (size_t)n_experts + 1, sizeof *out->starts);
    out->rows = infer_alloc(NULL, (size_t)n_choices, sizeof *out->rows);
    out->shares = infer_alloc(NULL, (size_t)n_choices, sizeof *out->shares);
    expert_choice *choices = infer_alloc(NULL, (size_t)n_choices, sizeof *choices);
    const bool has_memory = out->starts && out->rows && out->shares && choices;
    if (has_memory) {
        const float *bias = step->bias ? (const float *)step->bias->rows.data : NULL;
        for (int64_t row = 0; row < count_tokens(s->text); row++)
            infer_route_token(choices + row * n_used, step, bias,
                              s->values[node->inputs[2]] + row * n_experts, n_experts);
        sort_by_expert(out, choices, n_choices, n_used, n_experts);
    }
    infer_release(NULL, choices);
    return has_memory ? INFER_OK : FAIL_MEMORY(error, "the routing");
}

void infer_inputs_release_routing(routing *routes) {
    infer_release(NULL, routes->starts);
    infer_release(NULL, routes->rows);
    infer_release(NULL, routes->shares);
    *routes = (routing){0};
}

/* ---- Rows ---- */

static infer_status allocate_rows(input_rows *out, int64_t n_rows, int32_t n_cols, infer_error *error) {
    float *data = infer_alloc(NULL, (size_t)n_rows * (size_t)n_cols, sizeof *data);
    *out = (input_rows){data, n_rows, n_cols, data};
    return data ? INFER_OK : FAIL_MEMORY(error, "the inputs of a matrix");
}

/* Replaces the rows by what an op with one input and one output makes of them. */
static infer_status pass_through(input_rows *rows, const op *node, int32_t n_cols, const input_query *query,
                                 infer_error *error) {
    input_rows result;
    bound_op *bound = NULL;
    infer_status status = allocate_rows(&result, rows->n_rows, n_cols, error);
    if (status == INFER_OK && rows->n_rows > 0)
        status =
            infer_stage_bind(&bound, query->model, node, query->stand_ins, query->rounds_activations, error);
    if (bound)
        infer_stage_apply((float *[MAX_OP_VALUES]){result.owned}, bound,
                          (const float *[MAX_OP_VALUES]){rows->data}, rows->n_rows);
    infer_stage_unbind(bound);
    infer_inputs_release(rows);
    *rows = result;
    return status;
}

/* One expert's part of a weight that has a row for each, in `room`. NULL for NULL. */
static const op_weight *take_row(op_weight *room, const op_weight *all, int32_t expert) {
    if (!all)
        return NULL;
    *room = *all;
    room->rows.data = tensor_row(&all->rows, (size_t)expert);
    room->rows.n_rows = 1;
    return room;
}

static infer_status pass_through_gate(input_rows *rows, const input_query *query, infer_error *error) {
    op gated = {OP_LINEAR, .inputs = {1}, .outputs = {1},
                .linear = {.products = {query->node->experts.gate, query->node->experts.up},
                           .n_products = 2,
                           .is_gated = true}};
    op_weight matrices[2], scales[2], biases[2];
    for (int i = 0; i < 2; i++) {
        product_step *product = &gated.linear.products[i];
        matrices[i] = infer_stage_expert(product->matrix, query->matrix);
        product->matrix = &matrices[i];
        product->scales = take_row(&scales[i], product->scales, query->matrix);
        product->bias = take_row(&biases[i], product->bias, query->matrix);
    }
    return pass_through(rows, &gated, matrices[0].rows.n_rows, query, error);
}

infer_status infer_inputs_gather(input_rows *out, const input_query *query, const stream *s,
                                 infer_error *error) {
    const op *node = query->node;
    const float *all = s->values[node->inputs[0]];
    const int32_t width = query->model->graph->widths[node->inputs[0]];
    if (node->kind == OP_LINEAR) {
        const op norm = {OP_NORM, .inputs = {node->inputs[0]}, .outputs = {1}, .norm = node->linear.norm};
        *out = (input_rows){all, count_tokens(s->text), width};
        return norm.norm.gain ? pass_through(out, &norm, width, query, error) : INFER_OK;
    }
    if (node->kind == OP_LINEAR_BY_HEAD) {
        const int32_t size = node->by_head.matrix->rows.n_cols;
        TRY(allocate_rows(out, count_tokens(s->text), size, error));
        for (int64_t i = 0; i < out->n_rows; i++)
            memcpy(out->owned + i * size, all + i * width + query->matrix * size, (size_t)size * sizeof *all);
        return INFER_OK;
    }
    const int64_t *start = &query->routes->starts[query->matrix], *rows = query->routes->rows + start[0];
    TRY(allocate_rows(out, start[1] - start[0], width, error));
    for (int64_t i = 0; i < out->n_rows; i++)
        memcpy(out->owned + i * width, all + rows[i] * width, (size_t)width * sizeof *all);
    return query->product == EXPERT_DOWN ? pass_through_gate(out, query, error) : INFER_OK;
}

infer_status infer_inputs_sum_squares(float *out, const input_rows *rows, const gguf_tensor *matrix,
                                      int32_t n_threads, infer_error *error) {
    enum {
        N_COLS = 64
    };
#pragma omp parallel for num_threads(n_threads)
    for (int32_t first = 0; first < rows->n_cols; first += N_COLS) {
        const int32_t n_cols = rows->n_cols - first < N_COLS ? rows->n_cols - first : N_COLS;
        double sums[N_COLS] = {0};
        for (int64_t row = 0; row < rows->n_rows; row++) {
            const float *x = rows->data + row * rows->n_cols + first;
            for (int32_t col = 0; col < n_cols; col++)
                sums[col] += (double)x[col] * x[col];
        }
        for (int32_t col = 0; col < n_cols; col++)
            out[first + col] = (float)sums[col];
    }
    for (int32_t col = 0; col < rows->n_cols; col++)
        if (!isfinite(out[col]))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "the inputs of %s overflow: the model's weights may be damaged", matrix->name);
    return INFER_OK;
}

void infer_inputs_release(input_rows *rows) {
    infer_release(NULL, rows->owned);
    *rows = (input_rows){0};
}
