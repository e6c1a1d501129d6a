/* What libinfer-mpi.so offers its host. It exports one symbol, a transport_plugin named
 * TRANSPORT_PLUGIN_SYMBOL. Only opening and closing wait for other ranks; how to wait for the rest, and for
 * how long, is the host's choice. */
#ifndef INFER_CLUSTER_TRANSPORT_H
#define INFER_CLUSTER_TRANSPORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TRANSPORT_PLUGIN_SYMBOL "infer_transport_plugin"

enum {
    TRANSPORT_PLUGIN_VERSION = 1, /* of all in this file */
    MAX_PARCELS_PER_PEER = 8,     /* on their way at once, in both directions together */
    ALERT_BYTES = 512,
    NO_RANK = -1
};

/* Rows of bytes that go to another rank, or come from it. Between two ranks, parcels keep their order, and
 * both know the size of each, which is not 0. */
typedef struct parcel {
    int32_t peer;
    bool is_incoming;
    void *data;
    int32_t row_bytes, n_rows;
    size_t stride_bytes;
} parcel;

/* What went wrong, valid until the next call. NULL is success. */
typedef const char *transport_fault;

typedef struct transport transport;

/* One thread at a time may use it. */
struct transport {
    int32_t rank, n_ranks;

    transport_fault (*post)(transport *self, const parcel *p);
    /* Moves the posted parcels along, and names the peer of the first that is not through, or NO_RANK. */
    transport_fault (*poll)(transport *self, int32_t *awaited);

    /* Gives up on the posted parcels, and tells all other ranks why, if they can be reached. Only `close` may
     * follow, and it then waits for nobody. */
    void (*abandon)(transport *self, const char reason[ALERT_BYTES]);
    bool (*was_abandoned)(transport *self, char reason[ALERT_BYTES]); /* by another rank */

    void (*close)(transport *self);
};

typedef struct transport_plugin {
    uint32_t version; /* stays the first field */
    /* `communicator` is as in infer_cluster_options. */
    transport_fault (*open)(transport **out, const void *communicator);
} transport_plugin;

#endif
