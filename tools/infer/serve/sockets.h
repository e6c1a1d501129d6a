/* The two jobs on sockets that libmicrohttpd leaves to us: listening, and closing gently. */
#ifndef INFER_SERVE_SOCKETS_H
#define INFER_SERVE_SOCKETS_H

#include <poll.h>

#include "base/str.h"

typedef struct listener {
    int socket;
    bool is_loopback;
    char url[128]; /* with the port that it got */
} listener;

infer_status listener_open(listener *out, const char *host, int32_t port, infer_error *error);

/* Raises the limit on open files as far as is useful, and returns how many connections it leaves room for. */
unsigned count_possible_connections(void);

enum {
    MAX_LINGERING = 64
};

/* A socket that is closed while its client still sends is reset, and the client may never see why it was
 * refused. So such sockets are read for a few seconds more. Start from zero. */
typedef struct lingering {
    int sockets[MAX_LINGERING];
    double deadlines[MAX_LINGERING];
    size_t count;
} lingering;

/* Keeps a duplicate, if there is room. */
void lingering_add(lingering *l, int socket);

/* Fills out[l->count], and lowers a timeout in which -1 is none. */
void lingering_watch(struct pollfd *out, int *timeout_ms, const lingering *l);

/* Discards what has arrived, and closes the sockets that are done or overdue. */
void lingering_tend(lingering *l);

void lingering_release(lingering *l);

#endif
