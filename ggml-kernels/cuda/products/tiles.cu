/* Packs rows of a file into tiles, on the host. */
#include "cuda/products/tiles.cuh"

#include <string.h>

extern "C" {
#include "formats/half.h"
}

namespace infer {
namespace {

constexpr int MAX_UNIT_EXPONENT = 126; /* so that a unit and its inverse are both normal floats */

/* Walks through the blocks of a row, unpacking each once. */
struct row_reader {
    const type_info &type;
    const uint8_t *row;
    int32_t first_col = -MAX_BLOCK_SIZE;
    block_codes block = {};

    /* Returns the column's place in `block`. */
    int seek(int32_t col) {
        if (col < first_col || col >= first_col + type.block_size) {
            first_col = col / type.block_size * type.block_size;
            type.unpack(&block, row + type_row_bytes(&type, (size_t)first_col), 1);
        }
        return col - first_col;
    }

    /* What multiplies the sub-scales, and the sub-offsets. */
    float factor(int i) const {
        if (i == 0 && !type.codes.sub_block_size)
            return infer_decode_scale(&type.codes, &block, 0);
        return f16_to_float(i ? block.offset : block.scale);
    }

    int sub_factor(int i, int place) const {
        const int size = type.codes.sub_block_size;
        const auto *factors = i ? block.sub_offsets : block.sub_scales;
        return size ? factors[place / size] : 1;
    }
};

/* The largest weight that the row's factors allow, or the largest factor if that is more. */
template <class Layout> double find_peak(row_reader &reader, int32_t n_cols) {
    const code_format &format = reader.type.codes;
    int lowest = -Layout::ZERO, highest = (1 << Layout::BITS) - 1 - Layout::ZERO;
    if (Layout::HAS_TABLE) {
        lowest = highest = 0;
        for (int code = 0; code < 16; code++) {
            lowest = smaller<int>(lowest, format.levels[code]);
            highest = larger<int>(highest, format.levels[code]);
        }
    }
    double peak = 0;
    for (int32_t col = 0; col < n_cols; col += format.sub_block_size ? format.sub_block_size : GROUP_COLS) {
        const int place = reader.seek(col);
        const double factor = reader.factor(0), depth = Layout::HAS_OFFSET ? reader.factor(1) : 0;
        const double scale = factor * reader.sub_factor(0, place),
                     offset = depth * reader.sub_factor(1, place);
        const double sizes[] = {factor, depth, scale, scale * lowest + offset, scale * highest + offset};
        for (const double size : sizes)
            peak = larger(peak, fabs(size));
    }
    return peak;
}

template <class Layout> void pack_octet(uint8_t *tile, int lane, int octet, const uint8_t *codes) {
    const int word = Layout::word_of(octet), high_bit = octet * Layout::HIGH_BITS;
    uint32_t *low = (uint32_t *)tile + (word / 4 * WARP_LANES + lane) * 4 + word % 4;
    uint32_t *high = (uint32_t *)(tile + Layout::HIGH_START) + lane * 2 * Layout::HIGH_BITS + high_bit / 4;
    if (Layout::BITS == 8) {
        memcpy(low, codes, 8);
        return;
    }
    uint32_t low_bits = 0, high_bits = 0;
    for (int i = 0; i < 8; i++) {
        low_bits |= (codes[i] & ((1u << Layout::LOW_BITS) - 1)) << nibble_shift<Layout>(i);
        high_bits |= (uint32_t)(codes[i] >> Layout::LOW_BITS) << nibble_shift<Layout>(i);
    }
    *low |= low_bits << octet * Layout::LOW_BITS % 4;
    if (Layout::HIGH_BITS > 0)
        *high |= high_bits << high_bit % 4;
}

template <class Layout>
void pack_steps(uint8_t *tile, int row, int group, const row_reader &reader, int place) {
    const int g = row % 8, lower = row / 8, step = reader.sub_factor(0, place);
    uint8_t *stored = tile + Layout::FACTOR_START + 4 * g + group / 2 * 2 + lower;
    stored[0] = (uint8_t)((Layout::HAS_SIGNS ? abs(step) : step) + 128);
    if (Layout::HAS_OFFSET)
        stored[Layout::FACTOR_BYTES] =
            (uint8_t)((reader.type.codes.has_offset ? reader.sub_factor(1, place) : 0) + 128);
    for (int quad = 0; Layout::HAS_SIGNS && quad < GROUP_COLS / 4; quad++)
        tile[Layout::SIGN_START + 2 * (4 * g + quad / 2) + lower] |=
            (uint8_t)((reader.sub_factor(0, place + 4 * quad) < 0) << (2 * group + quad % 2));
}

template <class Layout>
void pack_scales(uint8_t *tile, int row, int group, const row_reader &reader, int place, float inverse_unit) {
    const int g = row % 8, lower = row / 8, octet = 2 * group + lower;
    for (int i = 0; i < Layout::N_FACTORS; i++) {
        uint8_t *factors = tile + Layout::FACTOR_START + i * Layout::FACTOR_BYTES;
        const uint16_t factor = f16_from_float(reader.factor(i) * inverse_unit);
        if (Layout::SCALES == scale_form::HALVES) {
            ((uint16_t *)factors)[8 * g + octet] = factor;
            continue;
        }
        ((uint16_t *)(tile + Layout::ROW_FACTOR_START + i * Layout::ROW_FACTOR_BYTES))[2 * g + lower] =
            factor;
        const int n_runs = Layout::SCALES == scale_form::BYTES ? 1 : 2;
        for (int run = 0; run < n_runs; run++)
            factors[(g * n_runs + run) * 8 + octet] = (uint8_t)(reader.sub_factor(i, place + 16 * run) + 128);
    }
}

template <class Layout> void pack_row(uint8_t *panel, int row, row_reader reader, int32_t n_cols) {
    panel_header *header = (panel_header *)panel;
    if constexpr (Layout::HAS_STEPS)
        header->units[row] = type_row_scale(&reader.type, reader.row);
    else
        set_unit(header, row, find_peak<Layout>(reader, n_cols));

    for (int32_t col = 0; col < n_cols; col += GROUP_COLS) {
        uint8_t *tile = panel + sizeof *header + (size_t)(col / TILE_COLS) * Layout::TILE_BYTES;
        const int place = reader.seek(col), group = col % TILE_COLS / GROUP_COLS;
        for (int t = 0; t < 4; t++)
            pack_octet<Layout>(tile, row % 8 * 4 + t, 2 * group + row / 8,
                               reader.block.codes + place + 8 * t);
        if constexpr (Layout::HAS_STEPS)
            pack_steps<Layout>(tile, row, group, reader, place);
        else
            pack_scales<Layout>(tile, row, group, reader, place, 1 / header->units[row]);
    }
}

} // namespace

void set_unit(panel_header *header, int row, double peak) {
    int exponent = 0;
    if (isfinite(peak))
        frexp(peak, &exponent);
    exponent = larger(smaller(exponent - 15, MAX_UNIT_EXPONENT), -MAX_UNIT_EXPONENT);
    header->units[row] = ldexpf(1, exponent);
    header->peaks[row] = (float)ldexp(peak, -exponent);
}

size_t tiled_panel_bytes(const type_info &type, int32_t n_cols) {
    size_t n_bytes = 0;
    with_tile_layout(type.type, [&](auto layout) {
        n_bytes = sizeof(panel_header) + (size_t)count_tiles(n_cols) * decltype(layout)::TILE_BYTES;
    });
    return n_bytes;
}

void pack_tiled_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel) {
    memset(out, 0, tiled_panel_bytes(*rows.type, rows.n_cols));
    const size_t first_row = (size_t)matrix * (size_t)rows.n_rows + (size_t)panel * PANEL_ROWS;
    with_tile_layout(rows.type->type, [&](auto layout) {
        for (int row = 0; row < smaller(PANEL_ROWS, rows.n_rows - panel * PANEL_ROWS); row++)
            pack_row<decltype(layout)>(out, row, {*rows.type, tensor_row(&rows, first_row + (size_t)row)},
                                       rows.n_cols);
    });
}

} // namespace infer
