/* A text on which to measure sensitivities when the user gives none. */
#ifndef INFER_QUANTIZE_SAMPLE_TEXT_H
#define INFER_QUANTIZE_SAMPLE_TEXT_H

#include "quantize/stage.h"

/* Release the tokens with infer_release. */
infer_status infer_sample_text(token_set *out, const staged_model *model, infer_error *error);

#endif
