/* Reading the fields of a quantized panel. A vector holds one part of a line: LANES rows, with 4 columns of
 * each. Wherever a function takes a shape or a number of bits, that is to be a constant. */
#ifndef INFER_CPU_VECTOR_CODES_H
#define INFER_CPU_VECTOR_CODES_H

/* ---- Codes ---- */

static inline uvec load_line(const uint8_t *lines, intptr_t line, int part) {
    return load_bytes(lines + line * LINE_BYTES + part * sizeof(uvec));
}

/* Moves the `n_bits` at `from` in each byte to `to`, and clears the rest. */
static ALWAYS_INLINE uvec move_bits(uvec bytes, int from, int to, int n_bits) {
    return (from > to ? bytes >> (from - to) : bytes << (to - from)) &
           (((1u << n_bits) - 1) << to) * EVERY_BYTE;
}

static ALWAYS_INLINE uvec load_codes(const uint8_t *group, int quad, int part, int bits) {
    uvec codes = {0};
    unrolled_for (int plane = 8; plane > 0; plane /= 2) {
        const plane_place place = place_in_plane(bits, plane, quad);
        if (bits & plane)
            codes |=
                move_bits(load_line(group, place.line, part), place.bit_in_line, place.bit_in_code, plane);
    }
    return codes;
}

/* The levels that codes index, as signed bytes, for look_up_bytes. */
static ALWAYS_INLINE uvec load_levels(const panel_layout *layout, const block_shape *shape) {
    uint8_t entries[sizeof(uvec)] = {0};
    const int8_t *levels = layout->type->codes.levels;
    for (size_t i = 0; shape->has_table && i < sizeof entries; i += 16) {
        memcpy(entries + i, levels, 16);
        for (size_t code = 0; has_quad_signs(shape) && shape->bits < 4 && code < 8; code++)
            entries[i + 8 + code] = (uint8_t)-levels[code];
    }
    return load_bytes(entries);
}

static inline uvec add_to_bytes(uvec bytes, int addend) {
    return (uvec)((bvec)bytes + (uint8_t)addend);
}

/* ---- Scales ---- */

/* Of a run of a PLAIN block. The small floats come with levels that are doubled, so they are halved. */
static ALWAYS_INLINE vec load_scales(const uint8_t *block, intptr_t run, int part, const block_shape *shape) {
    const int8_t *bytes = (const int8_t *)block + part * LANES;
    if (shape->scales == SCALE_E4M3)
        return vec_from_e4m3(vec_load_i8(bytes + run * PANEL_ROWS)) * 0.5f;
    if (shape->scales == SCALE_E8M0) {
        const ivec exponents = vec_load_i8(bytes) & 0xFF;
        return (vec)((exponents + (exponents > 0)) << 23); /* true is -1; the two subnormals become 0 */
    }
    return vec_load_f16((const uint16_t *)block + part * LANES);
}

static inline vec load_offsets(const uint8_t *block, int part) {
    return vec_load_f16((const uint16_t *)(block + SCALES_BYTES) + part * LANES);
}

/* ---- The integer factors of a STEPPED block ---- */

static ALWAYS_INLINE ivec load_steps(const uint8_t *block, int part, const block_shape *shape) {
    const ivec bytes = vec_load_i8((const int8_t *)block + part * LANES);
    return shape->has_offset ? (bytes & 15) + 1 : bytes;
}

static ALWAYS_INLINE ivec load_step_offsets(const uint8_t *block, int part, const block_shape *shape) {
    return shape->has_offset ? vec_load_i8((const int8_t *)block + part * LANES) >> 4 & 15 : (ivec){0};
}

static inline const uint8_t *find_signs(const uint8_t *block, intptr_t g) {
    return block + (1 + g) * PANEL_ROWS;
}

/* All bits of a row's lane are set if this quad of the group is negated. */
static inline ivec load_negation(const uint8_t *signs, int quad, int part) {
    return (ivec)((uvec)vec_load_i8((const int8_t *)signs + part * LANES) << (31 - quad)) >> 31;
}

#endif
