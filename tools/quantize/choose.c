#include "quantize/choose.h"

#include "common/progress.h"
#include "quantize/survey.h"

/* ---- The uses of the free matrices ---- */

typedef struct use_list {
    matrix_use *uses;
    size_t n_uses, capacity;
} use_list;

/* Coarse enough to stand out from float noise, and fine enough for its effect to be linear. The output matrix
 * can be far more sensitive than the others. */
static const type_info *choose_probe(const conversion *c, size_t tensor, bool is_output) {
    const type_info *usual = infer_type_info(is_output ? TYPE_Q8_0 : TYPE_Q4_0);
    return infer_convert_keeps_values(c, tensor, usual) ? infer_type_info(SECOND_PROBE) : usual;
}

/* The parts of a fused tensor are one use. */
static infer_status add_use(use_list *list, const conversion *c, const staged_model *model, const budget *b,
                            matrix_use use, infer_error *error) {
    use.candidates = infer_budget_candidates(b, c, use.tensor);
    bool is_needed = use.candidates.n_types > 1;
    for (size_t i = list->n_uses; i-- > 0 && list->uses[i].op == use.op;)
        is_needed &= list->uses[i].tensor != use.tensor;
    if (!is_needed)
        return INFER_OK;
    if (!infer_reserve(NULL, &list->uses, &list->capacity, list->n_uses + 1, sizeof use))
        return FAIL_MEMORY(error, "the list of matrices");
    use.probe = choose_probe(c, use.tensor, use.op == infer_stage_output_op(model));
    list->uses[list->n_uses++] = use;
    return INFER_OK;
}

static infer_status list_uses(use_list *list, const conversion *c, const staged_model *model, const budget *b,
                              infer_error *error) {
    for (size_t index = 0; index <= infer_stage_output_op(model); index++) {
        const op *node = &model->graph->ops[index];
        if (node->kind == OP_EMBED)
            TRY(add_use(list, c, model, b,
                        (matrix_use){infer_stage_tensor_of(model, node->embed.table), index}, error));
        const product_step *products[MAX_OP_VALUES];
        for (int32_t p = 0, n_products = infer_stage_products(products, node); p < n_products; p++)
            TRY(add_use(list, c, model, b,
                        (matrix_use){infer_stage_tensor_of(model, products[p]->matrix), index, p}, error));
    }
    return INFER_OK;
}

/* ---- A mix ---- */

static infer_status measure(const use_list *list, const conversion *c, const staged_model *model,
                            token_set text, infer_error *error) {
    progress_part part = {c->options, 0, 0.25f};
    const survey s = {c, model, list->uses, list->n_uses, infer_convert_report_part, &part};
    TRY(infer_survey_errors(&s, text, error));
    part = (progress_part){c->options, part.end, 1};
    return infer_survey_divergences(&s, text, error);
}

/* A matrix that the text cannot move still takes the bytes that no other wants. */
static double sensitivity(const matrix_use *use) {
    const double least = 1e-9;
    return least + (use->probe_error > 0 && use->divergence > 0 ? use->divergence / use->probe_error : 0);
}

static infer_status choose_mix(conversion *c, use_list *list, knapsack_item **items,
                               const staged_model *model, token_set text, const budget *b,
                               infer_error *error) {
    uint64_t capacity, n_bytes = 0;
    TRY(infer_budget_list_items(items, &capacity, b, c, error));
    TRY(list_uses(list, c, model, b, error));
    TRY(measure(list, c, model, text, error));
    for (const matrix_use *use = list->uses; use < list->uses + list->n_uses; use++)
        for (int32_t i = 0; i < use->candidates.n_types; i++)
            (*items)[use->tensor].losses[i] += sensitivity(use) * use->errors[i];

    TRY(infer_knapsack_solve(*items, c->source->n_tensors, capacity, error));
    for (size_t i = 0; i < c->source->n_tensors; i++) {
        const knapsack_item *item = &(*items)[i];
        c->types[i] = infer_budget_candidates(b, c, i).types[item->chosen];
        n_bytes += item->bytes[item->chosen];
    }
    if (capacity - n_bytes > capacity / 100)
        infer_convert_inform(c->options, "%s of the budget is left, which buys nothing better",
                             infer_size_text(capacity - n_bytes).text);
    return INFER_OK;
}

infer_status infer_choose_mix(conversion *c, const staged_model *model, token_set text, const budget *b,
                              infer_error *error) {
    use_list list = {0};
    knapsack_item *items = NULL;
    const infer_status status = choose_mix(c, &list, &items, model, text, b, error);
    infer_release(NULL, list.uses);
    infer_release(NULL, items);
    return status;
}

/* ---- The output matrix alone ---- */

infer_status infer_choose_output_type(conversion *c, const staged_model *model, token_set text,
                                      infer_error *error) {
    const size_t index = infer_stage_output_op(model);
    const size_t tensor = infer_stage_tensor_of(model, model->graph->ops[index].linear.products[0].matrix);
    if (!c->is_free[tensor] || c->options->pure || c->types[tensor]->type != TYPE_Q6_K)
        return INFER_OK;
    const type_info *usual = c->types[tensor], *other = infer_type_info(TYPE_Q5_1);
    matrix_use use = {tensor, index, .candidates = {{usual, other}, 2}};
    TRY(infer_survey_errors(&(survey){c, model, &use, 1, c->options->progress, c->options->user}, text,
                            error));
    if (use.errors[1] < use.errors[0] / 2) {
        c->types[tensor] = other;
        infer_convert_inform(c->options, "%s gets %s, which is smaller than %s and loses less in this model",
                             c->source->tensors[tensor].name, other->name, usual->name);
    }
    return INFER_OK;
}
