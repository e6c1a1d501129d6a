/* Rotary position embedding: from a layer's hyperparameters to the angle of each pair. */
#ifndef INFER_MODELS_ROPE_H
#define INFER_MODELS_ROPE_H

#include "models/tensors.h"

#define TWO_PI 6.283185307179586

/* Radians per position, before any scaling. */
double infer_models_rope_frequency(const rope_hparams *rope, int32_t pair);

/* What YaRN multiplies sine and cosine by. */
double infer_models_yarn_magnitude(double factor);

/* Fills in all but the pairing. `model` may hold a divisor for each pair; which of longrope's two tensors
 * applies depends on the context limit in force. */
infer_status infer_models_rope(rope_spec *out, const hparams *hp, const tensor_set *model,
                               int32_t context_length, arena *memory, infer_error *error);

#endif
