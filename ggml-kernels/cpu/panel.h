/* Packed weights. A matrix becomes panels of 16 rows, interleaved so that each 32-bit lane of a vector
 * belongs to one row: products need no horizontal sums, and decode and prefill read the same bytes. Packing
 * loses nothing. It pads with zeros to a whole panel and, for floats, to 32 columns.
 *
 * A panel is a run of blocks. There are three families of block:
 *
 *   FLOAT   32 columns   weights [32][16], in the file's type
 *   PLAIN   32 columns   scale f16[16] | offset f16[16], if any | one group
 *   SUPER  256 columns   scale f16[16] | offset f16[16], if any | sub-block factors | eight groups
 *
 * A group holds the codes of 32 columns, which make eight quads of 4 columns, in one 64-byte line per bit of
 * code. Byte 4r + c of any line belongs to row r and to column c of some quads. A code is cut into planes of
 * 8, 4, 2 or 1 bits, the widest and lowest first, and a plane of p bits takes p lines with 8 / p quads in
 * each:
 *
 *   6 bits     lines 0-3   | quad 2i + 1 : 4 | quad 2i : 4 |                        bits 0-3
 *              lines 4-5   | quad 4i + 3 : 2 | 4i + 2 : 2 | 4i + 1 : 2 | 4i : 2 |   bits 4-5
 *
 * Sub-block factors are arrays of one byte per row:
 *
 *   no offset          an array per sub-block, of signed sub-scales
 *   16 with offsets    16 arrays   | sub-offset : 4 | sub-scale : 4 |
 *   8 with offsets     8 sub-scales, then 8 sub-offsets, of 6 bits. Arrays 0-11 keep their own values in
 * their low bits. Their top two bits hold the low (0-3), middle (4-7) and high (8-11) pairs of the last four.
 */
#ifndef INFER_CPU_PANEL_H
#define INFER_CPU_PANEL_H

#include "ops.h"

enum {
    PANEL_ROWS = 16,
    GROUP_COLS = 32,
    GROUP_QUADS = GROUP_COLS / 4,
    SUPER_COLS = 256,
    SUPER_GROUPS = SUPER_COLS / GROUP_COLS,
    LINE_BYTES = PANEL_ROWS * 4,
    SCALES_BYTES = PANEL_ROWS * 2,
    MAX_HEADER_BYTES = 2 * SCALES_BYTES + MAX_SUB_BLOCKS * PANEL_ROWS,
    TABLE_CODES = -4 /* a width: 4 bits that index a table of levels */
};

/* A quad's four codes travel together as the bytes of one word. */
#define EVERY_BYTE 0x01010101u

typedef enum panel_family {
    PANEL_FLOAT,
    PANEL_PLAIN,
    PANEL_SUPER,
    N_PANEL_FAMILIES
} panel_family;

typedef struct panel_layout {
    const type_info *type;
    panel_family family;
    int32_t width; /* the bits of a code, or TABLE_CODES */
    int32_t block_cols;
    int32_t header_bytes; /* of a block, before its groups */
    int32_t block_bytes;
} panel_layout;

panel_layout infer_panel_layout(const type_info *type);

static inline int stored_bits(int width) {
    return width == TABLE_CODES ? 4 : width;
}

typedef struct plane_place {
    int line, bit_in_line, bit_in_code;
} plane_place;

/* Where a quad of codes of `bits` has its plane of `plane` bits. */
static inline plane_place place_in_plane(int bits, int plane, int quad) {
    int wider_planes = bits & -(2 * plane);
    return (plane_place){wider_planes + quad * plane / 8, quad * plane % 8, wider_planes};
}

static inline int32_t count_panels(int32_t n_rows) {
    return (n_rows + PANEL_ROWS - 1) / PANEL_ROWS;
}

static inline int32_t count_blocks(const panel_layout *layout, int32_t n_cols) {
    return (n_cols + layout->block_cols - 1) / layout->block_cols;
}

static inline size_t panel_bytes(const panel_layout *layout, int32_t n_cols) {
    return (size_t)count_blocks(layout, n_cols) * (size_t)layout->block_bytes;
}

/* Panels follow each other, matrix by matrix. */
static inline size_t panel_offset(const panel_layout *layout, const tensor_rows *rows, int32_t matrix,
                                  int32_t panel) {
    size_t index = (size_t)matrix * (size_t)count_panels(rows->n_rows) + (size_t)panel;
    return index * panel_bytes(layout, rows->n_cols);
}

/* Packs `n_blocks` of one panel, from `first_block` on. */
void infer_panel_pack(uint8_t *out, const panel_layout *layout, const tensor_rows *rows, int32_t matrix,
                      int32_t panel, int32_t first_block, int32_t n_blocks);

/* The first `n_cols` weights of one row. */
void infer_panel_decode_row(float *out, const panel_layout *layout, const uint8_t *blocks, int32_t row,
                            int32_t n_cols);

#endif
