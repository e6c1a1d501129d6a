/* Work that all ranks do side by side, and that may fail or take long, such as loading. Every so often they
 * hold a roll call. So a slow rank is not taken for lost, and all reach the same verdict at the same call. */
#ifndef INFER_CLUSTER_TASK_H
#define INFER_CLUSTER_TASK_H

#include "cluster/cluster.h"

typedef struct task_report {
    infer_error outcome;
    bool has_arrived, is_done; /* at infer_task_meet; at the end */
    /* These must be the same on all ranks that know them by now. */
    char kernel_layer[22];
    uint64_t file_hash;
} task_report;

/* This rank's, for it to fill in what it knows. */
static inline task_report *own_report(const infer_cluster *c) {
    return &c->reports[c->info.rank];
}

void infer_task_begin(infer_cluster *c);

/* To be called between pieces of work, with or without a cluster. Fails if the task has, on any rank. */
infer_status infer_task_check_in(infer_cluster *c, infer_error *error);

/* Likewise, at most once in a task, and waits until all ranks have come this far. */
infer_status infer_task_meet(infer_cluster *c, infer_error *error);

/* Waits for the other ranks. Unless `status` is INFER_OK, `*error` holds this rank's failure. It is never
 * NULL, and receives the verdict. */
infer_status infer_task_end(infer_cluster *c, infer_status status, infer_error *error);

#endif
