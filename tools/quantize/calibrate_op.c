#include "quantize/calibrate_op.h"

#include <math.h>

#include "common/convert/outliers.h"
#include "cost.h"
#include "quantize/gptq.h"

/* The time of each part, in multiply-adds of a float product. */
static const double rounding_work = 8000; /* per weight */
static const double running_work = 1.5;   /* of both streams, per weight and token */

/* The tensors that meet the same rows, and have yet to be encoded. */
typedef struct matrix_group {
    size_t tensors[MAX_OP_VALUES];
    int32_t n_tensors;
    moment_goal goal;
    input_query query;
} matrix_group;

/* ---- What there is to do ---- */

static const gguf_tensor *tensor_at(const calibrator *c, size_t tensor) {
    return &c->model->source->tensors[tensor];
}

static bool gains_by_calibration(const calibrator *c, size_t index) {
    const type_info *type = c->conversion->types[index];
    const bool rounds = type_dense(type)->codes.bits > 0 && type_can_encode(type_dense(type));
    return (rounds || is_pruned_as(c->conversion, index, type)) &&
           !infer_convert_keeps_values(c->conversion, index, type);
}

/* An output matrix that is the embedding too must stay near its own weights. */
static moment_goal choose_goal(const calibrator *c, const op *node, size_t tensor) {
    if (infer_stage_is_tied(c->model, tensor))
        return GOAL_NONE;
    if (node->kind != OP_LINEAR || !node->inputs[1] || node->linear.n_products != 1)
        return GOAL_INPUTS;
    const product_step *product = &node->linear.products[0];
    const bool is_whole = product->matrix->rows.n_rows == count_tensor_rows(tensor_at(c, tensor));
    return is_whole && product->function == ACTIVATION_NONE && !product->scales ? GOAL_OUTPUTS : GOAL_INPUTS;
}

/* Returns the number of groups. The experts' down matrices meet other rows than their gate and up. */
static int32_t find_groups(matrix_group groups[2], const calibrator *c, const op *node) {
    const product_step *products[MAX_OP_VALUES];
    const int32_t n_products = infer_stage_products(products, node);
    int32_t n_groups = 0;
    for (int32_t p = 0; p < n_products; p++) {
        const size_t tensor = infer_stage_tensor_of(c->model, products[p]->matrix);
        bool is_new = gains_by_calibration(c, tensor);
        for (int32_t earlier = 0; earlier < p; earlier++)
            is_new &= infer_stage_tensor_of(c->model, products[earlier]->matrix) != tensor;
        if (!is_new)
            continue;
        if (n_groups == 0 || (node->kind == OP_EXPERTS && p == EXPERT_DOWN))
            groups[n_groups++] = (matrix_group){
                .goal = choose_goal(c, node, tensor),
                .query = {c->model, node, p, .stand_ins = c->stand_ins, .rounds_activations = true}};
        groups[n_groups - 1].tensors[groups[n_groups - 1].n_tensors++] = tensor;
    }
    return n_groups;
}

bool infer_calibrate_op_encodes(const calibrator *c, size_t index) {
    matrix_group groups[2];
    return find_groups(groups, c, &c->model->graph->ops[index]) > 0;
}

static int32_t count_matrices(const calibrator *c, const matrix_group *group) {
    const gguf_tensor *tensor = tensor_at(c, group->tensors[0]);
    return (int32_t)(tensor->shape[2] * tensor->shape[3]);
}

/* ---- Progress ---- */

/* Of all the group's matrices together. */
static double work_of_moments(const calibrator *c, const matrix_group *group) {
    const op *node = group->query.node;
    const int64_t *shape = tensor_at(c, group->tensors[0])->shape;
    const int64_t goal_cols = group->goal == GOAL_NONE ? 0 : shape[group->goal == GOAL_OUTPUTS];
    const int64_t n_rows = count_tokens(c->text) * count_matrices_met(node);
    return (double)n_rows * (double)shape[0] * ((double)shape[0] / 2 + (double)goal_cols);
}

static double work_of_running(const calibrator *c, size_t index) {
    const staged_model *model = c->model;
    if (index == infer_stage_output_op(model))
        return 0;
    return running_work * (double)count_tokens(c->text) * infer_stage_work(model, index, index + 1);
}

double infer_calibrate_op_work(const calibrator *c, size_t index) {
    matrix_group groups[2];
    double work = work_of_running(c, index);
    for (int32_t g = find_groups(groups, c, &c->model->graph->ops[index]); g-- > 0;) {
        work += work_of_moments(c, &groups[g]);
        for (int32_t i = 0; i < groups[g].n_tensors; i++) {
            const gguf_tensor *tensor = tensor_at(c, groups[g].tensors[i]);
            work += rounding_work * (double)(tensor->shape[0] * count_tensor_rows(tensor));
        }
    }
    return work;
}

static infer_status advance(calibrator *c, double work, infer_error *error) {
    const convert_options *options = c->conversion->options;
    c->work_done += work;
    if (options->progress && options->progress(options->user, (float)fmin(c->work_done / c->work, 1)) != 0)
        return FAIL(error, INFER_ERROR_CANCELLED, "the calibration was cancelled");
    return INFER_OK;
}

static infer_status advance_by_weights(void *c, int64_t n_weights, infer_error *error) {
    return advance(c, rounding_work * (double)n_weights, error);
}

/* ---- Encoding ---- */

static infer_status sum_squares(float *squares, const calibrator *c, size_t tensor, const input_query *query,
                                infer_error *error) {
    input_rows rows;
    infer_status status = infer_inputs_gather(&rows, query, &c->streams[QUANTIZED], error);
    if (status == INFER_OK)
        status =
            infer_inputs_sum_squares(squares, &rows, tensor_at(c, tensor), query->model->n_threads, error);
    infer_inputs_release(&rows);
    return status;
}

/* The matrices of a stack share a map, so it takes a pass of its own. */
static infer_status choose_map(float **map, arena *memory, const calibrator *c, const matrix_group *group,
                               infer_error *error) {
    const size_t n_cols = (size_t)tensor_at(c, group->tensors[0])->shape[0];
    const int32_t n_matrices = count_matrices(c, group);
    float *squares = infer_arena_alloc(memory, (size_t)n_matrices * n_cols, sizeof *squares);
    *map = infer_arena_alloc(memory, COLUMN_MAP_ROWS * n_cols, sizeof **map);
    if (!squares || !*map)
        return FAIL_MEMORY(error, "calibration");
    for (input_query query = group->query; query.matrix < n_matrices; query.matrix++)
        TRY(sum_squares(squares + (size_t)query.matrix * n_cols, c, group->tensors[0], &query, error));
    return infer_outliers_choose_map(*map, squares, n_cols, (size_t)n_matrices, error);
}

static infer_status encode_matrix(calibrator *c, size_t index, int32_t matrix, const input_moments *moments,
                                  infer_error *error) {
    const gguf_tensor *tensor = tensor_at(c, index);
    const encoded_tensor *out = &c->stand_ins[index];
    const gptq_job job = {.source = c->model->source,
                          .tensor = index,
                          .first_row = matrix * tensor->shape[1],
                          .n_rows = tensor->shape[1],
                          .row_step = 1,
                          .type = out->type,
                          .map = out->column_map,
                          .pruning = c->conversion->options->pruning,
                          .inputs = moments,
                          .n_threads = c->model->n_threads,
                          .on_progress = advance_by_weights,
                          .user = c};
    return infer_gptq_encode((uint8_t *)out->data +
                                 (size_t)job.first_row * type_row_bytes(out->type, (size_t)tensor->shape[0]),
                             &job, error);
}

static infer_status make_room(arena *memory, calibrator *c, const matrix_group *group, infer_error *error) {
    float *map = NULL;
    for (const size_t *index = group->tensors; index < group->tensors + group->n_tensors; index++) {
        const type_info *type = c->conversion->types[*index];
        const bool has_map = type_wants_map(type) && !infer_stage_is_tied(c->model, *index);
        if (has_map && !map)
            TRY(choose_map(&map, memory, c, group, error));
        c->stand_ins[*index] =
            (encoded_tensor){type, infer_arena_alloc(memory, tensor_bytes_as(tensor_at(c, *index), type), 1),
                             has_map ? map : NULL};
        if (!c->stand_ins[*index].data)
            return FAIL_MEMORY(error, tensor_at(c, *index)->name);
    }
    return INFER_OK;
}

static infer_status encode_group(arena *memory, calibrator *c, const matrix_group *group,
                                 infer_error *error) {
    const int32_t n_matrices = count_matrices(c, group);
    infer_status status = make_room(memory, c, group, error);
    for (input_query query = group->query; status == INFER_OK && query.matrix < n_matrices; query.matrix++) {
        input_moments moments;
        status = infer_moments_gather(&moments, group->goal, &query, &c->streams[QUANTIZED],
                                      &c->streams[EXACT], error);
        if (status == INFER_OK)
            status = advance(c, work_of_moments(c, group) / n_matrices, error);
        for (int32_t i = 0; status == INFER_OK && i < group->n_tensors; i++)
            status = encode_matrix(c, group->tensors[i], query.matrix, &moments, error);
        infer_moments_release(&moments);
    }
    for (int32_t i = 0; status == INFER_OK && i < group->n_tensors; i++)
        status = infer_journal_add(c->journal, group->tensors[i], &c->stand_ins[group->tensors[i]], error);
    return status;
}

/* What calibration leaves alone, such as a router, runs as it will be written too: the type decides how both
 * weights and activations round. */
static infer_status encode_the_rest(arena *memory, calibrator *c, const op *node, infer_error *error) {
    const conversion *plan = c->conversion;
    const product_step *products[MAX_OP_VALUES];
    for (int32_t p = infer_stage_products(products, node); p-- > 0;) {
        const size_t index = infer_stage_tensor_of(c->model, products[p]->matrix);
        encoded_tensor *stand_in = &c->stand_ins[index];
        if (stand_in->type || is_dropped(plan, index) || gains_by_calibration(c, index))
            continue;
        *stand_in = infer_convert_unchanged(plan, index, plan->types[index]);
        if (!stand_in->type)
            TRY(infer_convert_encode(stand_in, memory, plan, index, plan->types[index], error));
    }
    return INFER_OK;
}

/* ---- The op ---- */

/* Leaves the op's inputs in the stream. */
static infer_status run_exactly(calibrator *c, const op *node, infer_error *error) {
    bound_op *bound;
    TRY(infer_stage_bind(&bound, c->model, node, NULL, false, error));
    const infer_status status = infer_stage_run(bound, &c->streams[EXACT], error);
    infer_stage_unbind(bound);
    return status;
}

static infer_status encode_and_run(arena *memory, routing *routes, calibrator *c, size_t index,
                                   infer_error *error) {
    const staged_model *model = c->model;
    const op *node = &model->graph->ops[index];
    const bool is_last = index == infer_stage_output_op(model);
    if (!is_last) {
        TRY(run_exactly(c, node, error));
        TRY(encode_the_rest(memory, c, node, error));
    }
    matrix_group groups[2];
    const int32_t n_groups = find_groups(groups, c, node);
    if (n_groups > 0)
        TRY(infer_inputs_route(routes, model, node, &c->streams[QUANTIZED], error));
    if (n_groups > 0 && groups[0].goal == GOAL_OUTPUTS) /* the exact inputs are the widest, and of no use */
        infer_stream_drop_dead(&c->streams[EXACT], model, index + 1);
    for (int32_t g = 0; g < n_groups; g++) {
        groups[g].query.routes = routes;
        TRY(encode_group(memory, c, &groups[g], error));
    }
    infer_stream_drop_dead(&c->streams[EXACT], model, index + 1);
    if (is_last)
        infer_stream_drop_dead(&c->streams[QUANTIZED], model, index + 1);
    else
        TRY(infer_sublayers_step(&c->streams[QUANTIZED], model, c->sublayers, index, c->stand_ins, true,
                                 error));
    return advance(c, work_of_running(c, index), error);
}

infer_status infer_calibrate_op(calibrator *c, size_t index, infer_error *error) {
    arena memory = {0};
    routing routes = {0};
    const infer_status status = encode_and_run(&memory, &routes, c, index, error);
    memset(c->stand_ins, 0, c->model->source->n_tensors * sizeof *c->stand_ins);
    infer_inputs_release_routing(&routes);
    infer_arena_release(&memory);
    return status;
}
