/* The work that an op cannot avoid, on any backend: what its time is judged against. */
#ifndef INFER_COST_H
#define INFER_COST_H

#include "backend.h"

typedef struct op_cost {
    double macs[N_ARITHMETICS]; /* multiply-adds of products, attention and recurrences */
    /* Of weights, at their size in the file, and of the cache; each byte counts once. Activations do not
     * count, since they seldom leave the processor's caches. */
    double bytes;
} op_cost;

/* Lists the matrices that an op multiplies, and returns how many. */
int32_t infer_op_matrices(const op_weight *matrices[MAX_OP_VALUES], const op *node);

/* How many of each such weight's matrices a row meets. */
static inline int32_t count_matrices_met(const op *node) {
    return node->kind == OP_EXPERTS          ? node->experts.routing.n_used
           : node->kind == OP_LINEAR_BY_HEAD ? node->by_head.matrix->rows.n_matrices
                                             : 1;
}

/* Exact, but for the bytes of experts in a step of several rows: those are what even routing would read. */
op_cost infer_op_cost(const backend *device, const program *p, const op *node, const step_batch *batch);

#endif
