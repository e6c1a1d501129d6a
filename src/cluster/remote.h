/* A follower's memory as a device of the leader's, so that caches are kept, forked, evicted and saved there
 * as on a GPU. It serves the calls that kv/ makes, and no others. */
#ifndef INFER_CLUSTER_REMOTE_H
#define INFER_CLUSTER_REMOTE_H

#include "base/device.h"
#include "cluster/letter.h"

/* The leader knows a follower's memory by its address there, with this bit set. No process has such addresses
 * of its own. */
#define REMOTE_BIT ((uintptr_t)1 << 55)

/* On the follower. NULL stays NULL. */
static inline void *local_address(const void *remote) {
    return (void *)((uintptr_t)remote & ~REMOTE_BIT); /* NOLINT(performance-no-int-to-ptr) */
}

/* ---- The leader's side ---- */

/* It must not move, and needs no closing. */
typedef struct remote_device {
    backend table;
    compute_device device;
    infer_cluster *cluster;
    int32_t rank;
    const backend *cpu; /* the leader's, whose pages have the same layout */
} remote_device;

void infer_remote_open(remote_device *out, infer_cluster *c, int32_t rank, const backend *cpu);

/* ---- The follower's ---- */

/* Start from {cluster, allocator, cpu, n_threads}. */
typedef struct remote_memory {
    infer_cluster *cluster;
    const infer_allocator *allocator;
    const backend *cpu;
    int32_t n_threads;
    void **blocks; /* that the leader holds */
    size_t n_blocks, capacity;
} remote_memory;

/* Reads the rest of one of this file's orders, and carries it out. */
void infer_remote_obey(remote_memory *m, order what);

void infer_remote_release(remote_memory *m);

#endif
