/* A token's choice of experts, for all that makes it on the host. */
#ifndef INFER_ROUTING_H
#define INFER_ROUTING_H

#include "ops.h"

typedef struct expert_choice {
    int32_t expert;
    float share;
} expert_choice;

/* Fills chosen[step->n_used], best first. `bias` holds step->bias as floats, or is NULL. If a logit is not
 * finite, the experts are still distinct, and their shares are NaN. */
void infer_route_token(expert_choice *chosen, const routing_step *step, const float *bias,
                       const float *logits, int32_t n_experts);

#endif
