/* Chooses tokens from logits. Ties go to the lower token, and the random number of a draw depends only on the
 * seed and the length of the history, so a request that is recomputed draws the same tokens. */
#ifndef INFER_SAMPLE_SAMPLER_H
#define INFER_SAMPLE_SAMPLER_H

#include "backend.h"
#include "sample/grammar/matcher.h"

/* Scratch space for one vocabulary size. It keeps nothing between calls, so all requests share one. */
typedef struct sampler sampler;

infer_status infer_sampler_create(sampler **out, int32_t n_vocab, const infer_allocator *allocator,
                                  infer_error *error);
void infer_sampler_free(sampler *sampler);

/* INFER_ERROR_ARGUMENT, naming the field, for a value out of range. */
infer_status infer_sampling_check(const infer_sampling *sampling, infer_error *error);
infer_status infer_sampling_check_biases(const infer_sampling *sampling, int32_t n_vocab, infer_error *error);

/* What a choice gives in place of a token. */
enum {
    NO_FINITE_LOGITS = -1, /* they hold a NaN or +infinity, or nothing finite */
    NO_TOKEN_ALLOWED = -2
};

/* `logits` is [n_vocab], and `history` is the prompt and the reply so far. Allocates nothing. */
infer_token infer_sampler_choose(sampler *sampler, const infer_sampling *sampling, const float *logits,
                                 const infer_token *history, size_t n_history);

/* The token that it would choose if the logits of all that the matcher forbids were -infinity. `matcher` may
 * be NULL, and is not moved. */
infer_token infer_sampler_choose_matching(sampler *sampler, const infer_sampling *sampling, matcher *matcher,
                                          const float *raw, const infer_token *history, size_t n_history);

/* How many of the highest logits settle that choice; INT32_MAX if it takes the whole row. */
int32_t infer_sampler_top_needed(const sampler *sampler, const infer_sampling *sampling, size_t n_history);

/* The same token, from a list at least that long, as step_batch.top ranks it. */
infer_token infer_sampler_choose_from_top(sampler *sampler, const infer_sampling *sampling,
                                          const top_logit *top, int32_t n_top, const infer_token *history,
                                          size_t n_history);

/* log(sum(exp(logits))): a logit minus this is its log-probability. NaN where no token could be chosen. */
double infer_log_sum_exp(const float *logits, int32_t n_vocab);

/* Writes the `n_top` <= n_vocab likeliest tokens, best first. */
void infer_top_logprobs(infer_logprob *top, int32_t n_top, const float *logits, int32_t n_vocab,
                        double log_sum_exp);

#endif
