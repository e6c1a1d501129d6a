/* Panels with a bitmask (sparse_panel.h). Any of them can be spread into blocks of its twin, just before the
 * twin's kernel multiplies those. A few tokens meet 8-bit levels as they are spread instead, with the bits of
 * plain.h. */
#ifndef INFER_CPU_VECTOR_BITMASK_H
#define INFER_CPU_VECTOR_BITMASK_H

#include "cpu/vector/prepare.h"

enum {
    /* What is fetched for each group: all of it, if half of the weights are zeros. */
    LEVELS_AHEAD = 6 * LINE_BYTES,
    HALVES_AHEAD = 9 * LINE_BYTES
};

/* ---- Reading a group's values, a vector at a time ---- */

typedef struct value_reader {
    const uint8_t *mask, *values;
    size_t low_mask; /* the byte at `mask`, where tables spread bytes */
} value_reader;

static inline value_reader open_values(const uint8_t *mask) {
    return (value_reader){mask, mask + LINE_BYTES};
}

#ifdef HAS_EXPAND

static inline value_reader open_levels(const uint8_t *mask) {
    return open_values(mask);
}

static ALWAYS_INLINE uvec read_values(value_reader *r, size_t size) {
    uint64_t mask = 0;
    memcpy(&mask, r->mask, sizeof(uvec) / size / 8);
    const uvec values = expand_values(r->values, mask, size);
    r->mask += sizeof(uvec) / size / 8;
    r->values += (size_t)__builtin_popcountll(mask) * size;
    return values;
}

static ALWAYS_INLINE uvec read_levels(value_reader *r) {
    return read_values(r, sizeof(int8_t));
}

static ALWAYS_INLINE uvec read_halves(value_reader *r) {
    return read_values(r, sizeof(uint16_t));
}

#else

/* Of 16 at most. */
static ALWAYS_INLINE size_t count_bits(size_t bits) {
#ifdef __POPCNT__
    return (size_t)__builtin_popcountl(bits);
#else
    return (size_t)infer_spread_tables.n_set[bits & 0xFF] + infer_spread_tables.n_set[bits >> 8];
#endif
}

static inline value_reader open_levels(const uint8_t *mask) {
    return (value_reader){mask, mask + LINE_BYTES + count_bits(*mask) - WINDOW_BYTES / 2, *mask};
}

/* From the middle of one window to that of the next lie the values of two neighbouring bytes of the mask. */
static ALWAYS_INLINE uvec read_levels(value_reader *r) {
    lane_window windows[LANES / 4];
    unrolled_for (int i = 0; i < LANES / 4; i++, r->mask += 2) {
        uint16_t between;
        memcpy(&between, r->mask + 1, sizeof between);
        const size_t bits = opaque_bits(between);
        windows[i] = (lane_window){r->values, &infer_spread_tables.low_bytes[r->low_mask],
                                   &infer_spread_tables.high_bytes[bits & 0xFF]};
        r->values = (const uint8_t *)opaque((const int8_t *)r->values + count_bits(bits));
        r->low_mask = bits >> 8;
    }
    return look_up_windows(windows);
}

static ALWAYS_INLINE uvec read_halves(value_reader *r) {
    lane_window windows[LANES / 4];
    unrolled_for (int i = 0; i < LANES / 4; i++, r->mask++) {
        const uint64_t *indexes = infer_spread_tables.halves[*r->mask];
        windows[i] = (lane_window){r->values, indexes, indexes + 1};
        r->values += count_bits(*r->mask) * sizeof(uint16_t);
    }
    return look_up_windows(windows);
}

#endif

/* Of each slot of a line of pairs, within its quad. */
static ALWAYS_INLINE uvec load_slot_columns(const uint8_t *columns, int line, int part) {
    return move_bits(load_line(columns, 0, part), 2 * line, 0, 2);
}

/* ---- Spreading ---- */

static inline void store_levels(uint8_t *lines, int quad, int part, uvec levels) {
    store_bytes(lines + quad * LINE_BYTES + part * sizeof(uvec), levels ^ 0x80 * EVERY_BYTE);
}

static void spread_levels(uint8_t *restrict lines, const uint8_t *restrict mask) {
    value_reader reader = open_levels(mask);
#pragma GCC unroll 2
    for (int quad = 0; quad < GROUP_QUADS; quad++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++)
            store_levels(lines, quad, part, read_levels(&reader));
}

static ALWAYS_INLINE uvec place_slot(uvec levels, uvec columns, int slot) {
    return (levels >> 8 * slot & 0xFF) << (columns >> 8 * slot & 3) * 8;
}

static void spread_pairs(uint8_t *restrict lines, const uint8_t *restrict columns) {
#pragma GCC unroll 1
    for (int part = 0; part < STRIP_VECS; part++)
        unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
            const uvec levels = load_line(columns, 1 + quad / 2, part);
            const uvec places = load_line(columns, 0, part) >> quad / 2 * 2;
            store_levels(lines, quad, part,
                         place_slot(levels, places, quad % 2 * 2) |
                             place_slot(levels, places, quad % 2 * 2 + 1));
        }
}

static void spread_halves(uint8_t *restrict lines, const uint8_t *restrict mask) {
    value_reader reader = open_values(mask);
#pragma GCC unroll 4
    for (size_t at = 0; at < GROUP_COLS * PANEL_ROWS * sizeof(uint16_t); at += sizeof(uvec))
        store_bytes(lines + at, read_halves(&reader));
}

static void spread_bitmask(uint8_t *out, const panel_layout *layout, const bitmask_panel *panel,
                           int32_t first_block, int32_t n_blocks) {
    for (intptr_t g = first_block; g < first_block + n_blocks; g++, out += layout->block_bytes) {
        const uint8_t *group = bitmask_group(panel, g);
        if (layout->id != PLAIN_8) {
            prefetch_ahead(group, HALVES_AHEAD);
            spread_halves(out, group);
            continue;
        }
        prefetch_ahead(group, LEVELS_AHEAD);
        memcpy(out, group, SCALES_BYTES);
        (panel->is_paired ? spread_pairs : spread_levels)(out + SCALES_BYTES, group + SCALES_BYTES);
    }
}

/* ---- A few tokens ---- */

typedef struct level_sums {
    uvec of[MAX_GEMV_TOKENS][STRIP_VECS];
} level_sums;

static ALWAYS_INLINE uvec add_products(uvec sums, uvec levels, uvec codes) {
    return pinned(sums + multiply_pairs(multiply_signed(levels, codes), (uvec){0} + 0x00010001));
}

/* A dot product takes them as it takes the twin's codes, and so needs their centre. */
static ALWAYS_INLINE uvec add_level_products(uvec sums, uvec levels, const plain_input *x, int quad) {
#if HAS_DOT_PRODUCT
    return add_dot(quad == 0 ? broadcast_word(&x->only_centre) : sums,
                   operand_of(levels ^ 0x80 * EVERY_BYTE, 0, &block_shapes[PLAIN_8]),
                   x->codes + quad / 4 * 16, quad % 4);
#else
    return add_products(sums, levels, broadcast_word(x->codes + 4 * quad));
#endif
}

static ALWAYS_INLINE void multiply_levels(level_sums *sums, const uint8_t *mask, const plain_input *const *x,
                                          int n_tokens) {
    value_reader reader = open_levels(mask);
    unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            const uvec levels = read_levels(&reader);
            unrolled_for (int t = 0; t < n_tokens; t++)
                sums->of[t][part] = add_level_products(sums->of[t][part], levels, x[t], quad);
        }
}

static inline uvec broadcast_two_quads(const int8_t *codes) {
    typedef uint64_t wide_lanes __attribute__((vector_size(sizeof(uvec))));
    uint64_t both;
    memcpy(&both, codes, sizeof both);
    return (uvec)((wide_lanes){0} | both);
}

/* Here the activations move to the levels, which halves the products. */
static ALWAYS_INLINE void multiply_slots(level_sums *sums, const uint8_t *columns,
                                         const plain_input *const *x, int n_tokens) {
    const uint32_t second_quad = 0x04040000;
    unrolled_for (int line = 0; line < PAIRED_LINES; line++)
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            const uvec levels = load_line(columns, 1 + line, part);
            const uvec indexes = load_slot_columns(columns, line, part) | second_quad;
            unrolled_for (int t = 0; t < n_tokens; t++)
                sums->of[t][part] =
                    add_products(sums->of[t][part], levels,
                                 look_up_bytes(broadcast_two_quads(x[t]->codes + 8 * line), indexes));
        }
}

static ALWAYS_INLINE void bitmask_tile(float *out, const bitmask_panel *panel, const input_row *inputs,
                                       intptr_t first_block, intptr_t n_blocks, bool is_paired,
                                       int n_tokens) {
    for (intptr_t g = first_block; g < first_block + n_blocks; g++) {
        const uint8_t *group = bitmask_group(panel, g);
        prefetch_for_gemv(group, LEVELS_AHEAD);
        const plain_input *x[MAX_GEMV_TOKENS];
        unrolled_for (int t = 0; t < n_tokens; t++)
            x[t] = (const plain_input *)inputs[t].blocks + g;
        level_sums sums = {0};
        if (is_paired)
            multiply_slots(&sums, group + SCALES_BYTES, x, n_tokens);
        else
            multiply_levels(&sums, group + SCALES_BYTES, x, n_tokens);
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            const vec scales = load_scales(group, 0, part, &block_shapes[PLAIN_8]);
            unrolled_for (int t = 0; t < n_tokens; t++) {
                vec *total = (vec *)(out + t * SUMS_STRIDE) + part;
                *total = vec_madd(vec_from_ints((ivec)sums.of[t][part]) * x[t]->step, scales, *total);
            }
        }
    }
}

static void gemv_bitmask_q8(float *sums, const panel_layout *layout, const void *weights,
                            const input_row *inputs, int32_t n_tokens, int32_t first_block,
                            int32_t n_blocks) {
    (void)layout;
    const bitmask_panel *panel = weights;
    FOR_EACH_THIN_TILE(t, size, n_tokens, TILE_TOKENS,
                       bitmask_tile(sums + t * SUMS_STRIDE, panel, inputs + t, first_block, n_blocks,
                                    panel->is_paired, size))
}

#endif
