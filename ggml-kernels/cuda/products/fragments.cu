/* Weights go from memory straight into the registers of the lanes that multiply them, and so do activations,
 * by way of the L1 cache. Warps meet only at the end, to add up their shares of the columns. So one kernel
 * serves a single token, a batch and the groups of experts.
 *
 * A *piece* is what a lane holds of a panel at one time, for some groups of 32 columns. */
#include "cuda/products/fragments.cuh"

#include <utility>

#include "cuda/products/rounding.cuh"

namespace infer {
namespace {

constexpr int MMA_TOKENS = 8, MANY_TOKENS = 32; /* at once */
constexpr int LINE_BYTES = 128;

struct fragment_arguments {
    product_job job;
    compact_format format;
    rounded_input input; /* by group */
    int32_t n_panels, n_pieces, n_splits;
    int32_t n_entries; /* in the table */
};

/* ---- Floats ---- */

template <class Stored> struct float_piece {
    static constexpr tensor_type OPERANDS = Stored::TYPE == TYPE_BF16 ? TYPE_BF16 : TYPE_F16;
    static constexpr int GROUPS = 4, N_AHEAD = 2, ENTRY_BYTES = 0;
    Stored octets[GROUPS][2];

    static DEVICE void fill_table(uint8_t *, const fragment_arguments &) {}

    static DEVICE float unit_of(const uint8_t *, int) {
        return 1;
    }

    static DEVICE void prefetch(const fragment_arguments &a, const uint8_t *panel, int32_t index) {
        const int32_t n_octets = count_octets(a.job.n_cols),
                      octet = (2 * index + lane_index() % 2) * 2 * GROUPS;
        if (octet < n_octets)
            prefetch_to_l2(panel + ((size_t)(lane_index() / 2) * n_octets + octet) * Stored::BYTES);
    }

    DEVICE void load(const fragment_arguments &a, const uint8_t *panel, int32_t index, float2) {
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            const int32_t col = (index * GROUPS + i / 2) * GROUP_COLS + lane_index() % 4 * 8;
            const int row = lane_index() / 4 + i % 2 * 8;
            octets[i / 2][i % 2] =
                col < a.job.n_cols ? Stored::load(panel, a.job.n_cols, row, col) : Stored{};
        }
    }

    DEVICE void decode(half_pair (&steps)[2][4], int group, const fragment_arguments &,
                       const uint8_t *) const {
#pragma unroll
        for (int i = 0; i < 8; i++)
            steps[i / 4][i % 4] = octets[group][i % 2].pair(i / 2);
    }
};

/* ---- Compact blocks ---- */

/* Those that get a kernel. Any other is left to multiply_plainly. */
constexpr compact_shape SHAPES[] = {
    /* bits, entry size, signs, sub-block size, scales, offset */
    {2, 0, SIGNS_NONE, 16, 1, true},         /* Q2_K */
    {3, 0, SIGNS_NONE, 16, 1, false},        /* Q3_K */
    {2, 0, SIGNS_NONE, 0, 4, false},         /* Q2_0 */
    {2, 0, SIGNS_NONE, 0, 1, false},         /* TQ2_0 */
    {8, 8, SIGNS_NONE, 0, 2, false},         /* Q1_0 */
    {8, 2, SIGNS_NONE, 16, 0, false},        /* NVFP4 */
    {13, 8, SIGNS_NONE, 0, 1, false},        /* TQ1_0 */
    {11, 8, SIGNS_PER_32, 32, 1, false},     /* IQ1_S */
    {11, 8, SIGNS_PER_8, 16, 1, false},      /* IQ1_M */
    {8, 8, SIGNS_EVEN, 32, 1, false},        /* IQ2_XXS */
    {9, 8, SIGNS_EVEN, 16, 1, false},        /* IQ2_XS */
    {10, 8, SIGNS_PER_WEIGHT, 16, 1, false}, /* IQ2_S */
    {8, 4, SIGNS_EVEN, 32, 1, false},        /* IQ3_XXS */
    {9, 4, SIGNS_PER_WEIGHT, 32, 1, false},  /* IQ3_S */
};

/* A pair of fields as F16, less `zero`. A field stays where it is, if that is in a mantissa, and gets the
 * exponent at which its lowest bit counts 1. */
DEVICE half_pair widen_pair(const uint32_t *string, int index, int bits, uint32_t zero) {
    const int shift = index * bits % 16, skipped = shift + bits > 10 ? 8 : 0;
    const bool straddles = shift + bits > 16;
    const int place = straddles ? 0 : shift - skipped;
    const half_pair base = BASE_1024 - ((uint32_t)place << 10) * 0x10001u;
    const uint32_t fields = straddles ? pair_at(string, index, bits) : string[index * bits / 16] >> skipped;
    return pair_subtract(mask_or(fields, (((1u << bits) - 1) * 0x10001u) << place, base),
                         base + ((zero * 0x10001u) << place));
}

template <size_t INDEX> struct compact_piece {
    static constexpr tensor_type OPERANDS = TYPE_F16;
    static constexpr int GROUPS = BLOCK_GROUPS, N_AHEAD = 4, ENTRY_BYTES = SHAPES[INDEX].entry_size;
    static constexpr int MAX_WORDS = LANE_OCTETS;
    uint32_t strings[N_COMPACT_PARTS][MAX_WORDS]; /* with scales and offsets in the rows' units */

    static ANYWHERE constexpr compact_layout layout() {
        constexpr compact_shape SHAPE = SHAPES[INDEX];
        return lay_out(SHAPE);
    }

    /* The levels of every entry, a byte each. By the whole block, which then needs a barrier. */
    static DEVICE void fill_table(uint8_t *table, const fragment_arguments &a) {
        const uint32_t *entries = entries_of(a.format.type);
        for (int32_t i = (int32_t)threadIdx.x; ENTRY_BYTES > 0 && i < a.n_entries; i += BLOCK_THREADS) {
            const uint32_t codes = codes_of_entry(entries, i, larger(ENTRY_BYTES, 1));
            const uint32_t first = levels_of_codes(a.format, codes);
            if constexpr (ENTRY_BYTES == 8)
                ((uint2 *)table)[i] = {first, levels_of_codes(a.format, codes >> 16)};
            else if constexpr (ENTRY_BYTES == 4)
                ((uint32_t *)table)[i] = first;
            else
                ((uint16_t *)table)[i] = (uint16_t)first;
        }
    }

    static DEVICE float unit_of(const uint8_t *panel, int row) {
        return ((const panel_header *)panel)->units[row];
    }

    static DEVICE const uint8_t *find_block(const uint8_t *panel, int32_t index) {
        constexpr int32_t BLOCK_BYTES = layout().block_bytes();
        return panel + sizeof(panel_header) + index * BLOCK_BYTES;
    }

    static DEVICE void prefetch(const fragment_arguments &, const uint8_t *panel, int32_t index) {
        constexpr int32_t BLOCK_BYTES = layout().block_bytes();
        if (lane_index() <= divide_up(BLOCK_BYTES, LINE_BYTES))
            prefetch_to_l2(find_block(panel, index) + smaller(lane_index() * LINE_BYTES, BLOCK_BYTES - 1));
    }

    template <compact_part PART> DEVICE void load_string(const uint8_t *block) {
        constexpr part_layout PLACE = layout().parts[PART];
#pragma unroll
        for (int word = 0; 2 * word < PLACE.n_halves; word++)
            strings[PART][word] = stored_string{block, PLACE, lane_index()}[word];
    }

    DEVICE void load(const fragment_arguments &a, const uint8_t *panel, int32_t index, float2 inverse_units) {
        constexpr compact_shape SHAPE = layout().shape;
        const uint8_t *block = find_block(panel, index);
        load_string<CODES>(block), load_string<SIGNS>(block), load_string<SUB_SCALES>(block);
        load_string<SUB_OFFSETS>(block), load_string<SCALES>(block), load_string<OFFSETS>(block);

        const auto in_units = [&](float2 factors, float unit) {
            return pair_of(factors.x * unit * inverse_units.x, factors.y * unit * inverse_units.y);
        };
#pragma unroll
        for (int i = 0; i < larger(SHAPE.n_scales, 1); i++) {
            strings[SCALES][i] =
                in_units(SHAPE.n_scales ? floats_of(strings[SCALES][i]) : float2{1, 1}, a.format.scale_unit);
            if (SHAPE.has_offset)
                strings[OFFSETS][i] = in_units(floats_of(strings[OFFSETS][i]), 1);
        }
    }

    /* For rows g and g + 8. */
    DEVICE half_pair scales_of(int group) const {
        constexpr compact_shape SHAPE = layout().shape;
        const half_pair scales = strings[SCALES][group * SHAPE.n_scales / GROUPS];
        if constexpr (SHAPE.sub_block_size == 0)
            return scales;
        if constexpr (SHAPE.n_scales == 0)
            return pair_multiply(pair_at(strings[SUB_SCALES], group, 8) << 7, scales);
        constexpr int BITS = SHAPE.sub_scale_bits();
        constexpr half_pair TWO = 0x40004000;
        const half_pair stored = widen_pair(strings[SUB_SCALES], group, BITS, BITS == 8 ? 128 : 0);
        return SHAPE.has_odd_sub_scales() ? pair_multiply_add(stored, pair_multiply(scales, TWO), scales)
                                          : pair_multiply(stored, scales);
    }

    /* Signs per weight come later. A shared sign moves all levels by as much as it does the first. */
    DEVICE void levels(half_pair (&out)[4], int octet, const compact_format &format,
                       const uint8_t *table) const {
        constexpr compact_shape SHAPE = layout().shape;
        uint32_t bytes[4] = {};
        if constexpr (ENTRY_BYTES > 0) {
#pragma unroll
            for (int i = 0; i < SHAPE.octet_entries(); i++) {
                const uint32_t index =
                    field_at(strings[CODES], octet * SHAPE.octet_entries() + i, SHAPE.bits);
                if constexpr (ENTRY_BYTES == 8) {
                    const uint2 entry = ((const uint2 *)table)[index];
                    bytes[0] = entry.x, bytes[1] = entry.y;
                } else {
                    bytes[i] = ENTRY_BYTES == 4 ? ((const uint32_t *)table)[index]
                                                : ((const uint16_t *)table)[index];
                }
            }
        }
        if constexpr (SHAPE.signs == SIGNS_PER_8 || SHAPE.signs == SIGNS_PER_32) {
            const uint32_t step = ((format.levels[2] & 255) - (format.levels[0] & 255)) * 0x01010101u;
            const uint32_t sign = field_at(strings[SIGNS], octet, 1);
            bytes[0] += sign * step, bytes[1] += sign * step;
        }
#pragma unroll
        for (int j = 0; j < 4; j++)
            out[j] = ENTRY_BYTES == 0   ? widen_pair(strings[CODES], 4 * octet + j, SHAPE.bits, format.zero)
                     : ENTRY_BYTES == 2 ? widen_bytes(bytes[j], 0)
                                        : widen_bytes(bytes[j / 2], j % 2);
    }

    DEVICE void decode(half_pair (&steps)[2][4], int group, const fragment_arguments &a,
                       const uint8_t *table) const {
        constexpr compact_shape SHAPE = layout().shape;
        const half_pair scales = scales_of(group);
        half_pair offsets = 0;
        if constexpr (SHAPE.has_offset)
            offsets = pair_multiply(widen_pair(strings[SUB_OFFSETS], group, 4, 0), strings[OFFSETS][0]);
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const int octet = 2 * group + lower;
            const half_pair scale = spread_half(scales, lower);
            half_pair pairs[4];
            levels(pairs, octet, a.format, table);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                half_pair weights = SHAPE.has_offset
                                        ? pair_multiply_add(pairs[j], scale, spread_half(offsets, lower))
                                        : pair_multiply(pairs[j], scale);
                if constexpr (SHAPE.has_signs_per_weight())
                    weights ^= sign_word(strings[SIGNS], SHAPE.signs, j) << (15 - octet) & 0x80008000;
                steps[j / 2][j % 2 * 2 + lower] = weights;
            }
        }
    }
};

/* ---- The kernel ---- */

/* For many tokens a warp takes two panels, which halves its reading of activations. */
template <class WeightPiece, int TOKENS_AT_ONCE> struct warp_work {
    using Piece = WeightPiece;
    static constexpr int TOKENS = TOKENS_AT_ONCE, N_OCTAVES = TOKENS / MMA_TOKENS,
                         N_PANELS = N_OCTAVES > 1 ? 2 : 1;
    static constexpr int TOKEN_STRIDE =
        PANEL_ROWS + 4; /* of its sums in shared memory; it spreads them over the banks */
    using shared_sums = float[N_PANELS][TOKENS][TOKEN_STRIDE];
    static constexpr int SUMS_BYTES = BLOCK_WARPS * sizeof(shared_sums);

    const uint8_t *panels[N_PANELS]; /* those past the last repeat it */
    float2 units[N_PANELS];          /* of rows g and g + 8 */
    int32_t first_piece;

    DEVICE warp_work(const fragment_arguments &a, int32_t matrix) : first_piece(warp_index() % a.n_splits) {
        const int32_t first = ((int32_t)blockIdx.x * BLOCK_WARPS + warp_index()) / a.n_splits * N_PANELS;
#pragma unroll
        for (int i = 0; i < N_PANELS; i++) {
            panels[i] = panel_data(a.job, find_panel(a.job, smaller(first + i, a.n_panels - 1)), matrix);
            units[i] = {Piece::unit_of(panels[i], lane_index() / 4),
                        Piece::unit_of(panels[i], lane_index() / 4 + 8)};
        }
    }

    DEVICE void prefetch(const fragment_arguments &a, int32_t index) const {
#pragma unroll
        for (const uint8_t *panel : panels)
            if (index < a.n_pieces)
                Piece::prefetch(a, panel, index);
    }

    DEVICE void multiply(shared_sums &out, const fragment_arguments &a, token_group tokens,
                         const uint8_t *table) const {
        const int g = lane_index() / 4, t = lane_index() % 4;
        uint32_t places[N_OCTAVES]; /* in a group of the input. Tokens past the last repeat it. */
#pragma unroll
        for (int octave = 0; octave < N_OCTAVES; octave++)
            places[octave] =
                4 * (tokens.first_token + smaller(octave * MMA_TOKENS + g, tokens.n_tokens - 1)) + t;
        const uint32_t group_stride = 4 * a.job.n_tokens;

        float sums[N_OCTAVES][N_PANELS][4] = {};
        for (int32_t index = first_piece; index < a.n_pieces; index += a.n_splits) {
            Piece pieces[N_PANELS];
#pragma unroll
            for (int i = 0; i < N_PANELS; i++)
                pieces[i].load(a, panels[i], index, {invert_unit(units[i].x), invert_unit(units[i].y)});
            prefetch(a, index + Piece::N_AHEAD * a.n_splits);
            const uint4 *input = (const uint4 *)a.input.values + (size_t)index * Piece::GROUPS * group_stride;
#pragma unroll
            for (int group = 0; group < Piece::GROUPS; group++, input += group_stride) {
                half_pair steps[N_PANELS][2][4];
#pragma unroll
                for (int i = 0; i < N_PANELS; i++)
                    pieces[i].decode(steps[i], group, a, table);
#pragma unroll
                for (int octave = 0; octave < N_OCTAVES; octave++) {
                    const uint4 x = input[places[octave]];
#pragma unroll
                    for (int i = 0; i < N_PANELS; i++) {
                        multiply_step(sums[octave][i], steps[i][0], x.x, x.y);
                        multiply_step(sums[octave][i], steps[i][1], x.z, x.w);
                    }
                }
            }
        }
#pragma unroll
        for (int octave = 0; octave < N_OCTAVES; octave++)
#pragma unroll
            for (int i = 0; i < N_PANELS; i++)
#pragma unroll
                for (int k = 0; k < 4; k++)
                    out[i][octave * MMA_TOKENS + 2 * t + k % 2][g + k / 2 * 8] =
                        sums[octave][i][k] * (k < 2 ? units[i].x : units[i].y);
    }

    static DEVICE void multiply_step(float (&sums)[4], const half_pair (&weights)[4], uint32_t x0,
                                     uint32_t x1) {
        if constexpr (Piece::OPERANDS == TYPE_BF16)
            mma_bf16(sums, weights, x0, x1);
        else
            mma_f16(sums, weights, x0, x1);
    }

    /* Of a power of 2. */
    static DEVICE float invert_unit(float unit) {
        return __uint_as_float(0x7F000000 - __float_as_uint(unit));
    }
};

/* Adds up the warps' sums, which are [warp][panel][token][stride]. One copy serves all the kernels. */
__device__ __noinline__ void write_results(const fragment_arguments &a, token_group tokens, const float *sums,
                                           int warp_panels, int panel_floats, int token_floats) {
    const product_job &job = a.job;
    const int n_sides = job.is_gated ? 2 : 1, block_panels = BLOCK_WARPS / a.n_splits * warp_panels;
    const int block_rows = block_panels / n_sides * PANEL_ROWS;
    const int panel = (int)threadIdx.x % block_rows / PANEL_ROWS * n_sides,
              row_in_panel = (int)threadIdx.x % PANEL_ROWS;
    const int32_t index = (int32_t)blockIdx.x * block_panels + panel;
    const panel_place place = find_panel(job, smaller(index, a.n_panels - 1));
    const product &p = job.products[place.product];
    const int32_t row = place.panel * PANEL_ROWS + row_in_panel;
    if (index >= a.n_panels || row >= p.n_rows)
        return;

    for (int i = (int)threadIdx.x / block_rows; i < tokens.n_tokens; i += BLOCK_THREADS / block_rows) {
        const int32_t token = tokens.first_token + i;
        const result_terms terms = fetch_terms(job, p, token, row);
        const float unit = a.input.units[token];
        const auto total = [&](int of) {
            const int first = of / warp_panels * warp_panels * a.n_splits + of % warp_panels;
            float sum = 0;
            for (int split = 0; split < a.n_splits; split++)
                sum += sums[(first + split * warp_panels) * panel_floats + i * token_floats + row_in_panel];
            return sum * unit;
        };
        const float partner = job.is_gated ? total(panel + 1) : 0;
        store_result(p, token, row, finish_sums(job, p, tokens.matrix, row, total(panel), partner), terms);
    }
}

template <class Work>
__global__ void __launch_bounds__(BLOCK_THREADS, Work::N_OCTAVES > 1 ? 2 : 4)
    fragment_product(const __grid_constant__ fragment_arguments a) {
    auto *const sums = (typename Work::shared_sums *)shared_memory();
    uint8_t *const table = shared_memory() + Work::SUMS_BYTES;
    let_next_kernel_start();
    if (is_routed(a.job))
        Work::Piece::fill_table(table, a);
    const token_group group = group_of_block(a.job, Work::TOKENS);
    if (group.n_tokens == 0)
        return;
    const Work work(a, group.matrix);
    for (int i = 0; i < Work::Piece::N_AHEAD; i++)
        work.prefetch(a, work.first_piece + i * a.n_splits);
    if (!is_routed(a.job))
        Work::Piece::fill_table(table, a);
    wait_for_previous_kernel();

    for (int32_t done = 0; done < group.n_tokens; done += Work::TOKENS) {
        const token_group tokens = {group.matrix, group.first_token + done,
                                    smaller(Work::TOKENS, group.n_tokens - done)};
        __syncthreads();
        work.multiply(sums[warp_index()], a, tokens, table);
        __syncthreads();
        write_results(a, tokens, &sums[0][0][0][0], Work::N_PANELS, Work::TOKENS * Work::TOKEN_STRIDE,
                      Work::TOKEN_STRIDE);
    }
}

template <class Work> void launch_fragments(step &s, const product_job &job) {
    using Piece = typename Work::Piece;
    const int32_t n_pieces = divide_up(job.n_cols, Piece::GROUPS * GROUP_COLS);
    const rounded_input input =
        round_input(s, job, Piece::OPERANDS, n_pieces * Piece::GROUPS * GROUP_COLS, input_order::BY_GROUP);

    const int32_t n_panels = count_panels(job), n_groups = count_groups(job, Work::TOKENS);
    const bool pairs_warps = job.is_gated && Work::N_PANELS == 1; /* partners must meet in one block */
    const int32_t n_splits =
        count_splits(*s.device, (int64_t)n_groups * n_panels, n_pieces, BLOCK_WARPS / (pairs_warps ? 2 : 1));
    const int32_t n_entries = job.type->codes.book ? job.type->codes.book->n_entries : 256;
    launch(s, fragment_product<Work>,
           {dim3(divide_up(n_panels, BLOCK_WARPS / n_splits * Work::N_PANELS), n_groups), BLOCK_THREADS,
            Work::SUMS_BYTES + n_entries * Piece::ENTRY_BYTES},
           fragment_arguments{job, stored_format_of(*job.type, job.n_cols).compact, input, n_panels, n_pieces,
                              n_splits, n_entries});
}

bool operator==(const compact_shape &a, const compact_shape &b) {
    return a.bits == b.bits && a.entry_size == b.entry_size && a.signs == b.signs &&
           a.sub_block_size == b.sub_block_size && a.n_scales == b.n_scales && a.has_offset == b.has_offset;
}

template <class Visitor, size_t... INDEXES>
bool with_compact_piece(const compact_shape &shape, Visitor &&visit, std::index_sequence<INDEXES...>) {
    return ((shape == SHAPES[INDEXES] && (visit(compact_piece<INDEXES>{}), true)) || ...);
}

/* Calls visit(piece) if the type has a kernel here, and returns whether it has. */
template <class Visitor> bool with_piece(const type_info &type, Visitor &&visit) {
    switch (type.type) {
    case TYPE_F32: return false;
    case TYPE_F16: return visit(float_piece<float_octet<TYPE_F16>>{}), true;
    case TYPE_BF16: return visit(float_piece<float_octet<TYPE_BF16>>{}), true;
    case TYPE_F8_E4M3: return visit(float_piece<float_octet<TYPE_F8_E4M3>>{}), true;
    default:
        return !is_tiled(type) &&
               with_compact_piece(compact_format_of(type).layout.shape, visit,
                                  std::make_index_sequence<sizeof SHAPES / sizeof *SHAPES>{});
    }
}

} // namespace

bool suits_fragments(const gpu &device, const product_job &job) {
    return (device.families & FAMILY_MMA) && with_piece(*job.type, [](auto) {}) &&
           !(is_float(*job.type) && takes_tokens_singly(job));
}

void multiply_by_fragments(step &s, const product_job &job) {
    /* A routed group that is larger than expected only takes more passes. */
    const bool has_many =
        is_routed(job) ? job.n_tokens > MMA_TOKENS / 2 * job.routes.max_groups : job.n_tokens > MMA_TOKENS;
    with_piece(*job.type, [&](auto piece) {
        if (has_many)
            launch_fragments<warp_work<decltype(piece), MANY_TOKENS>>(s, job);
        else
            launch_fragments<warp_work<decltype(piece), MMA_TOKENS>>(s, job);
    });
}

} // namespace infer
