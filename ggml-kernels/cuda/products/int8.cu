/* Tiles of 4-bit codes times a large batch of integer inputs, on the int8 and int4 tensor cores.
 *
 * A float step for each group would cost more than integers gain. So weights become bytes under one unit for
 * their row, and sums stay in integers for a whole tile, or for the whole row if inputs are coded by token.
 */
#include "cuda/products/int8_input.cuh"
#include "cuda/products/stored.cuh"
#include "cuda/products/wgmma.cuh"

namespace infer {
namespace {

constexpr int N_SUMS = BYTE_RUN / 2;

/* ---- Weights as bytes. `group_bytes` gives the first operand for one group. ---- */

/* They are rounded, in registers, to 127ths of their row's peak. */
template <class Layout> struct byte_weights {
    half_pair gains; /* for rows g and g + 8 */

    static DEVICE float gain_of(const panel_header &header, int row) {
        return floats_of(pair_of(127 / fmaxf(header.peaks[row], 1), 0)).x;
    }

    static DEVICE float row_unit(const panel_header &header, int row) {
        return header.units[row] / gain_of(header, row);
    }

    DEVICE explicit byte_weights(const panel_header &header)
        : gains(pair_of(gain_of(header, lane_index() / 4), gain_of(header, lane_index() / 4 + 8))) {}

    /* F16 numbers near 1280 count in ones, and their low byte is their distance from it in two's complement.
     */
    DEVICE void group_bytes(uint32_t (&out)[4], const lane_tile<Layout> &weights, int group,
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
};

DEVICE int32_t stepped_factor(const lane_tile<stepped_layout> &weights, int i, int group, int lower) {
    return (int32_t)__byte_perm(weights.step_bytes[i], 0, 0x4440 + group / 2 * 2 + lower) - 128;
}

/* These are bytes already, and one integer multiply-add gives four. Counted from -128 each is within 0 to
 * 255, so no carry is left between them. */
template <> struct byte_weights<stepped_layout> {
    static DEVICE float row_unit(const panel_header &header, int row) {
        return header.units[row];
    }

    DEVICE explicit byte_weights(const panel_header &) {}

    static DEVICE void group_bytes(uint32_t (&out)[4], const lane_tile<stepped_layout> &weights, int group,
                                   const uint8_t *) {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const uint32_t step = stepped_factor(weights, 0, group, lower),
                           codes = weights.codes[2 * group + lower];
            const uint32_t lowest =
                128 + stepped_factor(weights, 1, group, lower) - stepped_layout::ZERO * step;
#pragma unroll
            for (int half = 0; half < 2; half++)
                out[2 * half + lower] =
                    ((codes >> 4 * half & 0x0F0F0F0F) * step + lowest * 0x01010101) ^ 0x80808080;
        }
    }
};

/* ---- Tiles ---- */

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

/* What the kernels on wgmma and on mma share. */
template <class TileLayout, input_coding INPUT_CODING> struct by_bytes : byte_weights<TileLayout> {
    using Layout = TileLayout;
    using byte_weights<Layout>::byte_weights;
    static constexpr input_coding CODING = INPUT_CODING;
    static constexpr bool HAS_SCALES = CODING != input_coding::BY_TOKEN;
    using Sum = std::conditional_t<HAS_SCALES, float, int32_t>;
    static constexpr int RUN_TOKENS = BYTE_RUN, SLAB_BYTES = BYTE_SLAB_BYTES<CODING>;
};

/* A Method for wgmma.cuh. */
template <class Layout, input_coding CODING> struct by_wgmma_bytes : by_bytes<Layout, CODING> {
    using Base = by_bytes<Layout, CODING>;
    using Base::Base, Base::HAS_SCALES, typename Base::Sum;
    static constexpr int BANDS = HAS_SCALES ? 3 : MAX_BANDS, BAND_CYCLES = HAS_SCALES ? 320 : 256;

    DEVICE void add_tile(Sum (&sums)[N_SUMS], const uint8_t *tile, const uint8_t *slab,
                         const uint8_t *table) const {
        if constexpr (HAS_SCALES) {
            int32_t tile_sums[N_SUMS];
            multiply_tile(tile_sums, {tile, lane_index()}, slab, table);
            add_scaled(sums, tile_sums, slab);
        } else {
            pin_registers(sums);
            multiply_tile(sums, {tile, lane_index()}, slab, table);
        }
    }

  private:
    /* Without scales it adds to the sums, and otherwise replaces them. */
    DEVICE void multiply_tile(int32_t (&sums)[N_SUMS], const lane_tile<Layout> &weights, const uint8_t *slab,
                              const uint8_t *table) const {
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; group++) {
            uint32_t bytes[4];
            this->group_bytes(bytes, weights, group, table);
            pin_registers(bytes);
            begin_wgmmas();
            wgmma_int8(sums, bytes, describe_lines(slab, group * STEP_BYTES), group > 0 || !HAS_SCALES);
            commit_wgmmas();
            wait_for_wgmmas<1>();
        }
        wait_for_wgmmas<0>();
        pin_registers(sums);
    }
};

/* ---- Without wgmma: a block for each task, all of whose threads copy ---- */

constexpr int MMA_BANDS = 2, MMA_THREADS = MMA_BANDS * BAND_THREADS;

/* Shared memory is  table | stages, and the bands' buffers take the place of the stages at the end. */
template <class Method> struct mma_stages {
    using Layout = typename Method::Layout;
    static constexpr int SLAB_BYTES = Method::SLAB_BYTES;
    static constexpr int STAGE_BYTES = SLAB_BYTES + MMA_BANDS * BAND_PANELS * Layout::TILE_BYTES;
    static constexpr int COUNT = (PORTABLE_SHARED_BYTES - Layout::TABLE_BYTES) / STAGE_BYTES;
    static constexpr int SHARED_BYTES = Layout::TABLE_BYTES + COUNT * STAGE_BYTES;

    static DEVICE uint8_t *slab(int32_t tile) {
        return shared_memory() + Layout::TABLE_BYTES + tile % COUNT * STAGE_BYTES;
    }
    static DEVICE uint8_t *weights(int32_t tile) {
        return slab(tile) + SLAB_BYTES + warp_index() * Layout::TILE_BYTES;
    }

    static DEVICE bool is_packed(const patch_job &p, int32_t tile) {
        return Method::CODING == input_coding::W4A4_NIBBLES && tile >= p.n_wide_tiles;
    }

    static DEVICE void fetch(const patch_job &p, const patch_task &task, const uint8_t *panel, int32_t tile) {
        if (tile < task.end_tile) {
            const uint8_t *inputs = p.slabs + (size_t)(task.run * p.plan.n_tiles + tile) * SLAB_BYTES;
            for (int i = (int)threadIdx.x * COPY_BYTES; i < SLAB_BYTES; i += (int)blockDim.x * COPY_BYTES)
                if (!is_packed(p, tile) || i < SCALES_START / 2 || i >= SCALES_START)
                    copy_async(slab(tile) + i, inputs + i);
            for (int i = lane_index() * COPY_BYTES; i < Layout::TILE_BYTES; i += WARP_LANES * COPY_BYTES)
                copy_async(weights(tile) + i, panel + sizeof(panel_header) + tile * Layout::TILE_BYTES + i);
        }
        commit_copies();
    }
};

/* Adds to the sums. */
template <class Method>
DEVICE void multiply_bytes(int32_t (&sums)[N_SUMS], const Method &method,
                           const lane_tile<typename Method::Layout> &weights, const uint8_t *slab) {
    uint32_t bytes[TILE_GROUPS][4];
#pragma unroll
    for (int group = 0; group < TILE_GROUPS; group++)
        method.group_bytes(bytes[group], weights, group, shared_memory() + lane_index() * sizeof(half_pair));
#pragma unroll
    for (int i = 0; i < N_SUMS; i += 4) {
        int32_t four[4] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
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
            sums[i + j] = four[j];
    }
}

/* The same for W4A4 and packed inputs. One instruction spans the columns that share a step, and the words of
 * those two groups are its first operand as they stand, but for the sign bits. */
DEVICE void multiply_nibbles(int32_t (&sums)[N_SUMS], const lane_tile<stepped_layout> &weights,
                             const uint8_t *slab) {
    uint32_t nibbles[TILE_STEPS][4];
#pragma unroll
    for (int i = 0; i < 4 * TILE_STEPS; i++)
        nibbles[i / 4][i % 4] = weights.codes[i] ^ 0x88888888;
#pragma unroll
    for (int i = 0; i < N_SUMS; i += 4) {
        uint32_t inputs[4];
        load_matrices(inputs, slab + packed_chunk_offset(2 * i + lane_index() % 8, lane_index() / 8));
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; group += 2) {
            int32_t four[4] = {};
            mma_int4(four, nibbles[group / 2], inputs[group], inputs[group + 1]);
#pragma unroll
            for (int j = 0; j < 4; j++)
                sums[i + j] += four[j] * stepped_factor(weights, 0, group, j / 2);
        }
    }
}

template <class Method>
DEVICE void add_tile_by_mma(typename Method::Sum (&sums)[N_SUMS], const Method &method, const patch_job &p,
                            int32_t tile) {
    using stages = mma_stages<Method>;
    const lane_tile<typename Method::Layout> weights(stages::weights(tile), lane_index());
    const uint8_t *slab = stages::slab(tile);
    if constexpr (Method::HAS_SCALES) {
        int32_t tile_sums[N_SUMS] = {};
        if (!stages::is_packed(p, tile))
            multiply_bytes(tile_sums, method, weights, slab);
        else if constexpr (Method::Layout::HAS_STEPS)
            multiply_nibbles(tile_sums, weights, slab);
        add_scaled(sums, tile_sums, slab);
    } else {
        multiply_bytes(sums, method, weights, slab);
    }
}

template <class Method>
__global__ void __launch_bounds__(MMA_THREADS) multiply_codes_by_mma(const __grid_constant__ patch_job p) {
    using stages = mma_stages<Method>;
    let_next_kernel_start();
    const patch_task task = find_task(p.plan, (int32_t)blockIdx.x);
    const uint8_t *panel = panel_at(p, task.first_panel + warp_index());
    const panel_header &header = *(const panel_header *)panel;
    const Method method(header);
    fill_table<typename Method::Layout>(shared_memory(), p.table);
    wait_for_previous_kernel();

    typename Method::Sum sums[N_SUMS] = {};
    for (int i = 0; i < stages::COUNT - 1; i++)
        stages::fetch(p, task, panel, task.first_tile + i);
#pragma unroll 1
    for (int32_t tile = task.first_tile; tile < task.end_tile; tile++) {
        wait_for_copies<stages::COUNT - 2>();
        __syncthreads();
        stages::fetch(p, task, panel, tile + stages::COUNT - 1);
        add_tile_by_mma(sums, method, p, tile);
    }
    __syncthreads();
    band_buffer &buffer = ((band_buffer *)stages::slab(0))[warp_index() / BAND_PANELS];
    prepare_finish(buffer, p, task, Method::RUN_TOKENS, Method::row_unit(header, lane_index() % PANEL_ROWS));
    finish_task(p, (int32_t)blockIdx.x, sums, buffer);
}

template <class Method> void run_by_mma(step &s, const product_job &job) {
    const patch_job p = plan_patches(
        s, job, {BYTE_RUN, Method::SLAB_BYTES, Method::Layout::TILE_BYTES, MMA_BANDS, MMA_BANDS, 500});
    launch(s, prepare_codes<Method::CODING>, shape_of_preparing(s, p, BYTE_RUN), p);
    launch(s, multiply_codes_by_mma<Method>,
           {dim3(p.plan.n_tasks), MMA_THREADS, mma_stages<Method>::SHARED_BYTES}, p);
}

template <class Layout, input_coding CODING> void run_on_bytes(step &s, const product_job &job) {
    if (s.has(FAMILY_WGMMA))
        run_patches<by_wgmma_bytes<Layout, CODING>>(s, job, prepare_codes<CODING>);
    else
        run_by_mma<by_bytes<Layout, CODING>>(s, job);
}

} // namespace

bool suits_int8(const product_job &job) {
    constexpr int32_t MAX_COLS = INT32_MAX / (128 * 127); /* whose sum cannot overflow */
    const code_format &codes = job.type->codes;
    return is_tiled(*job.type) && codes.bits == 4 && !codes.shares_step && job.n_cols <= MAX_COLS;
}

void multiply_by_int8(step &s, const product_job &job) {
    with_tile_layout(job.type->type, [&](auto layout) {
        using Layout = decltype(layout);
        if constexpr (std::is_same_v<Layout, stepped_layout>)
            run_on_bytes<Layout, input_coding::BY_TOKEN>(s, job);
        else if constexpr (Layout::BITS == 4 && !Layout::HAS_STEPS)
            run_on_bytes<Layout, input_coding::BY_TILE>(s, job);
    });
}

void multiply_w4a4_by_int8(step &s, const product_job &job) {
    run_on_bytes<stepped_layout, input_coding::W4A4_BYTES>(s, job);
}

void multiply_w4a4_by_int4(step &s, const product_job &job) {
    run_by_mma<by_bytes<stepped_layout, input_coding::W4A4_NIBBLES>>(s, job);
}

} // namespace infer
