/* Weights go from memory straight into the registers of the lanes that multiply them, and so do activations,
 * by way of the L1 cache. A block's warps divide a few panels, and each panel's pieces, among them, and add
 * up their shares at the end. So one kernel serves a single token, a batch and the groups of experts. */
#include "cuda/products/fragments.cuh"

#include "cuda/products/pieces.cuh"
#include "cuda/products/rounding.cuh"

namespace infer {
namespace {

constexpr int MMA_TOKENS = 8, MANY_TOKENS = 32; /* at once */
constexpr int OCTAVE_OCTETS = MMA_TOKENS * PIECE_OCTETS;
constexpr int SUMS_STRIDE = PANEL_ROWS + 4; /* in shared memory; it spreads tokens over the banks */

struct fragment_arguments {
    product_job job;
    piece_format format;
    rounded_input input; /* by octave */
    bool has_units;
    int32_t n_panels, n_pieces;
    int32_t split_bits; /* 2 to this power of warps share a panel's pieces */
};

/* For many tokens a warp takes two panels, which halves its reading of activations. */
template <class WeightPiece, int TOKENS_AT_ONCE> struct warp_work {
    using Piece = WeightPiece;
    static constexpr int TOKENS = TOKENS_AT_ONCE, N_OCTAVES = TOKENS / MMA_TOKENS;
    static constexpr int N_PANELS = N_OCTAVES > 1 && Piece::FITS_TWICE ? 2 : 1;
    using shared_sums = float[N_PANELS][TOKENS][SUMS_STRIDE];
    static constexpr int SUMS_BYTES = BLOCK_WARPS * sizeof(shared_sums);

    const uint8_t *panels[N_PANELS]; /* those past the last repeat it */
    int32_t first_piece;

    DEVICE warp_work(const fragment_arguments &a, int32_t matrix)
        : first_piece(warp_index() & ((1 << a.split_bits) - 1)) {
        const int32_t first = (((int32_t)blockIdx.x * BLOCK_WARPS + warp_index()) >> a.split_bits) * N_PANELS;
#pragma unroll
        for (int i = 0; i < N_PANELS; i++)
            panels[i] = panel_data(a.job, find_panel(a.job, smaller(first + i, a.n_panels - 1)), matrix);
    }

    DEVICE void prefetch(const fragment_arguments &a, int32_t index) const {
#pragma unroll
        for (const uint8_t *panel : panels)
            if (index < a.n_pieces)
                Piece::prefetch(a.format, panel, index);
    }

    DEVICE void multiply(shared_sums &out, const fragment_arguments &a, token_group tokens,
                         const uint8_t *table) const {
        const int g = lane_index() / 4, t = lane_index() % 4;
        const auto token_at = [&](int place) {
            return tokens.first_token + smaller(place, tokens.n_tokens - 1);
        };
        const auto has_tokens = [&](int octave) {
            return 2 * octave < N_OCTAVES || tokens.n_tokens > TOKENS / 2;
        };
        /* Later octaves may run past the tokens, into whatever follows. Nobody stores those sums. */
        const uint4 *input = (const uint4 *)a.input.values +
                             place_by_octave(token_at(g), first_piece * PIECE_OCTETS + t, a.job.n_tokens);
        float sums[N_OCTAVES][N_PANELS][4] = {};
        for (int32_t round = 0; round < a.n_pieces; round += 1 << a.split_bits) {
            const int32_t index = round + first_piece;
            const bool has_piece = index < a.n_pieces;
            if (N_OCTAVES == 1 && !has_piece)
                break;
            Piece pieces[N_PANELS];
            uint4 x[N_OCTAVES] = {};
#pragma unroll
            for (int i = 0; i < N_PANELS; i++)
                pieces[i].load(panels[i], smaller(index, a.n_pieces - 1), a.format);
#pragma unroll
            for (int octave = 0; octave < N_OCTAVES; octave++)
                if (has_piece && has_tokens(octave))
                    x[octave] = input[octave * OCTAVE_OCTETS];
#pragma unroll Piece::N_UNROLLED
            for (int group = 0; group < BLOCK_GROUPS; group++) {
                /* In step, warps find each other's input in the cache, and none loads too far ahead. */
                if (N_OCTAVES > 1 && group % 2 == 0)
                    __syncthreads();
                if (group == BLOCK_GROUPS / 2)
                    prefetch(a, index + (Piece::N_AHEAD << a.split_bits));
                if (!has_piece)
                    continue;
                half_pair steps[N_PANELS][2][4];
#pragma unroll
                for (int i = 0; i < N_PANELS; i++)
                    pieces[i].decode(steps[i], group, a.format, table);
#pragma unroll
                for (int octave = 0; octave < N_OCTAVES; octave++) {
#pragma unroll
                    for (int i = 0; i < N_PANELS; i++) {
                        if (!pieces[i].keeps(group))
                            continue;
                        multiply_step(sums[octave][i], steps[i][0], x[octave].x, x[octave].y);
                        multiply_step(sums[octave][i], steps[i][1], x[octave].z, x[octave].w);
                    }
                    if (group + 1 < BLOCK_GROUPS && has_tokens(octave) &&
                        (pieces[0].keeps(group + 1) || pieces[N_PANELS - 1].keeps(group + 1)))
                        x[octave] = input[octave * OCTAVE_OCTETS + (group + 1) * WARP_LANES];
                }
            }
            input += place_by_octave(0, PIECE_OCTETS << a.split_bits, a.job.n_tokens);
        }
#pragma unroll
        for (int octave = 0; octave < N_OCTAVES; octave++) {
#pragma unroll
            for (int k = 0; k < 4; k++) {
                const int place = octave * MMA_TOKENS + 2 * t + k % 2;
                const float unit = a.input.units[token_at(place)];
#pragma unroll
                for (int i = 0; i < N_PANELS; i++)
                    out[i][place][g + k / 2 * 8] = sums[octave][i][k] * unit;
            }
        }
    }

    static DEVICE void multiply_step(float (&sums)[4], const half_pair (&weights)[4], uint32_t x0,
                                     uint32_t x1) {
        if constexpr (Piece::OPERANDS == TYPE_BF16)
            mma_bf16(sums, weights, x0, x1);
        else
            mma_f16(sums, weights, x0, x1);
    }
};

/* Adds up the warps' sums, which are [warp][panel][token][SUMS_STRIDE]. A thread keeps to one row. */
template <int WARP_PANELS, int TOKENS>
__device__ __noinline__ void write_results(const fragment_arguments &a, const float *sums) {
    const product_job &job = a.job;
    const token_group tokens = tokens_of_block(job, TOKENS);
    const int n_sides = job.is_gated ? 2 : 1, block_panels = BLOCK_WARPS * WARP_PANELS >> a.split_bits;
    const int slot = (int)threadIdx.x / PANEL_ROWS * n_sides, row_in_panel = (int)threadIdx.x % PANEL_ROWS;
    const int panel = slot & (block_panels - 1);
    const int32_t index = (int32_t)blockIdx.x * block_panels + panel;
    const panel_place place = find_panel(job, smaller(index, a.n_panels - 1));
    const product &p = job.products[place.product];
    const int32_t row = place.panel * PANEL_ROWS + row_in_panel;
    if (index >= a.n_panels || row >= p.n_rows)
        return;
    const auto unit_of = [&](int side) {
        return a.has_units
                   ? unit_of_row(job, {place.product + side, place.panel}, tokens.matrix, row_in_panel)
                   : 1;
    };
    const float units[2] = {unit_of(0), unit_of(n_sides - 1)};

    /* Slots past the block's panels take the next tokens. */
    const auto token_of = [&](int of_slot) {
        return (of_slot << a.split_bits) / (BLOCK_WARPS * WARP_PANELS);
    };
#pragma unroll 1
    for (int i = token_of(slot); i < tokens.n_tokens; i += token_of(BLOCK_THREADS / PANEL_ROWS * n_sides)) {
        const result_terms terms = fetch_terms(job, p, tokens.first_token + i, row);
        const auto total = [&](int side) {
            const int first_warp = (panel + side) / WARP_PANELS << a.split_bits;
            float sum = 0;
#pragma unroll 2
            for (int warp = first_warp; warp < first_warp + (1 << a.split_bits); warp++)
                sum += sums[((warp * WARP_PANELS + (panel + side) % WARP_PANELS) * TOKENS + i) * SUMS_STRIDE +
                            row_in_panel];
            return sum * units[side];
        };
        const float result = finish_sums(job, p, tokens.matrix, row, total(0), job.is_gated ? total(1) : 0);
        store_result(p, place_of(job, tokens.matrix, tokens.first_token + i), row, result, terms);
    }
}

template <class Work>
__global__ void __launch_bounds__(BLOCK_THREADS, Work::N_OCTAVES > 1 ? 2 : 3)
    fragment_product(const __grid_constant__ fragment_arguments a) {
    auto *const sums = (typename Work::shared_sums *)shared_memory();
    uint8_t *const table = shared_memory() + Work::SUMS_BYTES;
    let_next_kernel_start();
    Work::Piece::fill_table(table, a.format);
    if (is_routed(a.job))
        wait_for_previous_kernel();
    const token_group tokens = tokens_of_block(a.job, Work::TOKENS);
    if (tokens.n_tokens <= 0)
        return;
    const Work work(a, tokens.matrix);
#pragma unroll 1
    for (int i = 0; i < Work::Piece::N_AHEAD; i++)
        work.prefetch(a, work.first_piece + (i << a.split_bits));
    __syncthreads();
    wait_for_previous_kernel();

    work.multiply(sums[warp_index()], a, tokens, table);
    __syncthreads();
    write_results<Work::N_PANELS, Work::TOKENS>(a, &sums[0][0][0][0]);
}

/* Enough to keep the device busy. */
int32_t count_split_bits(const gpu &device, int64_t n_panels, int32_t max_splits) {
    constexpr int BUSY_WARPS = 24; /* on each multiprocessor */
    int32_t n_bits = 0;
    while (2 << n_bits <= max_splits && n_panels << n_bits < BUSY_WARPS * device.n_multiprocessors)
        n_bits++;
    return n_bits;
}

template <class Work> void launch_fragments(step &s, const product_job &job) {
    using Piece = typename Work::Piece;
    fragment_arguments a = {job,
                            piece_format_of(*job.type, job.n_cols),
                            {},
                            !is_float(*job.type),
                            count_panels(job),
                            divide_up(job.n_cols, BLOCK_COLS)};
    a.input = round_input(s, job, Piece::OPERANDS, a.n_pieces * BLOCK_COLS, input_order::BY_OCTAVE);
    s.take<uint4>(MANY_TOKENS * PIECE_OCTETS); /* what follows the input */

    dim3 grid = grid_of(job, 1, Work::TOKENS);
    const bool pairs_warps = job.is_gated && Work::N_PANELS == 1; /* partners must meet in one block */
    /* The later parts of an expert's group are mostly empty. */
    const int64_t n_runs = (int64_t)grid.y * (job.routes.n_heads ? grid.z : 1);
    a.split_bits = count_split_bits(*s.device, n_runs * a.n_panels,
                                    smaller(a.n_pieces, BLOCK_WARPS / (pairs_warps ? 2 : 1)));
    grid.x = divide_up(a.n_panels, BLOCK_WARPS * Work::N_PANELS >> a.split_bits);
    launch(s, fragment_product<Work>,
           {grid, BLOCK_THREADS, Work::SUMS_BYTES + a.format.n_entries * Piece::ENTRY_BYTES}, a);
}

/* ---- Expanding ---- */

struct expanding_arguments {
    piece_format format;
    const uint8_t *panels;
    size_t panel_bytes;
    uint4 *halves;
};

/* A block for each panel. */
template <class Piece>
__global__ void __launch_bounds__(BLOCK_THREADS, 2)
    expand_pieces(const __grid_constant__ expanding_arguments a) {
    const int32_t n_octets = count_octets(a.format.n_cols), n_pieces = divide_up(n_octets, PIECE_OCTETS);
    const uint8_t *panel = a.panels + blockIdx.x * a.panel_bytes;
    uint4 *const upper_row = a.halves + ((size_t)blockIdx.x * PANEL_ROWS + lane_index() / 4) * n_octets;
    let_next_kernel_start();
    Piece::fill_table(shared_memory(), a.format);
    __syncthreads();
    wait_for_previous_kernel();
    for (int32_t index = warp_index(); index < n_pieces; index += BLOCK_WARPS) {
        Piece piece;
        piece.load(panel, index, a.format);
        if (index + BLOCK_WARPS < n_pieces)
            Piece::prefetch(a.format, panel, index + BLOCK_WARPS);
#pragma unroll Piece::N_UNROLLED
        for (int group = 0; group < BLOCK_GROUPS; group++) {
            half_pair steps[2][4];
            piece.decode(steps, group, a.format, shared_memory());
            const int32_t octet = index * PIECE_OCTETS + 4 * group + lane_index() % 4;
            if (octet < n_octets) {
                upper_row[octet] = {steps[0][0], steps[0][2], steps[1][0], steps[1][2]};
                upper_row[8 * n_octets + octet] = {steps[0][1], steps[0][3], steps[1][1], steps[1][3]};
            }
        }
    }
}

} // namespace

bool suits_fragments(const gpu &device, const product_job &job) {
    return (device.families & FAMILY_MMA) && with_piece(*job.type, [](auto) {}) && !suits_float_gemv(job);
}

void multiply_by_fragments(step &s, const product_job &job) {
    /* A routed group that is larger than expected only takes more blocks. */
    const bool has_many =
        is_routed(job) ? job.n_tokens > MMA_TOKENS / 2 * job.routes.max_groups : job.n_tokens > MMA_TOKENS;
    with_piece(*job.type, [&](auto piece) {
        if (has_many)
            launch_fragments<warp_work<decltype(piece), MANY_TOKENS>>(s, job);
        else
            launch_fragments<warp_work<decltype(piece), MMA_TOKENS>>(s, job);
    });
}

void expand_fragments(step &s, const product_job &job, const uint8_t *panels, int32_t n_panels,
                      uint4 *halves) {
    const expanding_arguments a = {piece_format_of(*job.type, job.n_cols), panels, job.panel_bytes, halves};
    with_piece(*job.type, [&](auto piece) {
        using Piece = decltype(piece);
        if constexpr (Piece::NEEDS_EXPANDING)
            launch(s, expand_pieces<Piece>,
                   {dim3(n_panels), BLOCK_THREADS, a.format.n_entries * Piece::ENTRY_BYTES}, a);
    });
}

} // namespace infer
