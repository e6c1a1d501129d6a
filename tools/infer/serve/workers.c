#include "workers.h"

#include "postbox.h"

static infer_status prepare(exchange *x, infer_error *error) {
    if (x->is_abandoned)
        return FAIL(error, INFER_ERROR_CANCELLED, "the client has left");
    json_t *request = NULL;
    infer_status status = fields_parse(&request, (str){x->body.data, x->body.length}, error);
    if (status == INFER_OK)
        status = x->handler->prepare(x, request, error);
    json_decref(request);
    infer_str_release(&x->body);
    return status;
}

static void advance(exchange *x) {
    infer_error error;
    if (x->n_finished > 0) {
        x->handler->conclude(x);
        exchange_complete(x);
    } else if (prepare(x, &error) != INFER_OK) {
        exchange_fail(x, &error);
    } else if (x->n_tasks > 0) {
        queue_add(&x->server->for_engine, x);
    } else {
        exchange_complete(x);
    }
}

static void *work(void *user) {
    server *s = user;
    for (exchange *x; (x = queue_take(&s->for_workers, true));) {
        advance(x);
        postbox_ring(s->postbox);
    }
    return NULL;
}

infer_status workers_start(workers *w, server *s, infer_error *error) {
    json_object_seed(0); /* before several threads race to do it */
    for (; w->n_started < N_WORKERS; w->n_started++) {
        const int fault = pthread_create(&w->threads[w->n_started], NULL, work, s);
        if (fault)
            return FAIL(error, INFER_ERROR_MEMORY, "cannot start a thread: %s", strerror(fault));
    }
    return INFER_OK;
}

void workers_stop(workers *w, server *s) {
    queue_close(&s->for_workers);
    while (w->n_started > 0)
        pthread_join(w->threads[--w->n_started], NULL);
}
