/* A loaded adapter, and the ones that a request holds. */
#ifndef INFER_ENGINE_ADAPTER_H
#define INFER_ENGINE_ADAPTER_H

#include "engine/model.h"
#include "engine/scheduler.h"

struct infer_adapter {
    infer_adapter_info info;
    const infer_model *model;
    _Atomic size_t n_holders; /* the host, and each request that uses it */
    uint64_t hash;            /* of its file; never 0 */
    arena memory;
    adapter_part parts[MAX_DEVICES];
    void *weights[MAX_DEVICES]; /* the strips, and then the copy of each low_rank */
    bool is_spread;             /* the followers of the model's cluster hold their shares */
};

/* Start from zero. */
typedef struct held_adapters {
    infer_adapter *items[MAX_ADAPTERS];
} held_adapters;

/* Checks a request's adapters, and gives the job those that are on. Let go of them even after a failure. */
infer_status infer_adapters_hold(held_adapters *out, job *j, const infer_model *model,
                                 const infer_scaled_adapter *given, size_t n_given, infer_error *error);
void infer_adapters_let_go(held_adapters *held);

#endif
