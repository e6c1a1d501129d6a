/* The quantized types that are not stored as tiles, in one layout that a code_format describes. It loses
 * nothing, and a whole block is at most 4% larger than its rows in the file.
 *
 * A panel is a panel_header and then its blocks, of 16 rows and 256 columns; the last is padded with zeros. A
 * block has eight groups of 32 columns, which lanes share as they do a tile's: lane 4g + t has octet
 * 2 * group + (row >= 8), which is columns 8t to 8t + 7 of the group in row g or g + 8.
 *
 * A block is a run of parts, and a part gives each lane a string of bits. Lanes whose columns lie in one
 * sub-block share a string. Strings are stored as [word][string], and the last word may be only a half.
 *
 * Some strings hold pairs, ready to become two F16: the first of each pair is in the low halves of the words,
 * taken together, and the second at the same place in the high halves.
 *
 *   CODES        pairs; 4 * octet + j is the octet's columns 2j and 2j + 1. Or indexes, octet by octet
 *   SIGNS        pairs; 16j + octet is for those columns. Even signs leave out the last half, which follows
 *                from the others. Shared signs are one bit for each octet
 *   SUB_SCALES   pairs for rows g and g + 8, by group. Odd ones leave out their lowest bit; bytes count from
 * -128 SUB_OFFSETS  the same SCALES       pairs of F16 for rows g and g + 8, one for each block of the file
 *   OFFSETS      the same */
#ifndef INFER_CUDA_PRODUCTS_COMPACT_CUH
#define INFER_CUDA_PRODUCTS_COMPACT_CUH

#include "cuda/products/tiles.cuh"

namespace infer {

namespace device_books {
#define CODEBOOK_STORAGE [[maybe_unused]] static __device__
#include "formats/codebooks.h"
#undef CODEBOOK_STORAGE
} // namespace device_books

constexpr int BLOCK_GROUPS = 8, BLOCK_COLS = BLOCK_GROUPS * GROUP_COLS, LANE_OCTETS = 2 * BLOCK_GROUPS;

/* What the layout depends on. A type with levels but no codebook is given one, in which each byte of codes is
 * an entry. */
struct compact_shape {
    int32_t bits;       /* of a code, or of an index if there are entries */
    int32_t entry_size; /* 0 if a code stands for itself, less the zero */
    sign_kind signs;
    int32_t sub_block_size;
    int32_t n_scales; /* in 256 columns; 0 if the sub-scales are E4M3 floats */
    bool has_offset;

    ANYWHERE constexpr bool has_signs_per_weight() const {
        return signs == SIGNS_PER_WEIGHT || signs == SIGNS_EVEN;
    }
    ANYWHERE constexpr bool has_odd_sub_scales() const {
        return signs != SIGNS_NONE;
    }
    ANYWHERE constexpr int sub_scale_bits() const {
        return has_offset || has_odd_sub_scales() ? 4 : 8;
    }
    ANYWHERE constexpr int octet_entries() const {
        return 8 / entry_size;
    }
};

enum compact_part {
    CODES,
    SIGNS,
    SUB_SCALES,
    SUB_OFFSETS,
    SCALES,
    OFFSETS,
    N_COMPACT_PARTS
};

struct part_layout {
    int32_t start;    /* in bytes */
    int32_t n_halves; /* of 16 bits, in each string */
    int32_t sharing;  /* lane >> sharing is the lane's string */

    ANYWHERE constexpr int32_t n_strings() const {
        return WARP_LANES >> sharing;
    }
    ANYWHERE constexpr int32_t end() const {
        return start + 2 * n_halves * n_strings();
    }
    ANYWHERE constexpr bool is_whole(int word) const {
        return 2 * word + 1 < n_halves;
    }
    ANYWHERE constexpr int32_t place_of(int word, int lane) const {
        return start + 4 * word * n_strings() + (is_whole(word) ? 4 : 2) * (lane >> sharing);
    }
};

struct compact_layout {
    compact_shape shape;
    part_layout parts[N_COMPACT_PARTS];

    ANYWHERE constexpr int32_t block_bytes() const {
        return parts[N_COMPACT_PARTS - 1].end();
    }
};

/* A lane has 16 octets, so a string has as many halves as an octet has bits. */
ANYWHERE constexpr compact_layout lay_out(compact_shape shape) {
    const int32_t sign_bits = shape.signs == SIGNS_PER_WEIGHT ? 8
                              : shape.signs == SIGNS_EVEN     ? 7
                                                              : shape.signs != SIGNS_NONE;
    const int32_t sub_bits = shape.sub_block_size ? shape.sub_scale_bits() : 0;
    const int32_t sub_sharing = shape.sub_block_size == 16 ? 1 : 2;
    compact_layout out = {shape,
                          {{0, shape.bits * (shape.entry_size ? shape.octet_entries() : 8), 0},
                           {0, sign_bits, shape.signs == SIGNS_PER_32 ? 2 : 0},
                           {0, sub_bits, sub_sharing},
                           {0, shape.has_offset ? sub_bits : 0, sub_sharing},
                           {0, 2 * shape.n_scales, 2},
                           {0, shape.has_offset ? 2 * shape.n_scales : 0, 2}}};
    for (int i = 1; i < N_COMPACT_PARTS; i++)
        out.parts[i].start = out.parts[i - 1].end();
    return out;
}

/* A code_format, in a form that a kernel's arguments can carry. */
struct compact_format {
    compact_layout layout;
    tensor_type type;
    int32_t zero;
    float scale_unit;   /* what scale_shift stands for; with E4M3, times 2^8, by which those bits exceed an
                           F16's */
    uint32_t levels[4]; /* a byte each, counted from -128 */
};

compact_format compact_format_of(const type_info &type);
size_t compact_panel_bytes(const type_info &type, int32_t n_cols);
void pack_compact_panel(uint8_t *out, const tensor_rows &rows, int32_t matrix, int32_t panel);

/* ---- Strings ---- */

/* A lane's string, where it is stored. An array of words can stand in for it. */
struct stored_string {
    const uint8_t *block;
    part_layout part;
    int lane;

    DEVICE uint32_t operator[](int word) const {
        const uint8_t *place = block + part.place_of(word, lane);
        return part.is_whole(word) ? __ldcg((const uint32_t *)place) : __ldcg((const uint16_t *)place);
    }
};

template <class String> DEVICE uint32_t field_at(const String &string, int index, int bits) {
    const int word = index * bits / 32, shift = index * bits % 32;
    const uint32_t field =
        shift + bits > 32 ? __funnelshift_r(string[word], string[word + 1], shift) : string[word] >> shift;
    return field & ((1u << bits) - 1);
}

/* The two fields are in the low bits of the two halves. */
template <class String> DEVICE uint32_t pair_at(const String &string, int index, int bits) {
    const int word = index * bits / 16, shift = index * bits % 16, n_here = smaller(bits, 16 - shift);
    const uint32_t here = ((1u << n_here) - 1) * 0x10001u, all = ((1u << bits) - 1) * 0x10001u;
    const uint32_t pair = string[word] >> shift & here;
    return n_here < bits ? pair | (string[word + 1] << n_here & all & ~here) : pair;
}

/* Word j of the signs per weight. */
template <class String> DEVICE uint32_t sign_word(const String &signs, sign_kind kind, int j) {
    if (kind != SIGNS_EVEN || j < 3)
        return signs[j];
    const uint32_t others = signs[0] ^ signs[1] ^ signs[2] ^ signs[3];
    return signs[3] | ((others ^ others << 16) & 0xFFFF0000);
}

/* ---- Entries ---- */

/* NULL for a type without a codebook of its own. */
DEVICE const uint32_t *entries_of(tensor_type type) {
    switch (type) {
    case TYPE_IQ1_S:
    case TYPE_IQ1_M: return device_books::infer_iq1_entries;
    case TYPE_IQ2_XXS: return device_books::infer_iq2_xxs_entries;
    case TYPE_IQ2_XS: return device_books::infer_iq2_xs_entries;
    case TYPE_IQ2_S: return device_books::infer_iq2_s_entries;
    case TYPE_IQ3_XXS: return device_books::infer_iq3_xxs_entries;
    case TYPE_IQ3_S: return device_books::infer_iq3_s_entries;
    case TYPE_TQ1_0: return device_books::infer_tq1_0_entries;
    default: return nullptr;
    }
}

/* The codes of an entry, a nibble each. */
DEVICE uint32_t codes_of_entry(const uint32_t *entries, uint32_t index, int entry_size) {
    if (entries) {
        const uint32_t entry = entries[index], low = entry & 0x07070707, high = entry >> 4 & 0x07070707;
        return __byte_perm(low | low >> 4, high | high >> 4, 0x6420);
    }
    const int bits = 8 / entry_size;
    uint32_t codes = 0;
    for (int i = 0; i < entry_size; i++)
        codes |= (index >> i * bits & ((1u << bits) - 1)) << 4 * i;
    return codes;
}

/* The levels of the low four nibbles, a byte each and counted from -128. */
DEVICE uint32_t levels_of_codes(const compact_format &format, uint32_t codes) {
    const uint32_t *levels = format.levels, low_bits = codes & 0x7777;
    return __byte_perm(__byte_perm(levels[0], levels[1], low_bits),
                       __byte_perm(levels[2], levels[3], low_bits), 0x3210 | (codes & 0x8888) >> 1);
}

/* ---- Reading exactly ---- */

/* The codes of an octet that has entries, with their signs, a nibble each. */
DEVICE uint32_t spell_octet(const compact_format &format, const stored_string &indexes,
                            const stored_string &signs, int octet) {
    const compact_shape &shape = format.layout.shape;
    const uint32_t *entries = entries_of(format.type);
    uint32_t codes = 0;
    for (int i = 0, first = 0; first < 8; i++, first += shape.entry_size) {
        const uint32_t index = field_at(indexes, octet * shape.octet_entries() + i, shape.bits);
        codes |= codes_of_entry(entries, index, shape.entry_size) << 4 * first;
    }
    if (shape.has_signs_per_weight()) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const uint32_t both = sign_word(signs, shape.signs, j) >> octet & 0x10001;
            codes |= ((both << 3 | both >> 9) & 0x88) << 8 * j;
        }
    } else if (shape.signs != SIGNS_NONE) {
        codes |= field_at(signs, octet, 1) * 0x88888888;
    }
    return codes;
}

/* Eight weights of one row, exactly as the file has them. */
DEVICE octet read_compact_octet(const compact_format &format, const uint8_t *panel, int row, int32_t col) {
    const compact_shape &shape = format.layout.shape;
    const uint8_t *block = panel + sizeof(panel_header) + col / BLOCK_COLS * format.layout.block_bytes();
    const int group = col % BLOCK_COLS / GROUP_COLS, lower = row / 8, index = 2 * group + lower;
    const int lane = row % 8 * 4 + col % GROUP_COLS / 8;
    const auto string = [&](compact_part part) {
        return stored_string{block, format.layout.parts[part], lane};
    };
    const auto factor = [&](compact_part part) {
        return floats_of(string(part)[group * shape.n_scales / BLOCK_GROUPS] >> 16 * lower).x;
    };
    const auto sub_factor = [&](compact_part part) {
        return (int)(pair_at(string(part), group, shape.sub_scale_bits()) >> 16 * lower & 255);
    };

    float scale = format.scale_unit * (shape.n_scales ? factor(SCALES) : 1);
    if (shape.sub_block_size) {
        const int stored = sub_factor(SUB_SCALES);
        scale *= shape.n_scales == 0          ? floats_of(stored << 7).x
                 : shape.has_odd_sub_scales() ? (float)(2 * stored + 1)
                                              : (float)(shape.has_offset ? stored : stored - 128);
    }
    const float offset = shape.has_offset ? factor(OFFSETS) * (float)sub_factor(SUB_OFFSETS) : -0.0f;

    const uint32_t codes = shape.entry_size ? spell_octet(format, string(CODES), string(SIGNS), index) : 0;
    octet out;
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const uint32_t pair = shape.entry_size
                                  ? __byte_perm(levels_of_codes(format, codes >> 8 * j), 0, 0x4140)
                                  : pair_at(string(CODES), 4 * index + j, shape.bits);
        const int zero = shape.entry_size ? 128 : format.zero;
        out.values[2 * j] = scale * (float)((int)(pair & 255) - zero) + offset;
        out.values[2 * j + 1] = scale * (float)((int)(pair >> 16) - zero) + offset;
    }
    return out;
}

} // namespace infer

#endif
