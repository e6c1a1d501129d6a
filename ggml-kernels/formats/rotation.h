/* The rotation of a rotated type's rows, and of the activations that meet them. It is orthonormal, so
 * rotating both leaves their product as it was.
 *
 * A row is cut into spans of 128 columns, of which the last may have only 64. In a span of n:
 *
 * 1. Column c is multiplied by infer_rotation_signs[c] * rotation_gain(n).
 * 2. For d = 1, 2, 4, ..., n / 2 in turn, every (a, b) at a distance of d within an aligned 2d becomes
 *    (a + b, a - b). That is Sylvester's Hadamard matrix.
 *
 * Code that keeps this order gives the same floats at any vector width. */
#ifndef INFER_FORMATS_ROTATION_H
#define INFER_FORMATS_ROTATION_H

#include <stddef.h>
#include <stdint.h>

enum {
    MAX_ROTATION_SPAN = 128,
    MIN_ROTATION_SPAN = 64
};

/* Without signs, a span's mean would gather in one column. They are the first bits of pi's fraction, and bit
 * c is bit c % 32 of word c / 32. */
#define ROTATION_SIGN_WORDS(word) word(0x243F6A88u), word(0x85A308D3u), word(0x13198A2Eu), word(0x03707344u)

/* The same bits as 1 and -1. */
extern const float infer_rotation_signs[MAX_ROTATION_SPAN];

/* The span that starts where `n_left` columns of the row remain. */
static inline size_t rotation_span(size_t n_left) {
    return n_left >= MAX_ROTATION_SPAN ? MAX_ROTATION_SPAN : MIN_ROTATION_SPAN;
}

/* 1 / sqrt(span) */
static inline float rotation_gain(size_t span) {
    return span == MAX_ROTATION_SPAN ? 0x1.6A09E6p-4f : 0.125f;
}

/* Putting sums in the first half and differences in the second brings the next distance's pairs side by side,
 * and after the last all are back in order. So every pass is this one loop, which vectorizes. */
static inline void hadamard_pass(float *restrict out, const float *restrict in, size_t span) {
    for (size_t i = 0; i < span / 2; i++) {
        out[i] = in[2 * i] + in[2 * i + 1];
        out[span / 2 + i] = in[2 * i] - in[2 * i + 1];
    }
}

static inline __attribute__((always_inline)) void hadamard_transform(float *values, size_t span) {
    float other[MAX_ROTATION_SPAN];
    size_t distance = 1;
    for (; 4 * distance <= span; distance *= 4) {
        hadamard_pass(other, values, span);
        hadamard_pass(values, other, span);
    }
    if (distance < span) {
        hadamard_pass(other, values, span);
        for (size_t i = 0; i < span; i++)
            values[i] = other[i];
    }
}

/* `n` columns from the start of a span on: whole spans of 128, or all the rest of the row. `out` may be `in`.
 * Inline, so that each kernel layer compiles it for its own vectors. */
static inline void rotate_row(float *out, const float *in, size_t n) {
    for (size_t first = 0, span; first < n; first += span) {
        span = rotation_span(n - first);
        const float gain = rotation_gain(span);
        for (size_t i = 0; i < span; i++)
            out[first + i] = in[first + i] * (infer_rotation_signs[i] * gain);
        if (span == MAX_ROTATION_SPAN) /* lets the compiler see the usual length */
            hadamard_transform(out + first, MAX_ROTATION_SPAN);
        else
            hadamard_transform(out + first, span);
    }
}

/* The inverse, in place. */
void infer_rotation_undo(float *values, size_t n);

#endif
