/* How the kernels for large batches divide a product, and what they do with their sums.
 *
 * A block works on a patch of the result: a few bands, each of four panels, by a run of tokens. A warpgroup
 * has a band and each of its warps a panel. Patches are dealt out in waves, one to a block. Those of a last
 * wave that would leave many blocks idle are cut along the columns into parts. */
#ifndef INFER_CUDA_PRODUCTS_PATCHES_CUH
#define INFER_CUDA_PRODUCTS_PATCHES_CUH

#include "cuda/products/tiles.cuh"
#include "cuda/ptx_hopper.cuh"

namespace infer {

constexpr int BAND_PANELS = 4, BAND_ROWS = BAND_PANELS * PANEL_ROWS, BAND_THREADS = BAND_PANELS * WARP_LANES;
constexpr int MAX_BANDS = 4, MAX_RUN_TOKENS = 128;

/* Inputs are prepared as [run][tile] of slabs, which are copied to shared memory as they are. A slab is made
 * of lines, one for each token, whose 16-byte chunks are swizzled as wgmma wants them. */
constexpr int LINE_BYTES = 128, CHUNK_BYTES = 16, SWIZZLE_LINES = 8;

DEVICE int chunk_offset(int line, int chunk) {
    return line * LINE_BYTES + (chunk ^ line % SWIZZLE_LINES) * CHUNK_BYTES;
}

struct patch_plan {
    int32_t n_bands; /* of a patch */
    int32_t n_panels, n_tiles;
    int32_t n_stacks, n_runs; /* patches along the rows, and along the tokens */
    int32_t n_whole;          /* the first patches, which are not cut */
    int32_t n_parts;          /* of each of the others */
    int32_t n_tasks;
};

struct patch_job {
    product_job job;
    patch_plan plan;
    table_levels table;
    int32_t n_wide_tiles; /* if it is W4A4 */
    int32_t n_stages;
    uint8_t *slabs;
    float *token_units;
    float4 *part_sums; /* [task - n_whole][band][sum / 4][thread] */
    int32_t *counters; /* [patch - n_whole][band] */
};

/* What the planner must know of a kernel. Times are in cycles, and only their ratios matter. */
struct patch_kernel {
    int32_t run_tokens, slab_bytes;
    int32_t tile_bytes;
    int32_t min_bands, max_bands;
    int32_t band_cycles; /* for one tile */
};

/* Chooses the patches, and takes the scratch memory. */
patch_job plan_patches(step &s, const product_job &job, const patch_kernel &kernel);

/* For kernels that prepare one token in each block. Runs are filled up with copies of the last token. */
launch_shape shape_of_preparing(const step &s, const patch_job &p, int32_t run_tokens);

/* A patch, or a part of one. */
struct patch_task {
    int32_t first_panel, run;
    int32_t first_tile, end_tile;
};

DEVICE patch_task find_task(const patch_plan &plan, int32_t index) {
    uint32_t patch = index, first_tile = 0, end_tile = plan.n_tiles;
    if (index >= plan.n_whole) {
        const uint32_t n_parts = plan.n_parts, cut = index - plan.n_whole, part = cut % n_parts;
        patch = plan.n_whole + cut / n_parts;
        first_tile = end_tile * part / n_parts;
        end_tile = end_tile * (part + 1) / n_parts;
    }
    /* A few runs at a time go down the matrix, so that a wave shares both its inputs and its weights in L2.
     */
    constexpr uint32_t SWEEP_RUNS = 8;
    const uint32_t first_run = patch / (SWEEP_RUNS * plan.n_stacks) * SWEEP_RUNS;
    const uint32_t n_runs = smaller(SWEEP_RUNS, plan.n_runs - first_run);
    patch -= first_run * plan.n_stacks;
    return {(int32_t)(patch / n_runs) * plan.n_bands * BAND_PANELS, (int32_t)(first_run + patch % n_runs),
            (int32_t)first_tile, (int32_t)end_tile};
}

/* The last panel stands in for those past it. */
DEVICE const uint8_t *panel_at(const patch_job &p, int32_t index) {
    return panel_data(p.job, find_panel(p.job, smaller(index, p.plan.n_panels - 1)), 0);
}

/* ---- Epilogue ---- */

/* Shared memory in which a band turns its sums, some tokens at a time, so that lanes run along the rows. */
struct band_buffer {
    static constexpr int TOKENS = 32, WARP_TOKENS = TOKENS / BAND_PANELS;
    float sums[TOKENS][BAND_ROWS + 4];
    alignas(16) float token_units[MAX_RUN_TOKENS];
    float row_units[BAND_ROWS];
    bool is_last;
};

/* The band that ends a patch's last part adds up all of them, in order, and returns true. */
template <int N_SUMS>
DEVICE bool join_parts(const patch_job &p, int32_t index, float (&sums)[N_SUMS], band_buffer &buffer) {
    const int thread = (int)threadIdx.x % BAND_THREADS, band = (int)threadIdx.x / BAND_THREADS;
    const int32_t cut = index - p.plan.n_whole, patch = cut / p.plan.n_parts;
    const auto part_sums = [&](int32_t part) {
        return p.part_sums + (part * p.plan.n_bands + band) * (N_SUMS / 4 * BAND_THREADS) + thread;
    };
    float4 *mine = part_sums(cut);
#pragma unroll
    for (int i = 0; i < N_SUMS; i += 4)
        mine[i / 4 * BAND_THREADS] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    sync_warpgroup();
    if (thread == 0) {
        int32_t *counter = p.counters + patch * p.plan.n_bands + band;
        buffer.is_last = count_arrival(counter) == p.plan.n_parts - 1;
        if (buffer.is_last)
            *counter = 0;
    }
    sync_warpgroup();
    if (!buffer.is_last)
        return false;

    /* Swapping the first two parts changes no bit, so either can stay in registers. */
    const int32_t first = patch * p.plan.n_parts, kept = cut - first < 2 ? cut : -1;
#pragma unroll
    for (int i = 0; i < N_SUMS; i++)
        sums[i] = kept < 0 ? -0.0f : sums[i];
#pragma unroll 1
    for (int32_t part = first; part < first + p.plan.n_parts; part++) {
        if (part == kept)
            continue;
        const float4 *theirs = part_sums(part);
#pragma unroll
        for (int i = 0; i < N_SUMS; i += 4) {
            const float4 more = __ldcg(theirs + i / 4 * BAND_THREADS);
            sums[i] += more.x, sums[i + 1] += more.y, sums[i + 2] += more.z, sums[i + 3] += more.w;
        }
    }
    return true;
}

/* One of the two rows of a band that a lane finishes. */
struct result_row {
    int32_t band_row, product, row; /* `row` is negative if nothing is stored */
    float unit, bias;

    DEVICE result_row(const patch_job &p, int32_t first_panel, int panel, const band_buffer &buffer) {
        const panel_place place = find_panel(p.job, first_panel + panel);
        const infer::product &source = p.job.products[place.product];
        band_row = panel * PANEL_ROWS + lane_index() % PANEL_ROWS;
        product = place.product;
        row = place.panel * PANEL_ROWS + lane_index() % PANEL_ROWS;
        unit = buffer.row_units[band_row] * (source.scales ? source.scales[0] : 1);
        bias = source.bias && row < source.n_rows ? source.bias[row] : 0;
        if (row >= source.n_rows || !source.out)
            row = -1;
    }

    using token_values = float[band_buffer::WARP_TOKENS];

    /* finish_sum, for this warp's tokens. */
    DEVICE void finish(token_values &out, const product_job &job, const band_buffer &buffer, int turn) const {
        const int first = warp_index() % BAND_PANELS * band_buffer::WARP_TOKENS;
        const activation function = job.products[product].function;
#pragma unroll
        for (int i = 0; i < band_buffer::WARP_TOKENS; i++)
            out[i] = buffer.sums[first + i][band_row] *
                         buffer.token_units[turn * band_buffer::TOKENS + first + i] * unit +
                     bias;
        if (function == ACTIVATION_SILU) { /* without a branch for each, they overlap */
#pragma unroll
            for (float &value : out)
                value = activate(value, ACTIVATION_SILU);
        } else if (function != ACTIVATION_NONE) {
#pragma unroll
            for (float &value : out)
                value = activate(value, function);
        }
    }

    /* From an array that is shaped like the output. */
    DEVICE void load(token_values &out, const float *array, const product_job &job,
                     int32_t first_token) const {
        const int32_t width = job.products[product].n_rows,
                      n_tokens = row < 0 ? 0 : job.n_tokens - first_token;
        const float *place = array + (ptrdiff_t)first_token * width + row;
#pragma unroll
        for (int i = 0; i < band_buffer::WARP_TOKENS; i++, place += width)
            out[i] = i < n_tokens ? *place : 0;
    }

    DEVICE void store(const token_values &values, const product_job &job, int32_t first_token) const {
        if (row < 0)
            return;
        const int32_t width = job.products[product].n_rows, n_tokens = job.n_tokens - first_token;
        float *place = job.products[product].out + (ptrdiff_t)first_token * width + row;
#pragma unroll
        for (int i = 0; i < band_buffer::WARP_TOKENS; i++, place += width)
            if (i < n_tokens)
                *place = values[i];
    }
};

/* Called by a whole band, after prepare_finish. */
template <int N_SUMS>
DEVICE void finish_task(const patch_job &p, int32_t index, float (&sums)[N_SUMS], band_buffer &buffer) {
    constexpr int TURN_SUMS = band_buffer::TOKENS / 2, RUN_TOKENS = 2 * N_SUMS;
    if (index < p.plan.n_whole)
        sync_warpgroup();
    else if (!join_parts(p, index, sums, buffer))
        return;

    const patch_task task = find_task(p.plan, index);
    const int lane = lane_index(), warp = warp_index() % BAND_PANELS, half = lane / PANEL_ROWS;
    const int32_t first_panel = task.first_panel + warp_index() - warp;
    const product_job &job = p.job;
    const bool is_gated = job.is_gated;
    const result_row upper(p, first_panel, is_gated ? 2 * half : half, buffer);
    const result_row lower(p, first_panel, is_gated ? 2 * half + 1 : half + 2, buffer);

#pragma unroll 1
    for (int turn = 0; turn < N_SUMS / TURN_SUMS; turn++) {
#pragma unroll
        for (int i = 0; i < TURN_SUMS; i++)
            buffer.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * PANEL_ROWS + i % 4 / 2 * 8 + lane / 4] =
                sums[i];
#pragma unroll
        for (int i = 0; i < N_SUMS; i++) /* registers take only constant indexes, and this frees some */
            sums[i] = i + TURN_SUMS < N_SUMS ? sums[i + TURN_SUMS] : 0;
        sync_warpgroup();
        result_row::token_values values, lower_values;
        upper.finish(values, job, buffer, turn);
        lower.finish(lower_values, job, buffer, turn);
        sync_warpgroup();

        const int32_t token =
            task.run * RUN_TOKENS + turn * band_buffer::TOKENS + warp * band_buffer::WARP_TOKENS;
        if (is_gated) {
#pragma unroll
            for (int i = 0; i < band_buffer::WARP_TOKENS; i++)
                values[i] *= lower_values[i];
        }

        /* store_result, step by step, so that no load has to wait for another or for a store. */
        const auto combine = [&](const float *array, auto operation) {
            result_row::token_values terms, lower_terms;
            upper.load(terms, array, job, token);
            lower.load(lower_terms, array, job, token);
#pragma unroll
            for (int i = 0; i < band_buffer::WARP_TOKENS; i++) {
                values[i] = operation(values[i], terms[i]);
                lower_values[i] = operation(lower_values[i], lower_terms[i]);
            }
        };
        if (job.factors)
            combine(job.factors, [](float value, float factor) { return apply_factor(value, factor); });
        if (job.residual)
            combine(job.residual, [](float value, float addend) { return value + addend; });
        upper.store(values, job, token);
        lower.store(lower_values, job, token);
    }
}

template <int N_SUMS>
DEVICE void finish_task(const patch_job &p, int32_t index, const int32_t (&sums)[N_SUMS],
                        band_buffer &buffer) {
    float floats[N_SUMS];
#pragma unroll
    for (int i = 0; i < N_SUMS; i++)
        floats[i] = (float)sums[i];
    finish_task(p, index, floats, buffer);
}

/* Fetches what finish_task needs, best before the products, which hide the time that it takes. `row_unit` is
 * that of row lane % 16 of this warp's panel. */
DEVICE void prepare_finish(band_buffer &buffer, const patch_job &p, const patch_task &task, int run_tokens,
                           float row_unit) {
    const int thread = (int)threadIdx.x % BAND_THREADS;
    const int32_t first_token = task.run * run_tokens;
    if (p.job.residual) {
        const int32_t width = p.job.products[0].n_rows;
        const int32_t row = ((task.first_panel + warp_index()) >> p.job.is_gated) * PANEL_ROWS;
        const int32_t end = row < width ? smaller(first_token + run_tokens, p.job.n_tokens) : 0;
#pragma unroll 1
        for (int32_t token = first_token + lane_index(); token < end; token += WARP_LANES)
            prefetch_to_l2(p.job.residual + (size_t)token * width + row);
    }
    if (thread < run_tokens)
        buffer.token_units[thread] = p.token_units[first_token + thread];
    if (lane_index() < PANEL_ROWS)
        buffer.row_units[warp_index() % BAND_PANELS * PANEL_ROWS + lane_index()] = row_unit;
}

} // namespace infer

#endif
