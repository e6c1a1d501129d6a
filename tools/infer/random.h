/* Random numbers, none of them for secrets. */
#ifndef INFER_TOOL_RANDOM_H
#define INFER_TOOL_RANDOM_H

#include <stdint.h>
#include <unistd.h>

#include "common/clock.h"

/* Different in every run. */
static inline uint64_t random_bits(void) {
    uint64_t bits;
    return getentropy(&bits, sizeof bits) == 0 ? bits : (uint64_t)(1e9 * seconds_now());
}

/* The same from the same state, on any machine: Knuth's MMIX generator. */
static inline uint32_t random_below(uint64_t *state, uint32_t limit) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32) % limit;
}

#endif
