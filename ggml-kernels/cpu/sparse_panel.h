/* Panels of the sparse types, which hold what is not zero in the panels of their twins (panel.h). All those
 * of a matrix have one size, and each uses as much of it as it needs, from the front.
 *
 * The panel of a type that drops blocks is a list of those that it keeps:
 *
 *     listed_panel | the twin's blocks
 *
 * With a bitmask, it has a group for each of the twin's blocks:
 *
 *     bitmask_panel | groups      a group is   scales f16[16], if any | mask : 1 line | values
 *
 * Bit i of the mask says whether value i of the twin's block is there, and levels are signed. But if no quad
 * of a Q8_0 panel has more than two levels, as after 2:4 pruning, each quad has a pair of slots instead:
 *
 *     scales f16[16] | columns : 1 line | levels : 4 lines
 *
 * In line k, a row's four bytes are the slots of quads 2k and 2k + 1. Bits 2k and 2k + 1 of the same byte of
 * `columns` give a slot's column in its quad. A spare slot holds 0. */
#ifndef INFER_CPU_SPARSE_PANEL_H
#define INFER_CPU_SPARSE_PANEL_H

#include "cpu/panel.h"

enum {
    PAIRED_LINES = GROUP_QUADS / 2,
    MAX_TWIN_BLOCK_BYTES = GROUP_COLS * PANEL_ROWS * 2,
    WINDOW_BYTES = 16 /* of values, which a kernel loads at once, however few of them it wants */
};

typedef struct listed_panel {
    int32_t n_blocks;
    int32_t places[]; /* of each in the twin's panel, rising */
} listed_panel;

typedef struct bitmask_panel {
    uint32_t is_paired;
    uint32_t starts[]; /* of each group, in bytes from the start of the panel */
} bitmask_panel;

/* Blocks are read by aligned vectors of up to half a line. */
static inline size_t sparse_head_bytes(size_t n_entries) {
    const size_t unit = LINE_BYTES / 2;
    return ((1 + n_entries) * sizeof(int32_t) + unit - 1) / unit * unit;
}

static inline const uint8_t *listed_block(const listed_panel *panel, const panel_layout *layout,
                                          int32_t index) {
    return (const uint8_t *)panel + sparse_head_bytes((size_t)panel->n_blocks) + block_offset(layout, index);
}

static inline const uint8_t *bitmask_group(const bitmask_panel *panel, intptr_t index) {
    return (const uint8_t *)panel + panel->starts[index];
}

/* As panel_offset. */
size_t infer_sparse_panel_offset(const panel_layout *layout, const tensor_rows *rows, int32_t matrix,
                                 int32_t panel);

static inline const void *find_sparse_panel(const op_weight *weight, const panel_layout *layout,
                                            int32_t matrix, int32_t panel) {
    return (const uint8_t *)weight->packed + infer_sparse_panel_offset(layout, &weight->rows, matrix, panel);
}

/* Packs one panel, in its place in `packed`. */
void infer_sparse_panel_pack(void *packed, const panel_layout *layout, const tensor_rows *rows,
                             int32_t matrix, int32_t panel);

/* The twin's block where a list has none. */
void infer_sparse_panel_blank(uint8_t *block, const panel_layout *layout);

/* By a byte of a mask, indexes that spread a window of values over 16 bytes. One with its top bit set
 * stands for 0. */
typedef struct spread_tables {
    /* Each gives 8 bytes. The values of the low ones end in the middle of the window and those of the high
     * ones start there, so neither index depends on the other's mask. */
    uint64_t low_bytes[256], high_bytes[256];
    uint64_t halves[256][2]; /* whose values start with the window */
    uint8_t n_set[256];
} spread_tables;

extern const spread_tables infer_spread_tables;

#endif
