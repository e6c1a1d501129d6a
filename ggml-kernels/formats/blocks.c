/* Moves bits between the layouts of blocks.h and block_codes, without loss. Unpacking runs on every weight
 * at load, so its loops have fixed lengths and one shift for all lanes, which any vector unit can do. */
#include "formats/blocks.h"

#include <string.h>

#define F16_SIGN 0x8000u
#define F16_ONE  0x3C00u

/* ---- Fields that several types share ---- */

#define LANES UINT64_C(0x0101010101010101)

/* Treats a word as eight lanes of a byte: lane i picks bit i, and a carry moves it to the top of the lane. */
static inline uint64_t spread_bits(uint8_t bits) {
    return ((bits * LANES & 0x8040201008040201u) + 0x7F * LANES) >> 7 & LANES;
}

static inline void unpack_5_bits(uint8_t *restrict codes, const uint8_t *low, const uint8_t *high) {
    for (int i = 0; i < 4; i++) {
        uint64_t word;
        memcpy(&word, low + i % 2 * 8, sizeof word);
        word = (word >> (i / 2 * 4) & 15 * LANES) | spread_bits(high[i]) << 4;
        memcpy(codes + 8 * i, &word, sizeof word);
    }
}

static void pack_5_bits(uint8_t *low, uint8_t *high, const uint8_t *codes) {
    pack_nibbles(low, codes, 16);
    memset(high, 0, 4);
    for (int i = 0; i < 32; i++)
        high[i / 8] |= (uint8_t)(codes[i] >> 4 << i % 8);
}

static inline void unpack_factors(block_codes *restrict out, const uint8_t *restrict factors) {
    uint32_t in[3];
    memcpy(in, factors, sizeof in);
    uint32_t s[2] = {in[0] & 0x3F3F3F3F, (in[2] & 0x0F0F0F0F) | (in[0] >> 2 & 0x30303030)};
    uint32_t m[2] = {in[1] & 0x3F3F3F3F, (in[2] >> 4 & 0x0F0F0F0F) | (in[1] >> 2 & 0x30303030)};
    memcpy(out->sub_scales, s, sizeof s);
    memcpy(out->sub_offsets, m, sizeof m);
}

static void pack_factors(uint8_t *factors, const block_codes *fields) {
    const int8_t *s = fields->sub_scales, *m = fields->sub_offsets;
    for (int j = 0; j < 4; j++) {
        factors[j] = (uint8_t)(s[j] | s[j + 4] >> 4 << 6);
        factors[4 + j] = (uint8_t)(m[j] | m[j + 4] >> 4 << 6);
        factors[8 + j] = (uint8_t)((s[j + 4] & 15) | m[j + 4] << 4);
    }
}

/* ---- Blocks of 32 ---- */

void infer_unpack_q4_0(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q4_0 *in = (const block_q4_0 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_nibbles(out[b].codes, in[b].low, 16);
    }
}

void infer_pack_q4_0(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q4_0 *out = (block_q4_0 *)block;
    store_u16(out->scale, fields->scale);
    pack_nibbles(out->low, fields->codes, 16);
}

void infer_unpack_q4_1(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q4_1 *in = (const block_q4_1 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        out[b].offset = load_u16(in[b].offset);
        unpack_nibbles(out[b].codes, in[b].low, 16);
    }
}

void infer_pack_q4_1(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q4_1 *out = (block_q4_1 *)block;
    store_u16(out->scale, fields->scale);
    store_u16(out->offset, fields->offset);
    pack_nibbles(out->low, fields->codes, 16);
}

void infer_unpack_q5_0(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q5_0 *in = (const block_q5_0 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_5_bits(out[b].codes, in[b].low, in[b].high);
    }
}

void infer_pack_q5_0(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q5_0 *out = (block_q5_0 *)block;
    store_u16(out->scale, fields->scale);
    pack_5_bits(out->low, out->high, fields->codes);
}

void infer_unpack_q5_1(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q5_1 *in = (const block_q5_1 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        out[b].offset = load_u16(in[b].offset);
        unpack_5_bits(out[b].codes, in[b].low, in[b].high);
    }
}

void infer_pack_q5_1(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q5_1 *out = (block_q5_1 *)block;
    store_u16(out->scale, fields->scale);
    store_u16(out->offset, fields->offset);
    pack_5_bits(out->low, out->high, fields->codes);
}

void infer_unpack_q8_0(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q8_0 *in = (const block_q8_0 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        for (int i = 0; i < 32; i++)
            out[b].codes[i] = in[b].levels[i] ^ 128;
    }
}

void infer_pack_q8_0(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q8_0 *out = (block_q8_0 *)block;
    store_u16(out->scale, fields->scale);
    for (int i = 0; i < 32; i++)
        out->levels[i] = fields->codes[i] ^ 128;
}

void infer_unpack_mxfp4(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_mxfp4 *in = (const block_mxfp4 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = in[b].exponent;
        unpack_nibbles(out[b].codes, in[b].low, 16);
    }
}

void infer_pack_mxfp4(uint8_t *restrict block, const block_codes *restrict fields) {
    block_mxfp4 *out = (block_mxfp4 *)block;
    out->exponent = (uint8_t)fields->scale;
    pack_nibbles(out->low, fields->codes, 16);
}

/* ---- Blocks of 64 and 128 ---- */

void infer_unpack_nvfp4(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_nvfp4 *in = (const block_nvfp4 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        for (int j = 0; j < 4; j++) {
            out[b].sub_scales[j] = (int8_t)(in[b].sub_scales[j] == 0x7F ? 0 : in[b].sub_scales[j] & 0x7F);
            unpack_nibbles(out[b].codes + 16 * j, in[b].low[j], 8);
        }
    }
}

void infer_pack_nvfp4(uint8_t *restrict block, const block_codes *restrict fields) {
    block_nvfp4 *out = (block_nvfp4 *)block;
    for (int j = 0; j < 4; j++) {
        out->sub_scales[j] = fields->sub_scales[j] == 0x7F ? 0xFF : (uint8_t)fields->sub_scales[j];
        pack_nibbles(out->low[j], fields->codes + 16 * j, 8);
    }
}

void infer_unpack_q2_0(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q2_0 *in = (const block_q2_0 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        for (int i = 0; i < 16; i++)
            for (int k = 0; k < 4; k++)
                out[b].codes[4 * i + k] = in[b].low[i] >> 2 * k & 3;
    }
}

void infer_pack_q2_0(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q2_0 *out = memset(block, 0, sizeof *out);
    store_u16(out->scale, fields->scale);
    for (int i = 0; i < 64; i++)
        out->low[i / 4] |= (uint8_t)(fields->codes[i] << i % 4 * 2);
}

void infer_unpack_q1_0(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q1_0 *in = (const block_q1_0 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        for (int i = 0; i < 16; i++)
            memcpy(out[b].codes + 8 * i, &(uint64_t){spread_bits(in[b].bits[i])}, 8);
    }
}

void infer_pack_q1_0(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q1_0 *out = memset(block, 0, sizeof *out);
    store_u16(out->scale, fields->scale);
    for (int i = 0; i < 128; i++)
        out->bits[i / 8] |= (uint8_t)(fields->codes[i] << i % 8);
}

/* ---- Blocks of 256 ---- */

static inline void unpack_2_bits(uint8_t *restrict codes, const uint8_t low[restrict 2][32]) {
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++)
            codes[32 * run + i] = low[run / 4][i] >> run % 4 * 2 & 3;
}

static void pack_2_bits(uint8_t low[2][32], const uint8_t *codes) {
    for (int j = 0; j < 2; j++)
        pack_field(low[j], codes + 128 * j, 32, 0, 2);
}

void infer_unpack_tq2_0(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_tq2_0 *in = (const block_tq2_0 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_2_bits(out[b].codes, in[b].low);
    }
}

void infer_pack_tq2_0(uint8_t *restrict block, const block_codes *restrict fields) {
    block_tq2_0 *out = (block_tq2_0 *)block;
    store_u16(out->scale, fields->scale);
    pack_2_bits(out->low, fields->codes);
}

void infer_unpack_i2_s(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_i2_s *in = (const block_i2_s *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = F16_ONE;
        for (int run = 0; run < 8; run++)
            for (int i = 0; i < 32; i++)
                out[b].codes[32 * run + i] = in[b].low[run / 4][i] >> (6 - run % 4 * 2) & 3;
    }
}

void infer_pack_i2_s(uint8_t *restrict block, const block_codes *restrict fields) {
    block_i2_s *out = memset(block, 0, sizeof *out);
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++)
            out->low[run / 4][i] |= (uint8_t)((fields->codes[32 * run + i] & 3) << (6 - run % 4 * 2));
}

void infer_unpack_q2_k(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q2_k *in = (const block_q2_k *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        out[b].offset = load_u16(in[b].depth) ^ F16_SIGN;
        for (int j = 0; j < 16; j++) {
            out[b].sub_scales[j] = (int8_t)(in[b].factors[j] & 15);
            out[b].sub_offsets[j] = (int8_t)(in[b].factors[j] >> 4);
        }
        unpack_2_bits(out[b].codes, in[b].low);
    }
}

void infer_pack_q2_k(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q2_k *out = (block_q2_k *)block;
    store_u16(out->scale, fields->scale);
    store_u16(out->depth, fields->offset ^ F16_SIGN);
    for (int j = 0; j < 16; j++)
        out->factors[j] = (uint8_t)(fields->sub_scales[j] | fields->sub_offsets[j] << 4);
    pack_2_bits(out->low, fields->codes);
}

/* A sub-scale of 6 bits, counted from 32, whose two parts start at the lowest bit of these. */
static inline int8_t join_sub_scale(int low, int high) {
    return (int8_t)(((low & 15) | (high & 3) << 4) - 32);
}

void infer_unpack_q3_k(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q3_k *in = (const block_q3_k *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        for (int j = 0; j < 16; j++)
            out[b].sub_scales[j] =
                join_sub_scale(in[b].scales_low[j % 8] >> j / 8 * 4, in[b].scales_high[j % 4] >> j / 4 * 2);
        unpack_2_bits(out[b].codes, in[b].low);
        for (int run = 0; run < 8; run++)
            for (int i = 0; i < 32; i++)
                out[b].codes[32 * run + i] |= in[b].high[i] & (uint8_t)(1 << run) ? 4 : 0;
    }
}

void infer_pack_q3_k(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q3_k *out = memset(block, 0, sizeof *out);
    store_u16(out->scale, fields->scale);
    for (int j = 0; j < 16; j++) {
        int stored = fields->sub_scales[j] + 32;
        out->scales_low[j % 8] |= (uint8_t)((stored & 15) << j / 8 * 4);
        out->scales_high[j % 4] |= (uint8_t)(stored >> 4 << j / 4 * 2);
    }
    pack_2_bits(out->low, fields->codes);
    pack_field(out->high, fields->codes, 32, 2, 1);
}

void infer_unpack_q4_k(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q4_k *in = (const block_q4_k *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        out[b].offset = load_u16(in[b].depth) ^ F16_SIGN;
        unpack_factors(&out[b], in[b].factors);
        for (int j = 0; j < 4; j++)
            unpack_nibbles(out[b].codes + 64 * j, in[b].low[j], 32);
    }
}

void infer_pack_q4_k(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q4_k *out = (block_q4_k *)block;
    store_u16(out->scale, fields->scale);
    store_u16(out->depth, fields->offset ^ F16_SIGN);
    pack_factors(out->factors, fields);
    for (int j = 0; j < 4; j++)
        pack_nibbles(out->low[j], fields->codes + 64 * j, 32);
}

void infer_unpack_q5_k(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q5_k *in = (const block_q5_k *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        out[b].offset = load_u16(in[b].depth) ^ F16_SIGN;
        unpack_factors(&out[b], in[b].factors);
        for (int j = 0; j < 4; j++) {
            uint8_t even_bit = (uint8_t)(1 << 2 * j), odd_bit = (uint8_t)(2 << 2 * j);
            for (int i = 0; i < 32; i++) {
                uint8_t low = in[b].low[j][i], high = in[b].high[i];
                out[b].codes[64 * j + i] = (low & 15) | (high & even_bit ? 16 : 0);
                out[b].codes[64 * j + 32 + i] = low >> 4 | (high & odd_bit ? 16 : 0);
            }
        }
    }
}

void infer_pack_q5_k(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q5_k *out = (block_q5_k *)block;
    store_u16(out->scale, fields->scale);
    store_u16(out->depth, fields->offset ^ F16_SIGN);
    pack_factors(out->factors, fields);
    for (int j = 0; j < 4; j++)
        pack_nibbles(out->low[j], fields->codes + 64 * j, 32);
    pack_field(out->high, fields->codes, 32, 4, 1);
}

void infer_unpack_q6_k(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_q6_k *in = (const block_q6_k *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        memcpy(out[b].sub_scales, in[b].sub_scales, sizeof in[b].sub_scales);
        for (int j = 0; j < 2; j++) {
            uint8_t *codes = out[b].codes + 128 * j;
            unpack_nibbles(codes, in[b].low[j], 64);
            for (int quarter = 0; quarter < 4; quarter++)
                for (int i = 0; i < 32; i++)
                    codes[32 * quarter + i] |= (uint8_t)((in[b].high[j][i] >> 2 * quarter & 3) << 4);
        }
    }
}

void infer_pack_q6_k(uint8_t *restrict block, const block_codes *restrict fields) {
    block_q6_k *out = (block_q6_k *)block;
    store_u16(out->scale, fields->scale);
    memcpy(out->sub_scales, fields->sub_scales, sizeof out->sub_scales);
    for (int j = 0; j < 2; j++) {
        pack_nibbles(out->low[j], fields->codes + 128 * j, 64);
        pack_field(out->high[j], fields->codes + 128 * j, 32, 4, 2);
    }
}

void infer_unpack_iq4_xs(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq4_xs *in = (const block_iq4_xs *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        for (int j = 0; j < 8; j++) {
            out[b].sub_scales[j] =
                join_sub_scale(in[b].scales_low[j / 2] >> j % 2 * 4, in[b].scales_high[j / 4] >> j % 4 * 2);
            unpack_nibbles(out[b].codes + 32 * j, in[b].low[j], 16);
        }
    }
}

void infer_pack_iq4_xs(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq4_xs *out = memset(block, 0, sizeof *out);
    store_u16(out->scale, fields->scale);
    for (int j = 0; j < 8; j++) {
        int stored = fields->sub_scales[j] + 32;
        out->scales_low[j / 2] |= (uint8_t)((stored & 15) << j % 2 * 4);
        out->scales_high[j / 4] |= (uint8_t)(stored >> 4 << j % 4 * 2);
        pack_nibbles(out->low[j], fields->codes + 32 * j, 16);
    }
}
