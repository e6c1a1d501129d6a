/* The sums over a text that GPTQ needs of one matrix's inputs. */
#ifndef INFER_QUANTIZE_MOMENTS_H
#define INFER_QUANTIZE_MOMENTS_H

#include "quantize/inputs.h"

/* What the exact model had where the quantized one has the inputs x. */
typedef enum moment_goal {
    GOAL_NONE,   /* left unknown: the weights themselves are kept to */
    GOAL_INPUTS, /* its own inputs, whose product with the weights is wanted */
    GOAL_OUTPUTS /* the product that would bring the residual stream back to its own */
} moment_goal;

typedef struct input_moments {
    int32_t n_cols, goal_cols;
    int64_t n_tokens;
    moment_goal goal;
    float *squares;   /* [n_cols][n_cols]: the lower triangle of xᵀx */
    float *with_goal; /* [n_cols][goal_cols]: xᵀ goal */
} input_moments;

/* The query is that of the quantized stream. For GOAL_OUTPUTS, the op adds one plain product to a residual,
 * and the exact stream has its output already. Release the moments even after a failure. */
infer_status infer_moments_gather(input_moments *out, moment_goal goal, const input_query *query,
                                  const stream *quantized, const stream *exact, infer_error *error);
void infer_moments_release(input_moments *moments);

#endif
