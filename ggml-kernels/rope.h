/* RoPE on the host: for the CPU's ops, and for keys that are moved in the cache of any device. */
#ifndef INFER_ROPE_H
#define INFER_ROPE_H

#include "ops.h"

/* Turns one head in place. `angles` is a row of OP_ROPE_ANGLES. */
static inline void rope_turn_head(float *head, const rope_step *rope, const float *angles) {
    const int32_t n_pairs = rope->n_pairs;
    const float *cosines = angles, *sines = angles + n_pairs;
    const int32_t stride = rope->pairing == ROPE_ADJACENT ? 2 : 1;
    float *partners = head + (rope->pairing == ROPE_ADJACENT ? 1 : n_pairs);
    for (int32_t i = 0; i < n_pairs; i++) {
        float x = head[i * stride], y = partners[i * stride];
        head[i * stride] = x * cosines[i] - y * sines[i];
        partners[i * stride] = x * sines[i] + y * cosines[i];
    }
}

#endif
