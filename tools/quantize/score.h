/* The end of a staged run: logits, and what they say of one model against another. */
#ifndef INFER_QUANTIZE_SCORE_H
#define INFER_QUANTIZE_SCORE_H

#include "common/scores.h"
#include "quantize/stage.h"

enum {
    HEAD_ROWS = 64
};

/* The ops from infer_stage_output_op on, bound. */
typedef struct output_head output_head;

/* The arguments are as for infer_stage_bind. */
infer_status infer_head_bind(output_head **out, const staged_model *model, const encoded_tensor *stand_ins,
                             bool rounds_activations, infer_error *error);
void infer_head_unbind(output_head *head); /* accepts NULL */

/* The logits of at most HEAD_ROWS rows of a stream that has passed all earlier ops. They last until the next
 * call. */
const float *infer_head_logits(output_head *head, const stream *s, int64_t first_row, int32_t n_rows);

/* Adds the scores of the positions that `infer perplexity` scores. The two streams are of one text, and the
 * heads may be the same. `progress` may be NULL. */
infer_status infer_score_streams(scores *totals, output_head *head, const stream *s, output_head *base_head,
                                 const stream *base, infer_progress_fn *progress, void *user,
                                 infer_error *error);

/* What `infer perplexity --base` finds for these two models. `progress` may be NULL. */
infer_status infer_score_models(scores *out, const staged_model *model, const staged_model *base,
                                token_set text, infer_progress_fn *progress, void *user, infer_error *error);

#endif
