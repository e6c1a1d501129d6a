#include "formats/rotation.h"

#define SIGN(bits)     (1 - 2 * (float)((bits)&1))
#define SIGNS_4(bits)  SIGN(bits), SIGN((bits) >> 1), SIGN((bits) >> 2), SIGN((bits) >> 3)
#define SIGNS_16(bits) SIGNS_4(bits), SIGNS_4((bits) >> 4), SIGNS_4((bits) >> 8), SIGNS_4((bits) >> 12)
#define SIGNS_32(bits) SIGNS_16(bits), SIGNS_16((bits) >> 16)

const float infer_rotation_signs[MAX_ROTATION_SPAN] = {ROTATION_SIGN_WORDS(SIGNS_32)};

void infer_rotation_undo(float *values, size_t n) {
    for (size_t first = 0, span; first < n; first += span) {
        span = rotation_span(n - first);
        hadamard_transform(values + first, span);
        const float gain = rotation_gain(span);
        for (size_t i = 0; i < span; i++)
            values[first + i] *= infer_rotation_signs[i] * gain;
    }
}
