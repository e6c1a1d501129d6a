/* The byte layouts of infer's own types, drawn as in blocks.h. Except in NF4, a row starts with its scale, a
 * float of 4 bytes, and holds rotated weights. Every pattern of bits in a block is valid. */
#ifndef INFER_FORMATS_OWN_BLOCKS_H
#define INFER_FORMATS_OWN_BLOCKS_H

#include "formats/blocks.h"

/* w = scale * ((s + 1) * (q - 8) + m), where the integer is from -128 to 127
 *
 *     factors  |    m : 4    |  s : 4   |
 *     low[i]   | q(i+32) : 4 | q(i) : 4 |  */
typedef struct block_w4a8 {
    uint8_t factors;
    uint8_t low[32];
} block_w4a8;
static_assert(sizeof(block_w4a8) == 33, "64 weights at 4.125 bits");

/* w = scale * (s - 15) * (q - 8), where the integer is from -128 to 120, and `low` as in W4A8
 *
 *     step  | ignored : 3 | s : 5 |  */
typedef struct block_w4a4 {
    uint8_t step;
    uint8_t low[32];
} block_w4a4;
static_assert(sizeof(block_w4a4) == 33, "64 weights at 4.125 bits");

/* w = scale * levels[q], with `low` as in W4A8 */
typedef struct block_nf4 {
    uint8_t scale[2];
    uint8_t low[32];
} block_nf4;
static_assert(sizeof(block_nf4) == 34, "64 weights at 4.25 bits");

/* In the HIGGS types, w = scale * s * levels[q], negated in the 4 weights from 4j on if n(j) is set. The
 * levels are not symmetric, so the sign chooses between two tables that interleave.
 *
 *     step      | ignored : 1 |      s : 7       |
 *     signs[i]  | n(8i+7) : 1 | ... | n(8i) : 1  |  */
typedef struct higgs_factors {
    uint8_t step, signs[2];
} higgs_factors;

/* `low` as in W4A8 */
typedef struct block_higgs4 {
    higgs_factors factors;
    uint8_t low[32];
} block_higgs4;
static_assert(sizeof(block_higgs4) == 35, "64 weights at 4.375 bits");

/*     low[i]   | q(i+48) : 2 | q(i+32) : 2 | q(i+16) : 2 | q(i) : 2 |   bits 0-1
 *     high[i]  | q(i+56) : 1 |     ...     |  q(i+8) : 1 | q(i) : 1 |   bit 2 */
typedef struct block_higgs3 {
    higgs_factors factors;
    uint8_t low[16];
    uint8_t high[8];
} block_higgs3;
static_assert(sizeof(block_higgs3) == 27, "64 weights at 3.375 bits");

/* `low` as in HIGGS3 */
typedef struct block_higgs2 {
    higgs_factors factors;
    uint8_t low[16];
} block_higgs2;
static_assert(sizeof(block_higgs2) == 19, "64 weights at 2.375 bits");

unpack_fn infer_unpack_w4a8, infer_unpack_w4a4, infer_unpack_nf4, infer_unpack_higgs4, infer_unpack_higgs3,
    infer_unpack_higgs2;
pack_fn infer_pack_w4a8, infer_pack_w4a4, infer_pack_nf4, infer_pack_higgs4, infer_pack_higgs3,
    infer_pack_higgs2;

#endif
