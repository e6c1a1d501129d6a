/* An engine's options with the defaults filled in. */
#ifndef INFER_ENGINE_ENGINE_H
#define INFER_ENGINE_ENGINE_H

#include "engine/scheduler.h"

typedef struct engine_limits {
    scheduler_limits scheduler;
    run_options run;
    infer_engine_options options; /* as given, and checked */
} engine_limits;

/* Reads n_vocab, context_length and n_threads of `info`. */
infer_status infer_engine_limits(engine_limits *out, const infer_model_info *info,
                                 const infer_engine_options *given, infer_error *error);

#endif
