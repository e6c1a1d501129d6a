/* Speculative decoding: adds guesses at the requests' next tokens to a step that has been planned.
 *
 * Each position is then sampled just as it would be in a step of its own, and the next row counts only if its
 * guess was that very sample. So guesses decide how many tokens a step yields, and never which. */
#ifndef INFER_ENGINE_SPECULATION_H
#define INFER_ENGINE_SPECULATION_H

#include "engine/draft_model.h"
#include "engine/ngrams.h"

/* A request's part. */
typedef struct speculation {
    ngram_index index;
    guesses by_ngrams;
    shadow shadow;
    int32_t first_guessed; /* the place of this step's guesses in the text; 0 if it has none */
    ngram_match match;     /* for the next guess */
} speculation;

/* An engine's part. Zeroed, it guesses nothing. */
typedef struct speculator {
    int32_t max_drafted; /* for one request in one step */
    float row_time;
    bool uses_ngrams;
    draft_model model;
} speculator;

/* Release it even after a failure. */
infer_status infer_speculator_init(speculator *sp, const infer_model *model, const engine_limits *limits,
                                   infer_error *error);
void infer_speculator_release(speculator *sp);

/* The scheduler's jobs are requests. Only a device can fail. */
infer_status infer_speculate(speculator *sp, runner *main_runner, infer_error *fault);

struct request;

void infer_speculation_begin(struct request *r);

/* Once the request has taken its tokens from a step. */
void infer_speculation_settle(speculator *sp, struct request *r);

void infer_speculation_end(speculator *sp, struct request *r);

#endif
