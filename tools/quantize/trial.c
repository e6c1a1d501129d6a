#include "quantize/trial.h"

#include "common/convert/outliers.h"
#include "quantize/gptq.h"

enum {
    MAX_TOKENS = 128
};

static op_weight dense_weight(const type_info *type, const void *data, int32_t n_cols, int32_t n_rows,
                              weight_use use) {
    return (op_weight){{type, data, n_cols, n_rows, 1, n_rows, n_rows}, use};
}

static infer_status multiply(float *out, const trial *t, const void *rows, const trial_method *method,
                             infer_error *error) {
    const op_weight matrix = dense_weight(method->type, rows, t->n_cols, t->n_rows, WEIGHT_MATRIX);
    const op_weight map =
        dense_weight(infer_type_info(TYPE_F32), method->map, t->n_cols, COLUMN_MAP_ROWS, WEIGHT_FLOATS);
    const op node = {OP_LINEAR, .inputs = {1}, .outputs = {1},
                     .linear = {.products = {{&matrix, .map = method->map ? &map : NULL}}, .n_products = 1}};
    bound_op *bound;
    TRY(infer_stage_bind(&bound, t->model, &node, NULL, method->rounds_activations, error));
    infer_stage_apply((float *[MAX_OP_VALUES]){out}, bound, (const float *[MAX_OP_VALUES]){t->inputs},
                      t->n_tokens);
    infer_stage_unbind(bound);
    return INFER_OK;
}

/* ---- The sample ---- */

/* The last token of each stretch: the first of a sequence is unlike the others. */
static infer_status take_inputs(trial *t, const input_rows *inputs, infer_error *error) {
    t->n_tokens = inputs->n_rows < MAX_TOKENS ? (int32_t)inputs->n_rows : MAX_TOKENS;
    const size_t n_tokens = (size_t)t->n_tokens, n_cols = (size_t)t->n_cols;
    t->inputs = infer_arena_alloc(&t->memory, n_tokens * n_cols, sizeof(float));
    t->exact = infer_arena_alloc(&t->memory, n_tokens * (size_t)t->n_rows, sizeof(float));
    t->found = infer_arena_alloc(&t->memory, n_tokens * (size_t)t->n_rows, sizeof(float));
    if (!t->inputs || !t->exact || !t->found)
        return FAIL_MEMORY(error, "a sample of a matrix");
    for (size_t i = 0; i < n_tokens; i++)
        memcpy(t->inputs + i * n_cols,
               inputs->data + ((i + 1) * (size_t)inputs->n_rows / n_tokens - 1) * n_cols,
               n_cols * sizeof(float));
    return multiply(t->exact, t, t->weights, &(trial_method){infer_type_info(TYPE_F32)}, error);
}

infer_status infer_trial_open(trial *out, const staged_model *model, size_t tensor, int32_t matrix,
                              int32_t max_rows, const input_rows *inputs, infer_error *error) {
    const int64_t *shape = model->source->tensors[tensor].shape;
    /* An odd step visits every place in a head. */
    const int64_t step = (shape[1] + max_rows - 1) / max_rows | 1;
    *out = (trial){
        model, tensor, matrix * shape[1], step, (int32_t)((shape[1] + step - 1) / step), (int32_t)shape[0]};
    const size_t n_weights = (size_t)out->n_rows * (size_t)out->n_cols;
    out->weights = infer_arena_alloc(&out->memory, n_weights, sizeof(float));
    out->mapped = infer_arena_alloc(&out->memory, n_weights, sizeof(float));
    out->encoded = infer_arena_alloc(&out->memory, n_weights, sizeof(float));
    if (!out->weights || !out->mapped || !out->encoded)
        return FAIL_MEMORY(error, "a sample of a matrix");
    TRY(source_read_spaced_rows(out->weights, model->source, tensor, out->first_row, out->n_rows, step,
                                error));
    model->source->discard(model->source, tensor);
    out->exact = out->weights;
    out->found = out->mapped;
    return inputs ? take_inputs(out, inputs, error) : INFER_OK;
}

void infer_trial_close(trial *t) {
    infer_arena_release(&t->memory);
}

/* ---- One type ---- */

static infer_status encode_with_feedback(trial *t, const trial_method *method, infer_error *error) {
    const gptq_job job = {.source = t->model->source,
                          .tensor = t->tensor,
                          .first_row = t->first_row,
                          .n_rows = t->n_rows,
                          .row_step = t->row_step,
                          .type = method->type,
                          .map = method->map,
                          .inputs = method->moments,
                          .n_threads = t->model->n_threads};
    return infer_gptq_encode(t->encoded, &job, error);
}

static infer_status encode_plainly(trial *t, const trial_method *method, infer_error *error) {
    const size_t n_rows = (size_t)t->n_rows, n_cols = (size_t)t->n_cols;
    memcpy(t->mapped, t->weights, n_rows * n_cols * sizeof(float));
    if (method->map)
        TRY(infer_outliers_map_rows(t->mapped, n_rows, n_cols, method->map, error));
#pragma omp parallel for num_threads(t->model->n_threads)
    for (size_t row = 0; row < n_rows; row++)
        infer_encode_weighted_row(t->encoded + row * type_row_bytes(method->type, n_cols), method->type,
                                  t->mapped + row * n_cols, method->importance, n_cols);
    return INFER_OK;
}

/* A shift of all outputs alike is no error, as logits and normed values do not notice it. */
static double relative_error(const float *found, const float *exact, size_t n) {
    double mean = 0, shift = 0, variance = 0, squared_error = 0;
    for (size_t i = 0; i < n; i++) {
        mean += exact[i] / (double)n;
        shift += ((double)found[i] - exact[i]) / (double)n;
    }
    for (size_t i = 0; i < n; i++) {
        const double deviation = exact[i] - mean, difference = (double)found[i] - exact[i] - shift;
        variance += deviation * deviation;
        squared_error += difference * difference;
    }
    /* At most 1, which a type that overflows gets too. */
    return squared_error == 0 ? 0 : squared_error < variance ? squared_error / variance : 1;
}

infer_status infer_trial_error(double *out, trial *t, const trial_method *method, infer_error *error) {
    const size_t n_cols = (size_t)t->n_cols;
    const bool has_feedback = method->moments && method->type->codes.bits > 0;
    TRY(has_feedback ? encode_with_feedback(t, method, error) : encode_plainly(t, method, error));
    if (t->inputs)
        TRY(multiply(t->found, t, t->encoded, method, error));
    for (size_t row = 0; row < (size_t)t->n_rows && !t->inputs; row++)
        infer_decode_row(t->found + row * n_cols, method->type,
                         t->encoded + row * type_row_bytes(method->type, n_cols), n_cols);

    const size_t n_tokens = (size_t)(t->inputs ? t->n_tokens : t->n_rows),
                 width = t->inputs ? (size_t)t->n_rows : n_cols;
    *out = 0;
    for (size_t i = 0; i < n_tokens; i++)
        *out += relative_error(t->found + i * width, t->exact + i * width, width) / (double)n_tokens;
    return INFER_OK;
}
