/* Decodes compact blocks, sparse types and short floats into operands for tensor cores, as lane_tile does
 * tiles.
 *
 * A piece is one lane's share of 256 columns of a panel. After `load`, `decode` gives its groups in order,
 * each as the first operands of two steps, in the rows' units. A loop over them is unrolled N_UNROLLED times.
 * A group that it does not keep is all zeros. A warp should have asked for N_AHEAD pieces by `prefetch`. */
#ifndef INFER_CUDA_PRODUCTS_PIECES_CUH
#define INFER_CUDA_PRODUCTS_PIECES_CUH

#include <utility>

#include "cuda/products/pipeline.cuh"
#include "cuda/products/reading.cuh"

namespace infer {

constexpr int PIECE_OCTETS = BLOCK_COLS / 8;

struct piece_format {
    compact_format compact;
    int32_t n_cols;
    int32_t n_entries; /* in the table, of ENTRY_BYTES each */
};

inline piece_format piece_format_of(const type_info &type, int32_t n_cols) {
    return {stored_format_of(type, n_cols).compact, n_cols,
            type.codes.book ? type.codes.book->n_entries : 256};
}

/* ---- Floats ---- */

/* All of it would fill too many registers, so each group is loaded while the one before is used. */
template <class Stored> struct float_piece {
    static constexpr tensor_type OPERANDS = Stored::TYPE == TYPE_BF16 ? TYPE_BF16 : TYPE_F16;
    static constexpr bool NEEDS_EXPANDING = Stored::TYPE != OPERANDS, FITS_TWICE = true;
    static constexpr int N_AHEAD = 1, N_UNROLLED = 2, ENTRY_BYTES = 0;
    const uint8_t *panel;
    int32_t first_octet;
    Stored next[2];

    static DEVICE void fill_table(uint8_t *, const piece_format &) {}

    static DEVICE bool keeps(int) {
        return true;
    }

    /* Half a piece. With more from every warp, they would push each other out of the cache. */
    static DEVICE void prefetch(const piece_format &format, const uint8_t *panel, int32_t index,
                                int half = 0) {
        const int32_t n_octets = count_octets(format.n_cols);
        const int32_t octet = index * PIECE_OCTETS + (2 * half + lane_index() % 2) * (PIECE_OCTETS / 4);
        if (octet < n_octets)
            prefetch_to_l2(panel + ((size_t)(lane_index() / 2) * n_octets + octet) * Stored::BYTES);
    }

    /* Past a row's end, its last octet meets zeros. */
    DEVICE void load_group(int group, const piece_format &format) {
        const int32_t n_octets = count_octets(format.n_cols),
                      octet = smaller(first_octet + 4 * group, n_octets - 1);
#pragma unroll
        for (int lower = 0; lower < 2; lower++)
            next[lower] = Stored::load(panel, (lane_index() / 4 + 8 * lower) * n_octets + octet);
    }

    DEVICE void load(const uint8_t *source, int32_t index, const piece_format &format) {
        panel = source, first_octet = index * PIECE_OCTETS + lane_index() % 4;
        load_group(0, format);
        prefetch(format, panel, index, 1);
    }

    DEVICE void decode(half_pair (&steps)[2][4], int group, const piece_format &format, const uint8_t *) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            steps[i / 4][i % 4] = next[i % 2].pair(i / 2);
        if (group + 1 < BLOCK_GROUPS)
            load_group(group + 1, format);
    }
};

/* ---- Compact blocks ---- */

/* Those that get a kernel. Any other is left to multiply_plainly. */
constexpr compact_shape SHAPES[] = {
    /* bits, entry size, signs, sub-block size, scales, offset */
    {2, 0, SIGNS_NONE, 16, 1, true},         /* Q2_K */
    {3, 0, SIGNS_NONE, 16, 1, false},        /* Q3_K */
    {2, 0, SIGNS_NONE, 0, 4, false},         /* Q2_0 */
    {2, 0, SIGNS_NONE, 0, 1, false},         /* TQ2_0, I2_S */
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

/* Of a power of 2. */
DEVICE float invert_unit(float unit) {
    return __uint_as_float(0x7F000000 - __float_as_uint(unit));
}

template <size_t INDEX> struct compact_piece {
    static constexpr tensor_type OPERANDS = TYPE_F16;
    static constexpr bool NEEDS_EXPANDING = true;
    /* In a lane's registers, beside the sums of many tokens. That takes less than 4 bits a weight. */
    static constexpr bool FITS_TWICE = lay_out(SHAPES[INDEX]).block_bytes() < PANEL_ROWS * BLOCK_COLS / 2;
    static constexpr int N_AHEAD = 4, N_UNROLLED = BLOCK_GROUPS, ENTRY_BYTES = SHAPES[INDEX].entry_size;
    static constexpr int MAX_WORDS = LANE_OCTETS;
    uint32_t strings[N_COMPACT_PARTS][MAX_WORDS] = {}; /* with scales and offsets in the rows' units */

    static ANYWHERE constexpr compact_layout layout() {
        constexpr compact_shape SHAPE = SHAPES[INDEX];
        return lay_out(SHAPE);
    }

    static DEVICE bool keeps(int) {
        return true;
    }

    /* The levels of every entry, a byte each. By the whole block, which then needs a barrier. */
    static DEVICE void fill_table(uint8_t *table, const piece_format &format) {
        const uint32_t *entries = entries_of(format.compact.type);
#pragma unroll 2
        for (int32_t i = (int32_t)threadIdx.x; ENTRY_BYTES > 0 && i < format.n_entries;
             i += (int32_t)blockDim.x) {
            const uint32_t codes = codes_of_entry(entries, i, larger(ENTRY_BYTES, 1));
            const uint32_t first = levels_of_codes(format.compact, codes);
            if constexpr (ENTRY_BYTES == 8)
                ((uint2 *)table)[i] = {first, levels_of_codes(format.compact, codes >> 16)};
            else if constexpr (ENTRY_BYTES == 4)
                ((uint32_t *)table)[i] = first;
            else
                ((uint16_t *)table)[i] = (uint16_t)first;
        }
    }

    static DEVICE const uint8_t *find_block(const uint8_t *panel, int32_t index) {
        constexpr int32_t BLOCK_BYTES = layout().block_bytes();
        return panel + sizeof(panel_header) + index * BLOCK_BYTES;
    }

    static DEVICE void prefetch(const piece_format &, const uint8_t *panel, int32_t index) {
        constexpr int32_t BLOCK_BYTES = layout().block_bytes();
        if (lane_index() <= divide_up(BLOCK_BYTES, CACHE_LINE_BYTES))
            prefetch_to_l2(find_block(panel, index) +
                           smaller(lane_index() * CACHE_LINE_BYTES, BLOCK_BYTES - 1));
    }

    template <compact_part PART> DEVICE void load_string(const uint8_t *block) {
        constexpr part_layout PLACE = layout().parts[PART];
#pragma unroll
        for (int word = 0; 2 * word < PLACE.n_halves; word++)
            strings[PART][word] = stored_string{block, PLACE, lane_index()}[word];
    }

    DEVICE void load(const uint8_t *panel, int32_t index, const piece_format &format) {
        constexpr compact_shape SHAPE = layout().shape;
        const uint8_t *block = find_block(panel, index);
        load_string<CODES>(block), load_string<SIGNS>(block), load_string<SUB_SCALES>(block);
        load_string<SUB_OFFSETS>(block), load_string<SCALES>(block), load_string<OFFSETS>(block);

        const float *units = ((const panel_header *)panel)->units + lane_index() / 4;
        const float2 inverse_units = {invert_unit(units[0]), invert_unit(units[8])};
        const auto in_units = [&](float2 factors, float unit) {
            return pair_of(factors.x * unit * inverse_units.x, factors.y * unit * inverse_units.y);
        };
#pragma unroll
        for (int i = 0; i < larger(SHAPE.n_scales, 1); i++) {
            strings[SCALES][i] = in_units(SHAPE.n_scales ? floats_of(strings[SCALES][i]) : float2{1, 1},
                                          format.compact.scale_unit);
            if (SHAPE.has_offset)
                strings[OFFSETS][i] = in_units(floats_of(strings[OFFSETS][i]), 1);
        }
    }

    /* For rows g and g + 8. */
    DEVICE half_pair scales_of(int group) const {
        constexpr compact_shape SHAPE = layout().shape;
        const half_pair scales = strings[SCALES][group * SHAPE.n_scales / BLOCK_GROUPS];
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

    DEVICE void decode(half_pair (&steps)[2][4], int group, const piece_format &format,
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
            levels(pairs, octet, format.compact, table);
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

/* ---- Sparse types ---- */

/* Four bytes: the next of `values` for each whose nibble in `kept` is 1, and `zeros` for the others. The
 * product makes each nibble the count of those below it, and 4 more if it was 0. */
DEVICE uint32_t spread_bytes(const uint8_t *values, uint32_t &offset, uint32_t kept, uint32_t zeros) {
    const uint32_t *words = (const uint32_t *)values + offset / 4;
    const uint32_t packed = __funnelshift_r(__ldg(words), __ldg(words + 1), 8 * offset);
    offset += __popc(kept);
    return __byte_perm(packed, zeros, kept * (0x1110 - 4) + 0x4444);
}

/* Each record is loaded while the one before is used. */
template <sparse_kind KIND, tensor_type TWIN> struct sparse_piece {
    static constexpr int BITS = sparse_shape{KIND, TWIN}.bits(),
                         N_WORDS = BITS / 2; /* of a lane, in a group */
    static constexpr tensor_type OPERANDS = TWIN == TYPE_BF16 ? TYPE_BF16 : TYPE_F16;
    static constexpr bool NEEDS_EXPANDING = true;
    static constexpr bool FITS_TWICE = false; /* a warp reads only the input that its one panel keeps */
    static constexpr int N_AHEAD = KIND == SPARSE_BLOCKS ? 4 : 1, N_UNROLLED = 2, ENTRY_BYTES = 0;
    const uint8_t *piece;
    uint32_t groups, next_record, next_value; /* those two in bytes */
    uint4 stored;                             /* codes, or the mask */
    half_pair scales;

    static DEVICE void fill_table(uint8_t *, const piece_format &) {}

    static DEVICE void prefetch(const piece_format &, const uint8_t *panel, int32_t index) {
        const uint32_t start = find_piece(panel, index).start;
        prefetch_bytes(panel + start, (int32_t)(find_piece(panel, index + 1).start - start));
    }

    DEVICE bool keeps(int group) const {
        return groups >> group & 1;
    }

    DEVICE void load_record() {
        constexpr sparse_shape SHAPE = {KIND, TWIN};
        const uint8_t *record = piece + next_record;
        if constexpr (KIND == SPARSE_BITMASK) {
            stored.x = __ldg((const uint16_t *)record + lane_index());
        } else if constexpr (BITS == 4) {
            const uint2 codes = __ldcg((const uint2 *)record + lane_index());
            stored.x = codes.x, stored.y = codes.y;
        } else {
            stored = __ldcg((const uint4 *)record + lane_index());
        }
        if constexpr (SHAPE.has_scales())
            scales = __ldg((const half_pair *)(record + SHAPE.scales_start()) + lane_index() / 4);
        next_record += SHAPE.record_bytes();
    }

    DEVICE void load(const uint8_t *panel, int32_t index, const piece_format &) {
        const piece_entry entry = find_piece(panel, index);
        piece = panel + entry.start, groups = entry.groups;
        next_record = 0, next_value = __popc(groups) * sparse_shape{KIND, TWIN}.record_bytes();
        stored = {}, scales = 0;
        if (groups)
            load_record();
    }

    /* The lane's weights as the twin has them. */
    DEVICE void spread_values(uint32_t (&words)[N_WORDS], uint32_t mask) {
        const int32_t n_bytes = __popc(mask) * (BITS / 8), end = running_sum(n_bytes);
        uint32_t offset = next_value + end - n_bytes;
        next_value += __shfl_sync(ALL_LANES, end, WARP_LANES - 1);
#pragma unroll
        for (int i = 0; i < N_WORDS; i++)
            words[i] = BITS == 8 ? spread_bytes(piece, offset, mask >> i & 0x1111, 0x80808080)
                                 : spread_bytes(piece, offset, (mask >> i & 0x0101) * 0x11, 0);
    }

    DEVICE void decode(half_pair (&steps)[2][4], int group, const piece_format &, const uint8_t *) {
        if (!keeps(group)) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                steps[i / 4][i % 4] = 0;
            return;
        }
        const uint32_t current[4] = {stored.x, stored.y, stored.z, stored.w};
        [[maybe_unused]] const half_pair current_scales = scales;
        if (groups >> group > 1)
            load_record();
        uint32_t words[N_WORDS];
        if constexpr (KIND == SPARSE_BITMASK)
            spread_values(words, current[0]);

        if constexpr (BITS == 16) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                steps[i / 4][i % 4] = words[i % 2 * 4 + i / 2];
        } else {
            lane_tile<twin_layout<BITS>> tile;
#pragma unroll
            for (int i = 0; i < N_WORDS; i++)
                tile.codes[i] = KIND == SPARSE_BITMASK ? words[i] : current[i];
            tile.factors[0][0] = current_scales;
            tile.decode(steps, 0, nullptr);
        }
    }
};

/* ---- Choosing ---- */

template <class Visitor> bool with_sparse_piece(sparse_shape shape, Visitor &&visit) {
    const bool has_blocks = shape.kind == SPARSE_BLOCKS;
    switch (shape.twin) {
    case TYPE_Q4_0: return visit(sparse_piece<SPARSE_BLOCKS, TYPE_Q4_0>{}), true;
    case TYPE_Q8_0:
        return has_blocks ? visit(sparse_piece<SPARSE_BLOCKS, TYPE_Q8_0>{})
                          : visit(sparse_piece<SPARSE_BITMASK, TYPE_Q8_0>{}),
               true;
    case TYPE_F16: return visit(sparse_piece<SPARSE_BITMASK, TYPE_F16>{}), true;
    case TYPE_BF16: return visit(sparse_piece<SPARSE_BITMASK, TYPE_BF16>{}), true;
    default: return false;
    }
}

inline bool operator==(const compact_shape &a, const compact_shape &b) {
    return a.bits == b.bits && a.entry_size == b.entry_size && a.signs == b.signs &&
           a.sub_block_size == b.sub_block_size && a.n_scales == b.n_scales && a.has_offset == b.has_offset;
}

template <class Visitor, size_t... INDEXES>
bool with_compact_piece(const compact_shape &shape, Visitor &&visit, std::index_sequence<INDEXES...>) {
    return ((shape == SHAPES[INDEXES] && (visit(compact_piece<INDEXES>{}), true)) || ...);
}

/* Calls visit(piece) if the type has one, and returns whether it has. */
template <class Visitor> bool with_piece(const type_info &type, Visitor &&visit) {
    if (type_is_sparse(&type))
        return with_sparse_piece(sparse_shape_of(type), visit);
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

} // namespace infer

#endif
