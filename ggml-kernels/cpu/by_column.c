#include "cpu/by_column.h"

#include "cpu/weave.h"

enum {
    LINE_COLS = 8 /* whose codes a line of a panel holds */
};

static size_t band_bytes(const panel_layout *layout, const tensor_rows *rows) {
    return BAND_PANELS * panel_bytes(layout, rows->n_cols);
}

band_place infer_by_column_place(const panel_layout *layout, const tensor_rows *rows, int32_t band) {
    const int32_t within = band % STRIP_BANDS, first = band - within;
    const size_t n_bands = (size_t)min_i32(STRIP_BANDS, count_bands(rows->n_rows) - first);
    const size_t strip = (size_t)first * band_bytes(layout, rows);
    const size_t header_bytes = BAND_PANELS * (size_t)layout->header_bytes;
    return (band_place){.headers = strip + (size_t)within * header_bytes,
                        .lines = strip + n_bands * header_bytes + (size_t)within * LINE_BYTES,
                        .column_bytes = n_bands * LINE_BYTES,
                        .block_bytes = n_bands * BAND_PANELS * (size_t)layout->block_bytes,
                        .n_left = (int32_t)n_bands - within};
}

size_t infer_by_column_bytes(const panel_layout *layout, const tensor_rows *rows) {
    return (size_t)count_bands(rows->n_rows) * band_bytes(layout, rows);
}

/* Trades the high nibbles of one for the low nibbles of the other. */
static ALWAYS_INLINE void trade_nibbles(piece *first, piece *second) {
    const piece difference = (*first >> 4 ^ *second) & 15 * EVERY_BYTE;
    *first ^= difference << 4;
    *second ^= difference;
}

/* Between a piece of the lines of eight columns, and the same piece of one line of each panel. */
static ALWAYS_INLINE void exchange_pieces(uint8_t *panels, size_t panel_stride, uint8_t *columns,
                                          size_t column_stride, bool unpacks) {
    piece quads[2][4];
    unrolled_for (size_t i = 0; i < LINE_COLS; i++)
        quads[i / 4][i % 4] =
            load_piece(unpacks ? columns + i * column_stride : panels + (i % 4 * 2 + i / 4) * panel_stride);
    unrolled_for (int q = 0; q < 2; q++)
        if (unpacks)
            transpose_pieces(quads[q], 4, 1, 4);
    unrolled_for (int m = 0; m < 4; m++)
        trade_nibbles(&quads[0][m], &quads[1][m]);
    unrolled_for (int q = 0; q < 2; q++)
        if (!unpacks)
            transpose_pieces(quads[q], 4, 1, 16);
    unrolled_for (size_t i = 0; i < LINE_COLS; i++)
        store_piece(unpacks ? panels + (i % 4 * 2 + i / 4) * panel_stride : columns + i * column_stride,
                    quads[i / 4][i % 4]);
}

static ALWAYS_INLINE void exchange_blocks(uint8_t *panels, const panel_layout *layout, uint8_t *matrix,
                                          band_place place, int32_t first_block, int32_t n_blocks,
                                          bool unpacks) {
    const size_t header_bytes = (size_t)layout->header_bytes, block_bytes = (size_t)layout->block_bytes;
    const size_t panel_stride = (size_t)n_blocks * block_bytes;
    matrix += (size_t)first_block * place.block_bytes;
    for (; n_blocks > 0; n_blocks--, panels += block_bytes, matrix += place.block_bytes) {
        for (size_t p = 0; p < BAND_PANELS; p++)
            for (size_t i = 0; i < header_bytes; i += PIECE_BYTES) {
                uint8_t *in_panel = panels + p * panel_stride + i;
                uint8_t *in_band = matrix + place.headers + p * header_bytes + i;
                store_piece(unpacks ? in_panel : in_band, load_piece(unpacks ? in_band : in_panel));
            }
        uint8_t *columns = matrix + place.lines;
        for (size_t line = header_bytes; line < block_bytes; line += LINE_BYTES) {
            unrolled_for (size_t i = 0; i < LINE_COLS; i++)
                __builtin_prefetch(columns + place.block_bytes + i * place.column_bytes);
            for (size_t i = 0; i < LINE_BYTES; i += PIECE_BYTES)
                exchange_pieces(panels + line + i, panel_stride, columns + i, place.column_bytes, unpacks);
            columns += LINE_COLS * place.column_bytes;
        }
    }
}

void infer_by_column_pack(uint8_t *matrix, const panel_layout *layout, const tensor_rows *rows,
                          int32_t band) {
    const band_place place = infer_by_column_place(layout, rows, band);
    const int32_t n_panels = min_i32(BAND_PANELS, count_panels(rows->n_rows) - band * BAND_PANELS);
    const int32_t end = count_blocks(layout, rows->n_cols), step = REORDERED_COLS / layout->block_cols;
    uint8_t panels[BAND_PANELS * MAX_REORDERED_BYTES];
    for (int32_t first = 0; first < end; first += step) {
        const int32_t n_blocks = min_i32(step, end - first);
        const size_t n_bytes = block_offset(layout, n_blocks);
        for (int32_t p = 0; p < n_panels; p++)
            infer_panel_pack(panels + (size_t)p * n_bytes, layout, rows, 0, band * BAND_PANELS + p, first,
                             n_blocks);
        memset(panels + (size_t)n_panels * n_bytes, 0, (size_t)(BAND_PANELS - n_panels) * n_bytes);
        exchange_blocks(panels, layout, matrix, place, first, n_blocks, false);
    }
}

void infer_by_column_unpack(uint8_t *panels, const panel_layout *layout, const op_weight *matrix,
                            int32_t band, int32_t first_block, int32_t n_blocks) {
    exchange_blocks(panels, layout, matrix->packed, infer_by_column_place(layout, &matrix->rows, band),
                    first_block, n_blocks, true);
}
