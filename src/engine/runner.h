/* One model, with all that its steps need. An engine has a runner, and a second one for a draft model. */
#ifndef INFER_ENGINE_RUNNER_H
#define INFER_ENGINE_RUNNER_H

#include "engine/caches.h"
#include "engine/model.h"
#include "engine/scheduler.h"
#include "graph/executor.h"
#include "sample/sampler.h"

/* An engine's options with the defaults filled in. */
typedef struct engine_limits {
    scheduler_limits scheduler;
    run_options run;
    infer_engine_options options; /* as given, and checked */
} engine_limits;

/* With the checks that need no model. */
infer_status infer_engine_read_options(infer_engine_options *out, const infer_engine_options *given,
                                       infer_error *error);

/* Reads n_threads of `info`, and what infer_model_build_graph fills in. */
infer_status infer_engine_limits(engine_limits *out, const infer_model_info *info,
                                 const infer_engine_options *given, infer_error *error);

/* Start from zero. */
typedef struct runner {
    const infer_model *model;
    cache_setup setup;
    kv_store store;
    scheduler scheduler;
    executor *executor;
    sampler *sampler;
} runner;

/* May lower the limits, if memory is short. Release the runner even after a failure. */
infer_status infer_runner_init(runner *r, const infer_model *model, engine_limits *limits,
                               infer_error *error);

/* Remove all jobs first. It is zero again afterwards. */
void infer_runner_release(runner *r);

/* Reports a fault that a device met while it worked on the cache. */
infer_status infer_runner_status(const runner *r, infer_error *fault);

#endif
