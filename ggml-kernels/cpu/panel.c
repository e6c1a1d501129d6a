#include "cpu/panel.h"

#include <string.h>

enum {
    BLOCKS_AT_ONCE = 8
};

/* ---- Layouts ---- */

static shape_id shape_of(tensor_type type) {
    switch (type) {
    case TYPE_F32: break;
    case TYPE_F16: return FLOAT_16;
    case TYPE_BF16: return FLOAT_B16;
    case TYPE_F8_E4M3: return FLOAT_8;
    case TYPE_Q1_0: return PLAIN_1;
    case TYPE_Q2_0: return PLAIN_2;
    case TYPE_Q4_0: return PLAIN_4;
    case TYPE_Q4_1: return PLAIN_4_OFFSET;
    case TYPE_Q5_0: return PLAIN_5;
    case TYPE_Q5_1: return PLAIN_5_OFFSET;
    case TYPE_Q8_0: return PLAIN_8;
    case TYPE_IQ4_NL: return PLAIN_TABLE;
    case TYPE_MXFP4: return PLAIN_MX;
    case TYPE_NVFP4: return PLAIN_NV;
    case TYPE_TQ2_0: return SUPER_TERNARY;
    case TYPE_Q2_K: return SUPER_2;
    case TYPE_Q3_K: return SUPER_3;
    case TYPE_Q4_K: return SUPER_4;
    case TYPE_Q5_K: return SUPER_5;
    case TYPE_Q6_K: return SUPER_6;
    case TYPE_IQ4_XS: return SUPER_TABLE;
    case TYPE_TQ1_0:
    case TYPE_IQ1_S:
    case TYPE_IQ3_S: return SUPER_BOOK_5;
    case TYPE_IQ1_M:
    case TYPE_IQ3_XXS: return SUPER_BOOK_6;
    case TYPE_IQ2_XXS:
    case TYPE_IQ2_XS:
    case TYPE_IQ2_S: return SUPER_BOOK_7;
    }
    return FLOAT_32;
}

static bool has_six_bit_factors(const code_format *format) {
    return format->has_offset && count_sub_blocks(format) == 8;
}

/* In arrays of a byte per row. */
static int count_header_arrays(const type_info *type) {
    const code_format *format = &type->codes;
    if (format->scales != SCALE_F16)
        return format->sub_block_size ? type->block_size / format->sub_block_size : 1;
    const int n_factors = format->book                  ? count_sub_blocks(format) / 2
                          : has_six_bit_factors(format) ? N_SIX_BIT_ARRAYS
                                                        : count_sub_blocks(format);
    return (format->has_offset ? 4 : 2) + n_factors;
}

static int32_t book_bytes(const codebook *book) {
    static const int32_t sign_bytes[] = {[SIGNS_PER_WEIGHT] = SUPER_GROUPS * LINE_BYTES,
                                         [SIGNS_EVEN] = (SUPER_GROUPS - 1) * LINE_BYTES,
                                         [SIGNS_PER_8] = LINE_BYTES,
                                         [SIGNS_PER_32] = PANEL_ROWS};
    return count_index_groups(book) * book->index_bits * LINE_BYTES + sign_bytes[book->signs];
}

panel_layout infer_panel_layout(const type_info *type) {
    const shape_id id = shape_of(type->type);
    const block_shape *shape = &block_shapes[id];
    const int32_t header_bytes = shape->family == PANEL_FLOAT ? 0 : count_header_arrays(type) * PANEL_ROWS;
    const int32_t code_bytes = shape->has_book ? book_bytes(type->codes.book)
                                               : shape->block_cols / GROUP_COLS * shape->bits * LINE_BYTES;
    return (panel_layout){type, id, shape->block_cols, header_bytes, header_bytes + code_bytes};
}

/* ---- Packing. A `lane` is the address of the row's own bytes in the first line or array. ---- */

static inline void write_plane(uint32_t *lines, const uint32_t *quads, int bits, int plane) {
    for (int quad = 0; bits & plane && quad < GROUP_QUADS; quad++) {
        plane_place place = place_in_plane(bits, plane, quad);
        lines[place.line] |= (quads[quad] >> place.bit_in_code & ((1u << plane) - 1) * EVERY_BYTE)
                             << place.bit_in_line;
    }
}

static inline void write_lines(uint8_t *lane, const uint32_t *words, int n_lines) {
    for (int line = 0; line < n_lines; line++)
        memcpy(lane + line * LINE_BYTES, &words[line], sizeof words[line]);
}

static inline void write_planes(uint8_t *lane, const uint8_t *codes, int bits) {
    uint32_t quads[GROUP_QUADS], lines[8] = {0};
    memcpy(quads, codes, sizeof quads);
    write_plane(lines, quads, bits, 8);
    write_plane(lines, quads, bits, 4);
    write_plane(lines, quads, bits, 2);
    write_plane(lines, quads, bits, 1);
    write_lines(lane, lines, bits);
}

static inline void write_group(uint8_t *lane, const uint8_t *codes, int bits) {
    switch (bits) { /* a constant lets each case unroll */
    case 1: write_planes(lane, codes, 1); break;
    case 2: write_planes(lane, codes, 2); break;
    case 3: write_planes(lane, codes, 3); break;
    case 4: write_planes(lane, codes, 4); break;
    case 5: write_planes(lane, codes, 5); break;
    case 6: write_planes(lane, codes, 6); break;
    case 8: write_planes(lane, codes, 8); break;
    default: break;
    }
}

static void write_indexes(uint8_t *lane, const uint16_t *indexes, const codebook *book) {
    for (int g = 0; g < count_index_groups(book); g++, lane += book->index_bits * LINE_BYTES) {
        uint8_t low[GROUP_COLS], high[GROUP_COLS];
        for (int i = 0; i < GROUP_COLS; i++) {
            low[i] = (uint8_t)indexes[g * GROUP_COLS + i];
            high[i] = (uint8_t)(indexes[g * GROUP_COLS + i] >> 8);
        }
        write_group(lane, low, 8);
        write_group(lane + 8 * LINE_BYTES, high, book->index_bits - 8);
    }
}

/* From four bytes of signs, each for 8 columns. */
static uint32_t sign_word(const uint8_t *signs) {
    const uint32_t bits_to_bytes = 0x00204081;
    uint32_t word = 0;
    for (int k = 0; k < 4; k++)
        for (int half = 0; half < 2; half++)
            word |= ((signs[k] >> 4 * half & 15u) * bits_to_bytes & EVERY_BYTE) << (4 * half + k);
    return word;
}

static void write_signs(uint8_t *out, const uint8_t *signs, sign_kind kind, int32_t row) {
    uint32_t words[SUPER_GROUPS], shared = 0;
    for (int g = 0; kind != SIGNS_NONE && g < SUPER_GROUPS; g++) {
        words[g] = sign_word(signs + 4 * g);
        shared |= kind == SIGNS_PER_8 ? (words[g] & 15) << 4 * g : (words[g] & 1) << g;
    }
    switch (kind) {
    case SIGNS_NONE: break;
    case SIGNS_PER_WEIGHT: write_lines(out + 4 * row, words, SUPER_GROUPS); break;
    case SIGNS_EVEN:
        for (int g = 0; g < SUPER_GROUPS - 1; g++)
            words[g] = (words[g] & 0x0FFFFFFF) | words[SUPER_GROUPS - 1] >> 4 * g << 28;
        write_lines(out + 4 * row, words, SUPER_GROUPS - 1);
        break;
    case SIGNS_PER_8: write_lines(out + 4 * row, &shared, 1); break;
    case SIGNS_PER_32: out[row] = (uint8_t)shared; break;
    }
}

static void write_sub_factors(uint8_t *lane, const block_codes *block, const code_format *format) {
    const int n = count_sub_blocks(format);
    if (format->book) {
        for (int i = 0; i < n / 2; i++)
            lane[i * PANEL_ROWS] =
                (uint8_t)(block->sub_scales[i] / 2 | block->sub_scales[i + n / 2] / 2 << 4);
    } else if (has_six_bit_factors(format)) {
        for (int i = 0; i < N_SIX_BIT_ARRAYS; i++) {
            int own = i < 8 ? block->sub_scales[i] : block->sub_offsets[i - 8];
            int guest = block->sub_offsets[4 + i % 4] >> (i / 4 * 2) & 3;
            lane[i * PANEL_ROWS] = (uint8_t)(own | guest << 6);
        }
    } else {
        for (int i = 0; i < n; i++)
            lane[i * PANEL_ROWS] =
                (uint8_t)(block->sub_scales[i] | (format->has_offset ? block->sub_offsets[i] << 4 : 0));
    }
}

static void write_header(uint8_t *out, const panel_layout *layout, const block_codes *block, int32_t row) {
    const code_format *format = &layout->type->codes;
    switch (format->scales) {
    case SCALE_E8M0: out[row] = (uint8_t)block->scale; break;
    case SCALE_E4M3:
        for (int i = 0; i < layout->header_bytes / PANEL_ROWS; i++)
            out[i * PANEL_ROWS + row] = (uint8_t)block->sub_scales[i];
        break;
    case SCALE_F16:
        memcpy(out + 2 * row, &block->scale, sizeof block->scale);
        if (format->has_offset)
            memcpy(out + SCALES_BYTES + 2 * row, &block->offset, sizeof block->offset);
        if (format->sub_block_size)
            write_sub_factors(out + (1 + format->has_offset) * SCALES_BYTES + row, block, format);
    }
}

static void write_block(uint8_t *out, const panel_layout *layout, const block_codes *block, int32_t row) {
    const codebook *book = layout->type->codes.book;
    const int bits = layout->type->codes.bits, n_groups = layout->block_cols / GROUP_COLS;
    write_header(out, layout, block, row);
    out += layout->header_bytes;
    if (book) {
        write_indexes(out + 4 * row, block->indexes, book);
        write_signs(out + count_index_groups(book) * book->index_bits * LINE_BYTES, block->signs, book->signs,
                    row);
        return;
    }
    for (int g = 0; g < n_groups; g++)
        write_group(out + g * bits * LINE_BYTES + 4 * row, block->codes + g * GROUP_COLS, bits);
}

/* Deals a row's bytes out in pieces of `size`. The last may be short. */
static inline void write_floats(uint8_t *out, const uint8_t *source, int32_t row, size_t n_bytes,
                                size_t size) {
    const size_t whole = n_bytes / size * size;
    out += (size_t)row * size;
    for (size_t i = 0; i < whole; i += size)
        memcpy(out + i * PANEL_ROWS, source + i, size);
    if (whole < n_bytes)
        memcpy(out + whole * PANEL_ROWS, source + whole, n_bytes - whole);
}

/* Fills one row of at most BLOCKS_AT_ONCE blocks from `n_cols` weights of the file. */
static void pack_row(uint8_t *out, const panel_layout *layout, const uint8_t *source, int32_t row,
                     int32_t n_cols) {
    const size_t n_bytes = (size_t)n_cols * (size_t)layout->type->block_bytes;
    switch (layout->id) {
    case FLOAT_8: write_floats(out, source, row, n_bytes, 1); return;
    case FLOAT_16: write_floats(out, source, row, n_bytes, 2); return;
    case FLOAT_B16:
    case FLOAT_32: write_floats(out, source, row, n_bytes, 4); return;
    default: break;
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
