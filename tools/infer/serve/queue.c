#include "queue.h"

#include "exchange.h"

void queue_add(exchange_queue *queue, exchange *x) {
    x->next = NULL;
    pthread_mutex_lock(&queue->lock);
    *(queue->first ? &queue->last->next : &queue->first) = x;
    queue->last = x;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->has_changed);
}

exchange *queue_take(exchange_queue *queue, bool waits) {
    pthread_mutex_lock(&queue->lock);
    while (waits && !queue->first && !queue->is_closed)
        pthread_cond_wait(&queue->has_changed, &queue->lock);
    exchange *x = queue->first;
    if (x)
        queue->first = x->next;
    pthread_mutex_unlock(&queue->lock);
    return x;
}

void queue_close(exchange_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->is_closed = true;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_broadcast(&queue->has_changed);
}
