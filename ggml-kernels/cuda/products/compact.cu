/* Packs rows of a file into compact blocks, on the host. */
#include "cuda/products/compact.cuh"

#include <string.h>

extern "C" {
#include "formats/half.h"
}

namespace infer {
namespace {

constexpr int MAX_STRING_WORDS = LANE_OCTETS; /* at 4 bits a weight */

/* The strings of one block, before they are interleaved. Fields are added to zeros. */
struct block_strings {
    uint32_t words[N_COMPACT_PARTS][WARP_LANES][MAX_STRING_WORDS + 1];

    void put_field(compact_part part, int lane, int start, uint32_t field) {
        const uint64_t shifted = (uint64_t)field << start % 32;
        words[part][lane][start / 32] |= (uint32_t)shifted;
        words[part][lane][start / 32 + 1] |= (uint32_t)(shifted >> 32);
    }

    /* Up to 16 bits, among the first or the second members of pairs. */
    void put_member(compact_part part, int lane, int start, int member, uint32_t field) {
        const uint32_t shifted = field << start % 16;
        words[part][lane][start / 16] |= (shifted & 0xFFFF) << 16 * member;
        words[part][lane][start / 16 + 1] |= shifted >> 16 << 16 * member;
    }

    void store(uint8_t *block, const compact_layout &layout) const {
        for (int i = 0; i < N_COMPACT_PARTS; i++) {
            const part_layout part = layout.parts[i];
            for (int word = 0; 2 * word < part.n_halves; word++)
                for (int lane = 0; lane < WARP_LANES; lane += 1 << part.sharing)
                    if (part.is_whole(word))
                        memcpy(part.find(block, word, lane), &words[i][lane][word], 4);
                    else
                        memcpy(part.find(block, word, lane), &words[i][lane][word], 2);
        }
    }
};

/* `count` codes, one from every `stride`, side by side. */
uint32_t join_codes(const uint8_t *codes, int count, int stride, int bits) {
    uint32_t joined = 0;
    for (int i = 0; i < count; i++)
        joined |= (uint32_t)codes[i * stride] << i * bits;
    return joined;
}

/* The file's blocks for one row of one of ours. */
struct row_piece {
    const type_info &type;
    const compact_shape &shape;
    int row;

    /* `first` is the octet's place in `fields`. */
    void put_octet(block_strings &out, int lane, int octet, const block_codes &fields, int first) const {
        if (!shape.entry_size) {
            for (int member = 0; member < 2; member++)
                out.put_member(CODES, lane, 4 * octet * shape.bits, member,
                               join_codes(fields.codes + first + member, 4, 2, shape.bits));
            return;
        }
        const int n_entries = shape.octet_entries();
        for (int i = 0; i < n_entries; i++)
            out.put_field(CODES, lane, (octet * n_entries + i) * shape.bits,
                          type.codes.book ? fields.indexes[first / 8 * n_entries + i]
                                          : join_codes(fields.codes + first + i * shape.entry_size,
                                                       shape.entry_size, 1, type.codes.bits));
        if (shape.has_signs_per_weight()) {
            const uint32_t signs = fields.signs[first / 8] * 0x8001u; /* bit i + 1 lands 16 above bit i */
            for (int j = 0; j < 4; j++)
                out.words[SIGNS][lane][j] |= (signs >> 2 * j & 0x10001) << octet;
        } else if (shape.signs != SIGNS_NONE) {
            out.put_field(SIGNS, lane, octet, fields.signs[first / 8] & 1);
        }
    }

    void put_sub_factors(block_strings &out, int lane, int group, const block_codes &fields,
                         int sub_block) const {
        const int8_t sub_scale = fields.sub_scales[sub_block];
        const int bits = shape.sub_scale_bits();
        const bool is_signed = bits == 8 && shape.n_scales > 0;
        const int stored = shape.has_odd_sub_scales() ? sub_scale / 2 : sub_scale + (is_signed ? 128 : 0);
        out.put_member(SUB_SCALES, lane, group * bits, row / 8, stored);
        if (shape.has_offset)
            out.put_member(SUB_OFFSETS, lane, group * bits, row / 8, fields.sub_offsets[sub_block]);
    }

    /* The file's block that is the `index`th in ours. */
    void put_block(block_strings &out, const block_codes &fields, int index) const {
        const int first_lane = row % 8 * 4, first_col = index * type.block_size;
        const auto lane_of = [&](int place) { return first_lane + place % GROUP_COLS / 8; };
        const auto group_of = [&](int place) { return (first_col + place) / GROUP_COLS; };
        for (int place = 0; place < type.block_size; place += 8)
            put_octet(out, lane_of(place), 2 * group_of(place) + row / 8, fields, place);
        for (int i = 0, place = 0; shape.sub_block_size && place < type.block_size;
             i++, place += shape.sub_block_size)
            put_sub_factors(out, lane_of(place), group_of(place), fields, i);
        if (shape.n_scales)
            out.put_member(SCALES, first_lane, 16 * index, row / 8, fields.scale);
        if (shape.has_offset)
            out.put_member(OFFSETS, first_lane, 16 * index, row / 8, fields.offset);
    }
};

int largest_level(const code_format &format) {
    if (!format.levels)
        return larger<int>(format.zero, (1 << format.bits) - 1 - format.zero);
    int largest = 0;
    for (int code = 0; code < 16; code++)
        largest = larger(largest, abs(format.levels[code]));
    return largest;
}

/* No weight of the block is larger, nor any factor on the way to one. */
float find_peak(const type_info &type, const compact_format &format, int max_level,
                const block_codes &fields) {
    const code_format &codes = type.codes;
    int widest = 0, max_sub_offset = 1;
    for (int i = 0; codes.sub_block_size && i * codes.sub_block_size < type.block_size; i++) {
        if (abs(fields.sub_scales[i]) > abs(fields.sub_scales[widest]))
            widest = i;
        if (codes.has_offset)
            max_sub_offset = larger<int>(max_sub_offset, fields.sub_offsets[i]);
    }
    const float factor =
        format.scale_unit * (codes.scales == SCALE_F16 ? fabsf(f16_to_float(fields.scale)) : 1);
    const float offset = codes.has_offset ? fabsf(f16_to_float(fields.offset)) * (float)max_sub_offset : 0;
    return larger(factor, fabsf(infer_decode_scale(&codes, &fields, widest)) * (float)max_level + offset);
}

} // namespace

compact_format compact_format_of(const type_info &type) {
    const code_format &codes = type.codes;
    const bool has_scales = codes.scales == SCALE_F16;
    compact_shape shape = {
        codes.bits,      0, SIGNS_NONE, codes.sub_block_size, has_scales ? BLOCK_COLS / type.block_size : 0,
        codes.has_offset};
    if (codes.book)
        shape.bits = codes.book->index_bits, shape.entry_size = codes.book->entry_size,
        shape.signs = codes.book->signs;
    else if (codes.levels)
        shape.bits = 8, shape.entry_size = 8 / codes.bits;

    compact_format out = {lay_out(shape), type.type, codes.zero,
                          ldexpf(has_scales ? 1 : 256, -codes.scale_shift)};
    for (int code = 0; codes.levels && code < 16; code++)
        out.levels[code / 4] |= (uint32_t)(codes.levels[code] + 128) << code % 4 * 8;
    return out;
}

size_t compact_panel_bytes(const type_info &type, int32_t n_cols) {
    const size_t n_blocks = divide_up(n_cols, BLOCK_COLS);
    return sizeof(panel_header) + n_blocks * compact_format_of(type).layout.block_bytes();
}

void pack_compact_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel) {
    const type_info &type = *rows.type;
    const compact_format format = compact_format_of(type);
    const size_t first_row = (size_t)matrix * (size_t)rows.n_rows + (size_t)panel * PANEL_ROWS;
    const int n_rows = smaller(PANEL_ROWS, rows.n_rows - panel * PANEL_ROWS);
    const int max_level = largest_level(type.codes);
    float peaks[PANEL_ROWS] = {};

    uint8_t *block = out + sizeof(panel_header);
    for (int32_t col = 0; col < rows.n_cols; col += BLOCK_COLS, block += format.layout.block_bytes()) {
        block_strings strings = {};
        for (int row = 0; row < n_rows; row++) {
            const uint8_t *source = tensor_row(&rows, first_row + (size_t)row) + type_row_bytes(&type, col);
            for (int i = 0; i * type.block_size < smaller(BLOCK_COLS, rows.n_cols - col); i++) {
                block_codes fields;
                type.unpack(&fields, source + i * type.block_bytes, 1);
                row_piece{type, format.layout.shape, row}.put_block(strings, fields, i);
                peaks[row] = larger(peaks[row], find_peak(type, format, max_level, fields));
            }
        }
        strings.store(block, format.layout);
    }

    panel_header *header = (panel_header *)out;
    for (int row = 0; row < PANEL_ROWS; row++) {
        int exponent = 0;
        if (isfinite(peaks[row]))
            frexpf(peaks[row], &exponent);
        header->units[row] = ldexpf(1, exponent - 15);
        header->peaks[row] = ldexpf(peaks[row], 15 - exponent);
    }
}

} // namespace infer
