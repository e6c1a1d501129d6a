/* Tiles of 4 bits whose columns can be left unread. Memory delivers 64 bytes at a time, which is one column
 * of 128 rows. So the eight panels of such a sheaf pool their codes, tile by tile; headers and scales stay
 * where they are. The last sheaf is filled up with panels of zeros.
 *
 * Column c of the tile is line c % 16 of the codes in panel c / 16. A line is [pair of panels][g] of 16 bits,
 * whose nibbles are rows g and g + 8 of the pair's first panel and then of its second. Pairs are swizzled to
 * spread them over the banks. That is the form from which a transposing ldmatrix gives a lane its weights. */
#ifndef INFER_CUDA_PRODUCTS_TRANSPOSED_CUH
#define INFER_CUDA_PRODUCTS_TRANSPOSED_CUH

#include "cuda/products/tiles.cuh"

namespace infer {

constexpr int SHEAF_PANELS = 8, SHEAF_PAIRS = SHEAF_PANELS / 2, SHEAF_ROWS = SHEAF_PANELS * PANEL_ROWS;

/* A table would not leave a whole sheaf room in shared memory, and a rotation leaves no input zero. */
template <class Layout>
constexpr bool CAN_BE_TRANSPOSED = Layout::BITS == 4 && !Layout::HAS_TABLE && !Layout::HAS_STEPS;

/* Whether the device keeps the weight so. */
bool is_transposed(const gpu &device, const op_weight &weight);

/* On the host: turns a sheaf of ordinary panels. */
void transpose_sheaf(uint8_t *panels, const type_info &type, int32_t n_cols);

/* For the kernels that read only ordinary tiles: the same job, with those in scratch memory. */
product_job restore_tiles(step &s, const product_job &job);

/* From the first panel's tile, where the next one's lies `panel_stride` on. */
ANYWHERE size_t column_offset(int col, int pair, size_t panel_stride) {
    return col / PANEL_ROWS * panel_stride + (col % PANEL_ROWS * CODE_LINE_BYTES + (pair ^ col / 8 % 4) * 16);
}

/* In each half, nibble j of word i changes places with nibble i of word j. */
ANYWHERE void transpose_nibbles(uint32_t (&words)[4]) {
    const auto exchange = [](uint32_t &a, uint32_t &b, int shift, uint32_t kept) {
        const uint32_t old = a;
        a = (old & kept) | (b << shift & ~kept);
        b = (old >> shift & kept) | (b & ~kept);
    };
    exchange(words[0], words[2], 8, 0x00FF00FF), exchange(words[1], words[3], 8, 0x00FF00FF);
    exchange(words[0], words[1], 4, 0x0F0F0F0F), exchange(words[2], words[3], 4, 0x0F0F0F0F);
}

/* Gives a warp's pair of panels their own codes for one group. `tiles` are the sheaf's, in shared memory. */
template <class Layout>
DEVICE void gather_codes(lane_tile<Layout> (&weights)[2], const uint8_t *tiles, int pair, int group) {
    const int lane = lane_index(), col = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
    uint32_t words[4];
    load_matrices_transposed(words, tiles + 2 * group * Layout::TILE_BYTES +
                                        column_offset(col, pair, Layout::TILE_BYTES));
    transpose_nibbles(words);
#pragma unroll
    for (int i = 0; i < 4; i++)
        weights[i / 2].codes[2 * group + i % 2] = words[i];
}

} // namespace infer

#endif
