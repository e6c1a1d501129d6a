/* Moves bits between the layouts of book_blocks.h and block_codes, without loss. */
#include "formats/book_blocks.h"

#include <string.h>

/* ---- Fields that several types share ---- */

/* A file leaves out the lowest bit of a sub-scale, which is always set. */
static inline int8_t odd_sub_scale(uint32_t stored) {
    return (int8_t)(2 * stored + 1);
}

static inline void unpack_sub_scales(int8_t *restrict sub_scales, const uint8_t *restrict pairs,
                                     int n_pairs) {
    for (int j = 0; j < n_pairs; j++) {
        sub_scales[2 * j] = odd_sub_scale(pairs[j] & 15);
        sub_scales[2 * j + 1] = odd_sub_scale(pairs[j] >> 4);
    }
}

static void pack_sub_scales(uint8_t *pairs, const int8_t *sub_scales, int n_pairs) {
    for (int j = 0; j < n_pairs; j++)
        pairs[j] = (uint8_t)(sub_scales[2 * j] / 2 | sub_scales[2 * j + 1] / 2 << 4);
}

/* Sets the highest bit of each byte of `signs` to the parity of the other seven. */
static inline void add_eighth_signs(block_codes *out) {
    for (size_t i = 0; i < sizeof out->signs; i++) {
        uint8_t seven = out->signs[i] & 127, parity = (uint8_t)(seven ^ seven << 4);
        parity ^= (uint8_t)(parity << 2);
        parity ^= (uint8_t)(parity << 1);
        out->signs[i] = seven | (parity & 128);
    }
}

/* The word that holds the sub-scale and 28 of the signs of sub-block j. */
static inline void unpack_sign_word(block_codes *restrict out, int j, const uint8_t *restrict bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    out->sub_scales[j] = odd_sub_scale(word >> 28);
    for (int i = 0; i < 4; i++)
        out->signs[4 * j + i] = (uint8_t)(word >> 7 * i);
}

static void pack_sign_word(uint8_t *bytes, const block_codes *fields, int j) {
    uint32_t word = (uint32_t)(fields->sub_scales[j] / 2) << 28;
    for (int i = 0; i < 4; i++)
        word |= (fields->signs[4 * j + i] & 127u) << 7 * i;
    memcpy(bytes, &word, sizeof word);
}

/* `n` indexes with a byte each in `low`, and `n_high_bits` more each in `high`, from its lowest bit up. */
static inline void unpack_indexes(uint16_t *restrict indexes, const uint8_t *restrict low, uint32_t high,
                                  int n, int n_high_bits) {
    for (int i = 0; i < n; i++)
        indexes[i] = (uint16_t)(low[i] | (high >> i * n_high_bits & ((1u << n_high_bits) - 1)) << 8);
}

/* Returns `high`. */
static uint32_t pack_indexes(uint8_t *low, const uint16_t *indexes, int n, int n_high_bits) {
    uint32_t high = 0;
    for (int i = 0; i < n; i++) {
        low[i] = (uint8_t)indexes[i];
        high |= (uint32_t)(indexes[i] >> 8) << i * n_high_bits;
    }
    return high;
}

/* ---- IQ1 ---- */

void infer_unpack_iq1_s(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq1_s *in = (const block_iq1_s *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        for (int j = 0; j < 8; j++) {
            uint32_t high = load_u16(in[b].high[j]);
            unpack_indexes(out[b].indexes + 4 * j, in[b].low + 4 * j, high, 4, 3);
            out[b].sub_scales[j] = odd_sub_scale(high >> 12 & 7);
            memset(out[b].signs + 4 * j, high >> 15 ? 0xFF : 0, 4);
        }
    }
}

void infer_pack_iq1_s(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq1_s *out = (block_iq1_s *)block;
    store_u16(out->scale, fields->scale);
    for (int j = 0; j < 8; j++) {
        uint32_t high = pack_indexes(out->low + 4 * j, fields->indexes + 4 * j, 4, 3);
        high |= (uint32_t)(fields->sub_scales[j] / 2 << 12 | (fields->signs[4 * j] & 1) << 15);
        store_u16(out->high[j], (uint16_t)high);
    }
}

void infer_unpack_iq1_m(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq1_m *in = (const block_iq1_m *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = 0;
        for (int j = 0; j < 4; j++) {
            uint32_t word = load_u16(in[b].scales[j]);
            out[b].scale |= (uint16_t)(word >> 12 << 4 * j);
            for (int i = 0; i < 4; i++)
                out[b].sub_scales[4 * j + i] = odd_sub_scale(word >> 3 * i & 7);
        }
        uint8_t nibbles[32];
        for (int j = 0; j < 16; j++) {
            nibbles[2 * j] = in[b].high[j] & 15;
            nibbles[2 * j + 1] = in[b].high[j] >> 4;
        }
        for (int i = 0; i < 32; i++) {
            out[b].indexes[i] = (uint16_t)(in[b].low[i] | (nibbles[i] & 7) << 8);
            out[b].signs[i] = nibbles[i] & 8 ? 0xFF : 0;
        }
    }
}

void infer_pack_iq1_m(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq1_m *out = (block_iq1_m *)block;
    for (int j = 0; j < 4; j++) {
        int word = (fields->scale >> 4 * j & 15) << 12;
        for (int i = 0; i < 4; i++)
            word |= fields->sub_scales[4 * j + i] / 2 << 3 * i;
        store_u16(out->scales[j], (uint16_t)word);
    }
    for (int j = 0; j < 16; j++) {
        uint32_t high = pack_indexes(out->low + 2 * j, fields->indexes + 2 * j, 2, 4);
        out->high[j] = (uint8_t)(high | (fields->signs[2 * j] & 0x08) | (fields->signs[2 * j + 1] & 0x80));
    }
}

/* ---- IQ2 ---- */

void infer_unpack_iq2_xxs(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq2_xxs *in = (const block_iq2_xxs *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        for (int j = 0; j < 8; j++) {
            unpack_indexes(out[b].indexes + 4 * j, in[b].runs[j].indexes, 0, 4, 0);
            unpack_sign_word(&out[b], j, in[b].runs[j].signs);
        }
        add_eighth_signs(&out[b]);
    }
}

void infer_pack_iq2_xxs(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq2_xxs *out = (block_iq2_xxs *)block;
    store_u16(out->scale, fields->scale);
    for (int j = 0; j < 8; j++) {
        pack_indexes(out->runs[j].indexes, fields->indexes + 4 * j, 4, 0);
        pack_sign_word(out->runs[j].signs, fields, j);
    }
}

void infer_unpack_iq2_xs(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq2_xs *in = (const block_iq2_xs *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_sub_scales(out[b].sub_scales, in[b].sub_scales, 8);
        for (int i = 0; i < 32; i++) {
            uint16_t entry = load_u16(in[b].entries[i]);
            out[b].indexes[i] = entry & 511;
            out[b].signs[i] = (uint8_t)(entry >> 9);
        }
        add_eighth_signs(&out[b]);
    }
}

void infer_pack_iq2_xs(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq2_xs *out = (block_iq2_xs *)block;
    store_u16(out->scale, fields->scale);
    pack_sub_scales(out->sub_scales, fields->sub_scales, 8);
    for (int i = 0; i < 32; i++)
        store_u16(out->entries[i], (uint16_t)(fields->indexes[i] | fields->signs[i] << 9));
}

void infer_unpack_iq2_s(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq2_s *in = (const block_iq2_s *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_sub_scales(out[b].sub_scales, in[b].sub_scales, 8);
        memcpy(out[b].signs, in[b].signs, sizeof in[b].signs);
        for (int j = 0; j < 8; j++)
            unpack_indexes(out[b].indexes + 4 * j, in[b].low + 4 * j, in[b].high[j], 4, 2);
    }
}

void infer_pack_iq2_s(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq2_s *out = (block_iq2_s *)block;
    store_u16(out->scale, fields->scale);
    pack_sub_scales(out->sub_scales, fields->sub_scales, 8);
    memcpy(out->signs, fields->signs, sizeof out->signs);
    for (int j = 0; j < 8; j++)
        out->high[j] = (uint8_t)pack_indexes(out->low + 4 * j, fields->indexes + 4 * j, 4, 2);
}

/* ---- IQ3 ---- */

void infer_unpack_iq3_xxs(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq3_xxs *in = (const block_iq3_xxs *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_indexes(out[b].indexes, in[b].indexes, 0, 64, 0);
        for (int j = 0; j < 8; j++)
            unpack_sign_word(&out[b], j, in[b].signs[j]);
        add_eighth_signs(&out[b]);
    }
}

void infer_pack_iq3_xxs(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq3_xxs *out = (block_iq3_xxs *)block;
    store_u16(out->scale, fields->scale);
    pack_indexes(out->indexes, fields->indexes, 64, 0);
    for (int j = 0; j < 8; j++)
        pack_sign_word(out->signs[j], fields, j);
}

void infer_unpack_iq3_s(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_iq3_s *in = (const block_iq3_s *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        out[b].scale = load_u16(in[b].scale);
        unpack_sub_scales(out[b].sub_scales, in[b].sub_scales, 4);
        memcpy(out[b].signs, in[b].signs, sizeof in[b].signs);
        for (int j = 0; j < 8; j++)
            unpack_indexes(out[b].indexes + 8 * j, in[b].low + 8 * j, in[b].high[j], 8, 1);
    }
}

void infer_pack_iq3_s(uint8_t *restrict block, const block_codes *restrict fields) {
    block_iq3_s *out = (block_iq3_s *)block;
    store_u16(out->scale, fields->scale);
    pack_sub_scales(out->sub_scales, fields->sub_scales, 4);
    memcpy(out->signs, fields->signs, sizeof out->signs);
    for (int j = 0; j < 8; j++)
        out->high[j] = (uint8_t)pack_indexes(out->low + 8 * j, fields->indexes + 8 * j, 8, 1);
}

/* ---- TQ1_0 ---- */

static const uint16_t powers_of_3[8] = {1, 3, 9, 27, 81, 243, 729, 2187};

/* Tripling a fraction moves its first digit in base 3 into the next byte. */
static inline void unpack_trits(uint8_t *restrict trits, const uint8_t *restrict bytes, int n_bytes,
                                int n_digits) {
    for (int digit = 0; digit < n_digits; digit++)
        for (int i = 0; i < n_bytes; i++)
            trits[digit * n_bytes + i] = (uint8_t)((uint8_t)(bytes[i] * powers_of_3[digit]) * 3 >> 8);
}

/* Rounds up, since reading a digit rounds down. */
static void pack_trits(uint8_t *bytes, const uint8_t *trits, int n_bytes, int n_digits) {
    for (int i = 0; i < n_bytes; i++) {
        int number = 0;
        for (int digit = 0; digit < n_digits; digit++)
            number = 3 * number + trits[digit * n_bytes + i];
        bytes[i] = (uint8_t)((number * 256 + powers_of_3[n_digits] - 1) / powers_of_3[n_digits]);
    }
}

/* Joins neighbours in a word: 8 trits become 4 digits in base 9, those 2 in base 81, and those one. */
static inline uint16_t index_of_trits(const uint8_t *trits) {
    uint64_t word;
    memcpy(&word, trits, sizeof word);
    word = (word + 3 * (word >> 8)) & 0x00FF00FF00FF00FFu;
    word = (word + 9 * (word >> 16)) & 0x0000FFFF0000FFFFu;
    return (uint16_t)(word + 81 * (word >> 32));
}

void infer_unpack_tq1_0(block_codes *restrict out, const uint8_t *restrict blocks, size_t n_blocks) {
    const block_tq1_0 *in = (const block_tq1_0 *)blocks;
    for (size_t b = 0; b < n_blocks; b++) {
        uint8_t trits[256];
        unpack_trits(trits, in[b].wide, 32, 5);
        unpack_trits(trits + 160, in[b].narrow, 16, 5);
        unpack_trits(trits + 240, in[b].last, 4, 4);
        for (int i = 0; i < 32; i++)
            out[b].indexes[i] = index_of_trits(trits + 8 * i);
        memset(out[b].signs, 0, sizeof out[b].signs);
        out[b].scale = load_u16(in[b].scale);
    }
}

void infer_pack_tq1_0(uint8_t *restrict block, const block_codes *restrict fields) {
    block_tq1_0 *out = (block_tq1_0 *)block;
    uint8_t trits[256];
    for (int i = 0; i < 256; i++)
        trits[i] = (uint8_t)(fields->indexes[i / 8] / powers_of_3[i % 8] % 3);
    pack_trits(out->wide, trits, 32, 5);
    pack_trits(out->narrow, trits + 160, 16, 5);
    pack_trits(out->last, trits + 240, 4, 4);
    store_u16(out->scale, fields->scale);
}
