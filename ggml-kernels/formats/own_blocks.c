/* Moves bits between the layouts of own_blocks.h and block_codes. */
#include "formats/own_blocks.h"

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
