/* Any product in F32 arithmetic, with nothing rounded to less. It is the kernel for float weights and one
 * token, and what every other kernel yields to.
 *
 * A warp takes a few rows and a share of their columns, in steps of an octet for each lane. Rows are numbered
 * as find_panel numbers panels, except that gated partners alternate row by row. */
#include "cuda/products/plain.cuh"

#include "cuda/products/rounding.cuh"
#include "cuda/products/stored.cuh"

namespace infer {
namespace {

constexpr int WARP_ROWS = 4, STEP_COLS = 8 * WARP_LANES;
constexpr int MANY_TOKENS = 8;            /* at once */
constexpr size_t CACHED_BYTES = 16 << 20; /* so much may be read again for each token, from the L2 cache */

struct plain_arguments {
    product_job job;
    stored_format format;
    const float *normalized; /* for many tokens at once: [token][octet] */
    int32_t n_rows;          /* of all panels */
    int32_t n_splits;
};

/* Like a float_octet, for a type that is known only at run time. */
struct any_octet {
    static constexpr int BYTES = 0;
    octet weights;

    DEVICE octet widen() const {
        return weights;
    }
};

__device__ __noinline__ any_octet load_any_octet(const stored_format &format, const uint8_t *panel, int row,
                                                 int32_t col) {
    return {read_octet(format, panel, row, col)};
}

struct row_place {
    panel_place panel;
    int row;
};

DEVICE row_place find_row(const product_job &job, int32_t index) {
    if (job.is_gated)
        return {{index % 2, index / 2 / PANEL_ROWS}, index / 2 % PANEL_ROWS};
    return {find_panel(job, index / PANEL_ROWS), index % PANEL_ROWS};
}

/* A warp's share of the weights. Rows past the last repeat it. */
template <class Stored> struct warp_share {
    const uint8_t *panels[WARP_ROWS];
    int rows[WARP_ROWS];
    int32_t first_col, stride;

    DEVICE warp_share(const plain_arguments &a, int32_t first_row, int32_t matrix)
        : first_col(warp_index() % a.n_splits * STEP_COLS + 8 * lane_index()),
          stride(a.n_splits * STEP_COLS) {
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            const row_place place = find_row(a.job, smaller(first_row + i, a.n_rows - 1));
            panels[i] = panel_data(a.job, place.panel, matrix), rows[i] = place.row;
        }
    }

    DEVICE void load(Stored (&out)[WARP_ROWS], const plain_arguments &a, int32_t col) const {
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            if constexpr (Stored::BYTES > 0)
                out[i] = Stored::load(panels[i], a.job.n_cols, rows[i], col);
            else
                out[i] = load_any_octet(a.format, panels[i], rows[i], col);
    }

    /* sums[token][row] += weights · read_input(token, column). `next` holds the first weights, if there are
     * any. */
    template <int N_TOKENS, class Reader>
    DEVICE void multiply(float (&sums)[N_TOKENS][WARP_ROWS], Stored (&next)[WARP_ROWS],
                         const plain_arguments &a, Reader &&read_input) const {
        for (int32_t col = first_col; col < a.job.n_cols; col += stride) {
            Stored now[WARP_ROWS];
#pragma unroll
            for (int i = 0; i < WARP_ROWS; i++)
                now[i] = next[i];
            if (col + stride < a.job.n_cols)
                load(next, a, col + stride);
#pragma unroll
            for (int token = 0; token < N_TOKENS; token++) {
                const octet x = read_input(token, col);
#pragma unroll
                for (int i = 0; i < WARP_ROWS; i++) {
                    const octet weights = now[i].widen();
#pragma unroll
                    for (int k = 0; k < 8; k++)
                        sums[token][i] = fmaf(weights.values[k], x.values[k], sums[token][i]);
                }
            }
        }
    }
};

/* Adds up the sums of the block's lanes and warps. It has a barrier, and the block needs one before the next
 * call. */
template <int N_TOKENS>
DEVICE void write_results(const float (&sums)[N_TOKENS][WARP_ROWS], const plain_arguments &a,
                          token_group tokens) {
    __shared__ float per_warp[N_TOKENS][BLOCK_WARPS][WARP_ROWS];
#pragma unroll
    for (int i = 0; i < N_TOKENS * WARP_ROWS; i++) {
        const float sum = warp_sum(sums[i / WARP_ROWS][i % WARP_ROWS]);
        if (lane_index() == 0)
            per_warp[i / WARP_ROWS][warp_index()][i % WARP_ROWS] = sum;
    }
    __syncthreads();

    const int block_rows = BLOCK_WARPS / a.n_splits * WARP_ROWS;
    const int token = (int)threadIdx.x / block_rows, mine = (int)threadIdx.x % block_rows;
    const int32_t index = (int32_t)blockIdx.x * block_rows + mine;
    if (token >= tokens.n_tokens || index >= a.n_rows || (a.job.is_gated && mine % 2))
        return;
    float sum = 0, partner = 0;
    for (int split = 0; split < a.n_splits; split++) {
        const float *parts = per_warp[token][mine / WARP_ROWS * a.n_splits + split];
        sum += parts[mine % WARP_ROWS], partner += parts[mine % WARP_ROWS | 1];
    }
    const row_place place = find_row(a.job, index);
    const product &p = a.job.products[place.panel.product];
    const int32_t row = place.panel.panel * PANEL_ROWS + place.row;
    if (row < p.n_rows)
        store_result(a.job, p, tokens.first_token + token, row,
                     finish_sums(a.job, p, tokens.matrix, row, sum, partner));
}

template <class Stored, int N_TOKENS>
__global__ void __launch_bounds__(BLOCK_THREADS, N_TOKENS == 1 && Stored::BYTES == 16 ? 4 : 1)
    plain_product(const __grid_constant__ plain_arguments a) {
    const product_job &job = a.job;
    let_next_kernel_start();
    const token_group group = group_of_block(job, N_TOKENS);
    const int32_t first_row = ((int32_t)blockIdx.x * BLOCK_WARPS + warp_index()) / a.n_splits * WARP_ROWS;
    const warp_share<Stored> share(a, first_row, group.matrix);

    for (int32_t done = 0; done < group.n_tokens; done += N_TOKENS) {
        const token_group tokens = {group.matrix, group.first_token + done,
                                    smaller(N_TOKENS, group.n_tokens - done)};
        Stored next[WARP_ROWS] = {};
        if (share.first_col < job.n_cols)
            share.load(next, a, share.first_col);
        wait_for_previous_kernel();

        float sums[N_TOKENS][WARP_ROWS] = {};
        if constexpr (N_TOKENS == 1) {
            scaled_input input = {input_of(job, tokens.first_token), job.n_cols};
            if (job.norm.gain)
                input = measure_input(input.row, job.n_cols, job.norm);
            input.inverse_unit = 1;
            share.multiply(sums, next, a, [&](int, int32_t col) { return input.read(job.norm, col); });
        } else {
            const int32_t n_cols = 8 * count_octets(job.n_cols);
            share.multiply(sums, next, a, [&](int token, int32_t col) {
                const size_t row = tokens.first_token + smaller(token, tokens.n_tokens - 1);
                return load_octet(a.normalized + row * n_cols, col, n_cols);
            });
            __syncthreads();
        }
        write_results(sums, a, tokens);
        if (N_TOKENS == 1)
            break;
    }
}

template <class Stored, int N_TOKENS>
void launch_plain(step &s, const product_job &job, const void *normalized) {
    const int32_t n_rows = count_panels(job) * PANEL_ROWS, n_groups = count_groups(job, N_TOKENS);
    const int32_t n_splits = count_splits(*s.device, (int64_t)n_groups * (n_rows / WARP_ROWS),
                                          divide_up(job.n_cols, STEP_COLS), BLOCK_WARPS);
    launch(s, plain_product<Stored, N_TOKENS>,
           {dim3(divide_up(n_rows, BLOCK_WARPS / n_splits * WARP_ROWS), n_groups), BLOCK_THREADS},
           plain_arguments{job, stored_format_of(*job.type, job.n_cols), (const float *)normalized, n_rows,
                           n_splits});
}

} // namespace

bool takes_tokens_singly(const product_job &job) {
    if (is_routed(job))
        return job.n_tokens <= NARROW_GROUP && job.routes.max_groups == job.n_tokens;
    return job.n_tokens == 1 || (job.type->type == TYPE_F32 && job.n_tokens <= MANY_TOKENS &&
                                 job.n_tokens * job.panel_bytes * count_panels(job) <= CACHED_BYTES);
}

void multiply_plainly(step &s, const product_job &job) {
    if (takes_tokens_singly(job)) {
        if (!with_float_octet(job.type->type,
                              [&](auto stored) { launch_plain<decltype(stored), 1>(s, job, nullptr); }))
            launch_plain<any_octet, 1>(s, job, nullptr);
        return;
    }
    const rounded_input input =
        round_input(s, job, TYPE_F32, 8 * count_octets(job.n_cols), input_order::BY_TOKEN);
    if (job.type->type == TYPE_F32)
        launch_plain<float_octet<TYPE_F32>, MANY_TOKENS>(s, job, input.values);
    else
        launch_plain<any_octet, MANY_TOKENS>(s, job, input.values);
}

} // namespace infer
