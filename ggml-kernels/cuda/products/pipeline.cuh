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

/* By one warp. */
template <class Layout> DEVICE void copy_tile(uint8_t *stage, const uint8_t *tile) {
    const int mine = lane_index() * COPY_BYTES;
#pragma unroll
    for (int start = 0; start < Layout::TILE_BYTES; start += WARP_LANES * COPY_BYTES)
        if (start + WARP_LANES * COPY_BYTES <= Layout::TILE_BYTES || start + mine < Layout::TILE_BYTES)
            copy_async(stage + start + mine, tile + start + mine);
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
