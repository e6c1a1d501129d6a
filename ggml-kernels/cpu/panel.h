/* Packed weights. A matrix becomes panels of 16 rows, interleaved so that each 32-bit lane of a vector
 * belongs to one row: products need no horizontal sums, and decode and prefill read the same bytes. Packing
 * loses nothing. It pads with zeros to a whole panel and, for floats, to 32 columns.
 *
 * A panel is a run of blocks, of one of these families:
 *
 *   FLOAT   32 columns         weights [32][16] in the file's type; BF16 in pairs of columns, [16][16][2]
 *   PLAIN   as in the file     scales [runs][16] | offsets f16[16], if any | groups
 *   SUPER  256 columns         scales f16[16] | offsets f16[16], if any | sub-block factors | 8 groups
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
 *   8 with offsets     8 sub-scales, then 8 sub-offsets, of 6 bits. Arrays 0-11 keep their own values in
 * their low bits, and on top the low (0-3), middle (4-7) and high (8-11) pairs of the last four n with a
 * codebook  n / 2 arrays   | sub-scale (i + n / 2) / 2 : 4 | sub-scale i / 2 : 4 |
 *
 * With a codebook, indexes and signs take the place of a SUPER block's groups. Each 32 indexes are stored
 * like codes: a group of their low bytes, then a group of their other bits. An entry, which has the form of a
 * lane of 4-bit codes, then lacks only its signs. A row's signs for one group make a word, whose nibble 2c +
 * h has that of column 8k + 4h + c in bit k:
 *
 *   per weight         8 lines of such words
 *   even               7 lines. Top nibbles follow from the parity, so they hold the eighth word instead
 *   per 8              1 line, with a nibble per group
 *   per 32             1 array, with a bit per group
 */
#ifndef INFER_CPU_PANEL_H
#define INFER_CPU_PANEL_H

#include "cpu/loops.h"
#include "ops.h"

enum {
    PANEL_ROWS = 16,
    GROUP_COLS = 32,
    GROUP_QUADS = GROUP_COLS / 4,
    SUPER_COLS = 256,
    SUPER_GROUPS = SUPER_COLS / GROUP_COLS,
    LINE_BYTES = PANEL_ROWS * 4,
    SCALES_BYTES = PANEL_ROWS * 2,
    N_SIX_BIT_ARRAYS = 12
};

/* A quad's four codes travel together as the bytes of one word. */
#define EVERY_BYTE   0x01010101u
#define EVERY_NIBBLE 0x11111111u

typedef enum panel_family {
    PANEL_FLOAT,
    PANEL_PLAIN,
    PANEL_SUPER
} panel_family;

/* What a kernel needs to know of a layout at compile time. Kernels multiply unsigned values: the codes
 * themselves, or `zero` plus the levels that they index. */
typedef struct block_shape {
    panel_family family;
    int block_cols;
    int bits;     /* of a code or a float */
    int zero;     /* the middle of the values, which means 0; or 0 if they count up from an offset */
    int run_cols; /* that share a scale, or 32 if more do */
    bool has_offset, has_table, has_book;
    scale_kind scales;
} block_shape;

typedef enum shape_id {
    FLOAT_32,
    FLOAT_16,
    FLOAT_B16,
    FLOAT_8,
    PLAIN_1,
    PLAIN_2,
    PLAIN_4,
    PLAIN_4_OFFSET,
    PLAIN_5,
    PLAIN_5_OFFSET,
    PLAIN_8,
    PLAIN_TABLE,
    PLAIN_MX,
    PLAIN_NV,
    SUPER_TERNARY,
    SUPER_2,
    SUPER_3,
    SUPER_4,
    SUPER_5,
    SUPER_6,
    SUPER_TABLE,
    SUPER_BOOK_5, /* values of 5 bits */
    SUPER_BOOK_6,
    SUPER_BOOK_7,
    N_SHAPES
} shape_id;

/* clang-format off */
static const block_shape block_shapes[N_SHAPES] = {
    /*                              columns bits zero run */
    [FLOAT_32]       = {PANEL_FLOAT,  32,   32},
    [FLOAT_16]       = {PANEL_FLOAT,  32,   16},
    [FLOAT_B16]      = {PANEL_FLOAT,  32,   16},
    [FLOAT_8]        = {PANEL_FLOAT,  32,    8},
    [PLAIN_1]        = {PANEL_PLAIN, 128,    1,    1, 32, .has_table = true},
    [PLAIN_2]        = {PANEL_PLAIN,  64,    2,    1, 32},
    [PLAIN_4]        = {PANEL_PLAIN,  32,    4,    8, 32},
    [PLAIN_4_OFFSET] = {PANEL_PLAIN,  32,    4,    8, 32, .has_offset = true},
    [PLAIN_5]        = {PANEL_PLAIN,  32,    5,   16, 32},
    [PLAIN_5_OFFSET] = {PANEL_PLAIN,  32,    5,   16, 32, .has_offset = true},
    [PLAIN_8]        = {PANEL_PLAIN,  32,    8,  128, 32},
    [PLAIN_TABLE]    = {PANEL_PLAIN,  32,    4,  128, 32, .has_table = true},
    [PLAIN_MX]       = {PANEL_PLAIN,  32,    4,   16, 32, .has_table = true, .scales = SCALE_E8M0},
    [PLAIN_NV]       = {PANEL_PLAIN,  64,    4,   16, 16, .has_table = true, .scales = SCALE_E4M3},
    [SUPER_TERNARY]  = {PANEL_SUPER, 256,    2,    1, 32},
    [SUPER_2]        = {PANEL_SUPER, 256,    2,    0, 16, .has_offset = true},
    [SUPER_3]        = {PANEL_SUPER, 256,    3,    4, 16},
    [SUPER_4]        = {PANEL_SUPER, 256,    4,    0, 32, .has_offset = true},
    [SUPER_5]        = {PANEL_SUPER, 256,    5,    0, 32, .has_offset = true},
    [SUPER_6]        = {PANEL_SUPER, 256,    6,   32, 16},
    [SUPER_TABLE]    = {PANEL_SUPER, 256,    4,  128, 32, .has_table = true},
    [SUPER_BOOK_5]   = {PANEL_SUPER, 256,    4,   16, 32, .has_table = true, .has_book = true},
    [SUPER_BOOK_6]   = {PANEL_SUPER, 256,    4,   32, 16, .has_table = true, .has_book = true},
    [SUPER_BOOK_7]   = {PANEL_SUPER, 256,    4,   64, 16, .has_table = true, .has_book = true},
};
/* clang-format on */

typedef struct panel_layout {
    const type_info *type;
    shape_id id;
    int32_t block_cols;
    int32_t header_bytes; /* of a block, before its groups or indexes */
    int32_t block_bytes;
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

#endif
