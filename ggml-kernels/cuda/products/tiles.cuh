/* The common quantized types, stored in the order in which tensor cores want them.
 *
 * A panel is a panel_header and then its tiles, of 16 rows and 128 columns; the last is padded with zeros. A
 * tile has four groups of 32 columns. Of each group, lane 4g + t holds two octets: columns 8t to 8t + 7 of
 * row g and of row g + 8. Weights are the first operand of mma and wgmma alike, and an octet is one row's
 * share of two steps of depth 16. Its pairs stand at depths 2t and 2t + 8 of those steps, so activations must
 * be read in the same order: for mma, that is one 16-byte load from a plain row. */
#ifndef INFER_CUDA_PRODUCTS_TILES_CUH
#define INFER_CUDA_PRODUCTS_TILES_CUH

#include "cuda/products/input.cuh"
#include "cuda/products/job.cuh"

namespace infer {

constexpr int GROUP_COLS = 32, TILE_GROUPS = 4, TILE_COLS = TILE_GROUPS * GROUP_COLS;
constexpr int CODE_LINE_BYTES = TILE_COLS / 2; /* 4 bits of each code in a row */
constexpr int TILE_STEPS = 2;                  /* in a row, if its scales are steps */

/* Each row's scales are stored in a unit of its own, a power of 2 that keeps its weights in the range of F16.
 * With steps, the unit is instead the row's scale from the file, which may be any float, and there is no
 * peak. */
struct panel_header {
    float units[PANEL_ROWS];
    float peaks[PANEL_ROWS]; /* in units, and at most 2^15: no weight of the row is larger */
};

/* On the host, for a row whose weights and factors reach `peak`. */
void set_unit(panel_header *header, int row, double peak);

enum class scale_form {
    HALVES,       /* an F16 for each row and group */
    BYTES,        /* an F16 for each row, times a byte for each group */
    NARROW_BYTES, /* the same, with a byte for each 16 columns */
    STEPS /* only a byte for each two groups, so weights are whole units. These are the rotated types */
};

/* A tile is  codes | scales | offsets | row factors | signs, where
 *
 * - codes are [chunk][lane] of 16 bytes, in which a lane's octet 2 * group + (row >= 8) takes one word, or
 *   two at 8 bits. Pair j is nibbles j and j + 4; for a table it is byte j, and at 8 bits the bytes are in
 *   order. Below 4 bits, the two low bits of a group's two octets share the nibbles of one word. At exactly
 *   4 bits, the chunk is row >= 8 instead. So each row's codes are one line, which a reader can leave out.
 * - higher bits follow as [lane] of 8 or 16 bytes. In a word, they sit in the nibbles of their low
 *   bits, with those of 4 or 2 octets side by side.
 * - scales and offsets are [g][group] of pairs, for rows g and g + 8. Bytes count from -128. Narrow ones
 *   are [g][t / 2][group], and steps [g][group / 2].
 * - row factors, for bytes only, are a pair of F16 for each g; then the same for the offsets.
 * - signs, for a table with steps, are [lane][row >= 8] of bytes. Bit 2 * group + h negates half h of an
 * octet. */
template <int CODE_BITS, scale_form FORM, bool OFFSET, bool TABLE = false> struct tile_layout {
    static constexpr int BITS = CODE_BITS;
    static constexpr scale_form SCALES = FORM;
    static constexpr bool HAS_OFFSET = OFFSET, HAS_TABLE = TABLE;
    static constexpr bool HAS_STEPS = FORM == scale_form::STEPS, HAS_SIGNS = HAS_STEPS && TABLE;
    static constexpr int ZERO = (OFFSET && !HAS_STEPS) || TABLE ? 0 : 1 << (BITS - 1);
    static constexpr int LOW_BITS = BITS == 8 ? 8 : BITS < 4 ? 2 : 4, HIGH_BITS = BITS - LOW_BITS;

    static constexpr int PLANE_BYTES = PANEL_ROWS * TILE_COLS / 8; /* for one bit of every code */
    static constexpr int N_FACTORS = OFFSET ? 2 : 1;
    static constexpr int FACTOR_BYTES =
        PANEL_ROWS * (HAS_STEPS ? TILE_STEPS : TILE_GROUPS * (FORM == scale_form::BYTES ? 1 : 2));
    static constexpr int ROW_FACTOR_BYTES = FORM == scale_form::HALVES || HAS_STEPS ? 0 : PANEL_ROWS * 2;
    static constexpr int HIGH_START = LOW_BITS * PLANE_BYTES, FACTOR_START = BITS * PLANE_BYTES;
    static constexpr int ROW_FACTOR_START = FACTOR_START + N_FACTORS * FACTOR_BYTES;
    static constexpr int SIGN_START = ROW_FACTOR_START + N_FACTORS * ROW_FACTOR_BYTES;
    static constexpr int TILE_BYTES = SIGN_START + (HAS_SIGNS ? 2 * WARP_LANES : 0);

    /* In shared memory: both levels for every byte of codes, once for each lane, so that no two share a bank.
     */
    static constexpr int TABLE_ENTRIES = TABLE ? ((1 << BITS) - 1) * 0x11 + 1 : 0;
    static constexpr int TABLE_BYTES = TABLE_ENTRIES * WARP_LANES * (int)sizeof(half_pair);

    /* Among a lane's words of low bits, the first that has this octet's. */
    static ANYWHERE constexpr int word_of(int octet) {
        return BITS == 4 ? octet % 2 * 4 + octet / 2 : octet * LOW_BITS / 4;
    }
};

/* Of W4A8, and of W4A4, whose offsets are 0. */
using stepped_layout = tile_layout<4, scale_form::STEPS, true>;

/* Calls visit(layout) if the type is stored as tiles, and returns whether it is. */
template <class Visitor> ANYWHERE bool with_tile_layout(tensor_type type, Visitor &&visit) {
    using form = scale_form;
    switch (type) {
    case TYPE_Q4_0: return visit(tile_layout<4, form::HALVES, false>{}), true;

    case TYPE_Q4_1: return visit(tile_layout<4, form::HALVES, true>{}), true;
    case TYPE_Q4_K: return visit(tile_layout<4, form::BYTES, true>{}), true;
    case TYPE_Q5_0: return visit(tile_layout<5, form::HALVES, false>{}), true;
    case TYPE_Q5_1: return visit(tile_layout<5, form::HALVES, true>{}), true;
    case TYPE_Q5_K: return visit(tile_layout<5, form::BYTES, true>{}), true;
    case TYPE_Q6_K: return visit(tile_layout<6, form::NARROW_BYTES, false>{}), true;
    case TYPE_Q8_0: return visit(tile_layout<8, form::HALVES, false>{}), true;
    case TYPE_IQ4_NL:
    case TYPE_NF4:
    case TYPE_MXFP4: return visit(tile_layout<4, form::HALVES, false, true>{}), true;
    case TYPE_IQ4_XS: return visit(tile_layout<4, form::BYTES, false, true>{}), true;
    case TYPE_W4A8:
    case TYPE_W4A4: return visit(stepped_layout{}), true;
    case TYPE_HIGGS4: return visit(tile_layout<4, form::STEPS, false, true>{}), true;
    case TYPE_HIGGS3: return visit(tile_layout<3, form::STEPS, false, true>{}), true;
    case TYPE_HIGGS2: return visit(tile_layout<2, form::STEPS, false, true>{}), true;
    default: return false;
    }
}

/* 0 for a type that is not stored as tiles. */
size_t tiled_panel_bytes(const type_info &type, int32_t n_cols);

/* On the host. Rows past the matrix's last are zeros. */
void pack_tiled_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel);

ANYWHERE int32_t count_tiles(int32_t n_cols) {
    return divide_up(n_cols, TILE_COLS);
}

/* The same count, in a form from which the compiler sees that no octet is cut short. */
DEVICE int32_t whole_groups(int32_t n_cols) {
    return n_cols & (INT32_MAX - GROUP_COLS + 1);
}

/* Where the low bits of an octet's code i are in its word. */
template <class Layout> ANYWHERE constexpr int nibble_shift(int i) {
    return Layout::HAS_TABLE ? 4 * i : i / 2 * 4 + i % 2 * 16;
}

/* ---- Tables ---- */

/* code_format::levels, in a form that a kernel's arguments can carry. */
struct table_levels {
    int8_t levels[16];
};

inline table_levels levels_of(const type_info &type) {
    table_levels out = {};
    for (int i = 0; i < 16 && type.codes.levels; i++)
        out.levels[i] = type.codes.levels[i];
    return out;
}

/* By the whole block, which then needs a barrier. */
template <class Layout> DEVICE void fill_table(uint8_t *table, const table_levels &source) {
    for (int i = (int)threadIdx.x; Layout::HAS_TABLE && i < Layout::TABLE_BYTES / (int)sizeof(uint4);
         i += (int)blockDim.x) {
        const int codes = i / (WARP_LANES / 4);
        const int8_t first = source.levels[codes % 16], second = source.levels[codes / 16];
        const half_pair pair = pair_of(first, second);
        ((uint4 *)table)[i] = {pair, pair, pair, pair};
    }
}

/* ---- Decoding ---- */

/* The F16 numbers from 1024 count in ones, so an integer becomes 1024 + itself by having these bits set. */
constexpr half_pair BASE_1024 = 0x64006400;

/* Both halves are -n, for n from 64 to 127. */
ANYWHERE constexpr half_pair minus_64_to_127(uint32_t n) {
    return (0xD400 + 16 * (n - 64)) * 0x10001u;
}

/* Bytes 2i and 2i + 1 of a word, less 128. */
DEVICE half_pair widen_bytes(uint32_t word, int i) {
    return pair_subtract(__byte_perm(word, BASE_1024, i ? 0x5352 : 0x5150), BASE_1024 + 128 * 0x10001u);
}

/* One lane's share of a tile, in registers. Its methods want constant arguments. */
template <class Layout> struct lane_tile {
    alignas(16) uint32_t codes[2 * Layout::BITS];      /* the low bits by octet, then the high */
    half_pair factors[Layout::N_FACTORS][TILE_GROUPS]; /* scales, then offsets, for rows g and g + 8 */
    uint32_t step_bytes[Layout::N_FACTORS] = {};       /* with steps: the same, as they are stored */
    uint32_t signs = 0;                                /* a byte in each half */

    lane_tile() = default; /* for codes that come from elsewhere */

    DEVICE lane_tile(const uint8_t *tile, int lane) {
        uint32_t words[2 * Layout::LOW_BITS];
#pragma unroll
        for (int chunk = 0; chunk < Layout::LOW_BITS / 2; chunk++)
            set_words(words + 4 * chunk, ((const uint4 *)tile)[chunk * WARP_LANES + lane]);
#pragma unroll
        for (int i = 0; i < 2 * Layout::LOW_BITS; i++)
            codes[i] = words[Layout::BITS == 4 ? Layout::word_of(i) : i];
        if constexpr (Layout::HIGH_BITS == 1) {
            const uint2 high = ((const uint2 *)(tile + Layout::HIGH_START))[lane];
            codes[2 * Layout::LOW_BITS] = high.x, codes[2 * Layout::LOW_BITS + 1] = high.y;
        } else if constexpr (Layout::HIGH_BITS == 2) {
            set_words(codes + 8, ((const uint4 *)(tile + Layout::HIGH_START))[lane]);
        }
#pragma unroll
        for (int i = 0; i < Layout::N_FACTORS; i++)
            read_factors(i, tile, lane);
        if constexpr (Layout::HAS_SIGNS)
            signs = __byte_perm(((const uint16_t *)(tile + Layout::SIGN_START))[lane], 0, 0x4140);
    }

    /* The integers that the codes of an octet stand for. `table` points at this lane's first entry. */
    DEVICE void levels(half_pair (&out)[4], int octet, const uint8_t *table) const {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            if constexpr (Layout::HAS_TABLE)
                out[j] = ((const half_pair *)table)[__byte_perm(nibbles(octet), 0, 0x4440 + j) * WARP_LANES];
            else if constexpr (Layout::BITS == 8)
                out[j] = widen_bytes(codes[2 * octet + j / 2], j % 2);
            else
                out[j] = widen_nibbles(octet, j);
        }
    }

    /* The first operands for the two steps of a group, in the row's unit. */
    DEVICE void decode(half_pair (&steps)[2][4], int group, const uint8_t *table) const {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const half_pair offset = spread_half(factors[Layout::N_FACTORS - 1][group], lower);
            half_pair pairs[4];
            levels(pairs, 2 * group + lower, table);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const half_pair negation = signs << (15 - 2 * group - j / 2) & 0x80008000;
                const half_pair scale = spread_half(factors[0][group] ^ negation, lower);
                steps[j / 2][j % 2 * 2 + lower] = Layout::HAS_OFFSET
                                                      ? pair_multiply_add(pairs[j], scale, offset)
                                                      : pair_multiply(pairs[j], scale);
            }
        }
    }

  private:
    static DEVICE void set_words(uint32_t *out, uint4 words) {
        out[0] = words.x, out[1] = words.y, out[2] = words.z, out[3] = words.w;
    }

    DEVICE void read_factors(int i, const uint8_t *tile, int lane) {
        const uint8_t *stored = tile + Layout::FACTOR_START + i * Layout::FACTOR_BYTES;
        half_pair *out = factors[i];
        if constexpr (Layout::SCALES == scale_form::HALVES) {
            set_words(out, ((const uint4 *)stored)[lane / 4]);
        } else if constexpr (Layout::HAS_STEPS) {
            step_bytes[i] = ((const uint32_t *)stored)[lane / 4];
            out[0] = out[1] = widen_bytes(step_bytes[i], 0);
            out[2] = out[3] = widen_bytes(step_bytes[i], 1);
        } else {
            const uint8_t *row_factors = tile + Layout::ROW_FACTOR_START + i * Layout::ROW_FACTOR_BYTES;
            const uint2 bytes = ((const uint2 *)stored)[lane / (Layout::SCALES == scale_form::BYTES ? 4 : 2)];
            const half_pair row_factor = ((const half_pair *)row_factors)[lane / 4];
#pragma unroll
            for (int group = 0; group < TILE_GROUPS; group++)
                out[group] = pair_multiply(widen_bytes(group < 2 ? bytes.x : bytes.y, group % 2), row_factor);
        }
    }

    /* The codes of an octet, if they have 4 bits or fewer. */
    DEVICE uint32_t nibbles(int octet) const {
        if constexpr (Layout::BITS == 4)
            return codes[octet];
        const uint32_t low = codes[octet / 2] >> octet % 2 * 2 & 0x33333333;
        if constexpr (Layout::BITS == 3)
            return mask_or(codes[4 + octet / 4] >> octet % 4 << 2, 0x44444444, low);
        return low;
    }

    /* Odd pairs are not shifted down: they become 1024 + 16 * code, which one FMA puts right. */
    DEVICE half_pair widen_nibbles(int octet, int j) const {
        const int place = j % 2 * 4;
        uint32_t bits = mask_or(codes[octet] >> j / 2 * 8, 0x000F000Fu << place, BASE_1024);
        if constexpr (Layout::HIGH_BITS > 0) {
            constexpr int OCTETS_PER_WORD = 4 / Layout::HIGH_BITS;
            constexpr uint32_t MASK = ((1u << Layout::HIGH_BITS) - 1) * 0x00100010;
            const uint32_t high = codes[8 + octet / OCTETS_PER_WORD];
            const int start = octet % OCTETS_PER_WORD * Layout::HIGH_BITS;
            bits = mask_or(j < 2 ? high << (4 - start) : high >> (4 + start), MASK << place, bits);
        }
        constexpr half_pair SIXTEENTH = 0x2C002C00, ODD_BASE = minus_64_to_127(64 + Layout::ZERO);
        return j % 2 ? pair_multiply_add(bits, SIXTEENTH, ODD_BASE)
                     : pair_subtract(bits, BASE_1024 + Layout::ZERO * 0x10001u);
    }
};

/* Eight weights of one row, exactly as the file has them, for kernels that do not work in fragments. With
 * steps, they lack the row's scale. */
template <class Layout>
DEVICE octet read_tiled_octet(const uint8_t *panel, int row, int32_t col, const table_levels &table) {
    const uint8_t *tile = panel + sizeof(panel_header) + col / TILE_COLS * Layout::TILE_BYTES;
    const int group = col % TILE_COLS / GROUP_COLS, lane = row % 8 * 4 + col % GROUP_COLS / 8,
              lower = row / 8;
    const int index = 2 * group + lower;

    float factors[2] = {0, -0.0f};
    for (int i = 0; i < Layout::N_FACTORS; i++) {
        const uint8_t *start = tile + Layout::FACTOR_START + i * Layout::FACTOR_BYTES;
        if constexpr (Layout::HAS_STEPS) { /* an offset of 0 becomes -0, which changes not even a zero's sign
                                            */
            const int stored = start[lane / 4 * 4 + group / 2 * 2 + lower];
            factors[i] = i == 0 ? (float)(stored - 128) : -(float)(128 - stored);
            continue;
        }
        const uint8_t *row_start = tile + Layout::ROW_FACTOR_START + i * Layout::ROW_FACTOR_BYTES;
        constexpr bool HAS_BYTES = Layout::SCALES != scale_form::HALVES;
        const uint16_t half = HAS_BYTES ? ((const uint16_t *)row_start)[lane / 4 * 2 + lower]
                                        : ((const uint16_t *)start)[lane / 4 * 8 + index];
        factors[i] = floats_of(half).x * ((const panel_header *)panel)->units[row];
        const int byte = lane / (Layout::SCALES == scale_form::BYTES ? 4 : 2) * 8 + index;
        if (HAS_BYTES)
            factors[i] *= (float)(start[byte] - 128);
    }

    const int word = Layout::word_of(index);
    const uint32_t *low = (const uint32_t *)tile + (word / 4 * WARP_LANES + lane) * 4 + word % 4;
    const int high_bit = index * Layout::HIGH_BITS;
    const uint32_t *high = (const uint32_t *)(tile + Layout::HIGH_START) + lane * 2 * Layout::HIGH_BITS;
    const uint32_t signs = Layout::HAS_SIGNS ? tile[Layout::SIGN_START + 2 * lane + lower] >> 2 * group : 0;
    octet out;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int shift = nibble_shift<Layout>(i);
        uint32_t code =
            Layout::BITS == 8 ? low[i / 4] >> i % 4 * 8 : low[0] >> (shift + index * Layout::LOW_BITS % 4);
        code &= (1u << Layout::LOW_BITS) - 1;
        if constexpr (Layout::HIGH_BITS > 0)
            code |= (high[high_bit / 4] >> (shift + high_bit % 4) & ((1u << Layout::HIGH_BITS) - 1))
                    << Layout::LOW_BITS;
        const int level = Layout::HAS_TABLE ? table.levels[code] : (int)code - Layout::ZERO;
        out.values[i] = (signs >> i / 4 & 1 ? -factors[0] : factors[0]) * (float)level + factors[1];
    }
    return out;
}

} // namespace infer

#endif
