/* Adds up where an engine's steps spend their time, and the work that each op had to do. */
#ifndef INFER_ENGINE_PROFILE_H
#define INFER_ENGINE_PROFILE_H

#include "graph/executor.h"

typedef struct profile profile;

/* What a step does besides its ops. */
typedef enum step_part {
    STEP_SCHEDULE,
    STEP_LAUNCH,
    STEP_SAMPLE,
    N_STEP_PARTS
} step_part;

/* Starts from zero. One allocation, for infer_release; NULL if memory ran out. Both are borrowed. */
profile *infer_profile_create(const split_graph *split, const executor *e);

void infer_profile_clear(profile *p);

/* NULL past the last. */
const infer_profile_entry *infer_profile_entry_at(const profile *p, size_t index);

/* These follow a step from its start, and do nothing if `p` is NULL. Each charges the time since the last. */
void infer_profile_begin_step(profile *p);
void infer_profile_charge(profile *p, step_part part);
void infer_profile_charge_ops(profile *p, const step_batch *batch);

/* For step_batch.op_seconds. */
double *infer_profile_op_seconds(profile *p);

#endif
