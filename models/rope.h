/* Rotary position embedding: from a layer's hyperparameters to the angle of each pair. */
#ifndef INFER_MODELS_ROPE_H
#define INFER_MODELS_ROPE_H

#include "models/tensors.h"

#define TWO_PI              6.283185307179586
#define YARN_LOG_MULTIPLIER 0.1 /* its magnitude is 1 + this * that logarithm */

/* Radians per position, before any scaling. */
double infer_models_rope_frequency(const rope_hparams *rope, int32_t pair);

/* With YaRN, the logarithm of its factor; else 0. */
double infer_models_yarn_log(const rope_hparams *rope);

/* What sine and cosine are multiplied by: the layer's own magnitude, times YaRN's. */
double infer_models_rope_magnitude(const rope_hparams *rope);

/* Fills in all but the pairing. `model` may hold a divisor for each pair; which of longrope's two tensors
 * applies depends on the context limit in force. */
infer_status infer_models_rope(rope_spec *out, const hparams *hp, const tensor_set *model,
                               int32_t context_length, arena *memory, infer_error *error);

#endif
