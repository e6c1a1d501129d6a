/* A priority queue of spans of text: the lowest rank first, and the leftmost on ties. */
#ifndef INFER_TOKENIZER_SPAN_QUEUE_H
#define INFER_TOKENIZER_SPAN_QUEUE_H

#include "base/memory.h"

typedef struct ranked_span {
    uint32_t rank, start, end;
} ranked_span;

/* Start from {.allocator = ...}, and free `spans` with infer_release. */
typedef struct span_queue {
    const infer_allocator *allocator;
    ranked_span *spans; /* a binary heap */
    size_t n_spans, capacity;
} span_queue;

static inline uint64_t span_order(ranked_span span) {
    return (uint64_t)span.rank << 32 | span.start;
}

/* False if memory ran out. */
static inline bool span_queue_push(span_queue *queue, ranked_span span) {
    if (queue->n_spans == queue->capacity &&
        !infer_reserve(queue->allocator, &queue->spans, &queue->capacity, queue->n_spans + 64, sizeof span))
        return false;
    size_t hole = queue->n_spans++;
    for (; hole > 0 && span_order(span) < span_order(queue->spans[(hole - 1) / 2]); hole = (hole - 1) / 2)
        queue->spans[hole] = queue->spans[(hole - 1) / 2];
    queue->spans[hole] = span;
    return true;
}

/* The queue is not empty. */
static inline ranked_span span_queue_pop(span_queue *queue) {
    ranked_span *spans = queue->spans, first = spans[0], last = spans[--queue->n_spans];
    size_t hole = 0;
    for (size_t child = 1; child < queue->n_spans; hole = child, child = 2 * hole + 1) {
        child += child + 1 < queue->n_spans && span_order(spans[child + 1]) < span_order(spans[child]);
        if (span_order(last) <= span_order(spans[child]))
            break;
        spans[hole] = spans[child];
    }
    spans[hole] = last;
    return first;
}

#endif
