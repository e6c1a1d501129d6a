/* What a parser has found since it was last fed. Neighbours of one kind are joined. */
#ifndef INFER_TEXT_CALLS_DELTAS_H
#define INFER_TEXT_CALLS_DELTAS_H

#include "base/str.h"

/* Start from {.text.allocator = ...}. */
typedef struct delta_queue {
    str_buffer text; /* of all the deltas, in order */
    infer_delta *items;
    size_t n_items, capacity;
    size_t n_taken, n_bytes_taken;
    int32_t n_calls;
    bool lacks_memory; /* for good, since some of the reply is lost */
} delta_queue;

void infer_deltas_add(delta_queue *queue, infer_delta_kind kind, str text);

/* Appends to any other buffer of the parser, and records a failure here. */
void infer_deltas_hold(delta_queue *queue, str_buffer *buffer, str text);

/* NULL after the last. */
const infer_delta *infer_deltas_take(delta_queue *queue);

void infer_deltas_clear(delta_queue *queue);
void infer_deltas_release(delta_queue *queue);

static inline str contents_of(const str_buffer *buffer) {
    return (str){buffer->data ? buffer->data : "", buffer->length};
}

#endif
