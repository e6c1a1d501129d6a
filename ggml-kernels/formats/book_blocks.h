/* The byte layouts of the types with a codebook, drawn as in blocks.h. Each has 256 weights in a block. eN is
 * the index of the block's Nth entry, sN the stored sub-scale of sub-block N, and gN the signs of weights 8N
 * to 8N + 7, the first in the lowest bit. Where gN has 7 bits, the eighth makes the number of set bits even.
 * Words are little-endian. */
#ifndef INFER_FORMATS_BOOK_BLOCKS_H
#define INFER_FORMATS_BOOK_BLOCKS_H

#include "formats/blocks.h"

/* w = scale * (2s + 1) * (t + 1/8), or t - 1/8 if d is set, with t in {-1, 0, 1} from entries of 8, and an s
 * and a d for each 32 weights
 *
 *     low[i]   | e(i) : 8 |                                                  bits 0-7
 *     high[j]  | d(j) : 1 | s(j) : 3 | e(4j+3) : 3 | ... | e(4j) : 3 |   bits 8-10 */
typedef struct block_iq1_s {
    uint8_t scale[2];
    uint8_t low[32];
    uint8_t high[8][2];
} block_iq1_s;
static_assert(sizeof(block_iq1_s) == 50, "256 weights at 1.5625 bits");

/* As IQ1_S, with an s for each 16 weights and a d for each 8
 *
 *     high[i]    | d(2i+1) : 1 | e(2i+1) : 3 | d(2i) : 1 | e(2i) : 3 |   bits 8-10
 *     scales[j]  | nibble j of scale : 4 | s(4j+3) : 3 | ... | s(4j) : 3 |  */
typedef struct block_iq1_m {
    uint8_t low[32];
    uint8_t high[16];
    uint8_t scales[4][2];
} block_iq1_m;
static_assert(sizeof(block_iq1_m) == 56, "256 weights at 1.75 bits");

/* w = scale / 8 * (2s + 1) * +-m, with m in {8, 25, 43} from entries of 8, and an s for each 32 weights
 *
 *     runs[j].indexes[i]  | e(4j+i) : 8 |
 *     runs[j].signs       | s(j) : 4 | g(4j+3) : 7 | ... | g(4j) : 7 |  */
typedef struct block_iq2_xxs {
    uint8_t scale[2];
    struct {
        uint8_t indexes[4], signs[4];
    } runs[8];
} block_iq2_xxs;
static_assert(sizeof(block_iq2_xxs) == 66, "256 weights at 2.0625 bits");

/* As IQ2_XXS, with an s for each 16 weights
 *
 *     entries[i]     |   g(i) : 7  | e(i) : 9  |
 *     sub_scales[j]  | s(2j+1) : 4 | s(2j) : 4 |  */
typedef struct block_iq2_xs {
    uint8_t scale[2];
    uint8_t entries[32][2];
    uint8_t sub_scales[8];
} block_iq2_xs;
static_assert(sizeof(block_iq2_xs) == 74, "256 weights at 2.3125 bits");

/* As IQ2_XS, with all 8 signs stored
 *
 *     low[i]   | e(i) : 8 |                        bits 0-7
 *     high[j]  | e(4j+3) : 2 | ... | e(4j) : 2 |   bits 8-9 */
typedef struct block_iq2_s {
    uint8_t scale[2];
    uint8_t low[32];
    uint8_t signs[32];
    uint8_t high[8];
    uint8_t sub_scales[8];
} block_iq2_s;
static_assert(sizeof(block_iq2_s) == 82, "256 weights at 2.5625 bits");

/* w = scale / 2 * (2s + 1) * +-m, with m in {2, 6, ..., 26, 31} from entries of 4. Each word of `signs` is as
 * in IQ2_XXS, and so holds the s of 32 weights. */
typedef struct block_iq3_xxs {
    uint8_t scale[2];
    uint8_t indexes[64];
    uint8_t signs[8][4];
} block_iq3_xxs;
static_assert(sizeof(block_iq3_xxs) == 98, "256 weights at 3.0625 bits");

/* w = scale * (2s + 1) * +-m, with m in {1, 3, ..., 15} from entries of 4, and an s for each 32 weights
 *
 *     low[i]         | e(i) : 8 |                        bits 0-7
 *     high[j]        | e(8j+7) : 1 | ... | e(8j) : 1 |   bit 8
 *     sub_scales[j]  | s(2j+1) : 4 | s(2j) : 4 |  */
typedef struct block_iq3_s {
    uint8_t scale[2];
    uint8_t low[64];
    uint8_t high[8];
    uint8_t signs[32];
    uint8_t sub_scales[4];
} block_iq3_s;
static_assert(sizeof(block_iq3_s) == 110, "256 weights at 3.4375 bits");

/* w = scale * (q - 1), with q in {0, 1, 2}. A byte / 256 is a fraction whose first digits in base 3 are
 * codes:
 *
 *     wide[i]    q(i),     q(32+i),  ..., q(128+i)
 *     narrow[i]  q(160+i), q(176+i), ..., q(224+i)
 *     last[i]    q(240+i), q(244+i), ..., q(252+i)
 *
 * The file knows no codebook. Ours holds every run of 8 codes, whose 13 bits keep the type as small. */
typedef struct block_tq1_0 {
    uint8_t wide[32], narrow[16], last[4];
    uint8_t scale[2];
} block_tq1_0;
static_assert(sizeof(block_tq1_0) == 54, "256 weights at 1.6875 bits");

extern const uint32_t infer_iq1_entries[2048], infer_iq2_xxs_entries[256], infer_iq2_xs_entries[512],
    infer_iq2_s_entries[1024], infer_iq3_xxs_entries[256], infer_iq3_s_entries[512],
    infer_tq1_0_entries[6561];

unpack_fn infer_unpack_iq1_s, infer_unpack_iq1_m, infer_unpack_iq2_xxs, infer_unpack_iq2_xs,
    infer_unpack_iq2_s, infer_unpack_iq3_xxs, infer_unpack_iq3_s, infer_unpack_tq1_0;

pack_fn infer_pack_iq1_s, infer_pack_iq1_m, infer_pack_iq2_xxs, infer_pack_iq2_xs, infer_pack_iq2_s,
    infer_pack_iq3_xxs, infer_pack_iq3_s, infer_pack_tq1_0;

#endif
