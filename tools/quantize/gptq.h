/* Encodes a matrix so that its outputs, not its weights, lose least: GPTQ (Frantar et al., 2022), onto the
 * blocks of any type.
 *
 * The matrix will meet inputs that earlier matrices have already spoilt. So its rows are first moved to the
 * least squares answer from those inputs to the exact model's outputs, and only then rounded.
 *
 * A sparse type makes it SparseGPT (Frantar and Alistarh, 2023): a pruned weight is rounded to zero. */
#ifndef INFER_QUANTIZE_GPTQ_H
#define INFER_QUANTIZE_GPTQ_H

#include "quantize/moments.h"

/* Some rows of a tensor, such as one expert's. */
typedef struct gptq_job {
    const model_source *source;
    size_t tensor;
    int64_t first_row, n_rows;
    int64_t row_step; /* 1, or more for a sample; GOAL_OUTPUTS needs all of a matrix */
    const type_info *type;
    const float *map; /* a column map, or NULL */
    pruning pruning;  /* for a sparse type, whose rows are whole tiles */
    const input_moments *inputs;
    int32_t n_threads;
    infer_status (*on_progress)(void *user, int64_t n_weights, infer_error *error); /* or NULL */
    void *user;
} gptq_job;

/* `out` receives the job's rows. The weights and the moments are finite. */
infer_status infer_gptq_encode(uint8_t *out, const gptq_job *job, infer_error *error);

#endif
