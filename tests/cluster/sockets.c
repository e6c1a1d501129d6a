#include "sockets.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cluster/transport.h"

enum {
    MAX_PARCELS = MAX_TEST_RANKS * MAX_PARCELS_PER_PEER,
    POLL_MS = 20
};

typedef struct socket_transport {
    transport table;
    wiring wires;
    parcel parcels[MAX_PARCELS];
    size_t n_moved[MAX_PARCELS]; /* bytes */
    int n_posted;
} socket_transport;

static transport_fault post(transport *self, const parcel *p) {
    socket_transport *t = (socket_transport *)self;
    int n_with_peer = 0;
    for (int i = 0; i < t->n_posted; i++)
        n_with_peer += t->parcels[i].peer == p->peer;
    if (n_with_peer == MAX_PARCELS_PER_PEER || p->peer == self->rank || p->row_bytes <= 0 || p->n_rows <= 0)
        abort();
    t->n_moved[t->n_posted] = 0;
    t->parcels[t->n_posted++] = *p;
    return NULL;
}

/* Returns 0 once the parcel is through, and else an errno. */
static int move(const parcel *p, size_t *n_moved, int stream) {
    const size_t row_bytes = (size_t)p->row_bytes;
    while (*n_moved < row_bytes * (size_t)p->n_rows) {
        char *next = (char *)p->data + *n_moved / row_bytes * p->stride_bytes + *n_moved % row_bytes;
        const size_t n_left = row_bytes - *n_moved % row_bytes;
        const ssize_t n = p->is_incoming ? recv(stream, next, n_left, MSG_DONTWAIT)
                                         : send(stream, next, n_left, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (n <= 0)
            return n == 0 ? EPIPE : errno;
        *n_moved += (size_t)n;
    }
    return 0;
}

static transport_fault poll_parcels(transport *self, int32_t *awaited) {
    socket_transport *t = (socket_transport *)self;
    for (int n_ready = 1; n_ready > 0;) {
        struct pollfd blocked[MAX_TEST_RANKS] = {0};
        *awaited = NO_RANK;
        for (int i = 0; i < t->n_posted; i++) {
            const parcel *p = &t->parcels[i];
            const short event = p->is_incoming ? POLLIN : POLLOUT;
            struct pollfd *wire = &blocked[p->peer];
            const int cause =
                wire->events & event ? EAGAIN : move(p, &t->n_moved[i], t->wires.streams[p->peer]);
            if (cause == 0)
                continue;
            *awaited = *awaited == NO_RANK || cause != EAGAIN ? p->peer : *awaited;
            if (cause != EAGAIN)
                return "the socket is closed";
            *wire = (struct pollfd){t->wires.streams[p->peer], (short)(wire->events | event)};
        }
        for (int peer = 0; peer < self->n_ranks; peer++)
            blocked[peer].fd = blocked[peer].events ? blocked[peer].fd : -1;
        t->n_posted = *awaited == NO_RANK ? 0 : t->n_posted;
        n_ready = t->n_posted > 0 ? poll(blocked, (nfds_t)self->n_ranks, POLL_MS) : 0;
    }
    return NULL;
}

static void abandon(transport *self, const char reason[ALERT_BYTES]) {
    const socket_transport *t = (socket_transport *)self;
    for (int peer = 0; peer < self->n_ranks; peer++)
        if (peer != self->rank)
            send(t->wires.alerts[peer], reason, ALERT_BYTES, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static bool was_abandoned(transport *self, char reason[ALERT_BYTES]) {
    const socket_transport *t = (socket_transport *)self;
    return recv(t->wires.alerts[self->rank], reason, ALERT_BYTES, MSG_DONTWAIT) == ALERT_BYTES;
}

static void close_transport(transport *self) {
    socket_transport *t = (socket_transport *)self;
    for (int peer = 0; peer < self->n_ranks; peer++) {
        close(t->wires.alerts[peer]);
        if (peer != self->rank)
            close(t->wires.streams[peer]);
    }
    free(t);
}

static wiring read_wiring(char *text) {
    wiring wires;
    wires.rank = (int)strtol(text, &text, 10);
    wires.n_ranks = (int)strtol(text, &text, 10);
    for (int peer = 0; peer < wires.n_ranks; peer++) {
        wires.streams[peer] = (int)strtol(text, &text, 10);
        wires.alerts[peer] = (int)strtol(text, &text, 10);
    }
    return wires;
}

static transport_fault open_transport(transport **out, const void *communicator) {
    char *text = getenv("INFER_TEST_WIRING");
    socket_transport *t = communicator || text ? calloc(1, sizeof *t) : NULL;
    if (!t)
        return "there is no wiring";
    t->wires = communicator ? *(const wiring *)communicator : read_wiring(text);
    t->table = (transport){t->wires.rank, t->wires.n_ranks, post,           poll_parcels,
                           abandon,       was_abandoned,    close_transport};
    *out = &t->table;
    return NULL;
}

__attribute__((visibility("default")))
const transport_plugin infer_transport_plugin = {TRANSPORT_PLUGIN_VERSION, open_transport};
