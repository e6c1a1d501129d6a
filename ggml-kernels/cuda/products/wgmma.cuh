/* The pipeline of the kernels for sm_90. Blocks stay for the whole product. In each, a last warpgroup copies
 * slabs and tiles into a ring of stages, running ahead into the next task while the bands finish theirs.
 *
 * A Method says how a band multiplies. It has a Layout, a Sum, RUN_TOKENS, SLAB_BYTES, BANDS (the most),
 * BAND_CYCLES (see patch_kernel), and:
 *
 *     Method(header)                        for one panel
 *     row_unit(header, row)                 of its sums
 *     add_tile(sums, tile, slab, table)     which is done with the slab when it returns */
#ifndef INFER_CUDA_PRODUCTS_WGMMA_CUH
#define INFER_CUDA_PRODUCTS_WGMMA_CUH

#include "cuda/products/patches.cuh"

namespace infer {

constexpr int HOPPER_SHARED_BYTES = 227 << 10;
constexpr int MIN_STAGES = 3, MAX_STAGES = 8;
constexpr int SWIZZLE_BYTES = SWIZZLE_LINES * LINE_BYTES; /* slabs start at multiples of this */
constexpr int STEP_BYTES = 32;                            /* the depth of one wgmma */

/* The descriptor of wgmma's second operand: STEP_BYTES of each line, from `offset` bytes into a slab. */
DEVICE uint64_t describe_lines(const uint8_t *slab, int offset) {
    constexpr uint64_t SWIZZLE_128 = 1ull << 62, STRIDE = (uint64_t)(SWIZZLE_BYTES / 16) << 32;
    return SWIZZLE_128 | STRIDE | (shared_address(slab) % (1 << 18) / 16 + offset / 16);
}

/* Shared memory is  stages | table | a buffer for each band | barriers, and a stage is  slab | tiles. */
template <class Method> struct stage_ring {
    using Layout = typename Method::Layout;

    static ANYWHERE int stage_bytes(int n_bands) {
        return round_up(Method::SLAB_BYTES + n_bands * BAND_PANELS * Layout::TILE_BYTES, SWIZZLE_BYTES);
    }
    static ANYWHERE int other_bytes(int n_bands) {
        return Layout::TABLE_BYTES + n_bands * (int)sizeof(band_buffer) +
               2 * MAX_STAGES * (int)sizeof(mbarrier) + SWIZZLE_BYTES;
    }
    static int count_stages(int n_bands) {
        return smaller((HOPPER_SHARED_BYTES - other_bytes(n_bands)) / stage_bytes(n_bands), MAX_STAGES);
    }

    const patch_job &p;
    int index = 0, parity = 0;

    DEVICE uint8_t *stage(int i) const {
        uint8_t *memory = shared_memory();
        return memory + (0 - shared_address(memory)) % SWIZZLE_BYTES + i * stage_bytes(p.plan.n_bands);
    }
    DEVICE uint8_t *slab() const {
        return stage(index);
    }
    DEVICE uint8_t *tile(int panel) const {
        return slab() + Method::SLAB_BYTES + panel * Layout::TILE_BYTES;
    }
    DEVICE uint8_t *table() const {
        return stage(p.n_stages);
    }
    DEVICE band_buffer *buffers() const {
        return (band_buffer *)(table() + Layout::TABLE_BYTES);
    }
    DEVICE mbarrier *filled() const {
        return (mbarrier *)(buffers() + p.plan.n_bands) + index;
    }
    DEVICE mbarrier *emptied() const {
        return filled() + MAX_STAGES;
    }
    DEVICE void advance() {
        if (++index == p.n_stages)
            index = 0, parity ^= 1;
    }
};

/* A warp starts its copies one by one, so all four take a share: a quarter of the slab, and from lane i a
 * tile of band i. */
template <class Method> DEVICE void feed_stages(const patch_job &p) {
    constexpr int TILE_BYTES = Method::Layout::TILE_BYTES, SHARE_BYTES = Method::SLAB_BYTES / BAND_PANELS;
    const int lane = lane_index(), warp = warp_index() % BAND_PANELS, panel = lane * BAND_PANELS + warp;
    const bool has_panel = lane < p.plan.n_bands;
    stage_ring<Method> ring = {p};
    for (int32_t index = (int32_t)blockIdx.x; index < p.plan.n_tasks; index += (int32_t)gridDim.x) {
        const patch_task task = find_task(p.plan, index);
        const uint8_t *tile =
            panel_at(p, task.first_panel + panel) + sizeof(panel_header) + task.first_tile * TILE_BYTES;
        const uint8_t *share = p.slabs + warp * SHARE_BYTES +
                               (size_t)(task.run * p.plan.n_tiles + task.first_tile) * Method::SLAB_BYTES;
        int32_t n_tiles = task.end_tile - task.first_tile;
        if (index == (int32_t)blockIdx.x) {
            if (has_panel)
                prefetch_bulk_to_l2(tile, smaller(n_tiles, p.n_stages) * TILE_BYTES);
            wait_for_previous_kernel();
        }
#pragma unroll 1
        for (; n_tiles > 0; n_tiles--, tile += TILE_BYTES, share += Method::SLAB_BYTES, ring.advance()) {
            wait_for_phase(ring.emptied(), ring.parity ^ 1);
            __syncwarp(); /* or a late lane could miss the phase */
            if (lane == 0) {
                arrive_expecting(ring.filled(), SHARE_BYTES + p.plan.n_bands * TILE_BYTES);
                copy_bulk(ring.slab() + warp * SHARE_BYTES, share, SHARE_BYTES, ring.filled());
            }
            if (has_panel)
                copy_bulk(ring.tile(panel), tile, TILE_BYTES, ring.filled());
        }
    }
}

template <class Method> DEVICE void multiply_stages(const patch_job &p, int band) {
    stage_ring<Method> ring = {p};
    band_buffer &buffer = ring.buffers()[band];
    const uint8_t *table = ring.table() + lane_index() * sizeof(half_pair);
    const int warp = uniform(warp_index() % BAND_PANELS);
    wait_for_previous_kernel();
    for (int32_t index = (int32_t)blockIdx.x; index < p.plan.n_tasks; index += (int32_t)gridDim.x) {
        const patch_task task = find_task(p.plan, index);
        const panel_header &header =
            *(const panel_header *)panel_at(p, task.first_panel + band * BAND_PANELS + warp);
        const Method method(header);
        prepare_finish(buffer, p, task, Method::RUN_TOKENS,
                       Method::row_unit(header, lane_index() % PANEL_ROWS));

        typename Method::Sum sums[Method::RUN_TOKENS / 2] = {};
#pragma unroll 1
        for (int32_t n_tiles = task.end_tile - task.first_tile; n_tiles > 0; n_tiles--, ring.advance()) {
            wait_for_phase(ring.filled(), ring.parity);
            method.add_tile(sums, ring.tile(band * BAND_PANELS + warp), ring.slab(), table);
            __syncwarp();
            if (lane_index() == 0)
                arrive(ring.emptied());
        }
        finish_task(p, index, sums, buffer);
    }
}

/* An equal share of 64 Ki, in steps of 8. With fewer, the bands would wait forever to raise theirs. */
template <class Method> constexpr int STARTING_REGISTERS = 512 / (Method::BANDS + 1) / 8 * 8;

template <class Method>
__global__ void __launch_bounds__((Method::BANDS + 1) * BAND_THREADS, 1)
    multiply_patches(const __grid_constant__ patch_job p) {
#if HAS_WGMMA
    constexpr int SHARE = STARTING_REGISTERS<Method>, FOR_FEEDING = 32;
    constexpr int FOR_BANDS = SHARE + (SHARE - FOR_FEEDING) / Method::BANDS / 8 * 8;

    let_next_kernel_start();
    const stage_ring<Method> ring = {p, (int)threadIdx.x};
    if (ring.index < p.n_stages) {
        init_barrier(ring.filled(), BAND_PANELS);
        init_barrier(ring.emptied(), p.plan.n_bands * BAND_PANELS);
    }
    fill_table<typename Method::Layout>(ring.table(), p.table);
    __syncthreads();

    const int band = uniform(warp_index() / BAND_PANELS);
    if (band == p.plan.n_bands) {
        lower_registers_to<FOR_FEEDING>();
        feed_stages<Method>(p);
    } else {
        raise_registers_to<FOR_BANDS>();
        multiply_stages<Method>(p, band);
    }
#endif
}

/* `prepare` writes the slabs and the tokens' units. */
template <class Method> void run_patches(step &s, const product_job &job, void (*prepare)(patch_job)) {
    using ring = stage_ring<Method>;
    patch_kernel kernel = {Method::RUN_TOKENS, Method::SLAB_BYTES, Method::Layout::TILE_BYTES, 1,
                           Method::BANDS,      Method::BAND_CYCLES};
    while (ring::count_stages(kernel.max_bands) < MIN_STAGES)
        kernel.max_bands--;
    patch_job p = plan_patches(s, job, kernel);
    const int32_t n_bands = p.plan.n_bands;
    p.n_stages = ring::count_stages(n_bands);
    launch(s, prepare, shape_of_preparing(s, p, Method::RUN_TOKENS), p);
    launch(s, multiply_patches<Method>,
           {dim3(smaller(p.plan.n_tasks, s.device->n_multiprocessors)), (n_bands + 1) * BAND_THREADS,
            p.n_stages * ring::stage_bytes(n_bands) + ring::other_bytes(n_bands), STARTING_REGISTERS<Method>},
           p);
}

} // namespace infer

#endif
