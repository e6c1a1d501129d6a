/* Portable conversions of the short float types. Narrowing rounds to nearest even, as the hardware does.
 * They are written without tables or calls so that loops over them vectorize. */
#ifndef INFER_FORMATS_HALF_H
#define INFER_FORMATS_HALF_H

#include <stdint.h>
#include <string.h>

#define F16_MAX 65504.0f

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The value of the largest magnitude, or the negative one of two. A NaN wins. */
static inline float extreme_value(const float *x, int32_t n) {
    uint32_t largest = 0; /* with the sign as its lowest bit */
    for (int32_t i = 0; i < n; i++) {
        const uint32_t bits = float_to_bits(x[i]), key = bits << 1 | bits >> 31;
        largest = key > largest ? key : largest;
    }
    return float_from_bits(largest >> 1 | largest << 31);
}

static inline float f16_to_float(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFu;
    uint32_t is_subnormal = -(uint32_t)(magnitude < 0x0400), is_special = -(uint32_t)(magnitude >= 0x7C00);
    uint32_t rebiased = ((magnitude << 13) + ((127u - 15u) << 23)) | (is_special & 0x7F800000u);
    uint32_t subnormal = float_to_bits((float)(int32_t)magnitude * 0x1p-24f);
    return float_from_bits((half & 0x8000u) << 16 | (subnormal & is_subnormal) | (rebiased & ~is_subnormal));
}

static inline uint16_t f16_from_float(float value) {
    uint32_t bits = float_to_bits(value), magnitude = bits & 0x7FFFFFFFu;
    uint32_t is_subnormal = -(uint32_t)(magnitude < 0x38800000u);
    uint32_t is_special = -(uint32_t)(magnitude >= 0x47800000u); /* 65536 or more, or NaN */
    uint32_t normal = (magnitude - ((127u - 15u) << 23) + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
    /* Next to 0.5, one float step is one step of a subnormal F16. */
    uint32_t subnormal = float_to_bits(float_from_bits(magnitude) + 0.5f) - float_to_bits(0.5f);
    uint32_t special = 0x7C00 | (uint32_t)(magnitude > 0x7F800000u) << 9;
    uint32_t half =
        (subnormal & is_subnormal) | (special & is_special) | (normal & ~(is_subnormal | is_special));
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

static inline float bf16_to_float(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_from_float(float value) {
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7FFFFFFFu) > 0x7F800000u)
        return (uint16_t)(bits >> 16 | 0x40); /* rounding must not turn a NaN into an infinity */
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* The low 7 bits as an E4M3 float, of which the highest is 480 and no NaN. They are those of an F16 that is
 * 2^8 times smaller, even if it is subnormal. */
static inline float e4m3_magnitude(uint8_t byte) {
    return f16_to_float((uint16_t)((byte & 0x7F) << 7)) * 0x1p8f;
}

static inline float e4m3_to_float(uint8_t byte) {
    uint32_t is_nan = -(uint32_t)((byte & 0x7F) == 0x7F);
    return float_from_bits((byte & 0x80u) << 24 | float_to_bits(e4m3_magnitude(byte)) |
                           (is_nan & 0x7FC00000u));
}

#endif
