/* Packs rows of a sparse type, on the host. */
#include "cuda/products/sparse.cuh"

#include <string.h>

#define restrict __restrict__
extern "C" {
#include "formats/half.h"
#include "formats/sparse.h"
}
#undef restrict

namespace infer {
namespace {

static_assert(SPARSE_TILE_ROWS == PANEL_ROWS && SPARSE_GROUP_COLS == GROUP_COLS, "a block is a record");

/* 32 weights of a row: their codes, or the bits of floats. */
struct row_group {
    uint16_t weights[GROUP_COLS];
    float scale;
};

row_group read_group(sparse_reader &reader, const type_info &twin) {
    uint8_t bytes[MAX_SPARSE_GROUP_BYTES];
    infer_sparse_read(bytes, &reader, 1);
    row_group out = {};
    if (!twin.unpack) {
        memcpy(out.weights, bytes, sizeof out.weights);
        return out;
    }
    block_codes fields;
    twin.unpack(&fields, bytes, 1);
    for (int i = 0; i < GROUP_COLS; i++)
        out.weights[i] = fields.codes[i];
    out.scale = f16_to_float(fields.scale);
    return out;
}

void choose_unit(panel_header *header, int row, sparse_reader reader, const type_info &twin,
                 int32_t n_groups) {
    double peak = 0;
    for (int32_t group = 0; group < n_groups; group++)
        peak = larger<double>(peak, fabs(read_group(reader, twin).scale * twin.codes.zero));
    set_unit(header, row, peak);
}

/* Fills a panel that starts as zeros, group by group. */
struct panel_writer {
    sparse_shape shape;
    const panel_header &header;
    uint8_t *record, *values;

    void put_codes(int lane, int lower, const uint16_t *octet) const {
        uint8_t *out = record + lane * shape.lane_bytes();
        for (int i = 0; i < 8; i++) {
            const int shift = shape.code_bit(8 * lower + i);
            out[shift / 8] |= (uint8_t)(octet[i] << shift % 8);
        }
    }

    void put_values(int lane, int lower, const uint16_t *octet) {
        for (int i = 0; i < 8; i++) {
            if (octet[i] == shape.zero())
                continue;
            ((uint16_t *)record)[lane] |= (uint16_t)(1 << shape.mask_bit(8 * lower + i));
            memcpy(values, octet + i, shape.bits() / 8);
            values += shape.bits() / 8;
        }
    }

    void put_group(const row_group *rows, int n_rows) {
        for (int i = 0; i < 2 * WARP_LANES; i++) {
            const int lane = i / 2, lower = i % 2, row = lane / 4 + 8 * lower;
            if (row >= n_rows)
                continue;
            if (shape.kind == SPARSE_BLOCKS)
                put_codes(lane, lower, rows[row].weights + lane % 4 * 8);
            else
                put_values(lane, lower, rows[row].weights + lane % 4 * 8);
        }
        for (int row = 0; row < n_rows && shape.has_scales(); row++)
            ((uint16_t *)(record + shape.scales_start()))[row % 8 * 2 + row / 8] =
                f16_from_float(rows[row].scale / header.units[row]);
        record += shape.record_bytes();
    }
};

/* Of the next groups, by the first row's mask. */
uint32_t find_kept_groups(const sparse_reader &reader, int n_groups) {
    if (reader.type->sparse.kind == SPARSE_BITMASK)
        return (1u << n_groups) - 1;
    uint32_t groups = 0;
    for (size_t i = 0, n_kept = 0; i < (size_t)n_groups && n_kept < reader.room_left; i++)
        if (sparse_mask_has(reader.mask, reader.next_unit + i))
            groups |= 1u << i, n_kept++;
    return groups;
}

size_t first_piece_start(int32_t n_cols) {
    return round_up(sizeof(panel_header) + (divide_up(n_cols, BLOCK_COLS) + 1) * sizeof(piece_entry), 32);
}

} // namespace

/* Each piece of a bitmask is padded, and a kernel reads up to two words past its values. */
size_t sparse_panel_bytes(const type_info &type, int32_t n_cols) {
    const sparse_shape shape = sparse_shape_of(type);
    const size_t room = sparse_room(&type.sparse, n_cols);
    if (shape.kind == SPARSE_BLOCKS)
        return first_piece_start(n_cols) + room * shape.record_bytes();
    return first_piece_start(n_cols) + (size_t)(n_cols / GROUP_COLS) * shape.record_bytes() +
           room * PANEL_ROWS * shape.bits() / 8 + 16 * (size_t)(divide_up(n_cols, BLOCK_COLS) + 1);
}

void pack_sparse_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel) {
    const type_info &twin = *type_dense(rows.type);
    const size_t first_row = (size_t)matrix * (size_t)rows.n_rows + (size_t)panel * PANEL_ROWS;
    const int n_rows = smaller(PANEL_ROWS, rows.n_rows - panel * PANEL_ROWS);
    const int32_t n_groups = rows.n_cols / GROUP_COLS;
    panel_header *header = (panel_header *)memset(out, 0, sparse_panel_bytes(*rows.type, rows.n_cols));
    panel_writer writer = {sparse_shape_of(*rows.type), *header};

    sparse_reader readers[PANEL_ROWS] = {};
    for (float &unit : header->units)
        unit = 1;
    for (int row = 0; row < n_rows; row++) {
        readers[row] = infer_sparse_open(rows.type, tensor_row(&rows, first_row + row), rows.n_cols, 0);
        if (writer.shape.has_scales())
            choose_unit(header, row, readers[row], twin, n_groups);
    }

    piece_entry *entry = (piece_entry *)(header + 1);
    entry->start = (uint32_t)first_piece_start(rows.n_cols);
    for (int32_t first = 0; first < n_groups; first += BLOCK_GROUPS, entry++) {
        const int n_here = smaller(BLOCK_GROUPS, n_groups - first);
        entry->groups = find_kept_groups(readers[0], n_here);
        writer.record = out + entry->start;
        writer.values = writer.record + __builtin_popcount(entry->groups) * writer.shape.record_bytes();
        for (int group = 0; group < n_here; group++) {
            row_group groups[PANEL_ROWS];
            for (int row = 0; row < n_rows; row++)
                groups[row] = read_group(readers[row], twin);
            if (entry->groups >> group & 1)
                writer.put_group(groups, n_rows);
        }
        entry[1].start = round_up((uint32_t)(writer.values - out), 16);
    }
}

} // namespace infer
