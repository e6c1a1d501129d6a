/* Tiles times a large batch of F16 inputs, on sm_90. */
#include "cuda/products/wgmma.cuh"

namespace infer {
namespace {

constexpr int LINE_COLS = LINE_BYTES / 2;

/* Among four lanes, word j of lane t becomes word t of lane j. */
DEVICE uint4 transpose_words(uint4 words) {
    const auto trade = [](uint32_t &low, uint32_t &high, int distance) {
        const bool gives_low = lane_index() & distance;
        const uint32_t got = __shfl_xor_sync(ALL_LANES, gives_low ? low : high, distance);
        low = gives_low ? got : low;
        high = gives_low ? high : got;
    };
    trade(words.x, words.y, 1), trade(words.z, words.w, 1);
    trade(words.x, words.z, 2), trade(words.y, words.w, 2);
    return words;
}

/* A slab is [half of the tile][token] of lines. Chunk j of a group has pair j of each of its four octets. */
template <int RUN_TOKENS> __global__ void __launch_bounds__(1024) prepare_halves(const patch_job p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int32_t token = (int32_t)blockIdx.x, n_cols = p.plan.n_tiles * TILE_COLS;
    const scaled_input input = measure_input(input_of(p.job, smaller(token, p.job.n_tokens - 1)),
                                             whole_groups(p.job.n_cols), p.job.norm);
    if (threadIdx.x == 0)
        p.token_units[token] = input.unit;

    uint8_t *run = p.slabs + (size_t)(token / RUN_TOKENS) * RUN_TOKENS * n_cols * 2;
#pragma unroll 2
    for (int32_t first = 8 * WARP_LANES * warp_index(); first < n_cols; first += 8 * (int32_t)blockDim.x) {
        const int32_t col = first + 8 * lane_index();
        const uint4 chunk = transpose_words(halves_of(input.read(p.job.norm, col)));
        const int32_t line = col / LINE_COLS * RUN_TOKENS + token % RUN_TOKENS;
        if (col < n_cols)
            *(uint4 *)(run + chunk_offset(line, col % LINE_COLS / 8)) = chunk;
    }
}

template <class TileLayout, int TOKENS> struct by_halves {
    using Layout = TileLayout;
    using Sum = float;
    static constexpr int RUN_TOKENS = TOKENS, SLAB_BYTES = TOKENS * TILE_COLS * 2;
    static constexpr int BANDS = MAX_BANDS, BAND_CYCLES = TOKENS == 128 ? 512 : 300;

    DEVICE explicit by_halves(const panel_header &) {}

    static DEVICE float row_unit(const panel_header &header, int row) {
        return header.units[row];
    }

    /* Each step is decoded while the one before it multiplies. */
    DEVICE void add_tile(float (&sums)[TOKENS / 2], const uint8_t *tile, const uint8_t *slab,
                         const uint8_t *table) const {
        lane_tile<Layout> weights(tile, lane_index());
        pin_registers(sums);
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; group++) {
            if (group == TILE_GROUPS / 2) /* only what is used is loaded, and registers are scarce */
                weights = {tile, lane_index()};
            half_pair steps[2][4];
            weights.decode(steps, group, table);
            const int offset = group / 2 * TOKENS * LINE_BYTES + group % 2 * 2 * STEP_BYTES;
#pragma unroll
            for (int i = 0; i < 2; i++) {
                pin_registers(steps[i]);
                begin_wgmmas();
                wgmma_f16(sums, steps[i], describe_lines(slab, offset + i * STEP_BYTES));
                commit_wgmmas();
                wait_for_wgmmas<1>();
            }
        }
        wait_for_wgmmas<0>();
        pin_registers(sums);
    }
};

} // namespace

void multiply_by_wgmma(step &s, const product_job &job) {
    /* Long runs decode half as often, but short ones waste less on these batches. */
    const bool has_short_runs = job.n_tokens <= 64 || (job.n_tokens > 128 && job.n_tokens <= 192);
    with_tile_layout(job.type->type, [&](auto layout) {
        using Layout = decltype(layout);
        if (has_short_runs)
            run_patches<by_halves<Layout, 64>>(s, job, prepare_halves<64>);
        else
            run_patches<by_halves<Layout, 128>>(s, job, prepare_halves<128>);
    });
}

} // namespace infer
