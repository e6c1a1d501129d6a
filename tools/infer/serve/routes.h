/* The paths that the server answers. */
#ifndef INFER_SERVE_ROUTES_H
#define INFER_SERVE_ROUTES_H

#include "exchange.h"

/* A route takes either POST or GET. */
typedef struct route {
    const char *path; /* with or without "/v1" before it; a final slash takes any path that begins so */
    const handler *post;
    /* On the HTTP thread. `rest` is what follows the route's path. Returns the status. */
    int (*get)(writer *w, server *s, const char *rest);
    infer_output needs;       /* of the model; INFER_OUTPUT_DEFAULT if any will do */
    bool is_public;           /* it needs no key */
    const char *content_type; /* NULL: JSON */
} route;

/* NULL if there is none. */
const route *route_find(const char **rest, const char *path);

/* Why the loaded model cannot serve the route, or NULL. */
const char *route_obstacle(const route *r, const service *service);

extern const handler chat_handler, completion_handler, embedding_handler, rerank_handler;
extern const handler tokenize_handler, detokenize_handler, template_handler;

#endif
