/* The two measurements behind a choice of types. By HIGGS's linearity theorem (Malinovskii et al., 2024), the
 * model's KL divergence is about the sum, over its matrices, of each one's squared error times a sensitivity
 * that does not depend on the type. */
#ifndef INFER_QUANTIZE_SURVEY_H
#define INFER_QUANTIZE_SURVEY_H

#include "quantize/budget.h"
#include "quantize/stage.h"

/* For a matrix that the usual probe would leave as it is. Its levels are uneven, and none is 0. */
#define SECOND_PROBE TYPE_IQ4_NL

/* A place where the graph reads a matrix. An embedding that is also the output has two. */
typedef struct matrix_use {
    size_t tensor, op;
    int32_t product; /* an index into what infer_stage_products lists; 0 for a lookup */
    type_list candidates;
    const type_info *probe; /* the type with which the sensitivity is found, or NULL */

    double errors[MAX_OPTIONS], probe_error; /* as by infer_trial_error */
    double divergence;                       /* of the model, when only this use has the probe's type */
} matrix_use;

typedef struct survey {
    const conversion *conversion;
    const staged_model *model;
    matrix_use *uses; /* in the order of their ops */
    size_t n_uses;
    infer_progress_fn *progress; /* of each of the functions below */
    void *user;
} survey;

/* Sets the errors that the candidates would have in the written file, and that of the probe, which it may
 * replace. (survey.c) */
infer_status infer_survey_errors(const survey *s, token_set text, infer_error *error);

/* Sets the divergences. (sensitivity.c) */
infer_status infer_survey_divergences(const survey *s, token_set text, infer_error *error);

#endif
