/* Packed weights. A matrix becomes panels of 16 rows, interleaved so that each 32-bit lane of a vector
 * belongs to one row: products need no horizontal sums, and decode and prefill read the same bytes. Packing
 * loses nothing and adds nothing but zeros, up to a whole panel and, for floats, up to 32 columns.
 *
 * A panel is a run of blocks. There are three families of block:
 *
 *   FLOAT   32 columns   weights [32][16], in the file's type
 *   PLAIN   32 columns   scale f16[16] | offset f16[16], if any | one group
 *   SUPER  256 columns   scale f16[16] | offset f16[16], if any | sub-block factors | eight groups
 *
 * A group holds the codes of 32 columns, which make eight quads of 4 columns, in one 64-byte line per bit of
 * code. Byte 4r + c of any line belongs to row r and to column c of some quads:
 *
 *   8 bits       line q                       = quad q
 *   low 4 bits   line q / 2, nibble q % 2     = quad q
 *   a 5th bit    line 4, bit q                = quad q
 *   bits 5, 6    line 4 + q / 4, pair q % 4   = quad q
 *
 * Sub-block factors are arrays of one byte per row. Without an offset they are the 16 signed sub-scales. With
 * one, the 8 sub-scales and then the 8 sub-offsets have 6 bits each: arrays 0 to 11 keep their own values in
 * their low bits, and their top two bits hold the low (0-3), middle (4-7) and high (8-11) pairs of arrays
 * 12 to 15. */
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
    SCALES_BYTES = PANEL_ROWS * 2
};

typedef enum panel_family {
    PANEL_FLOAT,
    PANEL_PLAIN,
    PANEL_SUPER,
    N_PANEL_FAMILIES
} panel_family;

typedef struct panel_layout {
    const type_info *type;
    panel_family family;
    int32_t block_cols;
    int32_t header_bytes; /* of a block, before its groups */
    int32_t block_bytes;
} panel_layout;

panel_layout infer_panel_layout(const type_info *type);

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

/* One row of a quantized block, back as the file's type unpacks it; missing factors come back as 1 or 0. */
void infer_panel_read_codes(block_codes *out, const panel_layout *layout, const uint8_t *block, int32_t row);

/* The first `n_cols` weights of one row. */
void infer_panel_decode_row(float *out, const panel_layout *layout, const uint8_t *blocks, int32_t row,
                            int32_t n_cols);

#endif
