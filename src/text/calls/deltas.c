#include "text/calls/deltas.h"

#include "base/memory.h"

void infer_deltas_hold(delta_queue *queue, str_buffer *buffer, str text) {
    if (text.length > 0 && !infer_str_append(buffer, text.data, text.length))
        queue->lacks_memory = true;
}

void infer_deltas_add(delta_queue *queue, infer_delta_kind kind, str text) {
    if (text.length == 0)
        return;
    infer_deltas_hold(queue, &queue->text, text);
    if (!infer_reserve(queue->text.allocator, &queue->items, &queue->capacity, queue->n_items + 1,
                       sizeof *queue->items))
        queue->lacks_memory = true;
    if (queue->lacks_memory)
        return;
    queue->n_calls += kind == INFER_DELTA_CALL;
    const int32_t call = kind >= INFER_DELTA_CALL ? queue->n_calls - 1 : -1;
    infer_delta *end = queue->items + queue->n_items;
    if (queue->n_items > 0 && end[-1].kind == kind && end[-1].call == call)
        end[-1].text_length += text.length;
    else
        queue->items[queue->n_items++] = (infer_delta){sizeof *end, kind, call, NULL, text.length};
}

const infer_delta *infer_deltas_take(delta_queue *queue) {
    if (queue->lacks_memory || queue->n_taken == queue->n_items)
        return NULL;
    infer_delta *delta = &queue->items[queue->n_taken++];
    delta->text = queue->text.data + queue->n_bytes_taken;
    queue->n_bytes_taken += delta->text_length;
    return delta;
}

void infer_deltas_clear(delta_queue *queue) {
    queue->text.length = queue->n_items = queue->n_taken = queue->n_bytes_taken = 0;
}

void infer_deltas_release(delta_queue *queue) {
    infer_release(queue->text.allocator, queue->items);
    infer_str_release(&queue->text);
}
