/* Finds quiet neurons, and for a few tokens leaves their rows of up unread.
 *
 * There a block has one group of the mask, so that no block waits for another. Two warps share each panel,
 * and stream their tiles through rings as the GEMV does: all of the gate's, and then the loud rows of up's.
 * Each row of a 4-bit tile has a line of its own, so those are ordinary tiles. */
#include "cuda/products/neurons.cuh"

#include "cuda/products/pipeline.cuh"
#include "cuda/products/rounding.cuh"

namespace infer {
namespace {

/* ---- The mask ---- */

constexpr int LANE_NEURONS = MASK_GROUP / WARP_LANES;

/* A group, as a warp holds it: neuron 32i + lane is at i. */
using lane_neurons = float[LANE_NEURONS];

struct row_mask {
    const bool *is_sparse;
    const int32_t *selected_rows; /* NULL if the op has all rows */
    int32_t n_neurons;
    float threshold;
    int32_t n_quiet, n_quiet_in_last;

    DEVICE bool acts_on(int32_t token) const {
        return is_sparse[selected_rows ? selected_rows[token] : token];
    }
};

row_mask mask_of(const step &s, const op &node) {
    const neuron_mask mask = node.linear.mask;
    const int32_t n_neurons = s.width(node.outputs[0]);
    return {s.batch.is_sparse,
            node.on_selected_rows ? s.batch.selected_rows : nullptr,
            n_neurons,
            mask.threshold,
            count_quiet(mask.share, MASK_GROUP),
            count_quiet(mask.share, n_neurons % MASK_GROUP)};
}

/* Orders the neurons of a group, without ties. The bits of a NaN are above those of any number. */
DEVICE uint64_t loudness_of(float neuron, int index) {
    return (uint64_t)(__float_as_uint(neuron) & INT32_MAX) * MASK_GROUP + (MASK_GROUP - 1 - index);
}

/* One that has `n_quiet` below it, found bit by bit. */
DEVICE uint64_t find_limit(const uint64_t (&loudness)[LANE_NEURONS], int32_t n_quiet) {
    uint64_t limit = 0;
    int32_t n_below = 0;
    for (uint64_t bit = (uint64_t)MASK_GROUP << 31; n_below < n_quiet; bit /= 2) {
        int32_t count = 0;
#pragma unroll
        for (const uint64_t mine : loudness)
            count += __popc(__ballot_sync(ALL_LANES, mine < limit + bit));
        if (count <= n_quiet)
            limit += bit, n_below = count;
    }
    return limit;
}

/* By one warp, for the group that starts at neuron `first`. */
DEVICE void silence_group(lane_neurons &neurons, const row_mask &mask, int32_t first) {
    const int32_t n_left = mask.n_neurons - first;
    uint64_t loudness[LANE_NEURONS];
#pragma unroll
    for (int i = 0; i < LANE_NEURONS; i++) {
        const int index = i * WARP_LANES + lane_index();
        loudness[i] = index < n_left ? loudness_of(neurons[i], index) : UINT64_MAX;
    }
    const uint64_t limit =
        mask.threshold > 0 ? loudness_of(mask.threshold, MASK_GROUP - 1)
                           : find_limit(loudness, n_left < MASK_GROUP ? mask.n_quiet_in_last : mask.n_quiet);
#pragma unroll
    for (int i = 0; i < LANE_NEURONS; i++)
        neurons[i] = loudness[i] < limit ? 0 : neurons[i];
}

/* ---- After any product ---- */

constexpr int SILENCING_WARPS = 8;

struct silencing_arguments {
    row_mask mask;
    float *neurons;
};

/* A warp for each token and group. */
__global__ void __launch_bounds__(SILENCING_WARPS *WARP_LANES) silence_rows(const silencing_arguments a) {
    const int32_t token = (int32_t)blockIdx.x, n_neurons = a.mask.n_neurons;
    const int32_t first = ((int32_t)blockIdx.y * SILENCING_WARPS + warp_index()) * MASK_GROUP;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (first >= n_neurons || !a.mask.acts_on(token))
        return;
    float *const mine = a.neurons + (size_t)token * n_neurons + first + lane_index();
    const int32_t n_left = n_neurons - first - lane_index();
    lane_neurons neurons;
#pragma unroll
    for (int i = 0; i < LANE_NEURONS; i++)
        neurons[i] = i * WARP_LANES < n_left ? mine[i * WARP_LANES] : 0;
    silence_group(neurons, a.mask, first);
#pragma unroll
    for (int i = 0; i < LANE_NEURONS; i++)
        if (i * WARP_LANES < n_left)
            mine[i * WARP_LANES] = neurons[i];
}

/* ---- Between gate and up ---- */

constexpr int GROUP_PANELS = MASK_GROUP / PANEL_ROWS, PANEL_WARPS = 2;
constexpr int N_WARPS = GROUP_PANELS * PANEL_WARPS, N_THREADS = N_WARPS * WARP_LANES;
constexpr int N_STAGES = 3;

struct loud_rows_arguments {
    product_job job;
    table_levels table;
    rounded_input input; /* by octave */
    row_mask mask;
};

/* The dynamic shared memory is  table | sums | rings. */
struct group_sums {
    float parts[PANEL_WARPS][MAX_SKIPPING_TOKENS][MASK_GROUP + 4]; /* the 4 spread tokens over the banks */
    float row_units[2][MASK_GROUP];
    uint32_t loud_rows[MAX_SKIPPING_TOKENS][LANE_NEURONS];
};

/* The last panel stands in for those past it. */
DEVICE panel_place place_in_group(const product_job &job, int product, int panel) {
    return {product, smaller((int32_t)blockIdx.x * GROUP_PANELS + panel, count_panels(job.products[0]) - 1)};
}

/* A warp's share of one panel. */
template <class Layout> struct panel_stream {
    uint8_t *ring;
    const uint8_t *tiles;
    int32_t first_tile, end_tile;
    uint32_t rows; /* a bit for each that is wanted */

    DEVICE panel_stream(uint8_t *rings, const product_job &job, int product, uint32_t wanted_rows)
        : ring(rings + warp_index() * N_STAGES * Layout::TILE_BYTES), rows(wanted_rows) {
        const int32_t n_tiles = count_tiles(job.n_cols), part = warp_index() / GROUP_PANELS;
        tiles = panel_data(job, place_in_group(job, product, warp_index() % GROUP_PANELS), 0) +
                sizeof(panel_header);
        first_tile = n_tiles * part / PANEL_WARPS, end_tile = n_tiles * (part + 1) / PANEL_WARPS;
#pragma unroll 1
        for (int stage = 0; stage < N_STAGES; stage++)
            copy(stage, first_tile + stage);
    }

    DEVICE void copy(int stage, int32_t tile) const {
        if (tile < end_tile)
            copy_lines<Layout>(ring + stage * Layout::TILE_BYTES, tiles + tile * Layout::TILE_BYTES, rows);
        commit_copies();
    }

    /* Rows that are not wanted get sums that mean nothing. */
    DEVICE void multiply(group_sums &out, const loud_rows_arguments &a, const uint8_t *table) const {
        const int lane = lane_index(), g = lane / 4, t = lane % 4;
        const int32_t n_tokens = a.job.n_tokens;
        float sums[4] = {};
        for (int32_t tile = first_tile, stage = 0; tile < end_tile; tile++) {
            const uint4 *input =
                (const uint4 *)a.input.values +
                place_by_octave(smaller(g, n_tokens - 1), tile * (TILE_COLS / 8) + t, n_tokens);
            uint4 x[TILE_GROUPS];
#pragma unroll
            for (int group = 0; group < TILE_GROUPS; group++)
                x[group] = input[group * WARP_LANES];
            wait_for_copies<N_STAGES - 1>();
            __syncwarp();
            const lane_tile<Layout> weights(ring + stage * Layout::TILE_BYTES, lane);
            __syncwarp();
            copy(stage, tile + N_STAGES);
            stage = stage + 1 == N_STAGES ? 0 : stage + 1;
#pragma unroll
            for (int group = 0; group < TILE_GROUPS; group++) {
                half_pair steps[2][4];
                weights.decode(steps, group, table + 4 * lane);
                mma_f16(sums, steps[0], x[group].x, x[group].y);
                mma_f16(sums, steps[1], x[group].z, x[group].w);
            }
        }
        const int part = warp_index() / GROUP_PANELS, row = warp_index() % GROUP_PANELS * PANEL_ROWS + g;
#pragma unroll
        for (int i = 0; i < 4; i++)
            out.parts[part][2 * t + i % 2][row + i / 2 * 8] = sums[i];
    }
};

/* By the warp whose index is the token's. Neurons past the last are zeros. */
DEVICE void finish_neurons(lane_neurons &out, const group_sums &sums, const loud_rows_arguments &a,
                           int product) {
    const int token = warp_index();
#pragma unroll
    for (int i = 0; i < LANE_NEURONS; i++) {
        const int index = i * WARP_LANES + lane_index();
        const int32_t row = (int32_t)blockIdx.x * MASK_GROUP + index;
        const float sum = (sums.parts[0][token][index] + sums.parts[1][token][index]) *
                          sums.row_units[product][index] * a.input.units[token];
        out[i] = row < a.mask.n_neurons ? finish_sum(a.job.products[product], 0, row, sum) : 0;
    }
}

DEVICE void finish_gates(lane_neurons &gates, group_sums &sums, const loud_rows_arguments &a) {
    const int token = warp_index();
    finish_neurons(gates, sums, a, 0);
    if (a.mask.acts_on(token))
        silence_group(gates, a.mask, (int32_t)blockIdx.x * MASK_GROUP);
#pragma unroll
    for (int i = 0; i < LANE_NEURONS; i++) {
        const uint32_t loud = __ballot_sync(ALL_LANES, gates[i] != 0);
        if (lane_index() == 0)
            sums.loud_rows[token][i] = loud;
    }
}

/* Of this warp's panel, in any token. */
DEVICE uint32_t find_loud_rows(const group_sums &sums, int32_t n_tokens) {
    const int panel = warp_index() % GROUP_PANELS;
    uint32_t rows = 0;
    for (int32_t token = 0; token < n_tokens; token++)
        rows |= sums.loud_rows[token][panel / 2];
    return rows >> panel % 2 * PANEL_ROWS;
}

DEVICE void write_neurons(const lane_neurons &gates, const group_sums &sums, const loud_rows_arguments &a) {
    const int token = warp_index();
    lane_neurons partners;
    finish_neurons(partners, sums, a, 1);
#pragma unroll
    for (int i = 0; i < LANE_NEURONS; i++) {
        const int32_t row = (int32_t)blockIdx.x * MASK_GROUP + i * WARP_LANES + lane_index();
        if (row < a.mask.n_neurons)
            store_result(a.job.products[0], token, row, partners[i], {gates[i], -0.0f});
    }
}

template <class Layout>
__global__ void __launch_bounds__(N_THREADS, 2)
    gate_loud_rows(const __grid_constant__ loud_rows_arguments a) {
    const product_job &job = a.job;
    uint8_t *const table = shared_memory();
    group_sums &sums = *(group_sums *)(table + Layout::TABLE_BYTES);
    uint8_t *const rings = (uint8_t *)(&sums + 1);
    const bool has_token = warp_index() < job.n_tokens;
    let_next_kernel_start();

    const panel_stream<Layout> gate(rings, job, 0, UINT32_MAX);
    fill_table<Layout>(table, a.table);
    const int product = (int)threadIdx.x / MASK_GROUP, row = (int)threadIdx.x % MASK_GROUP;
    if (product < 2)
        sums.row_units[product][row] =
            unit_of_row(job, place_in_group(job, product, row / PANEL_ROWS), 0, row % PANEL_ROWS);
    __syncthreads();
    wait_for_previous_kernel();

    gate.multiply(sums, a, table);
    __syncthreads();
    lane_neurons gates = {};
    if (has_token)
        finish_gates(gates, sums, a);
    __syncthreads();

    const panel_stream<Layout> up(rings, job, 1, find_loud_rows(sums, job.n_tokens));
    up.multiply(sums, a, table);
    __syncthreads();
    if (has_token)
        write_neurons(gates, sums, a);
}

} // namespace

void silence_neurons(step &s, const op &node) {
    const row_mask mask = mask_of(s, node);
    launch(s, silence_rows,
           {dim3(s.n_rows, divide_up(mask.n_neurons, SILENCING_WARPS * MASK_GROUP)),
            SILENCING_WARPS * WARP_LANES},
           silencing_arguments{mask, s.value(node.outputs[0])});
}

bool suits_loud_rows(const step &s, const op &node) {
    const product_step *steps = node.linear.products;
    bool has_lines = false;
    with_tile_layout(steps[0].matrix->rows.type->type,
                     [&](auto layout) { has_lines = decltype(layout)::BITS == 4; });
    return has_lines && skips_neurons(*s.device) && s.n_rows <= MAX_SKIPPING_TOKENS && node.linear.is_gated &&
           share_a_job(*s.device, steps[0], steps[1]);
}

void multiply_loud_rows(step &s, const product_job &job) {
    const rounded_input input =
        round_input(s, job, TYPE_F16, round_up(job.n_cols, 2 * TILE_COLS), input_order::BY_OCTAVE);
    const loud_rows_arguments a = {job, levels_of(*job.type), input, mask_of(s, *job.masked_op)};
    with_tile_layout(job.type->type, [&](auto layout) {
        using Layout = decltype(layout);
        constexpr int SHARED_BYTES =
            Layout::TABLE_BYTES + sizeof(group_sums) + N_WARPS * N_STAGES * Layout::TILE_BYTES;
        if constexpr (Layout::BITS == 4) {
            static_assert(SHARED_BYTES <= PORTABLE_SHARED_BYTES);
            launch(s, gate_loud_rows<Layout>,
                   {dim3(divide_up(a.mask.n_neurons, MASK_GROUP)), N_THREADS, SHARED_BYTES}, a);
        }
    });
}

} // namespace infer
