/* Supplies the driver with blocks of panels, however their matrix is kept. */
#ifndef INFER_CPU_SUPPLY_H
#define INFER_CPU_SUPPLY_H

#include "cpu/matmul.h"

static inline bool is_kept_in_panels(const product *p) {
    return p->step->matrix->packed && p->order == IN_PANELS;
}

static inline const void *sparse_panel_at(const product *p, const tile_range *range, int32_t row) {
    return find_sparse_panel(p->step->matrix, &p->layout, range->matrix,
                             (range->first_row + row) / PANEL_ROWS);
}

/* For blocks that have to be made. NULL if no product needs any. */
uint8_t *infer_cpu_take_panel_room(worker *w, const product *products, int32_t n_products);

/* Blocks of the panel that starts `row` rows into the range: in the packed copy, or made in `room`. A band
 * is made whole, so the range of a matrix that is BY_COLUMN is one band, asked for a chunk at a time. */
const uint8_t *infer_cpu_supply_blocks(uint8_t *room, const product *p, const tile_range *range, int32_t row,
                                       int32_t first_block, int32_t n_blocks);

/* Of whole panels, if the layout has_row_scales. */
void infer_cpu_supply_row_scales(float *out, const product *p, const tile_range *range);

#endif
