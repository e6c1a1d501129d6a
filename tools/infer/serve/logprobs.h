/* Log-probabilities in OpenAI's two formats. Each add returns how many bytes it wrote. */
#ifndef INFER_SERVE_LOGPROBS_H
#define INFER_SERVE_LOGPROBS_H

#include "writer.h"

/* A chat's are one array, of an object for each token. */
size_t logprobs_add_entry(writer *entries, const infer_model *model, const infer_event *event);

/* A completion's are four arrays. Start from zero. */
typedef struct logprob_columns {
    writer tokens, logprobs, tops, offsets;
} logprob_columns;

/* `event` is NULL for a prompt's first token, which nothing predicts. `offset` is in characters. */
size_t logprobs_add_row(logprob_columns *columns, const infer_model *model, infer_token token,
                        const infer_event *event, size_t offset);

/* Writes them as an object, and forgets them. */
void logprobs_put_columns(writer *w, const char *key, logprob_columns *columns);
void logprobs_release(logprob_columns *columns);

#endif
