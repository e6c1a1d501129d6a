/* How a matrix of any type is kept on the device: as tiles, as compact blocks, as sparse pieces or as plain
 * floats. */
#ifndef INFER_CUDA_PRODUCTS_STORED_CUH
#define INFER_CUDA_PRODUCTS_STORED_CUH

#include "cuda/products/floats.cuh"
#include "cuda/products/sparse.cuh"

namespace infer {

/* A multiple of 16. */
size_t panel_bytes(const type_info &type, int32_t n_cols);

/* On the host. Rows past the matrix's last are zeros. */
void pack_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel);

inline bool is_float(const type_info &type) {
    return type.codes.bits == 0 && !type_is_sparse(&type);
}

inline bool is_tiled(const type_info &type) {
    return with_tile_layout(type.type, [](auto) {});
}

/* What a kernel needs to read a type that it learns at run time. */
struct stored_format {
    tensor_type type;
    int32_t n_cols;
    bool is_rotated;
    table_levels table;     /* for tiles */
    compact_format compact; /* for compact blocks */
    sparse_shape sparse;
};

stored_format stored_format_of(const type_info &type, int32_t n_cols);

} // namespace infer

#endif
