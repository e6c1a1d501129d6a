/* Streaming tiles through a ring of stages in shared memory. */
#ifndef INFER_CUDA_PRODUCTS_PIPELINE_CUH
#define INFER_CUDA_PRODUCTS_PIPELINE_CUH

#include "cuda/products/tiles.cuh"

namespace infer {

constexpr int MIN_RING_STAGES = 2;
constexpr int MAX_STATIC_BYTES = 1 << 10; /* of shared memory, in the kernels that stream */

/* Where kernels overlap, a block leaves half of the registers to the next kernel's. */
#if __CUDA_ARCH__ >= 900
constexpr int RESIDENT_BLOCKS = 2;
#else
constexpr int RESIDENT_BLOCKS = 1;
#endif

/* By one warp, from byte FIRST on. */
template <class Layout, int FIRST = 0> DEVICE void copy_tile(uint8_t *stage, const uint8_t *tile) {
    const int mine = lane_index() * COPY_BYTES;
#pragma unroll
    for (int start = FIRST; start < Layout::TILE_BYTES; start += WARP_LANES * COPY_BYTES)
        if (start + WARP_LANES * COPY_BYTES <= Layout::TILE_BYTES || start + mine < Layout::TILE_BYTES)
            copy_async(stage + start + mine, tile + start + mine);
}

/* The same at 4 bits. Of the 16 lines of codes, those whose bits are clear are not read, and become zeros. */
template <class Layout> DEVICE void copy_lines(uint8_t *stage, const uint8_t *tile, uint32_t lines) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int mine = (half * WARP_LANES + lane_index()) * COPY_BYTES;
        copy_async_or_zero(stage + mine, tile + mine, lines >> mine / CODE_LINE_BYTES & 1);
    }
    copy_tile<Layout, Layout::FACTOR_START>(stage, tile);
}

template <class Layout>
DEVICE const uint8_t *find_tile(const product_job &job, int32_t panel, int32_t matrix, int32_t tile) {
    return panel_data(job, find_panel(job, panel), matrix) + sizeof(panel_header) + tile * Layout::TILE_BYTES;
}

DEVICE float unit_of_row(const product_job &job, panel_place place, int32_t matrix, int row) {
    return ((const panel_header *)panel_data(job, place, matrix))->units[row];
}

} // namespace infer

#endif
