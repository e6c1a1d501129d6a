/* Moves bits between the layouts of own_blocks.h and block_codes. */
#include "formats/own_blocks.h"

#include <stdlib.h>

void infer_unpack_w4a8(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_w4a8 *in = (const block_w4a8 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].sub_scales[0] = (int8_t)((in[b].factors & 15) + 1);
        out[b].sub_offsets[0] = (int8_t)(in[b].factors >> 4);
        unpack_nibbles(out[b].codes, in[b].low, 32);
    }
}

void infer_pack_w4a8(uint8_t *restrict block, const block_codes *restrict fields) {
    block_w4a8 *out = (block_w4a8 *)block;
    out->factors = (uint8_t)((fields->sub_scales[0] - 1) + 16 * fields->sub_offsets[0]);
    pack_nibbles(out->low, fields->codes, 32);
}

void infer_unpack_w4a4(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_w4a4 *in = (const block_w4a4 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].sub_scales[0] = (int8_t)((in[b].step & 31) - 15);
        unpack_nibbles(out[b].codes, in[b].low, 32);
    }
}

void infer_pack_w4a4(uint8_t *restrict block, const block_codes *restrict fields) {
    block_w4a4 *out = (block_w4a4 *)block;
    out->step = (uint8_t)(fields->sub_scales[0] + 15);
    pack_nibbles(out->low, fields->codes, 32);
}

void infer_unpack_nf4(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_nf4 *in = (const block_nf4 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_nibbles(out[b].codes, in[b].low, 32);
    }
}

void infer_pack_nf4(uint8_t *restrict block, const block_codes *restrict fields) {
    block_nf4 *out = (block_nf4 *)block;
    store_u16(out->scale, fields->scale);
    pack_nibbles(out->low, fields->codes, 32);
}

/* ---- HIGGS ---- */

static inline void unpack_signed_step(block_codes *out, higgs_factors factors) {
    const int step = factors.step & 127, signs = load_u16(factors.signs);
    for (int s = 0; s < 16; s++) {
        const int negation = -(signs >> s & 1); /* without a branch, which would be a coin toss */
        out->sub_scales[s] = (int8_t)((step ^ negation) - negation);
    }
}

static higgs_factors pack_signed_step(const block_codes *fields) {
    higgs_factors out = {(uint8_t)abs(fields->sub_scales[0])};
    for (int s = 0; s < 16; s++)
        out.signs[s / 8] |= (uint8_t)((fields->sub_scales[s] < 0) << s % 8);
    return out;
}

static inline void unpack_2_bits(uint8_t *restrict codes, const uint8_t *restrict low) {
    for (int j = 0; j < 4; j++)
        for (int i = 0; i < 16; i++)
            codes[16 * j + i] = low[i] >> 2 * j & 3;
}

void infer_unpack_higgs4(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_higgs4 *in = (const block_higgs4 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        unpack_signed_step(&out[b], in[b].factors);
        unpack_nibbles(out[b].codes, in[b].low, 32);
    }
}

void infer_pack_higgs4(uint8_t *restrict block, const block_codes *restrict fields) {
    block_higgs4 *out = (block_higgs4 *)block;
    out->factors = pack_signed_step(fields);
    pack_nibbles(out->low, fields->codes, 32);
}

void infer_unpack_higgs3(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_higgs3 *in = (const block_higgs3 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        unpack_signed_step(&out[b], in[b].factors);
        unpack_2_bits(out[b].codes, in[b].low);
        for (int j = 0; j < 8; j++)
            for (int i = 0; i < 8; i++)
                out[b].codes[8 * j + i] |= (uint8_t)((in[b].high[i] >> j & 1) << 2);
    }
}

void infer_pack_higgs3(uint8_t *restrict block, const block_codes *restrict fields) {
    block_higgs3 *out = (block_higgs3 *)block;
    out->factors = pack_signed_step(fields);
    pack_field(out->low, fields->codes, 16, 0, 2);
    pack_field(out->high, fields->codes, 8, 2, 1);
}

void infer_unpack_higgs2(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_higgs2 *in = (const block_higgs2 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        unpack_signed_step(&out[b], in[b].factors);
        unpack_2_bits(out[b].codes, in[b].low);
    }
}

void infer_pack_higgs2(uint8_t *restrict block, const block_codes *restrict fields) {
    block_higgs2 *out = (block_higgs2 *)block;
    out->factors = pack_signed_step(fields);
    pack_field(out->low, fields->codes, 16, 0, 2);
}
