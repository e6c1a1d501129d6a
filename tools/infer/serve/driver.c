#include "driver.h"

#include <math.h>

#include "common/clock.h"
#include "postbox.h"

/* While replies are being written, prompts are read in steps of about this length, which is then the pause
 * between two tokens. But a step of fewer rows spends its time on reading weights. */
#define PACED_STEP_SECONDS 0.25
enum {
    MIN_PACED_ROWS = 64
};

typedef struct task {
    exchange *exchange;
    infer_request_id id; /* 0 unless it is in the engine */
    bool is_generating;
} task;

typedef struct driver {
    server *server;
    infer_engine *engine;
    const infer_engine_stats *stats;
    exchange *active; /* the oldest first */
    int32_t n_generating;
    double rows_per_second; /* in the last step that had many */
    engine_metrics metrics;
    infer_error fault;
} driver;

/* ---- Tasks ---- */

static void end_task(driver *d, task *t) {
    d->n_generating -= t->is_generating;
    *t = (task){0};
}

static void remove_exchange(driver *d, exchange *x) {
    exchange **link = &d->active;
    while (*link != x)
        link = &(*link)->next;
    *link = x->next;
}

static void publish_metrics(driver *d) {
    d->metrics.engine = *d->stats;
    metrics_publish(&d->server->metrics, &d->metrics);
}

static void fail_exchange(driver *d, exchange *x, const infer_error *error) {
    const infer_error cause = *error; /* it may lie in a request that is about to be cancelled */
    for (task *t = x->tasks; t && t < x->tasks + x->n_submitted; t++) {
        if (t->id)
            infer_engine_cancel(d->engine, t->id);
        end_task(d, t);
    }
    remove_exchange(d, x);
    publish_metrics(d);
    exchange_fail(x, &cause);
}

/* An exchange queues no more than can run at once, so that those behind a large one get their turns. If the
 * engine has enough to go on with, it queues just one, since each task there holds a copy of its prompt. */
static bool may_submit(const driver *d, const exchange *x) {
    const size_t n_queued = x->n_submitted - x->n_finished;
    const int32_t n_parallel = d->server->n_parallel;
    return x->n_submitted < x->n_tasks &&
           (n_queued == 0 || (n_queued < (size_t)n_parallel && d->stats->n_requests < 2 * n_parallel));
}

static void post(driver *d, exchange *x) {
    x->last_post_time = seconds_now();
    postbox_post(d->server->postbox, x);
}

static infer_status submit_tasks(driver *d, exchange *x, infer_error *error) {
    if (x->is_abandoned) {
        d->metrics.n_abandoned++;
        return FAIL(error, INFER_ERROR_CANCELLED, "the client has left");
    }
    if (!x->tasks)
        TRY(exchange_allocate(&x->tasks, x, x->n_tasks, sizeof *x->tasks, error));
    while (may_submit(d, x)) {
        task *t = &x->tasks[x->n_submitted];
        t->exchange = x;
        const infer_status status = x->handler->submit(&t->id, x, x->n_submitted++, d->engine, t, error);
        if (status == INFER_ERROR_MEMORY) /* it exceeds the cache's limit, so trying again is no use */
            error->status = INFER_ERROR_CONTEXT;
        TRY(blame(x->prompt_field, status, error));
    }
    if (x->streams && !x->reply.is_stream) {
        x->reply.is_stream = true;
        x->reply.status = 200;
        post(d, x);
    }
    return INFER_OK;
}

/* False if there will never be more to do. */
static bool admit(driver *d) {
    exchange **end = &d->active;
    while (*end)
        end = &(*end)->next;
    for (; (*end = queue_take(&d->server->for_engine, !d->active)); end = &(*end)->next)
        (*end)->next = NULL;
    if (!d->active)
        return false;
    for (exchange *x = d->active, *next; x; x = next) {
        next = x->next;
        infer_error error;
        if (submit_tasks(d, x, &error) != INFER_OK)
            fail_exchange(d, x, &error);
    }
    return true;
}

/* ---- Events ---- */

static void count_event(driver *d, task *t, const infer_event *event) {
    const bool is_first = !t->is_generating && event->kind != INFER_EVENT_PROMPT;
    if (is_first) {
        d->metrics.n_prompt_tokens += (uint64_t)event->n_prompt_tokens;
        d->metrics.n_cached_tokens += (uint64_t)event->n_cached_tokens;
        t->is_generating = true;
        d->n_generating++;
    }
    if (is_first && event->kind == INFER_EVENT_TOKEN)
        histogram_add(&d->metrics.first_token, seconds_now() - t->exchange->arrival_time);
    d->metrics.n_generated_tokens += event->kind == INFER_EVENT_TOKEN;
}

static void take_event(driver *d, const infer_event *event) {
    task *t = event->user;
    exchange *x = t->exchange;
    infer_error error;
    count_event(d, t, event);
    if (event->error) {
        fail_exchange(d, x, event->error);
    } else if (x->handler->take(x, (size_t)(t - x->tasks), event, &error) != INFER_OK) {
        fail_exchange(d, x, &error);
    } else if (event->kind == INFER_EVENT_FINISHED) {
        end_task(d, t);
        x->n_finished++;
    }
}

/* Clients and proxies give up on a stream that stays silent, as one does in the queue or over a long prompt.
 */
static void continue_stream(driver *d, exchange *x) {
    writer *w = &x->reply.bytes;
    const int32_t interval = d->server->ping_seconds;
    if (x->streams && w->text.length == 0 && interval > 0 && seconds_now() - x->last_post_time >= interval)
        put_raw(w, str_from(":\n\n"));
    if (w->text.length > 0 || w->has_failed)
        post(d, x);
}

static void post_replies(driver *d) {
    for (exchange *x = d->active, *next; x; x = next) {
        next = x->next;
        if (x->n_finished < x->n_tasks) {
            continue_stream(d, x);
            continue;
        }
        remove_exchange(d, x);
        if (x->streams) {
            x->handler->conclude(x);
            exchange_complete(x);
        } else {
            queue_add(&d->server->for_workers, x);
        }
    }
}

/* ---- Steps ---- */

static int32_t paced_step_tokens(const driver *d) {
    const double n_rows = fmin(PACED_STEP_SECONDS * d->rows_per_second, INT32_MAX);
    return d->n_generating > 0 ? (int32_t)fmax(n_rows, d->n_generating + MIN_PACED_ROWS) : 0;
}

static infer_status take_step(driver *d, infer_error *error) {
    infer_engine_limit_step_tokens(d->engine, paced_step_tokens(d));
    const double start = seconds_now();
    TRY(infer_engine_step(d->engine, error));
    const double seconds = seconds_now() - start;
    if (d->stats->n_step_tokens >= MIN_PACED_ROWS && seconds > 0)
        d->rows_per_second = d->stats->n_step_tokens / seconds;
    d->metrics.n_steps++;
    d->metrics.step_seconds += seconds;
    for (const infer_event *event; (event = infer_engine_next_event(d->engine));)
        take_event(d, event);
    return INFER_OK;
}

static bool has_request(const exchange *x, infer_request_id id) {
    for (const task *t = x->tasks; t && t < x->tasks + x->n_submitted; t++)
        if (t->id == id)
            return true;
    return false;
}

/* For lack of memory, one request gives way and the rest try again. */
static void recover(driver *d, const infer_error *error) {
    if (error->status == INFER_ERROR_DEVICE) {
        d->fault = *error;
        while (d->active)
            fail_exchange(d, d->active, error);
        return;
    }
    exchange *x = d->active;
    while (x && !has_request(x, d->stats->request_to_cancel))
        x = x->next;
    if (x)
        fail_exchange(d, x, error);
}

infer_status driver_run(server *s, infer_engine *engine, void (*on_fault)(void), infer_error *error) {
    driver d = {s, engine, infer_engine_get_stats(engine)};
    while (admit(&d)) {
        publish_metrics(&d);
        postbox_ring(s->postbox);
        if (d.active && take_step(&d, error) != INFER_OK)
            recover(&d, error);
        if (d.fault.status != INFER_OK)
            on_fault();
        publish_metrics(&d); /* first, so that a client which has its reply finds it counted */
        post_replies(&d);
        postbox_ring(s->postbox);
    }
    *error = d.fault;
    return d.fault.status;
}
