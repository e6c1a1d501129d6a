/* A matrix of 4-bit codes whose columns can be skipped. It holds the same bytes of header and the same codes
 * as its panels (panel.h) would, and a batch that skips little turns it back into those, a chunk at a time.
 *
 * Eight panels make a band, in which a column's codes fill one line. Up to eight bands make a strip, so that
 * what is skipped is long enough for the memory to notice. Strips follow each other, as do their blocks:
 *
 *   block of a strip   the header of each panel | for each column, a line of each band
 *   line               byte 16i + 4m + k   | panel 2m + 1 : 4 | panel 2m : 4 |   of their row 4i + k
 *
 * Weaving the lines of any four columns twice therefore gives a quad of each panel. */
#ifndef INFER_CPU_BY_COLUMN_H
#define INFER_CPU_BY_COLUMN_H

#include "cpu/panel.h"

enum {
    BAND_PANELS = 8,
    BAND_ROWS = BAND_PANELS * PANEL_ROWS,
    STRIP_BANDS = 8
};

/* Where a band is in the matrix. Those after it in its strip are the next headers and the next lines. */
typedef struct band_place {
    size_t headers, lines;            /* of its first block */
    size_t column_bytes, block_bytes; /* the strides of its strip */
    int32_t n_left;                   /* bands from this one to the strip's end */
} band_place;

static inline int32_t count_bands(int32_t n_rows) {
    return divide_up(n_rows, BAND_ROWS);
}

band_place infer_by_column_place(const panel_layout *layout, const tensor_rows *rows, int32_t band);
size_t infer_by_column_bytes(const panel_layout *layout, const tensor_rows *rows);
void infer_by_column_pack(uint8_t *matrix, const panel_layout *layout, const tensor_rows *rows, int32_t band);

/* Makes `n_blocks` of each of a band's panels, from `first_block` on: [BAND_PANELS][n_blocks]. */
void infer_by_column_unpack(uint8_t *panels, const panel_layout *layout, const op_weight *matrix,
                            int32_t band, int32_t first_block, int32_t n_blocks);

#endif
