#include "cpu/supply.h"

#include <string.h>

#include "cpu/by_row.h"

static size_t count_panel_room(const product *p) {
    if (is_kept_in_panels(p) || p->order == AS_LIST)
        return 0;
    const int32_t chunk_cols =
        max_i32(p->kernel->chunk_cols, p->batch_kernel ? p->batch_kernel->chunk_cols : 0);
    if (p->order == IN_PANELS || p->order == BY_ROW)
        return panel_bytes(&p->layout, p->rows->n_cols);
    return (p->order == BY_COLUMN ? BAND_PANELS : 1) * panel_bytes(&p->layout, chunk_cols);
}

/* Kernels prefetch past a panel's end, which is very slow where no page was ever mapped. */
uint8_t *infer_cpu_take_panel_room(worker *w, const product *products, int32_t n_products) {
    size_t n_bytes = 0;
    for (const product *p = products; p < products + n_products; p++)
        if (count_panel_room(p) > n_bytes)
            n_bytes = count_panel_room(p);
    if (n_bytes == 0)
        return NULL;
    uint8_t *room = scratch_take(&w->own, 1, n_bytes + PREFETCH_REACH);
    for (size_t i = 0; room && i < n_bytes + PREFETCH_REACH; i += PREFETCH_STREAM_BYTES)
        room[i] = 0;
    return room;
}

const uint8_t *infer_cpu_supply_blocks(uint8_t *room, const product *p, const tile_range *range, int32_t row,
                                       int32_t first_block, int32_t n_blocks) {
    const int32_t panel = (range->first_row + row) / PANEL_ROWS;
    const op_weight *matrix = p->step->matrix;
    if (is_kept_in_panels(p))
        return (const uint8_t *)matrix->packed + panel_offset(&p->layout, p->rows, range->matrix, panel) +
               block_offset(&p->layout, first_block);
    switch (p->order) {
    case AS_LIST: break; /* see multiply_listed */
    case AS_BITMASK:
        p->table->spread_bitmask(room, &p->layout, sparse_panel_at(p, range, row), first_block, n_blocks);
        break;
    case IN_PANELS:
        infer_panel_pack(room, &p->layout, p->rows, range->matrix, panel, first_block, n_blocks);
        break;
    case BY_ROW: infer_by_row_unpack(room, &p->layout, matrix, panel, first_block, n_blocks); break;
    case BY_COLUMN:
        if (row == 0)
            infer_by_column_unpack(room, &p->layout, matrix, panel / BAND_PANELS, first_block, n_blocks);
        return room + (size_t)(panel % BAND_PANELS) * block_offset(&p->layout, n_blocks);
    }
    return room;
}

void infer_cpu_supply_row_scales(float *out, const product *p, const tile_range *range) {
    const uint8_t *packed = p->step->matrix->packed;
    for (int32_t row = 0; row < range->n_rows; row += PANEL_ROWS) {
        const int32_t panel = (range->first_row + row) / PANEL_ROWS;
        if (packed)
            memcpy(out + row, packed + panel_offset(&p->layout, p->rows, range->matrix, panel),
                   PANEL_ROWS * sizeof *out);
        else
            infer_panel_pack_scales(out + row, p->rows, range->matrix, panel);
    }
}
