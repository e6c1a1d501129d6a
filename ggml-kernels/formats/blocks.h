/* The byte layouts of the types that store each code. Fields are bytes, so a block may start at any address;
 * scales and offsets are little-endian F16. Diagrams show a byte's highest bit first, and qN is the code of
 * weight N. */
#ifndef INFER_FORMATS_BLOCKS_H
#define INFER_FORMATS_BLOCKS_H

#include <assert.h>

#include "formats/formats.h"

/* w = scale * (q - 8)
 *
 *     low[i]   | q(i+16) : 4 | q(i) : 4 |  */
typedef struct block_q4_0 {
    uint8_t scale[2];
    uint8_t low[16];
} block_q4_0;
static_assert(sizeof(block_q4_0) == 18, "32 weights at 4.5 bits");

/* w = scale * q + offset
 *
 *     low[i]   | q(i+16) : 4 | q(i) : 4 |  */
typedef struct block_q4_1 {
    uint8_t scale[2], offset[2];
    uint8_t low[16];
} block_q4_1;
static_assert(sizeof(block_q4_1) == 20, "32 weights at 5 bits");

/* w = scale * (q - 16)
 *
 *     high[i]  | q(8i+7) : 1 | ... | q(8i) : 1 |   bit 4
 *     low[i]   | q(i+16) : 4 |      q(i) : 4   |   bits 0-3 */
typedef struct block_q5_0 {
    uint8_t scale[2];
    uint8_t high[4];
    uint8_t low[16];
} block_q5_0;
static_assert(sizeof(block_q5_0) == 22, "32 weights at 5.5 bits");

/* w = scale * q + offset
 *
 *     high[i]  | q(8i+7) : 1 | ... | q(8i) : 1 |   bit 4
 *     low[i]   | q(i+16) : 4 |      q(i) : 4   |   bits 0-3 */
typedef struct block_q5_1 {
    uint8_t scale[2], offset[2];
    uint8_t high[4];
    uint8_t low[16];
} block_q5_1;
static_assert(sizeof(block_q5_1) == 24, "32 weights at 6 bits");

/* w = scale * (q - 128)
 *
 *     levels[i]  | q(i) - 128 : 8 |   two's complement */
typedef struct block_q8_0 {
    uint8_t scale[2];
    uint8_t levels[32];
} block_q8_0;
static_assert(sizeof(block_q8_0) == 34, "32 weights at 8.5 bits");

/* w = scale * s * q - depth * m, with a 4-bit s and m for each of 16 sub-blocks of 16. With n = 128j + i:
 *
 *     factors[j]  |           m(j) : 4        |        s(j) : 4        |
 *     low[j][i]   | q(n+96) : 2 | q(n+64) : 2 | q(n+32) : 2 | q(n) : 2 |  */
typedef struct block_q2_k {
    uint8_t factors[16];
    uint8_t low[2][32];
    uint8_t scale[2], depth[2];
} block_q2_k;
static_assert(sizeof(block_q2_k) == 84, "256 weights at 2.625 bits");

/* w = scale * (s - 32) * (q - 4), with a 6-bit s for each of 16 sub-blocks of 16, and `low` as in Q2_K
 *
 *     high[i]         | q(224+i) : 1 | ... | q(32+i) : 1 | q(i) : 1 |   bit 2
 *     scales_low[j]   |       s(j+8) : 4       |      s(j) : 4      |   bits 0-3
 *     scales_high[j]  | s(j+12) : 2 | s(j+8) : 2 | s(j+4) : 2 | s(j) : 2 |   bits 4-5 */
typedef struct block_q3_k {
    uint8_t high[32];
    uint8_t low[2][32];
    uint8_t scales_low[8], scales_high[4];
    uint8_t scale[2];
} block_q3_k;
static_assert(sizeof(block_q3_k) == 110, "256 weights at 3.4375 bits");

/* w = scale * s * q - depth * m, with a 6-bit s and m for each of 8 sub-blocks of 32
 *
 *     factors[j]      | s(j+4) bits 4-5 : 2 |      s(j) : 6            |   j < 4
 *     factors[4 + j]  | m(j+4) bits 4-5 : 2 |      m(j) : 6            |
 *     factors[8 + j]  | m(j+4) bits 0-3 : 4 |      s(j+4) bits 0-3 : 4 |
 *     low[j][i]       | q(64j+32+i) : 4     |      q(64j+i) : 4        |  */
typedef struct block_q4_k {
    uint8_t scale[2], depth[2];
    uint8_t factors[12];
    uint8_t low[4][32];
} block_q4_k;
static_assert(sizeof(block_q4_k) == 144, "256 weights at 4.5 bits");

/* w = scale * s * q - depth * m, with `factors` as in Q4_K
 *
 *     high[i]    | q(224+i) : 1 | ... | q(32+i) : 1 | q(i) : 1 |   bit 4
 *     low[j][i]  | q(64j+32+i) : 4    |      q(64j+i) : 4      |   bits 0-3 */
typedef struct block_q5_k {
    uint8_t scale[2], depth[2];
    uint8_t factors[12];
    uint8_t high[32];
    uint8_t low[4][32];
} block_q5_k;
static_assert(sizeof(block_q5_k) == 176, "256 weights at 5.5 bits");

/* w = scale * s * (q - 32), with a signed s for each of 16 sub-blocks of 16. With n = 128j + i:
 *
 *     low[j][i]   |        q(n+64) : 4        |        q(n) : 4        |   bits 0-3
 *     high[j][i]  | q(n+96) : 2 | q(n+64) : 2 | q(n+32) : 2 | q(n) : 2 |   bits 4-5 */
typedef struct block_q6_k {
    uint8_t low[2][64];
    uint8_t high[2][32];
    int8_t sub_scales[16];
    uint8_t scale[2];
} block_q6_k;
static_assert(sizeof(block_q6_k) == 210, "256 weights at 6.5625 bits");

/* IQ4_NL has the layout of Q4_0, and w = scale * levels[q]. IQ4_XS has the same levels:
 *
 * w = scale * (s - 32) * levels[q], with a 6-bit s for each of 8 sub-blocks of 32
 *
 *     scales_high[j]  | s(4j+3) : 2 | s(4j+2) : 2 | s(4j+1) : 2 | s(4j) : 2 |   bits 4-5
 *     scales_low[j]   |        s(2j+1) : 4        |        s(2j) : 4        |   bits 0-3
 *     low[j][i]       |      q(32j+16+i) : 4      |       q(32j+i) : 4      |  */
typedef struct block_iq4_xs {
    uint8_t scale[2];
    uint8_t scales_high[2], scales_low[4];
    uint8_t low[8][16];
} block_iq4_xs;
static_assert(sizeof(block_iq4_xs) == 136, "256 weights at 4.25 bits");

/* w = scale * (2q - 1)
 *
 *     bits[i]  | q(8i+7) : 1 | ... | q(8i) : 1 |  */
typedef struct block_q1_0 {
    uint8_t scale[2];
    uint8_t bits[16];
} block_q1_0;
static_assert(sizeof(block_q1_0) == 18, "128 weights at 1.125 bits");

/* w = scale * (q - 1)
 *
 *     low[i]  | q(4i+3) : 2 | ... | q(4i) : 2 |  */
typedef struct block_q2_0 {
    uint8_t scale[2];
    uint8_t low[16];
} block_q2_0;
static_assert(sizeof(block_q2_0) == 18, "64 weights at 2.25 bits");

/* w = scale * (q - 1), with `low` as in Q2_K */
typedef struct block_tq2_0 {
    uint8_t low[2][32];
    uint8_t scale[2];
} block_tq2_0;
static_assert(sizeof(block_tq2_0) == 66, "256 weights at 2.0625 bits");

/* w = q - 1, before the tensor's trailer. Two of BitNet's blocks count as one, which then has TQ2_0's
 * kernels.
 *
 *     low[j][i]  | q(128j+i) : 2 | q(128j+32+i) : 2 | q(128j+64+i) : 2 | q(128j+96+i) : 2 |  */
typedef struct block_i2_s {
    uint8_t low[2][32];
} block_i2_s;
static_assert(sizeof(block_i2_s) == 64, "256 weights at 2 bits");

/* w = 2^(exponent - 127) * q, with q an E2M1 float, and `low` as in Q4_0 */
typedef struct block_mxfp4 {
    uint8_t exponent;
    uint8_t low[16];
} block_mxfp4;
static_assert(sizeof(block_mxfp4) == 17, "32 weights at 4.25 bits");

/* w = s * q, with q an E2M1 float, and an E4M3 float s for each of 4 sub-blocks of 16. Encoders write neither
 * a sign nor a NaN in s. As in llama.cpp, a sign is ignored, 0x7F means 0, and 0xFF means 480.
 *
 *     low[j][i]  | q(16j+8+i) : 4 | q(16j+i) : 4 |  */
typedef struct block_nvfp4 {
    uint8_t sub_scales[4];
    uint8_t low[4][8];
} block_nvfp4;
static_assert(sizeof(block_nvfp4) == 36, "64 weights at 4.5 bits");

/* The `unpack` and `pack` entries of the type table. */
typedef void unpack_fn(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks);
unpack_fn infer_unpack_q4_0, infer_unpack_q4_1, infer_unpack_q5_0, infer_unpack_q5_1, infer_unpack_q8_0,
    infer_unpack_q2_k, infer_unpack_q3_k, infer_unpack_q4_k, infer_unpack_q5_k, infer_unpack_q6_k,
    infer_unpack_iq4_xs, infer_unpack_q1_0, infer_unpack_q2_0, infer_unpack_tq2_0, infer_unpack_i2_s,
    infer_unpack_mxfp4, infer_unpack_nvfp4;

typedef void pack_fn(uint8_t *restrict block, const block_codes *restrict fields);
pack_fn infer_pack_q4_0, infer_pack_q4_1, infer_pack_q5_0, infer_pack_q5_1, infer_pack_q8_0, infer_pack_q2_k,
    infer_pack_q3_k, infer_pack_q4_k, infer_pack_q5_k, infer_pack_q6_k, infer_pack_iq4_xs, infer_pack_q1_0,
    infer_pack_q2_0, infer_pack_tq2_0, infer_pack_i2_s, infer_pack_mxfp4, infer_pack_nvfp4;

static inline void unpack_nibbles(uint8_t *restrict codes, const uint8_t *restrict low, int n_bytes) {
    for (int i = 0; i < n_bytes; i++) {
        codes[i] = low[i] & 15;
        codes[n_bytes + i] = low[i] >> 4;
    }
}

/* Byte i of the field takes `n_bits` bits, from `first_bit` up, of each of the codes i, i + n_bytes and so on
 * in turn, from its own lowest bit up. */
static inline void pack_field(uint8_t *restrict field, const uint8_t *restrict codes, int n_bytes,
                              int first_bit, int n_bits) {
    memset(field, 0, (size_t)n_bytes);
    for (int bit = 0; bit < 8; bit += n_bits, codes += n_bytes)
        for (int i = 0; i < n_bytes; i++)
            field[i] |= (uint8_t)((codes[i] >> first_bit & ((1 << n_bits) - 1)) << bit);
}

static inline void pack_nibbles(uint8_t *restrict low, const uint8_t *restrict codes, int n_bytes) {
    pack_field(low, codes, n_bytes, 0, 4);
}

static inline uint16_t load_u16(const uint8_t *bytes) {
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static inline void store_u16(uint8_t *bytes, uint16_t value) {
    bytes[0] = (uint8_t)value;
    bytes[1] = (uint8_t)(value >> 8);
}

#endif
