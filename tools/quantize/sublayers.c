#include "quantize/sublayers.h"

/* The residual stream to which an op adds a sublayer's output. 0 if the op belongs to the embedding. */
static int32_t residual_of(const staged_model *model, const op *node) {
    if (node->kind == OP_LINEAR || node->kind == OP_EXPERTS)
        return node->inputs[1];
    const bool adds_output =
        node->kind == OP_ADD && infer_stage_maker(model, node->inputs[1])->kind != OP_EMBED;
    return adds_output ? node->inputs[0] : 0;
}

static sublayer describe(const staged_model *model, const op *last) {
    const op *ops = model->graph->ops;
    const int32_t before = residual_of(model, last);
    const op *first = infer_stage_maker(model, before) + 1;
    sublayer out = {last->layer,          SUBLAYER_MLP, (size_t)(first - ops),
                    (size_t)(last - ops), before,       last->outputs[0]};
    for (const op *node = first; node < last; node++)
        if (node->kind == OP_ATTENTION || node->kind == OP_DELTA_SCAN)
            out.kind = SUBLAYER_ATTENTION;
    return out;
}

/* Follows the residual stream back from the output. */
infer_status infer_sublayers_list(sublayer_list *out, const staged_model *model, infer_error *error) {
    const size_t capacity = N_SUBLAYERS * (size_t)model->graph->n_layers;
    *out =
        (sublayer_list){infer_alloc(NULL, capacity, sizeof *out->items), .n_layers = model->graph->n_layers};
    if (!out->items)
        return FAIL_MEMORY(error, "the list of sublayers");
    sublayer *first = out->items + capacity;
    const op *node = infer_stage_maker(model, model->graph->ops[infer_stage_output_op(model)].inputs[0]);
    for (; residual_of(model, node); node = infer_stage_maker(model, first->before))
        *--first = describe(model, node);
    out->n_items = (size_t)(out->items + capacity - first);
    memmove(out->items, first, out->n_items * sizeof *first);
    return INFER_OK;
}

const sublayer *infer_sublayers_dropping(const sublayer_list *list, const staged_model *model, size_t index) {
    if (!list || model->graph->ops[index].kind == OP_ROPE_ANGLES) /* which later layers read too */
        return NULL;
    for (const sublayer *s = list->items; s < list->items + list->n_items; s++)
        if (s->is_dropped && s->first_op <= index && index <= s->last_op)
            return s;
    return NULL;
}

infer_status infer_sublayers_bypass(stream *s, const staged_model *model, const sublayer *dropped,
                                    size_t index, infer_error *error) {
    if (index == dropped->last_op) {
        TRY(infer_stream_allocate(s, model, dropped->after, error));
        memcpy(s->values[dropped->after], s->values[dropped->before],
               infer_stream_value_bytes(s, model, dropped->after));
    }
    infer_stream_drop_dead(s, model, index + 1);
    return INFER_OK;
}

infer_status infer_sublayers_step(stream *s, const staged_model *model, const sublayer_list *list,
                                  size_t index, const encoded_tensor *stand_ins, bool rounds_activations,
                                  infer_error *error) {
    const sublayer *dropped = infer_sublayers_dropping(list, model, index);
    return dropped ? infer_sublayers_bypass(s, model, dropped, index, error)
                   : infer_stage_step(s, model, index, stand_ins, rounds_activations, error);
}
