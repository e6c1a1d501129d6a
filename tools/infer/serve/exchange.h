/* One request and its reply. It is handed from thread to thread, and only its holder touches it, but for the
 * last group of fields. The HTTP thread frees it, once it has been completed and the client has gone. */
#ifndef INFER_SERVE_EXCHANGE_H
#define INFER_SERVE_EXCHANGE_H

#include "base/memory.h"
#include "fields.h"
#include "server.h"
#include "writer.h"

/* What a route does with a request that has a body. A task is one request to the engine. */
typedef struct handler {
    /* On a worker. It sets n_tasks, or else writes the whole reply. */
    infer_status (*prepare)(exchange *x, const json_t *request, infer_error *error);
    /* On the engine's thread, for each task and each of its events. Neither may take long. */
    infer_status (*submit)(infer_request_id *id, exchange *x, size_t task, infer_engine *engine, void *user,
                           infer_error *error);
    infer_status (*take)(exchange *x, size_t task, const infer_event *event, infer_error *error);
    /* After the last task. On a worker, unless the reply is streamed. */
    void (*conclude)(exchange *x);
    void (*release)(void *state); /* may be NULL */
} handler;

/* The part of a reply that has been posted and not yet collected. */
typedef struct parcel {
    int status; /* HTTP's; 0 until it is known */
    bool is_stream, is_complete;
    writer bytes;
} parcel;

struct exchange {
    exchange *next;
    server *server;
    const service *service;
    const handler *handler;
    str_buffer body;
    double arrival_time, last_post_time;

    arena memory;
    void *state; /* the handler's, in that arena */
    infer_prompt **prompts;
    size_t n_prompts, prompts_capacity;
    const char *prompt_field; /* the one that they came from */
    adapter_choice adapters;
    size_t n_tasks;
    struct task *tasks; /* the driver's, like the counts */
    size_t n_submitted, n_finished;

    bool streams, has_unknown_model;
    size_t reserved_bytes; /* of metrics.reply_bytes */
    parcel reply;          /* what is still to be posted */

    atomic_bool is_abandoned;
    parcel posted; /* under the postbox's lock, like the rest */
    bool has_news;
    exchange *next_with_news;
};

/* Zeroed, and freed when the exchange is completed. */
infer_status exchange_allocate(void *out, exchange *x, size_t count, size_t item_bytes, infer_error *error);

/* Sets x->adapters from the fields `model` and `lora`. */
infer_status exchange_choose_model(exchange *x, const json_t *request, infer_error *error);

/* Takes the prompt over, and checks that the context holds it and `n_more` tokens. */
infer_status exchange_add_prompt(exchange *x, infer_prompt *prompt, int32_t n_more, infer_error *error);

/* Raises the size of a reply that is not streamed to `n_bytes`, if its own limit, for which the field is
 * blamed, and that of all such replies allow it. */
infer_status exchange_reserve_reply(exchange *x, size_t n_bytes, const char *field, infer_error *error);

/* A stream's events. Each is one JSON object, whose fields go between these calls. */
writer *exchange_begin_event(exchange *x);
void exchange_end_event(exchange *x);

/* Both post the end of the reply, after which the caller must not touch the exchange. */
void exchange_complete(exchange *x);
void exchange_fail(exchange *x, const infer_error *error);

/* OpenAI's error object. `code` may be NULL. */
void put_error(writer *w, int status, const char *code, const char *message);

#endif
