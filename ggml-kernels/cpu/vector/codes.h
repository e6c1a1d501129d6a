/* Reading the fields of a quantized panel. A vector holds one part of a line: LANES rows, with 4 columns of
 * each. Wherever a function takes a shape or a number of bits, that is to be a constant. */
#ifndef INFER_CPU_VECTOR_CODES_H
#define INFER_CPU_VECTOR_CODES_H

/* ---- Prefetching ---- */

enum {
    /* Tuned on Zen 5, where kernels that multiply weights as they read them gain up to a third by it. Those
     * that expand weights first lose a tenth, and on Zen 3 twice the usual distance gained nothing. */
    PREFETCHES_FAR = LANES == 16,
    FAR_PREFETCH_BYTES = 8192
};

static ALWAYS_INLINE void prefetch_for_gemv(const void *stream, int32_t n_bytes) {
    prefetch_ahead((const char *)stream + (PREFETCHES_FAR ? FAR_PREFETCH_BYTES - PREFETCH_BYTES : 0),
                   n_bytes);
}

/* Whether to prefetch in several streams. For a lone token that gains on Zen 3, but loses a quarter on Zen 4.
 */
static ALWAYS_INLINE bool takes_streams(int n_tokens) {
    return n_tokens == 1 && !PREFETCHES_FAR;
}

/* A few tokens expand 256 columns at a time. The next 256 must be on their way before those are multiplied.
 */
static ALWAYS_INLINE void prefetch_next_chunk(const uint8_t *stream, int32_t n_bytes,
                                              const block_shape *shape) {
    const int32_t chunk_bytes = SUPER_GROUPS * (group_bytes(shape) + LINE_BYTES);
    prefetch_ahead(stream + max_i32(0, chunk_bytes - PREFETCH_BYTES), n_bytes);
}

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

/* A group of 4-bit codes that had to be put together. */
typedef struct spelled_group {
    uvec lines[4][STRIP_VECS];
} spelled_group;

/* Within each 16 bytes, the first items of all four vectors come together, then the second, and so on. */
static ALWAYS_INLINE void weave_twice(uvec v[4], int item_bytes) {
    unrolled_for (int round = 0; round < 2; round++) {
        uvec woven[4];
        unrolled_for (int i = 0; i < 4; i++)
            woven[i] = weave_items(v[i / 2], v[2 + i / 2], item_bytes, i % 2);
        unrolled_for (int i = 0; i < 4; i++)
            v[i] = woven[i];
    }
}

/* The levels that codes index, as signed bytes, for look_up_bytes. */
static ALWAYS_INLINE uvec load_levels(const panel_layout *layout, const block_shape *shape) {
    uint8_t entries[sizeof(uvec)] = {0};
    const int8_t *levels = layout->type->codes.levels;
    const size_t n_negated = has_quad_signs(shape) && shape->bits < 4 ? 1u << shape->bits : 0;
    for (size_t i = 0; shape->has_table && i < sizeof entries; i += 16) {
        memcpy(entries + i, levels, 16);
        for (size_t code = 0; code < n_negated; code++)
            entries[i + n_negated + code] = (uint8_t)-levels[code];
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

/* In the lanes of the rows that negate this quad of the group, `negated` takes the place of `plain`. */
static ALWAYS_INLINE uvec select_negated(uvec plain, uvec negated, const uint8_t *signs, int quad, int part,
                                         int bits) {
    return select_by_bit((uvec)vec_load_i8((const int8_t *)signs + part * LANES), sign_place(bits, quad),
                         negated, plain);
}

static inline uvec repeat_low_bytes(uvec lanes) {
    uvec lowest;
    unrolled_for (int lane = 0; lane < LANES; lane++)
        lowest[lane] = (uint32_t)lane % 4 * 4 * EVERY_BYTE;
    return look_up_bytes(lanes, lowest);
}

/* Indexes for look_up_bytes: codes of 2 or 3 bits, each under its quad's sign. Signs join the codes of
 * several quads at once, and the compiler shares that work. */
static ALWAYS_INLINE uvec load_signed_codes(const uint8_t *group, const uint8_t *signs, int quad, int part,
                                            int bits) {
    const uvec sign_bytes = repeat_low_bytes((uvec)vec_load_i8((const int8_t *)signs + part * LANES));
    const uvec low_plane = load_line(group, quad / 4, part);
    if (bits == 2) {
        const int first = quad & ~2, place = sign_place(bits, first); /* its nibble's neighbour is quad + 2 */
        const uvec placed = place > 2 ? sign_bytes >> (place - 2) : sign_bytes << (2 - place);
        const uvec nibbles = (low_plane >> first % 2 * 2 & 3 * EVERY_NIBBLE) | (placed & 4 * EVERY_NIBBLE);
        const uvec indexes = quad == first ? nibbles : nibbles >> 4;
        return LOOK_UP_WRAPS ? indexes : indexes & 15 * EVERY_BYTE;
    }
    const uint32_t even_bits = 0x55 * EVERY_BYTE;
    const uvec top_bits =
        load_line(group, 2, part); /* with the signs, a plane of 2 bits for every other quad */
    const uvec high_plane = (top_bits >> quad % 2 & even_bits) | (sign_bytes << (1 - quad % 2) & ~even_bits);
    return move_bits(low_plane, quad % 4 * 2, 0, 2) | move_bits(high_plane, quad / 2 * 2, 2, 2);
}

#endif
