/* Reading the fields of a quantized panel. A vector holds one part of a line: LANES rows, with 4 columns of
 * each. `width` is the layout's, and is to be a constant. */
#ifndef INFER_CPU_VECTOR_CODES_H
#define INFER_CPU_VECTOR_CODES_H

static inline uvec load_bytes(const void *bytes) {
    uvec v;
    memcpy(&v, bytes, sizeof v);
    return v;
}

/* Moves the `n_bits` at `from` in each byte to `to`, and clears the rest. */
static ALWAYS_INLINE uvec move_bits(uvec bytes, int from, int to, int n_bits) {
    return (from > to ? bytes >> (from - to) : bytes << (to - from)) &
           (((1u << n_bits) - 1) << to) * EVERY_BYTE;
}

/* The table of a layout that has one, as the unsigned codes of a layout with 8 bits. */
static ALWAYS_INLINE uvec load_table(const panel_layout *layout, int width) {
    uint8_t entries[sizeof(uvec)] = {0};
    for (size_t i = 0; width == TABLE_CODES && i < sizeof entries; i += 16)
        memcpy(entries + i, layout->type->codes.levels, 16);
    return load_bytes(entries) ^ 0x80 * EVERY_BYTE;
}

static ALWAYS_INLINE uvec load_quad(const uint8_t *group, int quad, int part, int width, uvec table) {
    const int bits = stored_bits(width);
    uvec codes = {0};
    unrolled_for (int plane = 8; plane > 0; plane /= 2) {
        if (!(bits & plane))
            continue;
        const plane_place place = place_in_plane(bits, plane, quad);
        uvec line = load_bytes(group + place.line * LINE_BYTES + part * sizeof(uvec));
        codes |= move_bits(line, place.bit_in_line, place.bit_in_code, plane);
    }
    return width == TABLE_CODES ? look_up_bytes(table, codes) : codes;
}

static inline vec load_scales(const uint8_t *block, int part) {
    return vec_load_f16((const uint16_t *)block + part * LANES);
}

static inline vec load_offsets(const uint8_t *block, int part) {
    return load_scales(block + SCALES_BYTES, part);
}

/* ---- What the width says of a SUPER block ---- */

static ALWAYS_INLINE bool has_sub_offsets(int width) {
    return width == 2 || width == 4 || width == 5;
}

static ALWAYS_INLINE int count_sub_blocks(int width) {
    return width == 2 || width == 3 || width == 6 ? 16 : 8;
}

/* Its sub-scales, then any sub-offsets. */
typedef struct sub_factors {
    int8_t arrays[2 * MAX_SUB_BLOCKS][PANEL_ROWS];
} sub_factors;

/* The arrays are one run of bytes, so a vector may span several. */
static ALWAYS_INLINE void unpack_sub_factors(sub_factors *out, const uint8_t *block, int width) {
    const size_t n_bytes = (size_t)count_sub_blocks(width) * PANEL_ROWS, third = 4 * PANEL_ROWS;
    const uint8_t *packed = block + (1 + has_sub_offsets(width)) * SCALES_BYTES;
    char *arrays = (char *)out;
    if (!has_sub_offsets(width)) {
        memcpy(arrays, packed, n_bytes);
    } else if (count_sub_blocks(width) == 16) {
        for (size_t i = 0; i < n_bytes; i += sizeof(uvec)) {
            uvec scales = move_bits(load_bytes(packed + i), 0, 0, 4),
                 offsets = move_bits(load_bytes(packed + i), 4, 0, 4);
            memcpy(arrays + i, &scales, sizeof scales);
            memcpy(arrays + n_bytes + i, &offsets, sizeof offsets);
        }
    } else {
        unrolled_for (size_t i = 0; i < third; i += sizeof(uvec)) {
            uvec guests = {0};
            unrolled_for (int pair = 0; pair < 3; pair++) {
                uvec bytes = load_bytes(packed + pair * third + i), own = move_bits(bytes, 0, 0, 6);
                memcpy(arrays + pair * third + i, &own, sizeof own);
                guests |= move_bits(bytes, 6, 2 * pair, 2);
            }
            memcpy(arrays + 3 * third + i, &guests, sizeof guests);
        }
    }
}

static inline ivec load_sub_factor(const sub_factors *factors, int index, int part) {
    return vec_load_i8(factors->arrays[index] + part * LANES);
}

#endif
