#include "quantize/sublayers.h"

/* The residual stream to which an op adds, or which it scales. 0 if the op belongs to the embedding. */
static int32_t residual_of(const staged_model *model, const op *node) {
    switch (node->kind) {
    case OP_LINEAR:
    case OP_EXPERTS: return node->inputs[1];
    case OP_ADD: return infer_stage_maker(model, node->inputs[1])->kind == OP_EMBED ? 0 : node->inputs[0];
    case OP_SCALE: return infer_stage_maker(model, node->inputs[0])->kind == OP_EMBED ? 0 : node->inputs[0];
    default: return 0;
    }
}

static bool serves_later_ops(const staged_model *model, const op *node, size_t next_op) {
    bool is_read = false;
    for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
        is_read |= infer_stage_is_read(model, node->outputs[i], next_op);
    return is_read;
}

/* One step of the residual stream. Ops at its start that serve later layers too are not counted to it. */
static sublayer describe(const staged_model *model, const op *last) {
    const op *ops = model->graph->ops;
    const int32_t before = residual_of(model, last);
    const op *first = infer_stage_maker(model, before) + 1;
    const size_t last_op = (size_t)(last - ops);
    sublayer out = {last->layer, SUBLAYER_MLP, (size_t)(first - ops), last_op,
                    last_op,     before,       last->outputs[0]};
    for (const op *node = first; node < last; node++) {
        if (node->kind != OP_ROPE_ANGLES && serves_later_ops(model, node, last_op + 1))
            out.first_op = (size_t)(node + 1 - ops);
        if (uses_cache(node))
            out.kind = SUBLAYER_ATTENTION;
        if (node->kind == OP_ATTENTION && infer_stage_maker(model, node->inputs[1]) >= first)
            out.lends_cache = infer_stage_is_read(model, node->inputs[1], last_op + 1);
    }
    return out;
}

/* Follows the residual stream back from the output. Steps of one kind in one layer are one sublayer. */
infer_status infer_sublayers_list(sublayer_list *out, const staged_model *model, infer_error *error) {
    const size_t capacity = N_SUBLAYERS * (size_t)model->graph->n_layers;
    *out =
        (sublayer_list){infer_alloc(NULL, capacity, sizeof *out->items), .n_layers = model->graph->n_layers};
    if (!out->items)
        return FAIL_MEMORY(error, "the list of sublayers");
    sublayer *const end = out->items + capacity, *first = end;
    const op *node = infer_stage_maker(model, model->graph->ops[infer_stage_output_op(model)].inputs[0]);
    for (; residual_of(model, node); node = infer_stage_maker(model, first->before)) {
        const sublayer step = describe(model, node);
        if (first < end && first->layer == step.layer && first->kind == step.kind) {
            first->first_op = step.first_op;
            first->sum_op = step.sum_op;
            first->before = step.before;
        } else {
            *--first = step;
        }
    }
    out->n_items = (size_t)(end - first);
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
    if (index == dropped->sum_op) {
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
