/* What the parts of `infer serve` share. A request passes through three kinds of thread:
 *
 *     the HTTP thread   reads it, and later sends what the others wrote   network.c, http.c
 *     a worker          parses, renders, tokenizes and compiles            workers.c
 *     the engine's      steps the model, and turns events into text        driver.c
 *
 * Only the first touches a socket. */
#ifndef INFER_SERVE_SERVER_H
#define INFER_SERVE_SERVER_H

#include <stdatomic.h>

#include "access.h"
#include "adapters.h"
#include "metrics.h"
#include "queue.h"

enum {
    MIB = 1 << 20,
    MAX_BODY_BYTES = 32 * MIB,
    MAX_UPLOAD_BYTES = 256 * MIB, /* in the bodies of all requests in flight */
    MAX_REPLY_BYTES = 256 * MIB,  /* of a reply that is not streamed */
    MAX_HELD_BYTES = 1024 * MIB,  /* of all those, until they have been sent */
    SMALL_REPLY_BYTES = MIB,      /* passes even then */
    MAX_BACKLOG_BYTES = 16 * MIB, /* of a stream, written and not yet read */
    MAX_TASKS = 2048              /* the choices, inputs or documents of one request */
};

#define REASONING_FORMATS "auto|deepseek|deepseek-legacy|none"

/* The model, and the defaults of its requests. */
typedef struct service {
    infer_model *model;
    const infer_model_info *info;
    adapter_list adapters;
    const char *name;
    int64_t start_time;
    int32_t longest_prompt; /* in tokens */
    uint32_t text_flags;    /* INFER_TEXT_MUST_FIT, unless a prompt may outgrow the context */

    infer_chat chat;         /* the template's settings, without messages */
    infer_sampling sampling; /* in llama.cpp's terms */
    bool has_seed, ignores_eos;
    int32_t max_tokens;           /* -1: no limit */
    const char *reasoning_format; /* NULL: auto */
    infer_pooling pooling;
} service;

typedef struct server {
    access_rules access;
    int32_t n_parallel, max_waiting, timeout_seconds;
    int32_t ping_seconds; /* of a stream's silence; off unless above 0 */
    bool shows_page;

    atomic_bool is_ready; /* once set, `service` may be read and never changes */
    service service;

    exchange_queue for_workers, for_engine;
    struct postbox *postbox;
    metrics metrics;
} server;

#endif
