/* The ranks that share a model, as one of them sees them: joining, and waiting for parcels.
 *
 * The first fault is final. It is passed on to the other ranks, and from then on nothing is sent and nothing
 * waits. So a series of transfers needs one check, at its end. */
#ifndef INFER_CLUSTER_CLUSTER_H
#define INFER_CLUSTER_CLUSTER_H

#include <pthread.h>

#include "base/error.h"
#include "cluster/transport.h"

enum {
    LEADER = 0, /* the rank that runs the engine. The rest are its followers. */
    LETTER_PAGE_BYTES = 64 << 10
};

/* Part of a letter (letter.h). */
typedef struct letter_page {
    int32_t n_bytes, n_read;
    char bytes[LETTER_PAGE_BYTES];
} letter_page;

typedef struct cluster_traffic {
    uint64_t n_sent_bytes, n_received_bytes, n_waits;
} cluster_traffic;

struct infer_cluster {
    infer_cluster_info info;
    infer_allocator hook;
    const infer_allocator *allocator; /* &hook, or NULL for the system's */
    double timeout_seconds;
    int32_t n_on_host, n_on_processors; /* the ranks that share this one's, itself included */

    pthread_mutex_t lock; /* of all below. The leader holds it from an order to the answer. */
    transport *transport;
    infer_error fault;
    uint64_t n_posted_bytes; /* since the last wait */
    cluster_traffic traffic;
    bool has_model, has_parted;

    int32_t addressee;
    letter_page outgoing, incoming;

    struct task_report *reports; /* by rank; see task.h */
    double next_roll_call;
    bool has_task_failed;
};

/* Waits for the other ranks. `*out` is NULL after a failure. */
infer_status infer_cluster_open(infer_cluster **out, const infer_cluster_options *options,
                                infer_error *error);
void infer_cluster_close(infer_cluster *c);

static inline bool is_leader(const infer_cluster *c) {
    return c->info.rank == LEADER;
}

static inline bool is_intact(const infer_cluster *c) {
    return c->fault.status == INFER_OK;
}

static inline void cluster_lock(infer_cluster *c) {
    pthread_mutex_lock(&c->lock);
}

/* Also reports any fault. */
infer_status infer_cluster_unlock(infer_cluster *c, infer_error *error);

infer_status infer_cluster_status(const infer_cluster *c, infer_error *error);

/* Ends the work of all ranks. */
void infer_cluster_fail(infer_cluster *c, const char *format, ...) PRINTF_LIKE(2);

/* An empty parcel is left out. */
void infer_cluster_post(infer_cluster *c, parcel p);

/* Both wait until all that was posted is through. The first takes a rank for lost after the timeout. */
void infer_cluster_wait(infer_cluster *c);
void infer_cluster_wait_idly(infer_cluster *c);

/* `items` has one for each rank. Sends this rank's to the others, and receives theirs. */
void infer_cluster_share(infer_cluster *c, void *items, int32_t item_bytes);

#endif
