/* The HTTP thread: one loop over libmicrohttpd's daemon, the postbox and the clients that hang up. */
#ifndef INFER_SERVE_NETWORK_H
#define INFER_SERVE_NETWORK_H

#include "http.h"

typedef struct network {
    http http;
    struct MHD_Daemon *daemon;
    pthread_t thread;
} network;

/* Takes the socket over. There can be only one network in a process. */
infer_status network_start(network *n, server *s, int listening_socket, infer_error *error);

/* Refuses new requests, and closes s->for_engine when the last one has been answered. A signal handler may
 * call it. */
void network_drain(void);

/* From now on SIGTERM or SIGINT drains, and a second one ends the process. */
void network_drain_on_signals(void);

/* Drains, and waits for that. */
void network_stop(network *n);

#endif
