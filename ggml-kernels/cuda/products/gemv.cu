/* Tiles times one token, with the norm before and the whole epilogue after: the kernel of decoding. For the
 * rotated types it also arranges its input.
 *
 * A block takes whole panels, so no sum leaves it. Its tiles, panel after panel, are dealt to its warps in
 * equal runs. Each warp streams its run through a ring of its own, without a barrier, and fills that ring
 * while the kernel before is still at work. */
#include "cuda/products/arranging.cuh"
#include "cuda/products/pipeline.cuh"

namespace infer {
namespace {

constexpr int N_WARPS = 16, N_THREADS = N_WARPS * WARP_LANES;
constexpr int MAX_PANELS = N_THREADS / PANEL_ROWS; /* of a block: the epilogue has a thread for each row */
constexpr int SPAN_COLS = WARP_COLS;               /* of the input, which share a unit */

struct gemv_arguments {
    product_job job;
    table_levels table;
    int32_t n_panels;
};

/* The dynamic shared memory is  table | sums | rings | input | the unit of the input for each tile. */
struct block_sums {
    float parts[N_WARPS + MAX_PANELS][PANEL_ROWS]; /* warp w's share of panel p is at w + p */
    float squares[N_WARPS];                        /* of the input */
    float row_units[N_THREADS];
};

ANYWHERE int32_t count_spans(int32_t n_cols) {
    return divide_up(n_cols, SPAN_COLS);
}

/* Small enough to leave room for the next kernel's block, which fills its own rings while this one works. */
constexpr int ALL_RINGS_BYTES = 56 << 10;

template <class Layout>
constexpr int N_STAGES = larger(MIN_RING_STAGES,
                                (ALL_RINGS_BYTES - Layout::TABLE_BYTES) / (N_WARPS * Layout::TILE_BYTES));
template <class Layout> constexpr int RING_BYTES = N_STAGES<Layout> *Layout::TILE_BYTES;

template <class Layout> int32_t count_shared_bytes(int32_t n_cols) {
    return Layout::TABLE_BYTES + N_WARPS * RING_BYTES<Layout> + (int32_t)sizeof(block_sums) +
           count_spans(n_cols) * (2 * SPAN_COLS + 8);
}

/* ---- The input ---- */

/* An RMS norm's divisor can wait for the epilogue, and then the input takes one pass and no reduction. */
DEVICE bool defers_norm(const row_norm &norm) {
    return !norm.subtracts_mean && !norm.bias;
}

/* By one warp. */
DEVICE void store_span(uint4 *halves, float *units, int32_t span, octet o, float outer_unit) {
    float peak = 0;
#pragma unroll
    for (const float value : o.values)
        peak = fmaxf(peak, fabsf(value));
    const input_unit unit = unit_for(warp_max(peak));
#pragma unroll
    for (float &value : o.values)
        value *= unit.inverse;
    halves[span * WARP_LANES + lane_index()] = halves_of(o);
    units[2 * span + lane_index() % 2] = unit.size * outer_unit;
}

/* Returns this thread's share of the sum of squares. `first_gain` is that of its first octet. */
DEVICE float stage_input(uint4 *halves, float *units, const product_job &job, const float *row,
                         const octet &first_gain) {
    constexpr int N_AHEAD = 4; /* loads in flight, since nothing else hides their latency */
    const int32_t n_cols = whole_groups(job.n_cols), n_spans = count_spans(n_cols), my_col = 8 * lane_index();
    if (!defers_norm(job.norm)) {
        const scaled_input input = measure_input(row, n_cols, job.norm);
        for (int32_t span = warp_index(); span < n_spans; span += N_WARPS)
            store_span(halves, units, span, input.read(job.norm, span * SPAN_COLS + my_col), input.unit);
        return 0;
    }
    float squares = 0;
    if (job.norm.gain) {
        octet gain = first_gain;
        for (int32_t span = warp_index(); span < n_spans; span += N_WARPS) {
            octet x = load_octet(row, span * SPAN_COLS + my_col, n_cols);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                squares += x.values[i] * x.values[i];
                x.values[i] *= gain.values[i];
            }
            gain = load_octet(job.norm.gain, (span + N_WARPS) * SPAN_COLS + my_col, n_cols);
            store_span(halves, units, span, x, 1);
        }
        return squares;
    }
    for (int32_t first = warp_index(); first < n_spans; first += N_AHEAD * N_WARPS) {
        octet x[N_AHEAD];
#pragma unroll
        for (int i = 0; i < N_AHEAD; i++)
            x[i] = load_octet(row, (first + i * N_WARPS) * SPAN_COLS + my_col, n_cols);
#pragma unroll
        for (int i = 0; i < N_AHEAD; i++)
            if (first + i * N_WARPS < n_spans)
                store_span(halves, units, first + i * N_WARPS, x[i], 1);
    }
    return 0;
}

/* The same for a job with a rotation, and perhaps a map. */
DEVICE float stage_arranged(uint4 *halves, float *units, const product_job &job, const float *row) {
    const int32_t n_cols = whole_groups(job.n_cols);
    const scaled_input input = normalized_input(row, n_cols, defers_norm(job.norm) ? row_norm{} : job.norm);
    float squares = 0;
    for_each_arranged(job, input, n_cols, [&](const octet &arranged, int32_t col) {
        const octet x = job.norm.gain ? load_octet(row, col, n_cols) : octet{};
        store_span(halves, units, col / SPAN_COLS, arranged, 1);
#pragma unroll
        for (const float value : x.values)
            squares += value * value;
    });
    return squares;
}

/* ---- The weights ---- */

/* Copies a warp's run of tiles, one with each call. */
template <class Layout> struct tile_stream {
    const uint8_t *next;
    int32_t panel, n_left_in_panel, n_left;

    DEVICE void copy_next(uint8_t *stage, const product_job &job, int32_t matrix) {
        if (n_left > 0) {
            if (n_left_in_panel == 0) {
                next = find_tile<Layout>(job, ++panel, matrix, 0);
                n_left_in_panel = count_tiles(job.n_cols);
            }
            copy_tile<Layout>(stage, next);
            next += Layout::TILE_BYTES;
            n_left_in_panel--, n_left--;
        }
        commit_copies();
    }
};

/* Rows g and g + 8. All eight columns of the tensor core get the same token. */
template <class Layout>
DEVICE float2 multiply_tile(const lane_tile<Layout> &weights, const uint4 *input, const uint8_t *table) {
    float sums[2][4] = {};
#pragma unroll
    for (int group = 0; group < TILE_GROUPS; group++) {
        const uint4 x = input[4 * group];
        half_pair steps[2][4];
        weights.decode(steps, group, table);
        mma_f16(sums[0], steps[0], x.x, x.y);
        mma_f16(sums[1], steps[1], x.z, x.w);
    }
    return {sums[0][0] + sums[1][0], sums[0][2] + sums[1][2]};
}

/* ---- The kernel ---- */

template <class Layout>
__global__ void __launch_bounds__(N_THREADS, RESIDENT_BLOCKS) gemv(const __grid_constant__ gemv_arguments a) {
    const product_job &job = a.job;
    const int lane = lane_index(), warp = warp_index();
    const int32_t token = (int32_t)blockIdx.y, n_tiles = count_tiles(job.n_cols);

    uint8_t *const table = shared_memory();
    block_sums &sums = *(block_sums *)(table + Layout::TABLE_BYTES);
    constexpr int ring_bytes = RING_BYTES<Layout>;
    uint8_t *const ring = (uint8_t *)(&sums + 1) + warp * ring_bytes;
    uint4 *const input = (uint4 *)((uint8_t *)(&sums + 1) + N_WARPS * ring_bytes);
    float *const input_units = (float *)(input + count_spans(job.n_cols) * WARP_LANES);

    const int32_t together = job.is_gated ? 2 : 1, n_shares = a.n_panels / together;
    const int32_t first_panel = (int32_t)(blockIdx.x * n_shares / gridDim.x) * together;
    const int32_t n_panels = (int32_t)((blockIdx.x + 1) * n_shares / gridDim.x) * together - first_panel;
    const int32_t run = divide_up(n_panels * n_tiles, N_WARPS);
    const int32_t n_mine = smaller(run, n_panels * n_tiles - warp * run);
    int32_t panel = warp * run / n_tiles, tile = warp * run % n_tiles;

    let_next_kernel_start();
    if (job.routes.matrices)
        wait_for_previous_kernel();
    const int32_t matrix = matrix_of(job, token);
    tile_stream<Layout> stream = {find_tile<Layout>(job, first_panel + panel, matrix, tile),
                                  first_panel + panel, n_tiles - tile, n_mine};
#pragma unroll 1
    for (int32_t stage = 0; stage < ring_bytes; stage += Layout::TILE_BYTES)
        stream.copy_next(ring + stage, job, matrix);
    fill_table<Layout>(table, a.table);

    /* This thread's row in the epilogue. What that needs from memory is fetched now. */
    const int32_t my_panel = (int32_t)(threadIdx.x / PANEL_ROWS), row_in_panel = lane % PANEL_ROWS;
    const panel_place place = find_panel(job, first_panel + smaller(my_panel, n_panels - 1));
    const product &p = job.products[place.product];
    const int32_t row = smaller(place.panel * PANEL_ROWS + row_in_panel, p.n_rows - 1);

    if (p.bias)
        prefetch_to_l2(p.bias + (matrix * p.n_rows + row));
    const octet first_gain =
        job.norm.gain ? load_octet(job.norm.gain, 8 * (int32_t)threadIdx.x, whole_groups(job.n_cols))
                      : octet{};

    if (Layout::HAS_STEPS && job.norm.gain && warp == 0)
        prefetch_bytes(job.norm.gain, job.n_cols * (int32_t)sizeof(float));
    if (Layout::HAS_STEPS && job.map.sources && warp < COLUMN_MAP_ROWS)
        prefetch_bytes(warp ? job.map.factors : job.map.sources, job.n_cols * (int32_t)sizeof(float));
    sums.row_units[threadIdx.x] = unit_of_row(job, place, matrix, row_in_panel);

    wait_for_previous_kernel();
    const float squares = Layout::HAS_STEPS
                              ? stage_arranged(input, input_units, job, input_of(job, token))
                              : stage_input(input, input_units, job, input_of(job, token), first_gain);
    __syncthreads();
    const float addend =
        fetch_terms(job, p, token, row).addend; /* a factor is rare, and not worth a register */
    sums.squares[warp] = warp_sum(squares);

    float2 total = {};
    for (int32_t n_left = n_mine, stage = 0; n_left > 0; n_left--) {
        wait_for_copies<N_STAGES<Layout> - 1>();
        __syncwarp();
        const lane_tile<Layout> weights(ring + stage, lane);
        __syncwarp();
        stream.copy_next(ring + stage, job, matrix);
        stage = stage + Layout::TILE_BYTES == ring_bytes ? 0 : stage + Layout::TILE_BYTES;

        const float2 part =
            multiply_tile(weights, input + tile * (TILE_COLS / 8) + lane % 4, table + 4 * lane);
        const float unit = input_units[tile];
        total = {total.x + part.x * unit, total.y + part.y * unit};
        if (++tile == n_tiles || n_left == 1) {
            if (lane % 4 < 2)
                sums.parts[warp + panel][lane / 4 + lane % 4 * 8] = lane % 4 ? total.y : total.x;
            total = {}, tile = 0, panel++;
        }
    }
    __syncthreads();

    if (2 * warp >= n_panels)
        return;
    float sum = 0;
    if (my_panel < n_panels)
        for (int32_t w = my_panel * n_tiles / run; w * run < (my_panel + 1) * n_tiles; w++)
            sum += sums.parts[w + my_panel][row_in_panel];
    if (job.norm.gain && defers_norm(job.norm))
        sum *=
            rsqrtf(warp_sum(lane < N_WARPS ? sums.squares[lane] : 0) / (float)job.n_cols + job.norm.epsilon);
    float result = finish_sum(p, matrix, row, sum * sums.row_units[threadIdx.x]);
    if (job.is_gated)
        result *= __shfl_xor_sync(ALL_LANES, result, PANEL_ROWS);
    if (my_panel < n_panels && row % PANEL_ROWS == row_in_panel && p.out)
        store_result(p, token, row, result, {fetch_terms(job, p, token, row).factor, addend});
}

template <class Layout> void launch_gemv(step &s, const product_job &job) {
    const int32_t n_panels = count_panels(job), together = job.is_gated ? 2 : 1,
                  n_shares = n_panels / together;
    const int32_t wave = larger(1, s.device->n_multiprocessors / job.n_tokens);
    const int32_t n_blocks = smaller(n_shares, round_up(divide_up(n_panels, MAX_PANELS), wave));

    launch(s, gemv<Layout>, {dim3(n_blocks, job.n_tokens), N_THREADS, count_shared_bytes<Layout>(job.n_cols)},
           gemv_arguments{job, levels_of(*job.type), n_panels});
}

} // namespace

bool gemv_has_room(const gpu &device, const type_info &type, int32_t n_cols) {
    int32_t n_bytes = INT32_MAX;
    with_tile_layout(type.type, [&](auto layout) { n_bytes = count_shared_bytes<decltype(layout)>(n_cols); });
    return n_bytes <= device.max_shared_bytes - MAX_STATIC_BYTES;
}

void multiply_by_gemv(step &s, const product_job &job) {
    with_tile_layout(job.type->type, [&](auto layout) { launch_gemv<decltype(layout)>(s, job); });
}

} // namespace infer
