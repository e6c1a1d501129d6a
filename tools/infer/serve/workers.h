/* The threads that do what is too slow for the HTTP thread or the engine's: from a body to tasks, and from
 * their results to a whole reply. They sleep unless a request begins or ends. */
#ifndef INFER_SERVE_WORKERS_H
#define INFER_SERVE_WORKERS_H

#include "server.h"

enum {
    N_WORKERS = 4 /* so that a huge prompt or schema does not hold up the next request */
};

/* Start from zero. */
typedef struct workers {
    pthread_t threads[N_WORKERS];
    int n_started;
} workers;

infer_status workers_start(workers *w, server *s, infer_error *error);

/* Lets them finish their queue. Call it after a failed start too. */
void workers_stop(workers *w, server *s);

#endif
