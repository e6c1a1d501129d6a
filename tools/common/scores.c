#include "common/scores.h"

#include "base/error.h"

/* A row of logits as a distribution: log p(i) = logits[i] - log_sum. */
typedef struct prediction {
    const float *logits;
    double log_sum;
    int32_t best;
} prediction;

static prediction predict(const float *logits, int32_t n_vocab) {
    int32_t best = 0;
    for (int32_t i = 1; i < n_vocab; i++)
        if (logits[i] > logits[best])
            best = i;
    double sum = 0;
    for (int32_t i = 0; i < n_vocab; i++)
        sum += expf(logits[i] - logits[best]);
    return (prediction){logits, logits[best] + log(sum), best};
}

/* KL(p || q), in nats. */
static double kl_divergence(const prediction *p, const prediction *q, int32_t n_vocab) {
    double sum = 0;
    for (int32_t i = 0; i < n_vocab; i++) {
        double log_p = p->logits[i] - p->log_sum, log_q = q->logits[i] - q->log_sum;
        double probability = expf((float)log_p);
        if (probability > 0)
            sum += probability * (log_p - log_q);
    }
    return fmax(sum, 0); /* rounding can leave it a hair below */
}

token_score infer_score_token(const float *logits, const float *base_logits, int32_t n_vocab,
                              infer_token next_token) {
    const prediction subject = predict(logits, n_vocab);
    token_score score = {isfinite(subject.log_sum), .loss = subject.log_sum - logits[next_token]};
    if (base_logits) {
        const prediction base = predict(base_logits, n_vocab);
        score.is_finite = score.is_finite && isfinite(base.log_sum);
        score.agrees = base.best == subject.best;
        score.divergence = kl_divergence(&base, &subject, n_vocab);
    }
    return score;
}

infer_status infer_scores_add(scores *totals, token_score score, infer_error *error) {
    if (!score.is_finite)
        return FAIL(error, INFER_ERROR_FORMAT, "the logits are not finite: a model's weights may be damaged");
    series_add(&totals->loss, score.loss);
    series_add(&totals->divergence, score.divergence);
    series_add(&totals->agreement, score.agrees);
    return INFER_OK;
}
