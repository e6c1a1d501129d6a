/* Streaming tiles through a ring of stages in shared memory. */
#ifndef INFER_CUDA_PRODUCTS_PIPELINE_CUH
#define INFER_CUDA_PRODUCTS_PIPELINE_CUH

#include "cuda/products/tiles.cuh"
#include <stdlib.h>

namespace infer {

inline int tune(const char *name, int value) {
    const char *s = getenv(name);
    return s ? atoi(s) : value;
}

constexpr int MIN_STAGES = 2, MAX_STAGES = 5;
constexpr int STATIC_SHARED_BYTES = 1 << 10; /* at most, in the kernels that stream */
constexpr int LINE_BYTES = 128;

/* Where kernels overlap, a block leaves half of the registers to the next kernel's. */
#if __CUDA_ARCH__ >= 900
constexpr int RESIDENT_BLOCKS = 2;
#else
constexpr int RESIDENT_BLOCKS = 1;
#endif

/* As many as leave room for the next kernel's block, which fills its own ring while this one works. */
inline int32_t count_stages(const gpu &device, int32_t stage_bytes, int32_t other_bytes) {
    const int32_t share = smaller(device.max_shared_bytes, tune("T_SHARE", 113) << 10) - STATIC_SHARED_BYTES;
    return larger(MIN_STAGES, smaller(MAX_STAGES, (share - other_bytes) / stage_bytes));
}

/* wait_for_copies, for a count below MAX_STAGES that is known only at run time. */
DEVICE void wait_until_pending(int32_t n_groups) {
    if (n_groups >= 3)
        n_groups == 3 ? wait_for_copies<3>() : wait_for_copies<4>();
    else if (n_groups == 2)
        wait_for_copies<2>();
    else
        n_groups == 1 ? wait_for_copies<1>() : wait_for_copies<0>();
}

/* By one warp. */
template <class Layout> DEVICE void copy_tile(uint8_t *stage, const uint8_t *tile) {
    const int mine = lane_index() * COPY_BYTES;
#pragma unroll
    for (int start = 0; start < Layout::TILE_BYTES; start += WARP_LANES * COPY_BYTES)
        if (start + WARP_LANES * COPY_BYTES <= Layout::TILE_BYTES || start + mine < Layout::TILE_BYTES)
            copy_async(stage + start + mine, tile + start + mine);
}

/* By one warp. */
DEVICE void prefetch_bytes(const void *start, int32_t n_bytes) {
#pragma unroll 1
    for (int32_t offset = lane_index() * LINE_BYTES; offset < n_bytes; offset += WARP_LANES * LINE_BYTES)
        prefetch_to_l2((const uint8_t *)start + offset);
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
