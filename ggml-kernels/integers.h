/* Arithmetic on counts. */
#ifndef INFER_INTEGERS_H
#define INFER_INTEGERS_H

#include <stdint.h>

static inline int32_t min_i32(int32_t a, int32_t b) {
    return a < b ? a : b;
}

static inline int32_t max_i32(int32_t a, int32_t b) {
    return a > b ? a : b;
}

static inline int32_t divide_up(int32_t n, int32_t divisor) {
    return (n + divisor - 1) / divisor;
}

#endif
