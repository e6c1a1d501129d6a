#include "cluster/cluster.h"

#include <math.h>
#include <omp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/plugin.h"
#include "cluster/task.h"
#include "cpu/machine.h"

/* Raise it with any change to what ranks say to each other, or to how they divide a model. */
#define PROTOCOL "1"

#define DEFAULT_TIMEOUT_SECONDS 60

/* A waiter spins through the usual gaps between ranks. Then it naps, for a share of the time that it has
 * waited, so that it is never late by much and an idle rank costs next to nothing. */
#define SPIN_SECONDS    500e-6
#define NAP_SHARE       (1.0 / 16)
#define MAX_NAP_SECONDS 10e-3
/* Large parcels move in parts, each of which needs a poll on both sides. One that takes longer than this has
 * probably moved a part, and starts the spinning anew. */
#define EMPTY_POLL_SECONDS 5e-6
#define LARGE_BYTES        (64 << 10)
/* A longer gap between polls means that this process was suspended, perhaps with the whole job. */
#define MAX_GAP_SECONDS 1.0

/* ---- Faults ---- */

infer_status infer_cluster_status(const infer_cluster *c, infer_error *error) {
    if (error && !is_intact(c))
        *error = c->fault;
    return c->fault.status;
}

infer_status infer_cluster_unlock(infer_cluster *c, infer_error *error) {
    const infer_status status = infer_cluster_status(c, error);
    pthread_mutex_unlock(&c->lock);
    return status;
}

void infer_cluster_fail(infer_cluster *c, const char *format, ...) {
    if (!is_intact(c))
        return;
    char reason[ALERT_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    infer_error_set(&c->fault, INFER_ERROR_DEVICE, "%s", reason);
    c->transport->abandon(c->transport, reason);
}

static void heed_alert(infer_cluster *c) {
    char reason[ALERT_BYTES];
    if (c->transport->was_abandoned(c->transport, reason))
        infer_cluster_fail(c, "%.*s", ALERT_BYTES, reason);
}

/* The peer may have left for a reason, which is then the better one to give. */
static void lose_contact(infer_cluster *c, int32_t peer, transport_fault fault) {
    infer_error loss;
    infer_error_set(&loss, INFER_ERROR_DEVICE, "rank %d has lost contact with rank %d: %s", c->info.rank,
                    peer, fault);
    heed_alert(c);
    infer_cluster_fail(c, "%s", loss.message);
}

/* ---- Parcels ---- */

void infer_cluster_post(infer_cluster *c, parcel p) {
    const uint64_t n_bytes = (uint64_t)p.row_bytes * (uint64_t)p.n_rows;
    if (!is_intact(c) || n_bytes == 0)
        return;
    *(p.is_incoming ? &c->traffic.n_received_bytes : &c->traffic.n_sent_bytes) += n_bytes;
    c->n_posted_bytes += n_bytes;
    const transport_fault fault = c->transport->post(c->transport, &p);
    if (fault)
        lose_contact(c, p.peer, fault);
}

static void nap(double seconds) {
    nanosleep(&(struct timespec){.tv_nsec = (long)(fmin(seconds, MAX_NAP_SECONDS) * 1e9)}, NULL);
}

static void wait_at_most(infer_cluster *c, double seconds) {
    const bool is_large = c->n_posted_bytes > LARGE_BYTES;
    c->n_posted_bytes = 0;
    c->traffic.n_waits++;
    for (double waited = 0, quiet = 0, last = omp_get_wtime(); is_intact(c);) {
        const double before = omp_get_wtime();
        int32_t awaited;
        const transport_fault fault = c->transport->poll(c->transport, &awaited);
        if (!fault && awaited == NO_RANK)
            return;
        const double now = omp_get_wtime(), gap = fmin(now - last, MAX_GAP_SECONDS);
        last = now;
        waited += gap;
        quiet = is_large && now - before > EMPTY_POLL_SECONDS ? 0 : quiet + gap;
        if (fault) {
            lose_contact(c, awaited, fault);
        } else if (waited > seconds) {
            infer_cluster_fail(c,
                               "rank %d has not answered rank %d for %g seconds; if it is only slow, raise "
                               "the timeout (--mpi-timeout)",
                               awaited, c->info.rank, seconds);
        } else if (waited > SPIN_SECONDS) {
            heed_alert(c);
        }
        if (quiet > SPIN_SECONDS)
            nap(quiet * NAP_SHARE);
    }
}

void infer_cluster_wait(infer_cluster *c) {
    wait_at_most(c, c->timeout_seconds);
}

void infer_cluster_wait_idly(infer_cluster *c) {
    wait_at_most(c, INFINITY);
}

void infer_cluster_share(infer_cluster *c, void *items, int32_t item_bytes) {
    char *own = (char *)items + (size_t)c->info.rank * (size_t)item_bytes;
    for (int32_t peer = 0; peer < c->info.n_ranks; peer++) {
        if (peer == c->info.rank)
            continue;
        infer_cluster_post(
            c, (parcel){peer, true, (char *)items + (size_t)peer * (size_t)item_bytes, item_bytes, 1});
        infer_cluster_post(c, (parcel){peer, false, own, item_bytes, 1});
    }
    infer_cluster_wait(c);
}

/* ---- Joining ---- */

/* The first that ranks say to each other. All versions must understand it, so it never changes. */
typedef struct greeting {
    char version[48];
    uint64_t host, processors; /* hashes of its name, and of those that the rank may use */
} greeting;

static greeting introduce_self(void) {
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    const machine here = infer_machine_here();
    return (greeting){INFER_VERSION " (protocol " PROTOCOL ")", infer_hash(0, name, strlen(name)),
                      infer_hash(0, &here.allowed, sizeof here.allowed)};
}

static infer_status greet(infer_cluster *c, greeting *all, infer_error *error) {
    greeting *own = &all[c->info.rank];
    *own = introduce_self();
    infer_cluster_share(c, all, sizeof *all);
    TRY(infer_cluster_status(c, error));
    const int length = sizeof own->version;
    for (int32_t rank = 0; rank < c->info.n_ranks; rank++) {
        if (memcmp(all[rank].version, all[LEADER].version, length) != 0)
            return FAIL(error, INFER_ERROR_UNSUPPORTED,
                        "rank %d runs infer %.*s, and rank 0 %.*s; install one version on all hosts", rank,
                        length, all[rank].version, length, all[LEADER].version);
        c->n_on_host += all[rank].host == own->host;
        c->n_on_processors += all[rank].host == own->host && all[rank].processors == own->processors;
    }
    return INFER_OK;
}

static infer_status meet_ranks(infer_cluster *c, infer_error *error) {
    c->info = (infer_cluster_info){sizeof c->info, c->transport->rank, c->transport->n_ranks};
    c->reports = infer_alloc(c->allocator, (size_t)c->info.n_ranks, sizeof *c->reports);
    greeting *greetings = infer_alloc(c->allocator, (size_t)c->info.n_ranks, sizeof *greetings);
    infer_status status;
    if (c->reports && greetings) {
        status = greet(c, greetings, error);
    } else {
        infer_cluster_fail(c, "rank %d is out of memory", c->info.rank);
        status = FAIL_MEMORY(error, "the cluster");
    }
    infer_release(c->allocator, greetings);
    return status;
}

static infer_status open_transport(transport **out, const void *communicator, infer_error *error) {
    const void *symbol;
    TRY(infer_plugin_open(&symbol, "libinfer-mpi.so", "MPI", "INFER_MPI_PLUGIN", TRANSPORT_PLUGIN_SYMBOL,
                          error));
    const transport_plugin *plugin = symbol;
    if (plugin->version != TRANSPORT_PLUGIN_VERSION)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the MPI plug-in has version %u, and this library needs %d; install both from one build",
                    plugin->version, TRANSPORT_PLUGIN_VERSION);
    const transport_fault fault = plugin->open(out, communicator);
    return fault ? FAIL(error, INFER_ERROR_DEVICE, "cannot join the other ranks: %s", fault) : INFER_OK;
}

infer_status infer_cluster_open(infer_cluster **out, const infer_cluster_options *options,
                                infer_error *error) {
    transport *link;
    TRY(open_transport(&link, options->communicator, error));
    infer_cluster *c = infer_alloc(options->allocator, 1, sizeof *c);
    if (!c) {
        link->abandon(link, (const char[ALERT_BYTES]){"a rank is out of memory"});
        link->close(link);
        return FAIL_MEMORY(error, "the cluster");
    }
    if (options->allocator) {
        c->hook = *options->allocator;
        c->allocator = &c->hook;
    }
    c->timeout_seconds = options->timeout_seconds > 0 ? options->timeout_seconds : DEFAULT_TIMEOUT_SECONDS;
    c->transport = link;
    pthread_mutex_init(&c->lock, NULL);
    const infer_status status = meet_ranks(c, error);
    if (status == INFER_OK)
        *out = c;
    else
        infer_cluster_close(c);
    return status;
}

void infer_cluster_close(infer_cluster *c) {
    c->transport->close(c->transport);
    pthread_mutex_destroy(&c->lock);
    infer_release(c->allocator, c->reports);
    const infer_allocator hook = c->hook;
    infer_release(c->allocator ? &hook : NULL, c);
}
