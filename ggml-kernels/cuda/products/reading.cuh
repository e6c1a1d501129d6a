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

/* Of a piece with a bitmask: the values that come before this lane's in a group. */
DEVICE int32_t count_earlier_values(sparse_shape shape, const uint8_t *piece, int group, int lane) {
    int32_t n_values = 0;
#pragma unroll 1
    for (int i = 0; i < group * WARP_LANES + lane; i += 2) {
        const uint32_t masks =
            ((const uint32_t *)(piece + i / WARP_LANES * shape.record_bytes()))[i % WARP_LANES / 2];
        n_values += __popc(i + 1 < group * WARP_LANES + lane ? masks : masks & 0xFFFF);
    }
    return n_values;
}

/* An octet of a kept group, as codes or the bits of floats, 16 bits each. */
DEVICE uint4 find_sparse_octet(sparse_shape shape, const uint8_t *piece, int n_records, int record, int lane,
                               int lower) {
    const uint8_t *mine = piece + record * shape.record_bytes() + lane * shape.lane_bytes();
    const uint8_t *values = piece + n_records * shape.record_bytes();
    const bool has_mask = shape.kind == SPARSE_BITMASK;
    int32_t next = has_mask ? count_earlier_values(shape, piece, record, lane) : 0;
    uint4 last = {};
#pragma unroll 1
    for (int i = 0; i < 8 * (lower + 1); i++) {
        uint32_t weight = shape.zero();
        if (!has_mask)
            weight = mine[shape.code_bit(i) / 8] >> shape.code_bit(i) % 8 & (2 * shape.zero() - 1);
        else if (*(const uint16_t *)mine >> shape.mask_bit(i) & 1)
            weight = shape.bits() == 8 ? values[next++] : ((const uint16_t *)values)[next++];
        last = {__funnelshift_r(last.x, last.y, 16), __funnelshift_r(last.y, last.z, 16),
                __funnelshift_r(last.z, last.w, 16), __funnelshift_r(last.w, weight, 16)};
    }
    return last;
}

DEVICE octet read_sparse_octet(sparse_shape shape, const uint8_t *panel, int row, int32_t col) {
    const piece_entry entry = find_piece(panel, col / BLOCK_COLS);
    const int group = col % BLOCK_COLS / GROUP_COLS, record = __popc(entry.groups & ((1u << group) - 1));
    const uint8_t *piece = panel + entry.start;
    uint4 stored = {}; /* as the twin has a block that is left out */
    float scale = 0;
    if (entry.groups >> group & 1) {
        stored = find_sparse_octet(shape, piece, __popc(entry.groups), record,
                                   row % 8 * 4 + col % GROUP_COLS / 8, row / 8);
        const uint8_t *scales = piece + record * shape.record_bytes() + shape.scales_start();
        if (shape.has_scales())
            scale = floats_of(((const uint16_t *)scales)[row % 8 * 2 + row / 8]).x *
                    ((const panel_header *)panel)->units[row];
    } else if (shape.twin == TYPE_Q8_0) {
        stored.x = stored.y = stored.z = stored.w = shape.zero() * 0x10001;
    }
    const uint32_t words[4] = {stored.x, stored.y, stored.z, stored.w};
    octet out;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint32_t weight = words[i / 2] >> i % 2 * 16 & 0xFFFF;
        out.values[i] = shape.has_scales()        ? scale * (float)(int)(weight - shape.zero())
                        : shape.twin == TYPE_BF16 ? __uint_as_float(weight << 16)
                                                  : floats_of(weight).x;
    }
    return out;
}

/* The weights of a panel's row from `col`, a multiple of 8, exactly as infer_decode_codes gives them. Those
 * past the row's end are zeros. It is long, so a kernel should have it only once. */
DEVICE octet read_dense_octet(const stored_format &format, const uint8_t *panel, int row, int32_t col) {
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

DEVICE octet read_octet(const stored_format &format, const uint8_t *panel, int row, int32_t col) {
    return format.sparse.kind == SPARSE_NONE ? read_dense_octet(format, panel, row, col)
                                             : read_sparse_octet(format.sparse, panel, row, col);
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
