/* Hands exchanges from one thread to another. An exchange is in at most one queue. */
#ifndef INFER_SERVE_QUEUE_H
#define INFER_SERVE_QUEUE_H

#include <pthread.h>
#include <stdbool.h>

typedef struct exchange exchange;

typedef struct exchange_queue {
    pthread_mutex_t lock;
    pthread_cond_t has_changed;
    exchange *first, *last;
    bool is_closed;
} exchange_queue;

#define EMPTY_QUEUE                                                                                          \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER }

void queue_add(exchange_queue *queue, exchange *x);

/* NULL if the queue is empty. With `waits`, it is then also closed. */
exchange *queue_take(exchange_queue *queue, bool waits);

void queue_close(exchange_queue *queue);

#endif
