/* Reads stored weights on the device. Whoever includes this carries a copy of the codebooks. */
#ifndef INFER_CUDA_PRODUCTS_READING_CUH
#define INFER_CUDA_PRODUCTS_READING_CUH

#include "cuda/products/stored.cuh"

namespace infer {

namespace device_books {
#define CODEBOOK_STORAGE [[maybe_unused]] static __device__
#include "formats/codebooks.h"
#undef CODEBOOK_STORAGE
} // namespace device_books

/* ---- The strings of compact blocks ---- */

/* A lane's string, where it is stored. An array of words can stand in for it. */
struct stored_string {
    const uint8_t *block;
    part_layout part;
    int lane;

    DEVICE uint32_t operator[](int word) const {
        const uint8_t *place = part.find(block, word, lane);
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

/* The weights of a panel's row from `col`, a multiple of 8, exactly as infer_decode_codes gives them. Those
 * past the row's end are zeros. It is long, so a kernel should have it only once. */
DEVICE octet read_octet(const stored_format &format, const uint8_t *panel, int row, int32_t col) {
    octet out;
    const auto from_floats = [&](auto stored) {
        out = stored.load(panel, row * count_octets(format.n_cols) + col / 8).widen();
    };
    const auto from_tiles = [&](auto layout) {
        out = read_tiled_octet<decltype(layout)>(panel, row, col, format.table);
    };
    if (!with_float_octet(format.type, from_floats) && !with_tile_layout(format.type, from_tiles))
        out = read_compact_octet(format.compact, panel, row, col);
    return out;
}

/* What those lack. */
DEVICE void apply_row_scale(octet &weights, const stored_format &format, const uint8_t *panel, int row) {
    const float scale = format.is_rotated ? ((const panel_header *)panel)->units[row] : 1;
#pragma unroll
    for (float &weight : weights.values)
        weight *= scale;
}

} // namespace infer

#endif
