/* How well a model predicts a text, and how far its predictions are from a base model's. */
#ifndef INFER_TOOLS_SCORES_H
#define INFER_TOOLS_SCORES_H

#include <stdbool.h>

#include "common/series.h"
#include "infer.h"

enum {
    DEFAULT_CHUNK_TOKENS = 512,
    MIN_CHUNK_TOKENS = 4
};

/* As in llama-perplexity, the predictions that count are made from here to a chunk's last token but one. */
static inline int32_t first_scored_position(int32_t chunk_tokens) {
    return chunk_tokens / 2;
}

typedef struct token_score {
    bool is_finite;
    bool agrees;       /* on the most likely token */
    double loss;       /* -log p(the next token) */
    double divergence; /* KL(base || model), in nats */
} token_score;

/* Scores one row of logits. Without `base_logits`, only the loss has a meaning. */
token_score infer_score_token(const float *logits, const float *base_logits, int32_t n_vocab,
                              infer_token next_token);

/* A value for each scored token. Start from zero. */
typedef struct scores {
    series loss, divergence, agreement;
} scores;

/* Fails if the logits were not finite. */
infer_status infer_scores_add(scores *totals, token_score score, infer_error *error);

#endif
