/* Tiles of 4-bit codes times a large batch of 8-bit inputs, on the int8 tensor cores.
 *
 * Inputs have a scale for each token and tile. Weights are rounded, in registers, to 127ths of their row's
 * peak. So the sums of a whole tile stay in integers; a float step for each group would cost more than int8
 * gains. */
#include "cuda/products/wgmma.cuh"

namespace infer {
namespace {

/* A slab is a line for each token, and then their scales, with a lane's four of each 16 side by side. The two
 * chunks of a group have the first and the second halves of its four octets. */
constexpr int RUN = 128, N_SUMS = RUN / 2, SCALES_START = RUN * LINE_BYTES;
constexpr int BYTE_SLAB_BYTES = SCALES_START + RUN * (int)sizeof(float);

DEVICE int scale_place(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
}

DEVICE uint32_t bytes_of(const float *values, float factor) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        word |= (__float2int_rn(values[i] * factor) & 255u) << 8 * i;
    return word;
}

/* Among the lanes that share a tile. Compared as integers, a NaN is the largest, and so reaches the result.
 */
DEVICE float find_tile_peak(const octet &o) {
    uint32_t peak = __float_as_uint(0x1p-100f);
#pragma unroll
    for (const float value : o.values)
        peak = larger(peak, __float_as_uint(fabsf(value)));
    for (int distance = TILE_COLS / 8 / 2; distance > 0; distance /= 2)
        peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
    return __uint_as_float(peak);
}

__global__ void __launch_bounds__(1024) prepare_bytes(const patch_job p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t token = (int32_t)blockIdx.x, n_cols = p.plan.n_tiles * TILE_COLS;
    const float *row = input_of(p.job, smaller(token, p.job.n_tokens - 1));
    const scaled_input input = p.job.norm.gain ? measure_input(row, whole_groups(p.job.n_cols), p.job.norm)
                                               : scaled_input{row, whole_groups(p.job.n_cols), 0, 1, 1, 1};
    if (threadIdx.x == 0)
        p.token_units[token] = input.unit;

    const int lane = lane_index(), is_odd = lane % 2;
#pragma unroll 2
    for (int32_t first = 8 * WARP_LANES * warp_index(); first < n_cols; first += 8 * (int32_t)blockDim.x) {
        const int32_t col = first + 8 * lane;
        const octet o = input.read(p.job.norm, col);
        const float peak = find_tile_peak(o);
        const uint32_t front = bytes_of(o.values, 127 / peak), back = bytes_of(o.values + 4, 127 / peak);
        const uint32_t got = __shfl_xor_sync(ALL_LANES, is_odd ? front : back, 1);
        if (col >= n_cols)
            continue;
        uint8_t *slab = p.slabs + (size_t)(token / RUN * p.plan.n_tiles + col / TILE_COLS) * BYTE_SLAB_BYTES;
        uint8_t *chunk = slab + chunk_offset(token % RUN, col % TILE_COLS / GROUP_COLS * 2 + is_odd);
        ((uint2 *)chunk)[lane % 4 / 2] = is_odd ? uint2{got, back} : uint2{front, got};
        if (col % TILE_COLS == 0)
            ((float *)(slab + SCALES_START))[scale_place(token % RUN)] = peak / 127;
    }
}

DEVICE void add_scaled(float (&sums)[N_SUMS], const int32_t (&more)[N_SUMS], const uint8_t *slab) {
#pragma unroll
    for (int i = 0; i < N_SUMS; i += 8) {
        const float4 four = ((const float4 *)(slab + SCALES_START))[i / 2 + lane_index() % 4];
        const float scales[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 8; j++)
            sums[i + j] += (float)more[i + j] * scales[j];
    }
}

/* A Method for wgmma.cuh, whose rounding serves older GPUs too. */
template <class TileLayout> struct by_bytes {
    using Layout = TileLayout;
    static constexpr int RUN_TOKENS = RUN, SLAB_BYTES = BYTE_SLAB_BYTES, BANDS = 3, BAND_CYCLES = 320;

    half_pair gains; /* for rows g and g + 8 */

    static DEVICE float gain_of(const panel_header &header, int row) {
        return floats_of(pair_of(127 / fmaxf(header.peaks[row], 1), 0)).x;
    }

    static DEVICE float row_unit(const panel_header &header, int row) {
        return header.units[row] / gain_of(header, row);
    }

    DEVICE explicit by_bytes(const panel_header &header)
        : gains(pair_of(gain_of(header, lane_index() / 4), gain_of(header, lane_index() / 4 + 8))) {}

    /* F16 numbers near 1280 count in ones, and their low byte is their distance from it in two's complement.
     */
    DEVICE void round_group(uint32_t (&out)[4], const lane_tile<Layout> &weights, int group,
                            const uint8_t *table) const {
        constexpr half_pair BASE_1280 = 0x65006500;
        const half_pair scales = weights.factors[0][group];
        const half_pair offsets = weights.factors[Layout::N_FACTORS - 1][group];
        const half_pair factors = Layout::HAS_OFFSET ? gains : pair_multiply(scales, gains);
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            half_pair pairs[4];
            weights.levels(pairs, 2 * group + lower, table);
#pragma unroll
            for (half_pair &pair : pairs) {
                if (Layout::HAS_OFFSET)
                    pair = pair_multiply_add(pair, spread_half(scales, lower), spread_half(offsets, lower));
                pair = pair_multiply_add(pair, spread_half(factors, lower), BASE_1280);
            }
            out[lower] = __byte_perm(pairs[0], pairs[1], 0x6420);
            out[2 + lower] = __byte_perm(pairs[2], pairs[3], 0x6420);
        }
    }

    DEVICE void add_tile(float (&sums)[N_SUMS], const uint8_t *tile, const uint8_t *slab,
                         const uint8_t *table) const {
        const lane_tile<Layout> weights(tile, lane_index());
        int32_t tile_sums[N_SUMS];
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; group++) {
            uint32_t bytes[4];
            round_group(bytes, weights, group, table);
            pin_registers(bytes);
            begin_wgmmas();
            wgmma_int8(tile_sums, bytes, describe_lines(slab, group * STEP_BYTES), group > 0);
            commit_wgmmas();
            wait_for_wgmmas<1>();
        }
        wait_for_wgmmas<0>();
        pin_registers(tile_sums);
        add_scaled(sums, tile_sums, slab);
    }
};

/* ---- Without wgmma: a block for each task, all of whose threads copy ---- */

constexpr int MMA_BANDS = 2, MMA_THREADS = MMA_BANDS * BAND_THREADS;

/* Shared memory is  table | stages, and the bands' buffers take the place of the stages at the end. */
template <class Layout> struct mma_stages {
    static constexpr int STAGE_BYTES = BYTE_SLAB_BYTES + MMA_BANDS * BAND_PANELS * Layout::TILE_BYTES;
    static constexpr int COUNT = (PORTABLE_SHARED_BYTES - Layout::TABLE_BYTES) / STAGE_BYTES;
    static constexpr int SHARED_BYTES = Layout::TABLE_BYTES + COUNT * STAGE_BYTES;

    static DEVICE uint8_t *slab(int32_t tile) {
        return shared_memory() + Layout::TABLE_BYTES + tile % COUNT * STAGE_BYTES;
    }
    static DEVICE uint8_t *weights(int32_t tile) {
        return slab(tile) + BYTE_SLAB_BYTES + warp_index() * Layout::TILE_BYTES;
    }

    static DEVICE void fetch(const patch_job &p, const patch_task &task, const uint8_t *panel, int32_t tile) {
        if (tile < task.end_tile) {
            const uint8_t *inputs = p.slabs + (size_t)(task.run * p.plan.n_tiles + tile) * BYTE_SLAB_BYTES;
            for (int i = (int)threadIdx.x * COPY_BYTES; i < BYTE_SLAB_BYTES;
                 i += (int)blockDim.x * COPY_BYTES)
                copy_async(slab(tile) + i, inputs + i);
            for (int i = lane_index() * COPY_BYTES; i < Layout::TILE_BYTES; i += WARP_LANES * COPY_BYTES)
                copy_async(weights(tile) + i, panel + sizeof(panel_header) + tile * Layout::TILE_BYTES + i);
        }
        commit_copies();
    }
};

template <class Layout>
DEVICE void add_tile_by_mma(float (&sums)[N_SUMS], const by_bytes<Layout> &method,
                            const lane_tile<Layout> &weights, const uint8_t *slab, const uint8_t *table) {
    uint32_t bytes[TILE_GROUPS][4];
#pragma unroll
    for (int group = 0; group < TILE_GROUPS; group++)
        method.round_group(bytes[group], weights, group, table);
    int32_t tile_sums[N_SUMS];
#pragma unroll
    for (int i = 0; i < N_SUMS; i += 4) {
        int32_t four[4] = {};
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; group += 2) {
            uint32_t inputs[4];
            load_matrices(inputs,
                          slab + chunk_offset(2 * i + lane_index() % 8, 2 * group + lane_index() / 8));
            mma_int8(four, bytes[group], inputs[0], inputs[1]);
            mma_int8(four, bytes[group + 1], inputs[2], inputs[3]);
        }
#pragma unroll
        for (int j = 0; j < 4; j++)
            tile_sums[i + j] = four[j];
    }
    add_scaled(sums, tile_sums, slab);
}

template <class Layout>
__global__ void __launch_bounds__(MMA_THREADS) multiply_bytes_by_mma(const __grid_constant__ patch_job p) {
    using stages = mma_stages<Layout>;
    let_next_kernel_start();
    const patch_task task = find_task(p.plan, (int32_t)blockIdx.x);
    const uint8_t *panel = panel_at(p, task.first_panel + warp_index());
    const panel_header &header = *(const panel_header *)panel;
    const by_bytes<Layout> method(header);
    fill_table<Layout>(shared_memory(), p.table);
    wait_for_previous_kernel();

    float sums[N_SUMS] = {};
    for (int i = 0; i < stages::COUNT - 1; i++)
        stages::fetch(p, task, panel, task.first_tile + i);
#pragma unroll 1
    for (int32_t tile = task.first_tile; tile < task.end_tile; tile++) {
        wait_for_copies<stages::COUNT - 2>();
        __syncthreads();
        stages::fetch(p, task, panel, tile + stages::COUNT - 1);
        add_tile_by_mma(sums, method, {stages::weights(tile), lane_index()}, stages::slab(tile),
                        shared_memory() + lane_index() * sizeof(half_pair));
    }
    __syncthreads();
    band_buffer &buffer = ((band_buffer *)stages::slab(0))[warp_index() / BAND_PANELS];
    prepare_finish(buffer, p, task, RUN, method.row_unit(header, lane_index() % PANEL_ROWS));
    finish_task(p, (int32_t)blockIdx.x, sums, buffer);
}

template <class Layout> void run_by_mma(step &s, const product_job &job) {
    const patch_job p =
        plan_patches(s, job, {RUN, BYTE_SLAB_BYTES, Layout::TILE_BYTES, MMA_BANDS, MMA_BANDS, 500});
    launch(s, prepare_bytes, shape_of_preparing(s, p, RUN), p);
    launch(s, multiply_bytes_by_mma<Layout>,
           {dim3(p.plan.n_tasks), MMA_THREADS, mma_stages<Layout>::SHARED_BYTES}, p);
}

} // namespace

void multiply_by_int8(step &s, const product_job &job) {
    with_tile_layout(job.type->type, [&](auto layout) {
        using Layout = decltype(layout);
        if constexpr (Layout::BITS == 4 && !Layout::HAS_STEPS) {
            if (s.has(FAMILY_WGMMA))
                run_patches<by_bytes<Layout>>(s, job, prepare_bytes);
            else
                run_by_mma<Layout>(s, job);
        }
    });
}

} // namespace infer
