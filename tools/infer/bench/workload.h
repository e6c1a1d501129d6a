/* The timed part of a benchmark. It reads random tokens, as llama-bench does. */
#ifndef INFER_TOOL_WORKLOAD_H
#define INFER_TOOL_WORKLOAD_H

#include <stdbool.h>

#include "../adapter_flags.h"
#include "profile.h"

/* One row of a benchmark: a prompt or a generation, never both, after n_depth tokens in each sequence. A
 * prompt at a depth has one sequence, because the engine keeps the cache of one finished request. */
typedef struct workload {
    int32_t n_prompt, n_gen, n_depth, n_sequences;
    const adapter_flags *adapters; /* which the sequences share out evenly */
} workload;

typedef struct timing {
    int64_t n_tokens; /* as the engine reports them, over all sequences */
    double seconds;
} timing;

/* The context that one sequence needs. `step_tokens` is at least n_sequences. A model that `embeds` gives no
 * logits, and can run only prompts without a depth. */
int64_t workload_context(workload work, int32_t step_tokens, bool embeds);

/* Runs it once on an idle engine. No timed token comes from a cache. The timed steps are added to `profile`,
 * unless that is NULL. */
infer_status workload_run(timing *out, profile_table *profile, workload work, const infer_model *model,
                          infer_engine *engine, infer_error *error);

#endif
