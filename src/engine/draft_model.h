/* Guesses from a smaller model. It has a scheduler and a cache of its own, in which each request that wants
 * guesses has a shadow. So its steps are batched, and it reuses prefixes, as the main model does. Whatever it
 * runs out of, a request only gets fewer guesses. */
#ifndef INFER_ENGINE_DRAFT_MODEL_H
#define INFER_ENGINE_DRAFT_MODEL_H

#include "engine/guesses.h"
#include "engine/runner.h"

typedef struct shadow {
    job job; /* first, so that a job's address is its shadow's. Without tokens, it is not scheduled. */
    const infer_sampling *sampling;
    guesses guesses;
    bool has_given_up;
} shadow;

/* Start from zero. */
typedef struct draft_model {
    runner runner;
    float step_time;    /* as step_outlook counts it */
    int32_t n_vocab;    /* the tokens that both models have */
    int32_t max_length; /* of a text that it can read */
} draft_model;

/* `limits` are those of the engine, and name the draft model. Release it even after a failure. */
infer_status infer_draft_model_init(draft_model *d, const infer_model *main_model,
                                    const engine_limits *limits, infer_error *error);

/* Also drops the shadows. It may be called again. */
void infer_draft_model_release(draft_model *d);

/* The sampling is borrowed. */
void infer_shadow_init(shadow *s, const infer_sampling *sampling);

/* Asks for guesses after the job's tokens, if they promise to pay. `n_askers` share the model's steps. */
bool infer_shadow_ask(shadow *s, draft_model *d, const job *original, const step_outlook *outlook,
                      int32_t n_askers);

/* Steps until no shadow wants another guess. Only a device can fail. */
infer_status infer_draft_model_guess(draft_model *d, step_outlook *outlook, infer_error *fault);

/* After the main model's step, which showed that the shadow's tokens from `length` on may be wrong. */
void infer_shadow_settle(shadow *s, draft_model *d, int32_t length);

/* Its cache is kept for later shadows. */
void infer_shadow_drop(shadow *s, draft_model *d);

#endif
