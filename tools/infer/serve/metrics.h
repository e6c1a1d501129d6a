/* The server's counters, in Prometheus's text format. */
#ifndef INFER_SERVE_METRICS_H
#define INFER_SERVE_METRICS_H

#include <pthread.h>
#include <stdatomic.h>

#include "writer.h"

enum {
    N_BUCKETS = 12,
    N_STATUSES = 600
};

typedef struct histogram {
    uint64_t counts[N_BUCKETS];
    double sum;
} histogram;

typedef struct engine_metrics {
    infer_engine_stats engine;
    uint64_t n_prompt_tokens, n_cached_tokens, n_generated_tokens, n_steps, n_abandoned;
    double step_seconds;
    histogram first_token;
} engine_metrics;

typedef struct metrics {
    pthread_mutex_t lock;
    engine_metrics published;

    atomic_size_t reply_bytes; /* reserved for replies that are not streamed */

    /* The HTTP thread's own. */
    uint64_t n_responses[N_STATUSES], n_slow_readers;
    int32_t n_in_flight;
    size_t body_bytes; /* of those, and of the ones that are still being read */
} metrics;

void histogram_add(histogram *h, double seconds);
void metrics_publish(metrics *m, const engine_metrics *latest);

/* On the HTTP thread. */
void put_metrics(writer *w, metrics *m);

#endif
