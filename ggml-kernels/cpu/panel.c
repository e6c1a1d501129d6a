#include "cpu/panel.h"

#include <string.h>

#include "formats/half.h"

enum {
    N_SIX_BIT_ARRAYS = 12,
    BLOCKS_AT_ONCE = 8
};

static int count_sub_blocks(const code_format *format) {
    return SUPER_COLS / format->sub_block_size;
}

static bool has_six_bit_factors(const code_format *format) {
    return format->has_offset && count_sub_blocks(format) == 8;
}

panel_layout infer_panel_layout(const type_info *type) {
    const code_format *codes = &type->codes;
    if (codes->bits == 0)
        return (panel_layout){type,       PANEL_FLOAT, 0,
                              GROUP_COLS, 0,           GROUP_COLS * PANEL_ROWS * type->block_bytes};

    panel_layout layout = {type, codes->sub_block_size ? PANEL_SUPER : PANEL_PLAIN,
                           codes->levels ? TABLE_CODES : codes->bits, type->block_size,
                           codes->has_offset ? 2 * SCALES_BYTES : SCALES_BYTES};
    if (layout.family == PANEL_SUPER)
        layout.header_bytes +=
            (has_six_bit_factors(codes) ? N_SIX_BIT_ARRAYS : count_sub_blocks(codes)) * PANEL_ROWS;
    layout.block_bytes = layout.header_bytes + layout.block_cols / GROUP_COLS * codes->bits * LINE_BYTES;
    return layout;
}

/* ---- Packing. The writers take the address of the row's own bytes in the first line or array. ---- */

static inline void write_plane(uint32_t *lines, const uint32_t *quads, int bits, int plane) {
    for (int quad = 0; bits & plane && quad < GROUP_QUADS; quad++) {
        plane_place place = place_in_plane(bits, plane, quad);
        lines[place.line] |= (quads[quad] >> place.bit_in_code & ((1u << plane) - 1) * EVERY_BYTE)
                             << place.bit_in_line;
    }
}

static inline void write_group(uint8_t *lane, const uint8_t *codes, int bits) {
    uint32_t quads[GROUP_QUADS], lines[8] = {0};
    memcpy(quads, codes, sizeof quads);
    write_plane(lines, quads, bits, 8);
    write_plane(lines, quads, bits, 4);
    write_plane(lines, quads, bits, 2);
    write_plane(lines, quads, bits, 1);
    for (int line = 0; line < bits; line++)
        memcpy(lane + line * LINE_BYTES, &lines[line], sizeof lines[line]);
}

static void write_sub_factors(uint8_t *lane, const block_codes *block, const code_format *format) {
    if (!has_six_bit_factors(format)) {
        for (int i = 0; i < count_sub_blocks(format); i++)
            lane[i * PANEL_ROWS] =
                (uint8_t)(block->sub_scales[i] | (format->has_offset ? block->sub_offsets[i] << 4 : 0));
        return;
    }
    for (int i = 0; i < N_SIX_BIT_ARRAYS; i++) {
        int own = i < 8 ? block->sub_scales[i] : block->sub_offsets[i - 8];
        int guest = block->sub_offsets[4 + i % 4] >> (i / 4 * 2) & 3;
        lane[i * PANEL_ROWS] = (uint8_t)(own | guest << 6);
    }
}

static void write_block(uint8_t *out, const panel_layout *layout, const block_codes *block, int32_t row) {
    const code_format format = layout->type->codes;
    memcpy(out + 2 * row, &block->scale, sizeof block->scale);
    if (format.has_offset)
        memcpy(out + SCALES_BYTES + 2 * row, &block->offset, sizeof block->offset);
    if (layout->family == PANEL_SUPER)
        write_sub_factors(out + (1 + format.has_offset) * SCALES_BYTES + row, block, &format);

    uint8_t *lane = out + layout->header_bytes + 4 * row;
    for (int col = 0; col < layout->block_cols; col += GROUP_COLS, lane += format.bits * LINE_BYTES) {
        switch (format.bits) { /* a constant lets each case unroll */
        case 2: write_group(lane, block->codes + col, 2); break;
        case 3: write_group(lane, block->codes + col, 3); break;
        case 4: write_group(lane, block->codes + col, 4); break;
        case 5: write_group(lane, block->codes + col, 5); break;
        case 6: write_group(lane, block->codes + col, 6); break;
        default: write_group(lane, block->codes + col, 8); break;
        }
    }
}

static inline void write_floats(uint8_t *out, const uint8_t *source, int32_t row, int32_t n_cols,
                                size_t size) {
    for (int32_t col = 0; col < n_cols; col++)
        memcpy(out + (size_t)(col * PANEL_ROWS + row) * size, source + (size_t)col * size, size);
}

/* Fills one row of at most BLOCKS_AT_ONCE blocks from `n_cols` weights of the file. */
static void pack_row(uint8_t *out, const panel_layout *layout, const uint8_t *source, int32_t row,
                     int32_t n_cols) {
    if (layout->family == PANEL_FLOAT) {
        layout->type->block_bytes == 2 ? write_floats(out, source, row, n_cols, 2)
                                       : write_floats(out, source, row, n_cols, 4);
        return;
    }
    block_codes blocks[BLOCKS_AT_ONCE];
    int32_t n_blocks = n_cols / layout->block_cols;
    layout->type->unpack(blocks, source, (size_t)n_blocks);
    for (int32_t b = 0; b < n_blocks; b++)
        write_block(out + b * layout->block_bytes, layout, &blocks[b], row);
}

void infer_panel_pack(uint8_t *out, const panel_layout *layout, const tensor_rows *rows, int32_t matrix,
                      int32_t panel, int32_t first_block, int32_t n_blocks) {
    const uint8_t *sources[PANEL_ROWS];
    int32_t n_rows = 0;
    for (int32_t row = panel * PANEL_ROWS; row < rows->n_rows && n_rows < PANEL_ROWS; row++)
        sources[n_rows++] = tensor_row(rows, (size_t)matrix * (size_t)rows->n_rows + (size_t)row);

    int32_t first_col = first_block * layout->block_cols, end_col = first_col + n_blocks * layout->block_cols;
    if (n_rows < PANEL_ROWS || end_col > rows->n_cols)
        memset(out, 0, (size_t)n_blocks * (size_t)layout->block_bytes);
    end_col = end_col < rows->n_cols ? end_col : rows->n_cols;

    /* A few blocks at a time, so that they stay in the first cache while all rows visit them. */
    int32_t step = BLOCKS_AT_ONCE * layout->block_cols;
    for (int32_t col = first_col; col < end_col; col += step, out += BLOCKS_AT_ONCE * layout->block_bytes) {
        size_t offset = type_row_bytes(layout->type, (size_t)col);
        for (int32_t row = 0; row < n_rows; row++)
            pack_row(out, layout, sources[row] + offset, row, end_col - col < step ? end_col - col : step);
    }
}

/* ---- Reading back ---- */

static void read_group(uint8_t *codes, const uint8_t *lane, int bits) {
    uint32_t quads[GROUP_QUADS] = {0};
    for (int plane = 8; plane > 0; plane /= 2) {
        for (int quad = 0; bits & plane && quad < GROUP_QUADS; quad++) {
            plane_place place = place_in_plane(bits, plane, quad);
            uint32_t line;
            memcpy(&line, lane + place.line * LINE_BYTES, sizeof line);
            quads[quad] |= (line >> place.bit_in_line & ((1u << plane) - 1) * EVERY_BYTE)
                           << place.bit_in_code;
        }
    }
    memcpy(codes, quads, sizeof quads);
}

/* The sub-offsets start as zeros. */
static void read_sub_factors(block_codes *block, const uint8_t *lane, const code_format *format) {
    if (!has_six_bit_factors(format)) {
        for (int i = 0; i < count_sub_blocks(format); i++) {
            block->sub_scales[i] = (int8_t)(lane[i * PANEL_ROWS] & (format->has_offset ? 0x0F : 0xFF));
            block->sub_offsets[i] = (int8_t)(lane[i * PANEL_ROWS] >> 4);
        }
        return;
    }
    for (int i = 0; i < N_SIX_BIT_ARRAYS; i++) {
        int8_t *own = i < 8 ? &block->sub_scales[i] : &block->sub_offsets[i - 8];
        *own = (int8_t)(lane[i * PANEL_ROWS] & 63);
        block->sub_offsets[4 + i % 4] |= (int8_t)(lane[i * PANEL_ROWS] >> 6 << (i / 4 * 2));
    }
}

static void read_block(block_codes *out, const panel_layout *layout, const uint8_t *block, int32_t row) {
    const code_format format = layout->type->codes;
    memcpy(&out->scale, block + 2 * row, sizeof out->scale);

    if (format.has_offset)
        memcpy(&out->offset, block + SCALES_BYTES + 2 * row, sizeof out->offset);

    if (layout->family == PANEL_SUPER)
        read_sub_factors(out, block + (1 + format.has_offset) * SCALES_BYTES + row, &format);

    const uint8_t *lane = block + layout->header_bytes + 4 * row;
    for (int col = 0; col < layout->block_cols; col += GROUP_COLS, lane += format.bits * LINE_BYTES)
        read_group(out->codes + col, lane, format.bits);
}

void infer_panel_decode_row(float *out, const panel_layout *layout, const uint8_t *blocks, int32_t row,
                            int32_t n_cols) {
    const type_info *type = layout->type;
    if (layout->family == PANEL_FLOAT) {
        for (int32_t col = 0; col < n_cols; col++)
            infer_decode_row(out + col, type, blocks + (size_t)(col * PANEL_ROWS + row) * type->block_bytes,
                             1);
        return;
    }
    for (int32_t col = 0; col < n_cols; col += layout->block_cols, blocks += layout->block_bytes) {
        block_codes block = {0};
        read_block(&block, layout, blocks, row);
        infer_decode_codes(out + col, type, &block);
    }
}
