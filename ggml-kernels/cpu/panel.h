/* Packed weights. A matrix becomes panels of 16 rows, interleaved so that each 32-bit lane of a vector
 * belongs to one row: products need no horizontal sums, and decode and prefill read the same bytes. Packing
 * loses nothing. It pads with zeros to a whole panel and, for floats, to 32 columns.
 *
 * A panel is a run of blocks, of one of these families:
 *
 *   FLOAT   32 columns         weights [32][16] in the file's type; BF16 in pairs of columns, [16][16][2]
 *   PLAIN   as in the file     scales [runs][16] | offsets f16[16], if any | groups
 *   SUPER  256 columns         scales f16[16] | offsets f16[16], if any | sub-block factors | 8 groups
 *   STEPPED 64 columns         steps [16] | signs [2][16], with a table | 2 groups
 *
 * A STEPPED panel starts with the scales of its rows, f32[16], and holds rotated weights as the file does. A
 * step is a signed byte, or with offsets  | offset : 4 | step - 1 : 4 |.  A row has a byte of signs for
 * each group, in which bit sign_place(i) negates quad i.
 *
 * A group holds the codes of 32 columns, which make eight quads of 4 columns, in one 64-byte line per bit of
 * code. Byte 4r + c of any line belongs to row r and to column c of some quads. A code is cut into planes of
 * 8, 4, 2 or 1 bits, the widest and lowest first, and a plane of p bits takes p lines with 8 / p quads in
 * each:
 *
 *   6 bits     lines 0-3   | quad 2i + 1 : 4 | quad 2i : 4 |                        bits 0-3
 *              lines 4-5   | quad 4i + 3 : 2 | 4i + 2 : 2 | 4i + 1 : 2 | 4i : 2 |   bits 4-5
 *
 * Sub-block factors, if the type has any, are arrays of one byte per row:
 *
 *   no offsets         an array per sub-block, of signed sub-scales
 *   16 with offsets    16 arrays   | sub-offset : 4 | sub-scale : 4 |
 *   8 with offsets     8 sub-scales, then 8 sub-offsets, of 6 bits
 *   n with a codebook  n / 2 arrays   | sub-scale (i + n / 2) / 2 : 4 | sub-scale i / 2 : 4 |
 *
 * Six-bit factors take 12 arrays. Those keep their own values in their low bits, and on top the low (0-3),
 * middle (4-7) and high (8-11) pairs of bits of the last four.
 *
 * With a codebook, indexes and signs take the place of a SUPER block's groups. Each 32 indexes are stored
 * like codes: a group of their low bytes, then a group of their other bits. An entry, which has the form of a
 * lane of 4-bit codes, then lacks only its signs. A row's signs for one group make a word, in which bit k of
 * nibble 2c + h is that of column 8k + 4h + c. By the kind of signs, a block has
 *
 *   per weight         8 lines of such words
 *   even               7 lines. Top nibbles follow from the parity, so they hold the eighth word instead
 *   per 8              1 line, with a nibble per group
 *   per 32             1 array, with a bit per group
 */
#ifndef INFER_CPU_PANEL_H
#define INFER_CPU_PANEL_H

#include "cpu/shapes.h"
#include "ops.h"

enum {
    SCALES_BYTES = PANEL_ROWS * 2,
    N_SIX_BIT_ARRAYS = 12
};

/* A quad's four codes travel together as the bytes of one word. */
#define EVERY_BYTE   0x01010101u
#define EVERY_NIBBLE 0x11111111u

typedef struct panel_layout {
    const type_info *type;
    shape_id id;
    int32_t block_cols;
    int32_t header_bytes; /* of a block, before its groups or indexes */
    int32_t block_bytes;
    const void *tables; /* those that its kernel makes, if any */
} panel_layout;

panel_layout infer_panel_layout(const type_info *type);

typedef struct plane_place {
    int line, bit_in_line, bit_in_code;
} plane_place;

/* Where a quad of codes of `bits` has its plane of `plane` bits. */
static inline plane_place place_in_plane(int bits, int plane, int quad) {
    int wider_planes = bits & -(2 * plane);
    return (plane_place){wider_planes + quad * plane / 8, quad * plane % 8, wider_planes};
}

/* Beside codes of 2 bits, the quads that are a nibble apart have signs that are too. */
static inline int sign_place(int bits, int quad) {
    return bits == 2 ? (quad & 1) | (quad & 2) << 1 | (quad & 4) >> 1 : quad;
}

static inline int count_sub_blocks(const code_format *format) {
    return format->sub_block_size ? SUPER_COLS / format->sub_block_size : 0;
}

static inline int count_index_groups(const codebook *book) {
    return SUPER_GROUPS / book->entry_size;
}

static inline int32_t count_panels(int32_t n_rows) {
    return divide_up(n_rows, PANEL_ROWS);
}

static inline int32_t count_blocks(const panel_layout *layout, int32_t n_cols) {
    return divide_up(n_cols, layout->block_cols);
}

static inline bool has_row_scales(const panel_layout *layout) {
    return layout->type->codes.scales == SCALE_ROW;
}

/* In its panel. */
static inline size_t block_offset(const panel_layout *layout, int32_t block) {
    return (has_row_scales(layout) ? PANEL_ROWS * sizeof(float) : 0) +
           (size_t)block * (size_t)layout->block_bytes;
}

static inline size_t panel_bytes(const panel_layout *layout, int32_t n_cols) {
    return block_offset(layout, count_blocks(layout, n_cols));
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

/* What a panel with row scales starts with. */
void infer_panel_pack_scales(float out[PANEL_ROWS], const tensor_rows *rows, int32_t matrix, int32_t panel);

#endif
