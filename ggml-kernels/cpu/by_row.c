#include "cpu/by_row.h"

#include "cpu/weave.h"

/* Some blocks of a panel, and the rows that they are made from or dealt out to. */
typedef struct exchange {
    uint8_t *blocks;
    uint8_t *const *rows;
    const panel_layout *layout;
    int32_t first_block, n_blocks, n_row_blocks;
} exchange;

/* Between up to a piece of items in each row, `in_row` bytes in, and as many arrays, `stride` bytes apart. */
static ALWAYS_INLINE void exchange_band(uint8_t *arrays, intptr_t stride, uint8_t *const *rows, size_t in_row,
                                        int n_items, int item_bytes, bool gathers) {
    const int side = PIECE_BYTES / item_bytes;
    piece square[PIECE_BYTES];
    unrolled_for (int i = 0; i < side; i++)
        square[i] = gathers       ? load_piece(rows[i] + in_row)
                    : i < n_items ? load_piece(arrays + i * stride)
                                  : (piece){0};
    transpose_pieces(square, side, item_bytes, side);
    unrolled_for (int i = 0; i < side; i++) {
        if (!gathers)
            memcpy(rows[i] + in_row, &(piece[]){square[i]}, (size_t)(n_items * item_bytes));
        else if (i < n_items)
            store_piece(arrays + i * stride, square[i]);
    }
}

/* `n_items` arrays, `stride` bytes apart, in each of `n_series` blocks. */
static ALWAYS_INLINE void exchange_series(const exchange *e, size_t in_block, intptr_t stride, size_t in_row,
                                          int32_t n_series, int32_t n_items, int item_bytes, bool gathers) {
    const int side = PIECE_BYTES / item_bytes;
    const intptr_t block_bytes = e->layout->block_bytes;
    for (int band = 0; band < PANEL_ROWS / side; band++) {
        uint8_t *rows[PIECE_BYTES], *block = e->blocks + in_block + band * PIECE_BYTES;
        unrolled_for (int i = 0; i < side; i++)
            rows[i] = e->rows[band * side + i];
        size_t at = in_row;
        for (int32_t s = 0; s < n_series; s++, block += block_bytes, at += (size_t)(n_items * item_bytes)) {
            intptr_t i = 0;
            for (; i + side <= n_items; i += side)
                exchange_band(block + i * stride, stride, rows, at + (size_t)(i * item_bytes), side,
                              item_bytes, gathers);
            if (i < n_items)
                exchange_band(block + i * stride, stride, rows, at + (size_t)(i * item_bytes),
                              (int)(n_items - i), item_bytes, gathers);
        }
    }
}

static ALWAYS_INLINE void exchange_groups(const exchange *e, bool gathers) {
    const int32_t n_lines = e->layout->block_cols / GROUP_COLS * 4;
    exchange_series(e, (size_t)e->layout->header_bytes, LINE_BYTES,
                    (size_t)e->first_block * (size_t)n_lines * 4, e->n_blocks, n_lines, 4, gathers);
}

/* A piece of scales or offsets spans blocks. */
static ALWAYS_INLINE void exchange_headers(const exchange *e, bool gathers) {
    const panel_layout *layout = e->layout;
    const size_t n_halves = 1 + block_shapes[layout->id].has_offset, first = (size_t)e->first_block;
    const size_t n_factors = (size_t)layout->header_bytes / PANEL_ROWS - 2 * n_halves;
    size_t at = (size_t)e->n_row_blocks * (size_t)layout->block_cols / 2;
    for (size_t i = 0; i < n_halves; i++, at += 2 * (size_t)e->n_row_blocks)
        exchange_series(e, i * SCALES_BYTES, layout->block_bytes, at + 2 * first, 1, e->n_blocks, 2, gathers);
    if (n_factors > 0)
        exchange_series(e, n_halves * SCALES_BYTES, PANEL_ROWS, at + n_factors * first, e->n_blocks,
                        (int32_t)n_factors, 1, gathers);
}

static void find_panel_rows(uint8_t *out[PANEL_ROWS], uint8_t *matrix, const panel_layout *layout,
                            int32_t n_cols, int32_t panel) {
    for (int32_t r = 0; r < PANEL_ROWS; r++)
        out[r] = matrix + (size_t)(panel * PANEL_ROWS + r) * packed_row_bytes(layout, n_cols);
}

size_t infer_by_row_bytes(const panel_layout *layout, const tensor_rows *rows) {
    return panel_offset(layout, rows, 1, 0) + PIECE_BYTES;
}

void infer_by_row_pack(uint8_t *matrix, const panel_layout *layout, const tensor_rows *rows, int32_t panel) {
    uint8_t *out[PANEL_ROWS], blocks[MAX_REORDERED_BYTES];
    find_panel_rows(out, matrix, layout, rows->n_cols, panel);
    const int32_t end = count_blocks(layout, rows->n_cols), step = REORDERED_COLS / layout->block_cols;
    for (int32_t first = 0; first < end; first += step) {
        const exchange e = {blocks, out, layout, first, min_i32(step, end - first), end};
        infer_panel_pack(blocks, layout, rows, 0, panel, first, e.n_blocks);
        exchange_groups(&e, false);
        exchange_headers(&e, false);
    }
}

/* One copy for both callers. */
static void gather_headers(const exchange *e) {
    exchange_headers(e, true);
}

void infer_by_row_unpack(uint8_t *blocks, const panel_layout *layout, const op_weight *matrix, int32_t panel,
                         int32_t first_block, int32_t n_blocks) {
    uint8_t *rows[PANEL_ROWS];
    find_panel_rows(rows, matrix->packed, layout, matrix->rows.n_cols, panel);
    const exchange e = {blocks,      rows,     layout,
                        first_block, n_blocks, count_blocks(layout, matrix->rows.n_cols)};
    const size_t row_bytes = packed_row_bytes(layout, matrix->rows.n_cols);
    const size_t block_bytes = (size_t)layout->block_bytes, first = (size_t)first_block * block_bytes;
    for (size_t i = first; i < first + (size_t)n_blocks * block_bytes; i += LINE_BYTES)
        __builtin_prefetch(rows[0] + PANEL_ROWS * row_bytes + i);
    exchange_groups(&e, true);
    gather_headers(&e);
}

void infer_by_row_gather_headers(uint8_t *blocks, const panel_layout *layout, int32_t n_blocks,
                                 const uint8_t *const rows[PANEL_ROWS]) {
    gather_headers(&(exchange){blocks, (uint8_t *const *)rows, layout, 0, n_blocks, n_blocks});
}
