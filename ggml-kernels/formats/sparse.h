/* The types that leave zeros out. A row is a compressed row of a dense twin, cut into units:
 *
 *   kind      twin          a unit         what each group of 32 columns keeps in any case
 *   bitmask   Q8_0          a level        its scale
 *             F16, BF16     a weight
 *   blocks    Q4_0, Q8_0    a block
 *
 *     | mask : a bit for each unit, in words of 32 | scales f16[groups], if any | room for units |
 *
 * The units whose bits are set fill the room in order, and any other is all zero bytes. There is room for
 * `capacity` 32nds of the units, rounded up, so all rows have one size. Any bytes are a valid row: a set bit
 * counts as clear if it lies past the last unit, or if the room is used up.
 *
 * Blocks go in tiles: the rows of a matrix share their mask, 16 at a time. Products rely on that. */
#ifndef INFER_FORMATS_SPARSE_H
#define INFER_FORMATS_SPARSE_H

#include "formats/formats.h"

enum {
    SPARSE_TILE_ROWS = 16,
    MAX_SPARSE_GROUP_BYTES = 2 * SPARSE_GROUP_COLS /* in the twin */
};

/* NULL if the kind has no such twin, or the capacity is not from 1 to FULL_CAPACITY. */
const type_info *infer_sparse_type(sparse_kind kind, const type_info *twin, int32_t capacity);

/* ---- Writing. `rows` are consecutive rows of the twin in one matrix, from the start of a tile on. A unit is
 * kept unless it decodes to zeros, in all of its tile if it is a block. ---- */

/* False if they need more capacity than the type has. */
bool infer_sparse_compact(void *out, const type_info *type, const void *rows, size_t n_rows, size_t n_cols);

/* ---- Reading ---- */

/* Writes the twin's row. */
void infer_sparse_spread(void *out, const type_info *type, const void *row, size_t n_cols);

/* The same, some groups at a time. */
typedef struct sparse_reader {
    const type_info *type;
    const uint8_t *mask, *scales, *units; /* the last two move along */
    size_t next_unit, room_left;
} sparse_reader;

sparse_reader infer_sparse_open(const type_info *type, const void *row, size_t n_cols, size_t first_group);
void infer_sparse_read(void *out, sparse_reader *reader, size_t n_groups);

/* Or one group as it is stored. */
typedef struct sparse_group {
    uint32_t kept; /* the bits of its units that count */
    uint16_t scale;
    const uint8_t *units;
} sparse_group;

sparse_group infer_sparse_take(sparse_reader *reader);

static inline bool sparse_mask_has(const uint8_t *mask, size_t unit) {
    return mask[unit / 8] >> unit % 8 & 1;
}

#endif
