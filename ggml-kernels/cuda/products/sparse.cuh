/* The types that leave zeros out, which stay compressed: a panel has room for as many units as its rows have
 * in the file.
 *
 *     panel   | panel_header | piece_entry[pieces + 1] | piece... |
 *     piece   | a record for each kept group | values [group][lane], with a bitmask |
 *     record  | codes or mask [lane] | scales [g], unless the twin is a float type |
 *
 * A piece has 256 columns, whose groups and octets lanes share as they do a tile's. Codes and scales are as
 * in the twin's tiles too. A bitmask keeps every group. Its 16 bits stand for a lane's octets of rows g and
 * g + 8, and those weights that have theirs set are the lane's values, in order. */
#ifndef INFER_CUDA_PRODUCTS_SPARSE_CUH
#define INFER_CUDA_PRODUCTS_SPARSE_CUH

#include "cuda/products/compact.cuh"

namespace infer {

struct alignas(8) piece_entry {
    uint32_t start;  /* in bytes from the panel's, and a multiple of 16 */
    uint32_t groups; /* a bit for each that is kept */
};

DEVICE piece_entry find_piece(const uint8_t *panel, int32_t index) {
    return ((const piece_entry *)(panel + sizeof(panel_header)))[index];
}

/* The tiles whose codes a twin with scales has. */
template <int BITS> using twin_layout = tile_layout<BITS, scale_form::HALVES, false>;

struct sparse_shape {
    sparse_kind kind;
    tensor_type twin;

    ANYWHERE constexpr int bits() const {
        return twin == TYPE_Q4_0 ? 4 : twin == TYPE_Q8_0 ? 8 : 16;
    }
    ANYWHERE constexpr bool has_scales() const {
        return bits() < 16;
    }
    /* The code of 0, or its bits. */
    ANYWHERE constexpr uint32_t zero() const {
        return has_scales() ? 1u << (bits() - 1) : 0;
    }
    ANYWHERE constexpr int lane_bytes() const {
        return kind == SPARSE_BLOCKS ? 2 * bits() : 2;
    }
    ANYWHERE constexpr int scales_start() const {
        return WARP_LANES * lane_bytes();
    }
    ANYWHERE constexpr int record_bytes() const {
        return scales_start() + (has_scales() ? 2 * PANEL_ROWS : 0);
    }
    /* Where the code of one of a lane's 16 weights starts. */
    ANYWHERE constexpr int code_bit(int weight) const {
        return bits() == 8 ? 8 * weight : weight / 8 * 32 + nibble_shift<twin_layout<4>>(weight % 8);
    }
    /* The 16 weights of a lane fill words, and the bits of one word lie so far apart that a product can count
     * them. */
    ANYWHERE constexpr int mask_bit(int weight) const {
        return bits() == 8 ? weight % 4 * 4 + weight / 4 : weight % 2 * 8 + weight / 2;
    }
};

inline sparse_shape sparse_shape_of(const type_info &type) {
    return {type.sparse.kind, type.sparse.twin};
}

size_t sparse_panel_bytes(const type_info &type, int32_t n_cols);
void pack_sparse_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel);

} // namespace infer

#endif
