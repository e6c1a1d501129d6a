/* The exact model walks over a text, and each matrix is tried on the inputs that it meets. */
#include "quantize/survey.h"

#include <math.h>

#include "common/convert/outliers.h"
#include "quantize/trial.h"

enum {
    MAX_SEQUENCES = 8,
    LAYER_ROWS = 128,
    OUTPUT_ROWS = 512 /* its rows differ more, and its type moves the most bytes */
};

/* About what GPTQ leaves of a layer matrix's error. To try it on each would take longer than calibrating. The
 * output matrix does get it, as its gain varies far more. */
static const double share_after_feedback = 0.5;
/* And about what it makes of an embedding's, when it serves the same rows as the output matrix. */
static const double lookup_after_feedback = 1.5;

/* All that is known of one use's inputs. */
typedef struct evidence {
    input_rows rows;
    input_moments moments;
    float *squares, *given, *map; /* by column: those measured, and the imatrix's or NULL */
    trial trial;
    arena memory;
} evidence;

static bool is_calibrated(const survey *s) {
    return s->conversion->options->calibration_text != NULL;
}

static int32_t busiest_expert(const routing *routes, int64_t n_experts) {
    int32_t best = 0;
    for (int32_t e = 1; routes->starts && e < n_experts; e++)
        if (routes->starts[e + 1] - routes->starts[e] > routes->starts[best + 1] - routes->starts[best])
            best = e;
    return best;
}

static infer_status read_imatrix(evidence *e, const survey *s, const gguf_tensor *tensor, int32_t matrix,
                                 infer_error *error) {
    const imatrix *file = s->conversion->imatrix;
    const imatrix_entry *entry = file ? infer_imatrix_find(file, tensor) : NULL;
    if (!entry)
        return INFER_OK;
    float *all = infer_arena_alloc(
        &e->memory, (size_t)(tensor->shape[0] * tensor->shape[2] * tensor->shape[3]), sizeof *all);
    if (!all)
        return FAIL_MEMORY(error, tensor->name);
    infer_imatrix_importance(all, entry, tensor);
    e->given = all + matrix * tensor->shape[0];
    return INFER_OK;
}

static infer_status gather_evidence(evidence *e, const survey *s, const matrix_use *use, const stream *exact,
                                    const routing *routes, infer_error *error) {
    const gguf_tensor *tensor = &s->model->source->tensors[use->tensor];
    const size_t n_cols = (size_t)tensor->shape[0];
    const input_query query = {s->model, &s->model->graph->ops[use->op], use->product,
                               busiest_expert(routes, tensor->shape[2]), routes};
    TRY(read_imatrix(e, s, tensor, query.matrix, error));
    if (query.node->kind == OP_EMBED)
        return infer_trial_open(&e->trial, s->model, use->tensor, 0, LAYER_ROWS, NULL, error);

    e->squares = infer_arena_alloc(&e->memory, n_cols, sizeof(float));
    e->map = infer_arena_alloc(&e->memory, COLUMN_MAP_ROWS * n_cols, sizeof(float));
    if (!e->squares || !e->map)
        return FAIL_MEMORY(error, tensor->name);
    TRY(infer_inputs_gather(&e->rows, &query, exact, error));
    TRY(infer_inputs_sum_squares(e->squares, &e->rows, tensor, s->model->n_threads, error));
    TRY(infer_outliers_choose_map(e->map, e->given && !is_calibrated(s) ? e->given : e->squares, n_cols, 1,
                                  error));
    const bool is_output = use->op == infer_stage_output_op(s->model);
    if (is_output && is_calibrated(s))
        TRY(infer_moments_gather(&e->moments, GOAL_NONE, &query, exact, exact, error));
    return infer_trial_open(&e->trial, s->model, use->tensor, query.matrix,
                            is_output ? OUTPUT_ROWS : LAYER_ROWS, &e->rows, error);
}

static infer_status try_candidate(double *out, evidence *e, const survey *s, const matrix_use *use,
                                  const type_info *type, infer_error *error) {
    *out = 0;
    if (infer_convert_keeps_values(s->conversion, use->tensor, type))
        return INFER_OK;
    const bool gets_feedback = is_calibrated(s) && e->squares;
    const trial_method method = {type, gets_feedback ? e->squares : e->given,
                                 infer_convert_has_map(s->conversion, use->tensor, type) ? e->map : NULL,
                                 e->moments.squares ? &e->moments : NULL, .rounds_activations = true};
    TRY(infer_trial_error(out, &e->trial, &method, error));
    if (gets_feedback && !method.moments)
        *out *= share_after_feedback;
    else if (!gets_feedback && is_calibrated(s) && infer_stage_is_tied(s->model, use->tensor))
        *out *= lookup_after_feedback;
    return INFER_OK;
}

/* A probe that happens to fit the weights, as Q4_0 fits ternary ones, would measure nothing but noise. */
static infer_status try_probe(matrix_use *use, evidence *e, infer_error *error) {
    TRY(infer_trial_error(&use->probe_error, &e->trial, &(trial_method){use->probe, e->given}, error));
    const double usual_error = ldexp(1, -2 * use->probe->codes.bits);
    if (use->probe_error > usual_error / 1000)
        return INFER_OK;
    use->probe = infer_type_info(SECOND_PROBE);
    return infer_trial_error(&use->probe_error, &e->trial, &(trial_method){use->probe, e->given}, error);
}

static infer_status try_use(matrix_use *use, const survey *s, const stream *exact, const routing *routes,
                            infer_error *error) {
    evidence e = {0};
    infer_status status = gather_evidence(&e, s, use, exact, routes, error);
    if (status == INFER_OK && use->probe)
        status = try_probe(use, &e, error);
    for (int32_t i = 0; status == INFER_OK && i < use->candidates.n_types; i++)
        status = try_candidate(&use->errors[i], &e, s, use, use->candidates.types[i], error);
    infer_trial_close(&e.trial);
    infer_moments_release(&e.moments);
    infer_inputs_release(&e.rows);
    infer_arena_release(&e.memory);
    return status;
}

static infer_status walk(stream *exact, routing *routes, const survey *s, infer_error *error) {
    const size_t last_op = s->uses[s->n_uses - 1].op;
    matrix_use *use = s->uses;
    for (size_t index = 0; index <= last_op; index++) {
        infer_inputs_release_routing(routes);
        TRY(infer_inputs_route(routes, s->model, &s->model->graph->ops[index], exact, error));
        for (; use < s->uses + s->n_uses && use->op == index; use++)
            TRY(try_use(use, s, exact, routes, error));
        if (index < last_op)
            TRY(infer_stage_step(exact, s->model, index, NULL, false, error));
        if (s->progress)
            s->progress(s->user, (float)(index + 1) / (float)(last_op + 1));
    }
    return INFER_OK;
}

infer_status infer_survey_errors(const survey *s, token_set text, infer_error *error) {
    stream exact;
    routing routes = {0};
    infer_status status = infer_stream_create(&exact, s->model, first_sequences(text, MAX_SEQUENCES), error);
    if (status == INFER_OK && s->n_uses > 0)
        status = walk(&exact, &routes, s, error);
    infer_inputs_release_routing(&routes);
    infer_stream_release(&exact, s->model);
    return status;
}
