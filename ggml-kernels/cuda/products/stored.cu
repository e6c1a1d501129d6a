#include "cuda/products/stored.cuh"

#include <string.h>

namespace infer {
namespace {

size_t float_row_bytes(const type_info &type, int32_t n_cols) {
    return type_row_bytes(&type, 8 * (size_t)count_octets(n_cols));
}

void pack_float_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel) {
    const size_t first_row = (size_t)matrix * (size_t)rows.n_rows + (size_t)panel * PANEL_ROWS;
    const size_t row_bytes = float_row_bytes(*rows.type, rows.n_cols);
    for (int row = 0; row < PANEL_ROWS; row++, out += row_bytes) {
        const bool exists = panel * PANEL_ROWS + row < rows.n_rows;
        const size_t n_bytes = exists ? type_row_bytes(rows.type, (size_t)rows.n_cols) : 0;
        if (exists)
            memcpy(out, tensor_row(&rows, first_row + (size_t)row), n_bytes);
        memset(out + n_bytes, 0, row_bytes - n_bytes);
    }
}

} // namespace

size_t panel_bytes(const type_info &type, int32_t n_cols) {
    if (is_float(type))
        return PANEL_ROWS * float_row_bytes(type, n_cols);
    if (type_is_sparse(&type))
        return sparse_panel_bytes(type, n_cols);
    return is_tiled(type) ? tiled_panel_bytes(type, n_cols) : compact_panel_bytes(type, n_cols);
}

void pack_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel) {
    if (is_float(*rows.type))
        pack_float_panel(out, rows, matrix, panel);
    else if (type_is_sparse(rows.type))
        pack_sparse_panel(out, rows, matrix, panel);
    else if (is_tiled(*rows.type))
        pack_tiled_panel(out, rows, matrix, panel);
    else
        pack_compact_panel(out, rows, matrix, panel);
}

stored_format stored_format_of(const type_info &type, int32_t n_cols) {
    const bool is_compact = !is_float(type) && !is_tiled(type) && !type_is_sparse(&type);
    return {type.type,
            n_cols,
            type.is_rotated,
            levels_of(type),
            is_compact ? compact_format_of(type) : compact_format{},
            sparse_shape_of(type)};
}

} // namespace infer
