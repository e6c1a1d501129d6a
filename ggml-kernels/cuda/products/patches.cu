/* Chooses the height of patches and how to cut the last of them, by estimating the time of each choice. */
#include "cuda/products/patches.cuh"

namespace infer {
namespace {

constexpr int MAX_PARTS = 8;

patch_plan make_plan(const product_job &job, const patch_kernel &kernel, int32_t n_blocks, int32_t n_bands,
                     int32_t n_parts) {
    patch_plan plan = {n_bands, count_panels(job), count_tiles(job.n_cols)};
    plan.n_stacks = divide_up(plan.n_panels, n_bands * BAND_PANELS);
    plan.n_runs = divide_up(job.n_tokens, kernel.run_tokens);
    const int32_t n_patches = plan.n_stacks * plan.n_runs, n_left = n_patches % n_blocks;
    plan.n_parts = n_left ? smaller(n_parts, smaller(n_blocks / n_left, plan.n_tiles)) : 1;
    plan.n_whole = plan.n_parts > 1 ? n_patches - n_left : n_patches;
    plan.n_tasks = plan.n_whole + (n_patches - plan.n_whole) * plan.n_parts;
    return plan;
}

/* A tile waits for the tensor cores or for L2. The last to end a cut patch moves the sums of every part. */
int64_t estimate_cycles(const patch_plan &plan, const patch_kernel &kernel, int32_t n_blocks) {
    constexpr int64_t TILE_OVERHEAD = 120, JOIN_LATENCY = 2500, SUMS_PER_CYCLE = 10, L2_BYTES_PER_CYCLE = 36;
    const int64_t n_bytes = kernel.slab_bytes + plan.n_bands * BAND_PANELS * kernel.tile_bytes;
    const int64_t tile =
        larger<int64_t>(plan.n_bands * kernel.band_cycles, n_bytes / L2_BYTES_PER_CYCLE) + TILE_OVERHEAD;
    const int64_t moving_sums = plan.n_bands * BAND_ROWS * kernel.run_tokens / SUMS_PER_CYCLE;
    const int64_t whole = divide_up(plan.n_whole, n_blocks) * (plan.n_tiles * tile + moving_sums);
    if (plan.n_parts == 1)
        return whole;
    return whole + divide_up(plan.n_tiles, plan.n_parts) * tile + JOIN_LATENCY +
           (plan.n_parts + 1) * moving_sums;
}

} // namespace

patch_job plan_patches(step &s, const product_job &job, const patch_kernel &kernel) {
    const int32_t n_blocks = smaller(s.device->n_multiprocessors, N_COUNTERS / MAX_BANDS);
    patch_job p = {job, make_plan(job, kernel, n_blocks, kernel.max_bands, 1), levels_of(*job.type),
                   w4a4_wide_columns(job.n_cols) / TILE_COLS};
    for (int32_t n_bands = kernel.min_bands; n_bands <= kernel.max_bands; n_bands++)
        for (int32_t n_parts = 1; n_parts <= MAX_PARTS; n_parts++) {
            const patch_plan plan = make_plan(job, kernel, n_blocks, n_bands, n_parts);
            if (estimate_cycles(plan, kernel, n_blocks) < estimate_cycles(p.plan, kernel, n_blocks))
                p.plan = plan;
        }

    /* These sizes do not depend on the plan, so they never shrink as the batch grows. */
    const size_t n_tokens = round_up(job.n_tokens, MAX_RUN_TOKENS);
    p.slabs = s.take<uint8_t>(n_tokens / kernel.run_tokens * p.plan.n_tiles * kernel.slab_bytes);
    p.token_units = s.take<float>(n_tokens);
    p.part_sums = s.take<float4>((size_t)n_blocks * MAX_BANDS * BAND_ROWS * MAX_RUN_TOKENS / 4);
    p.counters = s.counters;
    return p;
}

launch_shape shape_of_preparing(const step &s, const patch_job &p, int32_t run_tokens) {
    /* Blocks that share a multiprocessor hide each other's waits, and the largest leave no room for that. */
    const int32_t n_blocks = p.plan.n_runs * run_tokens;
    const int32_t max_threads = n_blocks <= s.device->n_multiprocessors ? 1024 : 512;
    return {dim3(n_blocks), smaller(round_up(divide_up(p.job.n_cols, 16), WARP_LANES), max_threads)};
}

} // namespace infer
