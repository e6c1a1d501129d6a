/* A submitted request: a job for the scheduler, and the rules that turn its outputs into a reply or an
 * embedding. */
#ifndef INFER_ENGINE_REQUEST_H
#define INFER_ENGINE_REQUEST_H

#include "engine/adapter.h"
#include "engine/pooling.h"
#include "engine/speculation.h"
#include "text/reply.h"

typedef struct request {
    job job; /* first, so that a job's address is its request's */
    const infer_model *model;
    infer_request_id id;
    void *user;
    uint32_t flags;
    int32_t max_tokens; /* to generate, with the context's limit applied */
    int32_t n_top;
    infer_sampling sampling; /* its biases are the request's own copy */
    matcher *matcher;        /* NULL without a grammar */
    reply_stream *reply;     /* NULL for an embedding, */
    pooler *pooler;          /* and this for a reply */
    held_adapters adapters;
    infer_finish_reason finish_reason;
    infer_error error;
    speculation speculation;
    int32_t n_drafted, n_accepted;
} request;

/* One step may give it up to `max_drafted` + 1 tokens. */
infer_status infer_request_create(request **out, const infer_model *model, const infer_request *given,
                                  bool is_endless, int32_t max_drafted, infer_error *error);
infer_status infer_request_create_embedding(request **out, const infer_model *model,
                                            const infer_embedding_request *given, bool is_endless,
                                            infer_error *error);
void infer_request_free(request *r);

/* The model's output at one position: all of it, or only its highest values. */
typedef struct prediction {
    const float *logits;
    const top_logit *top;
    int32_t n_top;
} prediction;

/* How many of the highest logits its next predictions must hold; INT32_MAX for all. */
int32_t infer_request_top_needed(const request *r, const sampler *s);

/* Takes the prediction at `position`, and samples from it if the reply continues there. Returns false if
 * there is nothing to report. Lowers job.next_output to here if the rest of a draft is of no use. `top` has
 * room for INFER_MAX_TOP_LOGPROBS. */
bool infer_request_advance(infer_event *event, infer_logprob *top, request *r, sampler *s,
                           prediction predicted, int32_t position);

/* Returns true, with its last event, if the request is over. `full_device` is the scheduler's. */
bool infer_request_finish(infer_event *event, request *r, const compute_device *full_device);

#endif
