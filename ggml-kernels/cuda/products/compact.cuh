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
    /* The lane's share comes first, so that the rest can be a constant in a load. */
    template <class Byte> ANYWHERE Byte *find(Byte *block, int word, uint32_t lane) const {
        return block + (is_whole(word) ? 4 : 2) * (lane >> sharing) + (start + 4 * word * n_strings());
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

} // namespace infer

#endif
