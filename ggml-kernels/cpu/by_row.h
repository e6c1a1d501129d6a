/* A matrix of 4-bit codes whose rows can be skipped. Any 16 of them make a panel (panel.h) again, so the
 * arithmetic is that of the panels, to the bit. A row holds its own share of each array of their blocks:
 *
 *   the 4 words of each group | each block's scale | each block's offset, if any | each block's sub-factors
 *
 * Rows are padded to a whole panel, and the matrix by one piece, since gathering reads past an array's end.
 */
#ifndef INFER_CPU_BY_ROW_H
#define INFER_CPU_BY_ROW_H

#include "cpu/panel.h"

static inline size_t packed_row_bytes(const panel_layout *layout, int32_t n_cols) {
    return panel_bytes(layout, n_cols) / PANEL_ROWS;
}

size_t infer_by_row_bytes(const panel_layout *layout, const tensor_rows *rows);

/* Fills the rows of one panel. */
void infer_by_row_pack(uint8_t *matrix, const panel_layout *layout, const tensor_rows *rows, int32_t panel);

/* Makes `n_blocks` of one panel, from `first_block` on. */
void infer_by_row_unpack(uint8_t *blocks, const panel_layout *layout, const op_weight *matrix, int32_t panel,
                         int32_t first_block, int32_t n_blocks);

/* Makes a whole panel of any rows, but leaves out its groups. */
void infer_by_row_gather_headers(uint8_t *blocks, const panel_layout *layout, int32_t n_blocks,
                                 const uint8_t *const rows[PANEL_ROWS]);

#endif
