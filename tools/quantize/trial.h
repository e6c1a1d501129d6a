/* What a type would do to a matrix, found on a sample of its rows. The sample is multiplied by the real
 * kernels, so that what they lose of the activations counts too. */
#ifndef INFER_QUANTIZE_TRIAL_H
#define INFER_QUANTIZE_TRIAL_H

#include "quantize/moments.h"

typedef struct trial {
    const staged_model *model;
    size_t tensor;
    int64_t first_row, row_step;
    int32_t n_rows, n_cols, n_tokens;
    float *weights, *mapped; /* [n_rows][n_cols] */
    uint8_t *encoded;
    float *inputs;        /* [n_tokens][n_cols], or NULL if the rows are looked up */
    float *exact, *found; /* [n_tokens][n_rows], or else the rows */
    arena memory;
} trial;

/* Takes up to `max_rows` of one of the tensor's matrices. `inputs` is NULL for a lookup. Close the trial even
 * if this fails. */
infer_status infer_trial_open(trial *out, const staged_model *model, size_t tensor, int32_t matrix,
                              int32_t max_rows, const input_rows *inputs, infer_error *error);
void infer_trial_close(trial *t);

typedef struct trial_method {
    const type_info *type;
    const float *importance, *map; /* of the columns; each may be NULL */
    const input_moments *moments;  /* for GPTQ, or NULL */
    bool rounds_activations;
} trial_method;

/* The squared error of a token's outputs as a share of their variance, on average. */
infer_status infer_trial_error(double *out, trial *t, const trial_method *method, infer_error *error);

#endif
