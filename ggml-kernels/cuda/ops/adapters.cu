/* Two launches serve all the adapters and products of an op. One reduces the inputs by A. The other follows
 * the base's products, which then stop at their bias: it adds B's part and applies the function, the gate and
 * the residual. Which adapters a row has is read on the device.
 *
 * A block takes one row, or in a prompt several, which it multiplies segment by segment. */
#include "cuda/ops/adapters.cuh"

#include "cuda/products/input.cuh"
#include "cuda/products/neurons.cuh"

namespace infer {
namespace {

constexpr int N_THREADS = 256, N_WARPS = N_THREADS / WARP_LANES;
constexpr int PROMPT_ROWS = 8;

/* A few rows would leave most of the GPU idle, so their columns are cut into slices, which B's kernel sums.
 */
constexpr int32_t MAX_SLICES = 8, MAX_SLICED_ROWS = 64;

/* An op's rows, and what their inputs are reduced to. */
struct reduction {
    const device_mix *mixes;
    const int32_t *row_segments;
    const int32_t *step_rows; /* NULL if the op has all rows */
    int32_t n_rows, first_slot;
    int32_t rank, n_slices;
    float *values; /* [products][n_slices][n_rows][rank], with the scales applied */

    DEVICE int32_t segment_of(int32_t row) const {
        return row_segments[step_rows ? step_rows[row] : row];
    }
    DEVICE int32_t end_of_segment(int32_t row, int32_t end_row) const {
        const int32_t segment = segment_of(row);
        while (++row < end_row && segment_of(row) == segment) {
        }
        return row;
    }
    DEVICE float *row_values(int32_t product, int32_t slice, int32_t row) const {
        return values + ((size_t)(product * n_slices + slice) * n_rows + row) * rank;
    }
};

struct scaled_strip {
    const uint16_t *weights; /* NULL if there is none */
    float factor;
};

/* The strips of a sequence's adapters are numbered through. */
DEVICE scaled_strip find_strip(const device_mix &mix, int32_t slot, int32_t strip, int32_t n_cols) {
    for (int32_t i = 0; i < mix.count; i++) {
        const low_rank term = mix.terms[i][slot];
        if (strip < divide_up(term.rank, STRIP_ROWS))
            return {term.a + (size_t)strip * n_cols * STRIP_ROWS, mix.scales[i] * term.factor};
        strip -= divide_up(term.rank, STRIP_ROWS);
    }
    return {};
}

/* ---- Reducing ---- */

struct reduce_arguments {
    reduction reduced;
    const float *input;
    int32_t n_cols;
    row_norm norm;
};

struct row_statistics {
    float mean, inverse_deviation;
};

/* Two lanes share a column, with half of the strip each. `sums` is [row][8]. */
template <int N_ROWS>
DEVICE void multiply_columns(float (&sums)[N_ROWS][8], const reduce_arguments &a, const uint16_t *strip,
                             int32_t first_row, int32_t n_rows, const row_statistics *statistics) {
    constexpr int N_COLS = N_THREADS / 2;
    const int32_t slice = (int32_t)blockIdx.z % a.reduced.n_slices;
#pragma unroll 2
    for (int32_t col = slice * N_COLS + (int32_t)threadIdx.x / 2; col < a.n_cols;
         col += a.reduced.n_slices * N_COLS) {
        const uint4 halves = ((const uint4 *)strip)[2 * (size_t)col + threadIdx.x % 2];
        const float2 pairs[4] = {floats_of(halves.x), floats_of(halves.y), floats_of(halves.z),
                                 floats_of(halves.w)};
        const float gain = a.norm.gain ? a.norm.gain[col] : 1, bias = a.norm.bias ? a.norm.bias[col] : 0;
#pragma unroll
        for (int t = 0; t < N_ROWS; t++) {
            const int row = smaller(t, n_rows - 1);
            const float x = (a.input[(size_t)(first_row + row) * a.n_cols + col] - statistics[row].mean) *
                                statistics[row].inverse_deviation * gain +
                            bias;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[t][2 * i] += x * pairs[i].x;
                sums[t][2 * i + 1] += x * pairs[i].y;
            }
        }
    }
}

template <int N_ROWS>
DEVICE void reduce_rows(const reduce_arguments &a, scaled_strip strip, int32_t first_row, int32_t n_rows) {
    __shared__ row_statistics statistics[N_ROWS];
    __shared__ float per_warp[N_WARPS][N_ROWS][STRIP_ROWS];
#pragma unroll 1
    for (int t = 0; t < n_rows; t++) {
        const float *row = a.input + (size_t)(first_row + t) * a.n_cols;
        const scaled_input x =
            a.norm.gain ? measure_input(row, a.n_cols, a.norm) : scaled_input{row, 0, 0, 1};
        if (threadIdx.x == 0)
            statistics[t] = {x.mean, x.inverse_deviation};
        __syncthreads();
    }
    float sums[N_ROWS][8] = {};
    multiply_columns(sums, a, strip.weights, first_row, n_rows, statistics);
#pragma unroll
    for (int i = 0; i < N_ROWS * 8; i++) {
        float sum = sums[i / 8][i % 8];
        for (int distance = WARP_LANES / 2; distance > 1; distance /= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        if (lane_index() < 2)
            per_warp[warp_index()][i / 8][8 * lane_index() + i % 8] = sum;
    }
    __syncthreads();
    const int t = (int)threadIdx.x / STRIP_ROWS, i = (int)threadIdx.x % STRIP_ROWS;
    if (t >= n_rows)
        return;
    float sum = 0;
    for (int warp = 0; warp < N_WARPS; warp++)
        sum += per_warp[warp][t][i];
    const reduction &r = a.reduced;
    r.row_values((int32_t)blockIdx.z / r.n_slices, (int32_t)blockIdx.z % r.n_slices,
                 first_row + t)[blockIdx.y * STRIP_ROWS + i] = sum * strip.factor;
}

/* The grid is [products * slices][strips][blocks of rows]. */
template <int N_ROWS>
__global__ void __launch_bounds__(N_THREADS, 1) reduce_inputs(const __grid_constant__ reduce_arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const reduction &r = a.reduced;
    const int32_t slot = r.first_slot + (int32_t)blockIdx.z / r.n_slices;
    const int32_t end_row = smaller(((int32_t)blockIdx.x + 1) * N_ROWS, r.n_rows);
    for (int32_t row = (int32_t)blockIdx.x * N_ROWS, next; row < end_row; row = next) {
        next = r.end_of_segment(row, end_row);
        const scaled_strip strip =
            find_strip(r.mixes[r.segment_of(row)], slot, (int32_t)blockIdx.y, a.n_cols);
        if (strip.weights)
            reduce_rows<N_ROWS>(a, strip, row, next - row);
    }
}

DEVICE float half_at(const uint16_t *weight) {
    return floats_of((half_pair)*weight).x;
}

struct look_up_arguments {
    reduction reduced;
    const int32_t *entries;
    int32_t n_entries;
};

/* A block for each row. */
__global__ void __launch_bounds__(N_THREADS, 1) look_up_columns(const __grid_constant__ look_up_arguments a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const reduction &r = a.reduced;
    const int32_t row = (int32_t)blockIdx.x;
    for (int32_t i = (int32_t)threadIdx.x; i < r.rank; i += N_THREADS) {
        const scaled_strip strip =
            find_strip(r.mixes[r.segment_of(row)], r.first_slot, i / STRIP_ROWS, a.n_entries);
        if (strip.weights)
            r.row_values(0, 0, row)[i] =
                half_at(strip.weights + (size_t)a.entries[row] * STRIP_ROWS + i % STRIP_ROWS) * strip.factor;
    }
}

/* ---- Expanding ---- */

/* Each output is  function(sums + B's part) * factors + residual.  It takes `n_chained` products in turn,
 * each as the factors of the next. */
struct expand_arguments {
    reduction reduced;
    struct {
        float *sums; /* an output replaces those of its first product, unless there are factors */
        int32_t width;
        activation function;
    } products[MAX_OP_VALUES];
    int32_t first_product, n_chained;
    float *factors; /* may be NULL; the output replaces them */
    const float *residual;
};

/* One of the reduced values, for each of a block's rows. */
template <int N_ROWS> struct alignas(N_ROWS * sizeof(float)) reduced_column { float rows[N_ROWS]; };

/* Rows that lack adapters, or have few, leave values unwritten. Those are fetched but never used. */
template <int N_ROWS>
DEVICE void fetch_reduced(reduced_column<N_ROWS> *out, const reduction &r, int32_t product) {
    __syncthreads();
    for (int32_t i = (int32_t)threadIdx.x; i < N_ROWS * r.rank; i += N_THREADS) {
        const int32_t row = smaller((int32_t)blockIdx.x * N_ROWS + i / r.rank, r.n_rows - 1);
        float sum = 0;
        for (int32_t slice = 0; slice < r.n_slices; slice++)
            sum += r.row_values(product, slice, row)[i % r.rank];
        out[i % r.rank].rows[i / r.rank] = sum;
    }
    __syncthreads();
}

/* To those of the block's rows that lie from `first` to `end`, for one output. */
template <int N_ROWS>
DEVICE void add_adapters(float (&sums)[N_ROWS], const reduced_column<N_ROWS> *reduced, const device_mix &mix,
                         int32_t slot, int32_t output, int first, int end) {
    for (int32_t i = 0; i < mix.count; i++) {
        const low_rank term = mix.terms[i][slot];
        if (term.rank == 0)
            continue;
        const uint16_t *weights =
            term.b + (size_t)(output / STRIP_ROWS) * term.rank * STRIP_ROWS + output % STRIP_ROWS;
        float added[N_ROWS] = {};
#pragma unroll 8
        for (int32_t k = 0; k < term.rank; k++) {
            const float weight = half_at(weights + k * STRIP_ROWS);
#pragma unroll
            for (int t = 0; t < N_ROWS; t++)
                added[t] += weight * reduced[k].rows[t];
        }
#pragma unroll
        for (int t = 0; t < N_ROWS; t++)
            sums[t] = t >= first && t < end ? sums[t] + added[t] : sums[t];
        reduced += round_up(term.rank, STRIP_ROWS);
    }
}

/* The grid is [outputs][blocks of columns][blocks of rows], with a thread for each column. */
template <int N_ROWS>
__global__ void __launch_bounds__(N_THREADS, 2)
    expand_and_finish(const __grid_constant__ expand_arguments a) {
    __shared__ reduced_column<N_ROWS> reduced[MAX_TOTAL_RANK];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const reduction &r = a.reduced;
    const int32_t first_product = a.first_product + (int32_t)blockIdx.z,
                  width = a.products[first_product].width;
    if ((int32_t)blockIdx.y * N_THREADS >= width)
        return;
    const int32_t first_row = (int32_t)blockIdx.x * N_ROWS, n_rows = smaller(N_ROWS, r.n_rows - first_row);
    const int32_t col = (int32_t)(blockIdx.y * N_THREADS + threadIdx.x), n_mine = col < width ? n_rows : 0;
    const size_t start = (size_t)first_row * width + col;

    float results[N_ROWS];
#pragma unroll
    for (int t = 0; t < N_ROWS; t++)
        results[t] = a.factors && t < n_mine ? a.factors[start + (size_t)t * width] : 1;
#pragma unroll 1
    for (int32_t product = first_product; product < first_product + a.n_chained; product++) {
        float sums[N_ROWS];
#pragma unroll
        for (int t = 0; t < N_ROWS; t++)
            sums[t] = t < n_mine ? a.products[product].sums[start + (size_t)t * width] : 0;
        fetch_reduced<N_ROWS>(reduced, r, product);
        for (int32_t t = 0, end; t < n_mine; t = end) {
            end = r.end_of_segment(first_row + t, first_row + n_rows) - first_row;
            add_adapters(sums, reduced, r.mixes[r.segment_of(first_row + t)], r.first_slot + product, col, t,
                         end);
        }
#pragma unroll
        for (int t = 0; t < N_ROWS; t++)
            results[t] = apply_factor(activate(sums[t], a.products[product].function), results[t]);
    }
    float *out = a.factors ? a.factors : a.products[first_product].sums;
#pragma unroll
    for (int t = 0; t < N_ROWS; t++)
        if (t < n_mine)
            out[start + (size_t)t * width] =
                results[t] + (a.residual ? a.residual[start + (size_t)t * width] : -0.0f);
}

/* ---- Launching ---- */

bool has_long_segments(const step &s) {
    return s.n_rows >= 2 * PROMPT_ROWS && s.n_rows >= PROMPT_ROWS / 2 * s.batch.n_segments;
}

int32_t count_row_blocks(const step &s) {
    return has_long_segments(s) ? divide_up(s.n_rows, PROMPT_ROWS) : s.n_rows;
}

reduction take_reduction(step &s, const op &node, int32_t n_slices) {
    return {s.batch.mixes,
            s.batch.row_segments,
            node.on_selected_rows ? s.batch.selected_rows : nullptr,
            s.n_rows,
            first_slot_of(s.program, &node),
            s.rank,
            n_slices,
            s.take<float>((size_t)count_adaptable(&node) * n_slices * s.n_rows * s.rank)};
}

void expand(step &s, const expand_arguments &a, int32_t n_outputs) {
    int32_t width = 0;
    for (int32_t i = 0; i < n_outputs; i++)
        width = larger(width, a.products[a.first_product + i].width);
    launch(s, has_long_segments(s) ? expand_and_finish<PROMPT_ROWS> : expand_and_finish<1>,
           {dim3(count_row_blocks(s), divide_up(width, N_THREADS), n_outputs), N_THREADS}, a);
}

/* The gate waits in the output, where it is masked, for its partner. */
void expand_masked(step &s, expand_arguments a, const op &node) {
    a.n_chained = 1;
    expand(s, a, 1);
    silence_neurons(s, node);
    a.first_product = 1;
    a.factors = a.products[0].sums;
    if (node.linear.is_gated)
        expand(s, a, 1);
}

} // namespace

void run_adapted_linear(step &s, product_job job, const op &node) {
    const int32_t n_products = node.linear.n_products;
    const int32_t n_slices = larger(smaller(MAX_SLICED_ROWS / s.n_rows, MAX_SLICES), 1);
    expand_arguments a = {take_reduction(s, node, n_slices)};
    launch(s, has_long_segments(s) ? reduce_inputs<PROMPT_ROWS> : reduce_inputs<1>,
           {dim3(count_row_blocks(s), s.rank / STRIP_ROWS, n_products * n_slices), N_THREADS},
           reduce_arguments{a.reduced, job.input, job.n_cols, job.norm});

    product_step bare[MAX_OP_VALUES];
    float *sums[MAX_OP_VALUES];
    for (int32_t i = 0; i < n_products; i++) {
        bare[i] = node.linear.products[i];
        const int32_t width = bare[i].matrix->rows.n_rows;
        sums[i] = node.outputs[i] ? s.value(node.outputs[i]) : s.take<float>((size_t)s.n_rows * width);
        a.products[i] = {sums[i], width, bare[i].function};
        bare[i].function = ACTIVATION_NONE;
    }
    a.n_chained = job.is_gated ? 2 : 1;
    a.residual = job.residual;
    job.is_gated = false;
    job.residual = nullptr;
    run_products(s, job, bare, sums, n_products);

    if (has_mask(&node) && s.has_sparse_rows)
        expand_masked(s, a, node);
    else
        expand(s, a, n_products / a.n_chained);
}

void adapt_embedding(step &s, const op &node) {
    expand_arguments a = {
        take_reduction(s, node, 1), {{s.value(node.outputs[0]), s.width(node.outputs[0])}}, 0, 1};
    launch(s, look_up_columns, {dim3(s.n_rows), N_THREADS},
           look_up_arguments{a.reduced, s.table_rows(node), node.embed.table->rows.n_rows});
    expand(s, a, 1);
}

} // namespace infer
