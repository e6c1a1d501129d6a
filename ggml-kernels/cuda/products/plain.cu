/* Any product in F32 arithmetic, with nothing rounded to less. These are the kernels for F32 weights and for
 * short floats at one token, and what every other kernel yields to.
 *
 * Rows are numbered as find_panel numbers panels, except that gated partners alternate row by row. */
#include "cuda/products/plain.cuh"

#include "cuda/products/pipeline.cuh"
#include "cuda/products/reading.cuh"
#include "cuda/products/rounding.cuh"

namespace infer {
namespace {

struct plain_arguments {
    product_job job;
    stored_format format;
    int32_t n_rows;          /* of all panels */
    int32_t n_early_turns;   /* for the GEMV: those that are asked for before the input is there */
    const float *normalized; /* for the batch kernel: [token][octet] */
};

struct row_place {
    panel_place panel;
    int row; /* in the panel */
};

DEVICE row_place find_row(const product_job &job, int32_t index) {
    if (job.is_gated)
        return {{index % 2, index / 2 / PANEL_ROWS}, index / 2 % PANEL_ROWS};
    return {find_panel(job, index / PANEL_ROWS), index % PANEL_ROWS};
}

/* `partner` is the sum of the next row, for a gate. Rows that only fill a panel are dropped. */
DEVICE void write_result(const product_job &job, int32_t index, int32_t matrix, int32_t token, float sum,
                         float partner) {
    const row_place place = find_row(job, index);
    const product &p = job.products[place.panel.product];
    const int32_t row = place.panel.panel * PANEL_ROWS + place.row;
    if (row < p.n_rows && p.out)
        store_result(job, p, place_of(job, matrix, token), row,
                     finish_sums(job, p, matrix, row, sum, partner));
}

DEVICE float add_products(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

/* The first four values, or the last. */
DEVICE float4 quad_of(const octet &o, int half) {
    const float *v = o.values + 4 * half;
    return {v[0], v[1], v[2], v[3]};
}

/* ---- Floats, a token at a time. A block keeps the input, and each warp takes pairs of rows. ---- */

constexpr int TURN_BYTES = WARP_LANES / 2 * CACHE_LINE_BYTES; /* of each row; so a lane prefetches one line */
constexpr int EARLY_BYTES = 128 << 10;                        /* of the L2 cache, for each multiprocessor */

struct row_pair {
    const uint8_t *rows[2];

    DEVICE row_pair(const product_job &job, int32_t index, int32_t matrix, int32_t row_bytes) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const row_place place = find_row(job, index + i);
            rows[i] = panel_data(job, place.panel, matrix) + place.row * row_bytes;
        }
    }

    DEVICE void prefetch_turn(int32_t start, int32_t row_bytes) const {
        const int32_t offset = start + lane_index() / 2 * CACHE_LINE_BYTES;
        if (offset < row_bytes)
            prefetch_to_l2((lane_index() % 2 ? rows[1] : rows[0]) + offset);
    }
};

template <class Stored>
__global__ void __launch_bounds__(BLOCK_THREADS, 3) float_gemv(const __grid_constant__ plain_arguments a) {
    constexpr int TURN_OCTETS = TURN_BYTES / Stored::BYTES, N_STEPS = TURN_OCTETS / WARP_LANES;
    const product_job &job = a.job;
    const int32_t token = (int32_t)blockIdx.y, n_octets = count_octets(job.n_cols);
    const int32_t row_bytes = n_octets * Stored::BYTES, stride = 2 * BLOCK_WARPS * (int32_t)gridDim.x;
    float4 *const input = (float4 *)shared_memory(); /* [2][octet] */
    let_next_kernel_start();
    if (job.routes.matrices)
        wait_for_previous_kernel();

    const int32_t matrix = matrix_of(job, token);
    int32_t index = 2 * ((int32_t)blockIdx.x * BLOCK_WARPS + warp_index());
    row_pair next(job, index, matrix, row_bytes);
    for (int turn = 0; turn < a.n_early_turns; turn++)
        next.prefetch_turn(turn * TURN_BYTES, row_bytes);
    if (job.norm.gain && warp_index() == 0)
        prefetch_bytes(job.norm.gain, job.n_cols * (int32_t)sizeof(float));
    wait_for_previous_kernel();

    scaled_input source = {input_of(job, token), job.n_cols};
    if (job.norm.gain)
        source = measure_input(source.row, job.n_cols, job.norm);
    source.inverse_unit = 1;
#pragma unroll 2
    for (int32_t i = (int32_t)threadIdx.x; i < n_octets; i += BLOCK_THREADS) {
        const octet x = source.read(job.norm, 8 * i);
        input[i] = quad_of(x, 0), input[n_octets + i] = quad_of(x, 1);
    }
    __syncthreads();

    for (; index < a.n_rows; index += stride) {
        const row_pair pair = next;
        next = row_pair(job, index + stride < a.n_rows ? index + stride : index, matrix, row_bytes);
        float sums[2] = {};
        for (int32_t first = 0; first < n_octets; first += TURN_OCTETS) {
            Stored weights[N_STEPS][2];
#pragma unroll
            for (int i = 0; i < 2 * N_STEPS; i++)
                weights[i / 2][i % 2] = Stored::load(
                    pair.rows[i % 2], smaller(first + i / 2 * WARP_LANES + lane_index(), n_octets - 1));
            if (first + TURN_OCTETS < n_octets)
                pair.prefetch_turn((first + TURN_OCTETS) * Stored::BYTES, row_bytes);
            else if (index + stride < a.n_rows)
                next.prefetch_turn(0, row_bytes);
#pragma unroll
            for (int step = 0; step < N_STEPS; step++) {
                const int32_t mine = first + step * WARP_LANES + lane_index();
                if (mine >= n_octets)
                    break;
                const float4 low = input[mine], high = input[n_octets + mine];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const octet w = weights[step][i].widen();
                    sums[i] = add_products(add_products(sums[i], quad_of(w, 0), low), quad_of(w, 1), high);
                }
            }
        }
        sums[0] = warp_sum(sums[0]), sums[1] = warp_sum(sums[1]);
        if (lane_index() < 2)
            write_result(job, index + lane_index(), matrix, token, lane_index() ? sums[1] : sums[0], sums[1]);
    }
}

int32_t gemv_shared_bytes(const product_job &job) {
    return count_octets(job.n_cols) * (int32_t)sizeof(octet);
}

/* Two blocks for each multiprocessor at most, and no more than get through the rows in as many rounds. */
void launch_gemv(step &s, plain_arguments a) {
    const int32_t n_tokens = a.job.n_tokens, n_multiprocessors = s.device->n_multiprocessors;
    const int32_t n_items = a.n_rows / (2 * BLOCK_WARPS);
    const int32_t n_rounds = divide_up(n_items, larger(2 * n_multiprocessors / n_tokens, 1));
    const int32_t n_blocks = divide_up(n_items, larger(n_rounds, 1));

    const int32_t n_turns = divide_up((int32_t)(a.job.panel_bytes / PANEL_ROWS), TURN_BYTES);
    const int32_t turn_bytes = 2 * BLOCK_WARPS * n_blocks * n_tokens * TURN_BYTES; /* of all warps */
    a.n_early_turns = smaller(n_turns, larger(EARLY_BYTES * n_multiprocessors / larger(turn_bytes, 1), 1));
    with_float_octet(a.job.type->type, [&](auto stored) {
        launch(s, float_gemv<decltype(stored)>,
               {dim3(n_blocks, a.job.n_tokens), BLOCK_THREADS, gemv_shared_bytes(a.job)}, a);
    });
}

/* ---- Any type, for a batch. A block takes 16 rows and 16 tokens, 16 octets at a time. ---- */

constexpr int SIDE = 16;
static_assert(SIDE * SIDE == BLOCK_THREADS && SIDE == PANEL_ROWS, "a thread has one of each square");

/* Octets of 16 rows or tokens. The odd one out spreads a row's octets over the banks. */
struct octet_square {
    float4 quads[SIDE][2 * SIDE + 1];

    DEVICE void put(int line, int place, const octet &o) {
        quads[place][line] = quad_of(o, 0), quads[place][SIDE + line] = quad_of(o, 1);
    }
};

/* For one octet, and every fourth row and token from this thread's first. */
DEVICE void multiply_squares(float (&sums)[4][4], const octet_square &weights, const octet_square &inputs) {
    const int place = (int)threadIdx.x / SIDE, row = (int)threadIdx.x % 4, token = (int)threadIdx.x / 4 % 4;
#pragma unroll
    for (int half = 0; half < 2 * SIDE; half += SIDE)
#pragma unroll
        for (int i = 0; i < 16; i++)
            sums[i / 4][i % 4] =
                add_products(sums[i / 4][i % 4], weights.quads[place][half + row + i % 4 * 4],
                             inputs.quads[place][half + token + i / 4 * 4]);
}

/* Both ways of reading would not fit the registers of one kernel. */
template <bool IS_SPARSE>
__global__ void __launch_bounds__(BLOCK_THREADS, 2) plain_gemm(const __grid_constant__ plain_arguments a) {
    __shared__ octet_square weights, inputs;
    __shared__ float parts[SIDE][SIDE][SIDE + 1]; /* [octet][token][row] */
    const product_job &job = a.job;
    const int line = (int)threadIdx.x / SIDE, place = (int)threadIdx.x % SIDE;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const token_group tokens = tokens_of_block(job, SIDE);
    if (tokens.n_tokens <= 0)
        return;

    const int32_t first_row = (int32_t)blockIdx.x * SIDE, n_cols = 8 * count_octets(job.n_cols);
    const row_place source = find_row(job, first_row + line);
    const uint8_t *panel = panel_data(job, source.panel, tokens.matrix);
    const float *input =
        a.normalized + (size_t)(tokens.first_token + smaller(line, tokens.n_tokens - 1)) * n_cols;
    float sums[4][4] = {};
    for (int32_t first = 0; first < n_cols + 8 * SIDE; first += 8 * SIDE) { /* it reads a turn ahead */
        const int32_t col = first + 8 * place;
        const octet x = load_octet(input, col, n_cols);
        octet w = col >= n_cols ? octet{}
                  : IS_SPARSE   ? read_sparse_octet(a.format.sparse, panel, source.row, col)
                                : read_dense_octet(a.format, panel, source.row, col);
        apply_row_scale(w, a.format, panel, source.row);
        if (first > 0)
            multiply_squares(sums, weights, inputs);
        __syncthreads();
        weights.put(line, place, w), inputs.put(line, place, x);
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < 16; i++)
        parts[line][place / 4 + i / 4 * 4][place % 4 + i % 4 * 4] = sums[i / 4][i % 4];
    __syncthreads();
    float sum = 0;
    for (const auto &part : parts)
        sum += part[line][place];
    const float partner = __shfl_xor_sync(ALL_LANES, sum, 1);
    if (line < tokens.n_tokens)
        write_result(job, first_row + place, tokens.matrix, tokens.first_token + line, sum, partner);
}

} // namespace

bool suits_float_gemv(const product_job &job) {
    constexpr size_t MAX_REREAD_BYTES = 32 << 20; /* which the L2 cache delivers in a few microseconds */
    if (!is_float(*job.type) || gemv_shared_bytes(job) > PORTABLE_SHARED_BYTES - MAX_STATIC_BYTES)
        return false;
    if (is_routed(job))
        return seldom_shares_matrices(job) && job.routes.max_groups == job.n_tokens;
    return job.n_tokens == 1 || (job.type->type == TYPE_F32 && job.n_tokens <= 2 * SIDE &&
                                 job.n_tokens * job.panel_bytes * count_panels(job) <= MAX_REREAD_BYTES);
}

void multiply_plainly(step &s, const product_job &job) {
    plain_arguments a = {job, stored_format_of(*job.type, job.n_cols), count_panels(job) * PANEL_ROWS};
    if (suits_float_gemv(job))
        return launch_gemv(s, a);
    const int32_t n_cols = 8 * count_octets(job.n_cols);
    a.normalized = (const float *)round_input(s, job, TYPE_F32, n_cols, input_order::BY_TOKEN).values;
    launch(s, type_is_sparse(job.type) ? plain_gemm<true> : plain_gemm<false>,
           {grid_of(job, count_panels(job), SIDE), BLOCK_THREADS}, a);
}

} // namespace infer
