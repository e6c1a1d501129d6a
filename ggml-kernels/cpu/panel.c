#include "cpu/panel.h"

#include <stdlib.h>
#include <string.h>

#include "cpu/weave.h"

#include "formats/sparse.h"

enum {
    MAX_INDEX_BITS = 13,
    BLOCKS_AT_ONCE = 8,
    SLICE_ROWS = 4 /* packed together, in the lanes of a vector that any processor has */
};

/* ---- Layouts ---- */

static shape_id shape_of(tensor_type type) {
    switch (type) {
    case TYPE_F32:
    case LAST_SPARSE_TYPE: break;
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
    case TYPE_NF4: return PLAIN_TABLE_64;
    case TYPE_MXFP4: return PLAIN_MX;
    case TYPE_NVFP4: return PLAIN_NV;
    case TYPE_I2_S:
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
    case TYPE_W4A4: return STEPPED_4;
    case TYPE_W4A8: return STEPPED_4_OFFSET;
    case TYPE_HIGGS2: return STEPPED_TABLE_2;
    case TYPE_HIGGS3: return STEPPED_TABLE_3;
    case TYPE_HIGGS4: return STEPPED_TABLE_4;
    }
    return FLOAT_32;
}

static ALWAYS_INLINE bool has_six_bit_factors(const block_shape *shape) {
    return shape->family == PANEL_SUPER && shape->has_offset && shape->run_cols == 32;
}

/* In arrays of a byte per row. */
static int count_header_arrays(const type_info *type, const block_shape *shape) {
    const code_format *format = &type->codes;
    if (shape->family == PANEL_STEPPED)
        return 1 + STEPPED_GROUPS * has_quad_signs(shape);
    if (format->scales != SCALE_F16)
        return format->sub_block_size ? type->block_size / format->sub_block_size : 1;
    const int n_factors = format->book                 ? count_sub_blocks(format) / 2
                          : has_six_bit_factors(shape) ? N_SIX_BIT_ARRAYS
                                                       : count_sub_blocks(format);
    return (format->has_offset ? 4 : 2) + n_factors;
}

static int32_t index_bytes(const codebook *book) {
    return count_index_groups(book) * book->index_bits * LINE_BYTES;
}

static int32_t book_bytes(const codebook *book) {
    static const int32_t sign_bytes[] = {[SIGNS_PER_WEIGHT] = SUPER_GROUPS * LINE_BYTES,
                                         [SIGNS_EVEN] = (SUPER_GROUPS - 1) * LINE_BYTES,
                                         [SIGNS_PER_8] = LINE_BYTES,
                                         [SIGNS_PER_32] = PANEL_ROWS};
    return index_bytes(book) + sign_bytes[book->signs];
}

panel_layout infer_panel_layout(const type_info *type) {
    type = type_dense(type);
    const shape_id id = shape_of(type->type);
    const block_shape *shape = &block_shapes[id];
    const int32_t header_bytes =
        shape->family == PANEL_FLOAT ? 0 : count_header_arrays(type, shape) * PANEL_ROWS;
    const int32_t code_bytes =
        shape->has_book ? book_bytes(type->codes.book) : count_groups(shape) * group_bytes(shape);
    return (panel_layout){type, id, shape->block_cols, header_bytes, header_bytes + code_bytes};
}

/* ---- Packing. A `lane` is the address of the row's own bytes in the first line or array. ---- */

/* Four quads of each row become one vector per quad. Rows are `stride` bytes apart. */
static ALWAYS_INLINE void transpose_quads(piece *quads, const uint8_t *codes, size_t stride) {
    unrolled_for (int r = 0; r < SLICE_ROWS; r++)
        quads[r] = load_piece(codes + r * stride);
    transpose_pieces(quads, SLICE_ROWS, 4, SLICE_ROWS);
}

static ALWAYS_INLINE void write_groups(uint8_t *lane, const uint8_t *codes, size_t stride, int n_groups,
                                       int bits) {
    for (; n_groups > 0; n_groups--, codes += GROUP_COLS, lane += bits * LINE_BYTES) {
        piece quads[GROUP_QUADS], lines[8] = {0};
        transpose_quads(quads, codes, stride);
        transpose_quads(quads + 4, codes + 16, stride);
        unrolled_for (int plane = 8; plane > 0; plane /= 2) {
            const uint32_t mask = plane == bits ? UINT32_MAX : ((1u << plane) - 1) * EVERY_BYTE;
            unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
                const plane_place place = place_in_plane(bits, plane, quad);
                if (bits & plane)
                    lines[place.line] |= (quads[quad] >> place.bit_in_code & mask) << place.bit_in_line;
            }
        }
        unrolled_for (int line = 0; line < bits; line++)
            memcpy(lane + line * LINE_BYTES, &lines[line], sizeof lines[line]);
    }
}

/* A few blocks of each row of a slice. */
typedef struct slice {
    block_codes rows[SLICE_ROWS][BLOCKS_AT_ONCE];
} slice;

static void write_indexes(uint8_t *lane, const slice *blocks, int32_t b, const codebook *book) {
    for (int g = 0; g < count_index_groups(book); g++, lane += book->index_bits * LINE_BYTES) {
        uint8_t low[SLICE_ROWS * GROUP_COLS], high[SLICE_ROWS * GROUP_COLS];
        for (int r = 0; r < SLICE_ROWS; r++) {
            const uint16_t *indexes = blocks->rows[r][b].indexes + g * GROUP_COLS;
            for (int i = 0; i < GROUP_COLS; i++) {
                low[r * GROUP_COLS + i] = (uint8_t)indexes[i];
                high[r * GROUP_COLS + i] = (uint8_t)(indexes[i] >> 8);
            }
        }
        write_groups(lane, low, GROUP_COLS, 1, 8);
        unrolled_for (int bits = 1; bits <= MAX_INDEX_BITS - 8; bits++) /* makes the count a constant */
            if (bits == book->index_bits - 8)
                write_groups(lane + 8 * LINE_BYTES, high, GROUP_COLS, 1, bits);
    }
}

static inline void write_lines(uint8_t *lane, const uint32_t *words, int n_lines) {
    for (int line = 0; line < n_lines; line++)
        memcpy(lane + line * LINE_BYTES, &words[line], sizeof words[line]);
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

static ALWAYS_INLINE void write_sub_factors(uint8_t *restrict lane, const block_codes *restrict block,
                                            int n_stored, const block_shape *shape) {
    if (shape->has_book) {
        for (int i = 0; i < n_stored / 2; i++)
            lane[i * PANEL_ROWS] =
                (uint8_t)(block->sub_scales[i] >> 1 | block->sub_scales[i + n_stored / 2] >> 1 << 4);
    } else if (has_six_bit_factors(shape)) {
        unrolled_for (int i = 0; i < N_SIX_BIT_ARRAYS; i++) {
            int own = i < 8 ? block->sub_scales[i] : block->sub_offsets[i - 8];
            int guest = block->sub_offsets[4 + i % 4] >> (i / 4 * 2) & 3;
            lane[i * PANEL_ROWS] = (uint8_t)(own | guest << 6);
        }
    } else if (n_stored > 0) {
        unrolled_for (int i = 0; i < count_block_runs(shape); i++)
            lane[i * PANEL_ROWS] =
                (uint8_t)(block->sub_scales[i] | (shape->has_offset ? block->sub_offsets[i] << 4 : 0));
    }
}

static ALWAYS_INLINE void write_step(uint8_t *restrict lane, const block_codes *restrict block,
                                     const block_shape *shape) {
    const int8_t step = block->sub_scales[0];
    if (!has_quad_signs(shape)) {
        lane[0] = (uint8_t)(shape->has_offset ? step - 1 + 16 * block->sub_offsets[0] : step);
        return;
    }
    lane[0] = (uint8_t)abs(step);
    unrolled_for (int g = 0; g < STEPPED_GROUPS; g++) {
        int signs = 0;
        unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++)
            signs |= (block->sub_scales[g * GROUP_QUADS + quad] < 0) << sign_place(shape->bits, quad);
        lane[(1 + g) * PANEL_ROWS] = (uint8_t)signs;
    }
}

static ALWAYS_INLINE void write_header(uint8_t *out, const block_codes *block, int32_t row, int n_sub_blocks,
                                       const block_shape *shape) {
    switch (shape->scales) {
    case SCALE_ROW: write_step(out + row, block, shape); break;
    case SCALE_E8M0: out[row] = (uint8_t)block->scale; break;
    case SCALE_E4M3:
        unrolled_for (int run = 0; run < shape->block_cols / shape->run_cols; run++)
            out[run * PANEL_ROWS + row] = (uint8_t)block->sub_scales[run];
        break;
    case SCALE_F16:
        memcpy(out + 2 * row, &block->scale, sizeof block->scale);
        if (shape->has_offset)
            memcpy(out + SCALES_BYTES + 2 * row, &block->offset, sizeof block->offset);
        if (shape->family == PANEL_SUPER)
            write_sub_factors(out + (1 + shape->has_offset) * SCALES_BYTES + row, block, n_sub_blocks, shape);
    }
}

/* `row` is the slice's first. */
static ALWAYS_INLINE void write_slice(uint8_t *out, const panel_layout *layout, const slice *blocks,
                                      int32_t n_blocks, int32_t row, const block_shape *shape) {
    const codebook *book = layout->type->codes.book;
    const int32_t header_bytes = layout->header_bytes, block_bytes = layout->block_bytes;
    const int n_sub_blocks = count_sub_blocks(&layout->type->codes);
    for (int32_t b = 0; b < n_blocks; b++, out += block_bytes) {
        unrolled_for (int r = 0; r < SLICE_ROWS; r++)
            write_header(out, &blocks->rows[r][b], row + r, n_sub_blocks, shape);
        if (!shape->has_book) {
            write_groups(out + header_bytes + 4 * row, (const uint8_t *)blocks + b * sizeof(block_codes),
                         sizeof blocks->rows[0], count_groups(shape), shape->bits);
            continue;
        }
        write_indexes(out + header_bytes + 4 * row, blocks, b, book);
        for (int r = 0; r < SLICE_ROWS; r++)
            write_signs(out + header_bytes + index_bytes(book), blocks->rows[r][b].signs, book->signs,
                        row + r);
    }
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

/* The rows of one panel in the file, from some column on. */
typedef struct panel_source {
    const uint8_t *rows[PANEL_ROWS];
    size_t next_panel; /* the bytes from each to the row that takes its place there, as a rule */
    int32_t n_rows;
} panel_source;

/* At most BLOCKS_AT_ONCE. */
static void pack_blocks(uint8_t *out, const panel_layout *layout, const panel_source *source,
                        int32_t n_blocks) {
    const size_t n_bytes = (size_t)n_blocks * (size_t)layout->type->block_bytes;
    for (int32_t row = 0; row < PANEL_ROWS; row += SLICE_ROWS) {
        slice blocks;
        for (int r = 0; r < SLICE_ROWS; r++) {
            if (row + r >= source->n_rows) {
                memset(blocks.rows[r], 0, sizeof blocks.rows[r]);
                continue;
            }
            layout->type->unpack(blocks.rows[r], source->rows[row + r], (size_t)n_blocks);
            /* Sixteen short streams defeat the hardware's prefetcher. */
            for (size_t i = 0; i < n_bytes; i += LINE_BYTES)
                __builtin_prefetch(source->rows[row + r] + source->next_panel + i, 0, 2);
        }
        WITH_PLAIN_SHAPE(layout->id, write_slice, out, layout, &blocks, n_blocks, row)
        WITH_SUPER_SHAPE(layout->id, write_slice, out, layout, &blocks, n_blocks, row)
        WITH_STEPPED_SHAPE(layout->id, write_slice, out, layout, &blocks, n_blocks, row)
    }
}

static void pack_floats(uint8_t *out, const panel_layout *layout, const panel_source *source,
                        int32_t n_cols) {
    const size_t n_bytes = type_row_bytes(layout->type, (size_t)n_cols);
    if (source->n_rows < PANEL_ROWS || n_cols % GROUP_COLS != 0)
        memset(out, 0, panel_bytes(layout, n_cols));
    for (int32_t row = 0; row < source->n_rows; row++) {
        switch (layout->id) {
        case FLOAT_8: write_floats(out, source->rows[row], row, n_bytes, 1); break;
        case FLOAT_16: write_floats(out, source->rows[row], row, n_bytes, 2); break;
        default: write_floats(out, source->rows[row], row, n_bytes, 4); break;
        }
    }
}

void infer_panel_pack(uint8_t *out, const panel_layout *layout, const tensor_rows *rows, int32_t matrix,
                      int32_t panel, int32_t first_block, int32_t n_blocks) {
    panel_source source = {.next_panel = PANEL_ROWS * type_row_bytes(layout->type, (size_t)rows->n_cols),
                           .n_rows = min_i32(PANEL_ROWS, rows->n_rows - panel * PANEL_ROWS)};
    const size_t first_row = (size_t)matrix * (size_t)rows->n_rows + (size_t)panel * PANEL_ROWS;
    const int32_t first_col = first_block * layout->block_cols, step = BLOCKS_AT_ONCE * layout->block_cols;
    const int32_t end_col = min_i32(first_col + n_blocks * layout->block_cols, rows->n_cols);
    const size_t step_bytes = type_row_bytes(layout->type, (size_t)step) - type_header_bytes(layout->type);
    sparse_reader readers[PANEL_ROWS];
    uint8_t spread[PANEL_ROWS][BLOCKS_AT_ONCE * MAX_SPARSE_GROUP_BYTES];
    const bool is_sparse = type_is_sparse(rows->type);
    for (int32_t r = 0; r < source.n_rows; r++) {
        const uint8_t *row = tensor_row(rows, first_row + (size_t)r);
        if (is_sparse)
            readers[r] = infer_sparse_open(rows->type, row, (size_t)rows->n_cols, (size_t)first_block);
        source.rows[r] = is_sparse ? spread[r] : row + type_row_bytes(layout->type, (size_t)first_col);
    }

    /* A few blocks at a time, so that they stay in the first cache while all rows visit them. */
    for (int32_t col = first_col; col < end_col; col += step, out += BLOCKS_AT_ONCE * layout->block_bytes) {
        const int32_t n_cols = min_i32(step, end_col - col);
        for (int32_t r = 0; r < source.n_rows; r++)
            if (is_sparse)
                infer_sparse_read(spread[r], &readers[r], (size_t)n_cols / SPARSE_GROUP_COLS);
            else if (col > first_col)
                source.rows[r] += step_bytes;
        if (block_shapes[layout->id].family == PANEL_FLOAT)
            pack_floats(out, layout, &source, n_cols);
        else
            pack_blocks(out, layout, &source, count_blocks(layout, n_cols));
    }
}

void infer_panel_pack_scales(float out[PANEL_ROWS], const tensor_rows *rows, int32_t matrix, int32_t panel) {
    const size_t first_row = (size_t)matrix * (size_t)rows->n_rows + (size_t)panel * PANEL_ROWS;
    for (int32_t r = 0; r < PANEL_ROWS; r++)
        out[r] = panel * PANEL_ROWS + r < rows->n_rows
                     ? type_row_scale(rows->type, tensor_row(rows, first_row + (size_t)r))
                     : 0;
}
