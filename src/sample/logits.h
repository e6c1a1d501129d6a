/* Passes over a whole row of logits. Each reads the row once, in an order that does not depend on the CPU. */
#ifndef INFER_SAMPLE_LOGITS_H
#define INFER_SAMPLE_LOGITS_H

#include "infer.h"

/* Higher first, and the lower token on ties. */
static inline int ranks_before(infer_logprob a, infer_logprob b) {
    return a.logprob > b.logprob || (a.logprob == b.logprob && a.token < b.token);
}

/* The first of the highest logits; -1 if there is a NaN or +infinity, or nothing finite. */
infer_token infer_logits_argmax(const float *logits, int32_t n_vocab);

/* sum(exp(logits - highest)), with a relative error below 1e-6. `highest` is finite, and no logit exceeds it.
 */
double infer_logits_sum_exp(const float *logits, int32_t n_vocab, float highest);

/* Writes the `n_top` <= n_vocab highest logits and their tokens, best first. */
void infer_logits_top(infer_logprob *top, int32_t n_top, const float *logits, int32_t n_vocab);

#endif
