/* The rotation of a rotated type's rows, and of the activations that meet them. It is orthonormal, so
 * rotating both leaves their product as it was.
 *
 * A row is cut into spans of 256 columns, and what remains into one of 128 and then one of 64. In a span of
 * n:
 *
 * 1. Column c of the row is multiplied by rotation_gain(n), negated if bit c % 256 of rotation_signs is set.
 * 2. For d = 1, 2, 4, ..., n / 2 in turn, every (a, b) at a distance of d within an aligned 2d becomes
 *    (a + b, a - b). That is Sylvester's Hadamard matrix.
 *
 * Code that keeps this order gives the same floats at any vector width. */
#ifndef INFER_FORMATS_ROTATION_H
#define INFER_FORMATS_ROTATION_H

#include <stddef.h>
#include <stdint.h>

enum {
    MAX_ROTATION_SPAN = 256,
    MIN_ROTATION_SPAN = 64
};

/* Without signs, a span's mean would gather in one column. They are the first bits of pi's fraction, and bit
 * c is bit c % 32 of word c / 32. */
#define ROTATION_SIGN_WORDS(word)                                                                            \
    word(0x243F6A88u), word(0x85A308D3u), word(0x13198A2Eu), word(0x03707344u), word(0xA4093822u),           \
        word(0x299F31D0u), word(0x082EFA98u), word(0xEC4E6C89u)

/* The same bits as 1 and -1. */
extern const float infer_rotation_signs[MAX_ROTATION_SPAN];

/* The span that starts where `n_left` columns of the row remain. */
static inline size_t rotation_span(size_t n_left) {
    return n_left >= 256 ? 256 : n_left >= 128 ? 128 : 64;
}

/* 1 / sqrt(span) */
static inline float rotation_gain(size_t span) {
    return span == 256 ? 0.0625f : span == 128 ? 0x1.6A09E6p-4f : 0.125f;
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

/* `n` columns from a multiple of 256 on: whole spans of 256, or all the rest of the row. `out` may be `in`.
 * Inline, so that each kernel layer compiles it for its own vectors. */
static inline void rotate_row(float *out, const float *in, size_t n) {
    for (size_t first = 0, span; first < n; first += span) {
        span = rotation_span(n - first);
        const float *signs = infer_rotation_signs + first % MAX_ROTATION_SPAN, gain = rotation_gain(span);
        for (size_t i = 0; i < span; i++)
            out[first + i] = in[first + i] * (signs[i] * gain);
        if (span == MAX_ROTATION_SPAN) /* lets the compiler see the usual length */
            hadamard_transform(out + first, MAX_ROTATION_SPAN);
        else
            hadamard_transform(out + first, span);
    }
}

/* The inverse, in place. */
void infer_rotation_undo(float *values, size_t n);

#endif
