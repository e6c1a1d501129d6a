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

unpack_fn infer_unpack_w4a8, infer_unpack_w4a4, infer_unpack_nf4;
pack_fn infer_pack_w4a8, infer_pack_w4a4, infer_pack_nf4;

#endif
