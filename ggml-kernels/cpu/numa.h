/* On a machine with several NUMA nodes, keeps each thread on one, and the weights that it decodes with beside
 * it. Each node gets consecutive threads, in proportion to its processors. */
#ifndef INFER_CPU_NUMA_H
#define INFER_CPU_NUMA_H

#include "backend.h"
#include "cpu/machine.h"

enum {
    MAX_NODES = 64
};

typedef struct numa_nodes {
    int32_t n_nodes;    /* on which we may run; with fewer than 2, nothing is bound or placed */
    bool binds_threads; /* unless the user has told OpenMP whether and where to bind them */
    processor_set processors[MAX_NODES];
} numa_nodes;

void infer_numa_find_nodes(numa_nodes *out, const machine *m);

typedef void thread_fn(void *context, int32_t thread, int32_t n_threads);

/* Runs `work` on up to `n_threads`, each on its node. The threads are the host's too, the caller most of all,
 * so none leaves the processors that it was allowed, and each gets its affinity back. */
void infer_numa_run(const numa_nodes *nodes, int32_t n_threads, thread_fn *work, void *context);

/* The backend table's `place`, for a packed copy of `n_bytes`. */
void infer_numa_place(const numa_nodes *nodes, const op_weight *weight, size_t n_bytes, const op *ops,
                      int32_t n_ops, int32_t n_threads);

#endif
