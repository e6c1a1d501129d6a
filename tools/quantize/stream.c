#include "quantize/stage.h"

infer_status infer_stream_create(stream *out, const staged_model *model, token_set text, infer_error *error) {
    *out = (stream){text, infer_alloc(NULL, model->graph->n_values, sizeof *out->values)};
    return out->values ? INFER_OK : FAIL_MEMORY(error, "the list of activations");
}

size_t infer_stream_value_bytes(const stream *s, const staged_model *model, int32_t id) {
    return (size_t)count_tokens(s->text) * (size_t)model->graph->widths[id] * sizeof(float);
}

infer_status infer_stream_allocate(stream *s, const staged_model *model, int32_t id, infer_error *error) {
    const size_t n_bytes = infer_stream_value_bytes(s, model, id);
    if (!s->values[id] && !(s->values[id] = infer_alloc_aligned(NULL, n_bytes, BACKEND_ALIGNMENT)))
        return FAIL(error, INFER_ERROR_MEMORY, "out of memory for %zu MB of activations; use fewer tokens",
                    (n_bytes + 999999) / 1000000);
    return INFER_OK;
}

infer_status infer_stream_copy(stream *out, const staged_model *model, const stream *from,
                               infer_error *error) {
    TRY(infer_stream_create(out, model, from->text, error));
    for (int32_t id = 1; id < (int32_t)model->graph->n_values; id++) {
        if (!from->values[id])
            continue;
        TRY(infer_stream_allocate(out, model, id, error));
        memcpy(out->values[id], from->values[id], infer_stream_value_bytes(from, model, id));
    }
    return INFER_OK;
}

void infer_stream_drop_dead(stream *s, const staged_model *model, size_t next_op) {
    for (int32_t id = 1; id < (int32_t)model->graph->n_values; id++)
        if (s->values[id] && !infer_stage_is_read(model, id, next_op)) {
            infer_release(NULL, s->values[id]);
            s->values[id] = NULL;
        }
}

void infer_stream_release(stream *s, const staged_model *model) {
    for (size_t id = 0; s->values && id < model->graph->n_values; id++)
        infer_release(NULL, s->values[id]);
    infer_release(NULL, s->values);
    *s = (stream){0};
}
