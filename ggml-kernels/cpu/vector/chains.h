/* What the integer products share: chains of products of bytes.
 *
 * With a dot product, a chain is a 32-bit sum per row, and as long as the run of columns that share a scale.
 *
 * Without one, multiply_bytes leaves two 16-bit sums per row. Small values let several such results be added
 * in 16 bits before one multiply_pairs widens them, and that is what makes these kernels fast. The additions
 * wrap, so only a chain's final value has to fit:
 *
 *   values within   ±8   ±16   ±32   ±64   ±128
 *   quads           16     8     4     2   8, as two digits of 4 bits. The first is centred and weighs 16.
 *
 * Either way a chain starts from its centre, -zero * the sum of its activations, and so ends as the sum of
 * (value - zero) * activation. That is exact, so how a layer got there leaves no trace. */
#ifndef INFER_CPU_VECTOR_CHAINS_H
#define INFER_CPU_VECTOR_CHAINS_H

#include "cpu/vector/codes.h"
#include "cpu/vector/registers.h"

enum {
    INTEGER_CHUNK_COLS = 512, /* expands to 10 KB, or 20 KB with two digits */
    MAX_DIGITS = HAS_DOT_PRODUCT ? 1 : 2,
    FOLDED_ZERO = DOT_IS_SIGNED ? 0 : 128, /* of operands into which an integer scale has been multiplied */
    /* On Zen 5, a few tokens then run up to 1.8 times as fast. With AVX2 some shapes lose a quarter. */
    IS_THIN_FOR_ALL = HAS_DOT_PRODUCT && LANES == 16,
    /* Without a dot product, there are two operations for each load anyway. */
    CHAIN_PANELS = HAS_DOT_PRODUCT ? TILE_PANELS : 1 /* NOLINT(bugprone-branch-clone): both may be 1 */
};

/* ---- How a shape is multiplied ---- */

static ALWAYS_INLINE int count_digits(const block_shape *shape) {
    return shape->zero == 128 ? MAX_DIGITS : 1;
}

/* The zero of the first digit. A signed multiplier takes full bytes as they are. */
static ALWAYS_INLINE int operand_zero(const block_shape *shape) {
    return shape->zero < 128 ? shape->zero : count_digits(shape) == 2 ? 8 : DOT_IS_SIGNED ? 0 : 128;
}

static ALWAYS_INLINE int chain_quads(const block_shape *shape) {
    const int run_quads = shape->run_cols / 4;
    if (HAS_DOT_PRODUCT || count_digits(shape) == 2)
        return run_quads;
    const int most = 128 / (shape->zero ? shape->zero : 1 << shape->bits);
    return most < run_quads ? most : run_quads;
}

/* With a dot product, multiplying a chain by its integer scale is not free. So where bytes have room for
 * that, an expanded block has the scales folded into them. */
static ALWAYS_INLINE bool is_folded(const block_shape *shape) {
    return HAS_DOT_PRODUCT && !shape->has_table &&
           (shape->family == PANEL_STEPPED || (shape->run_cols == 16 && shape->bits <= 3));
}

static ALWAYS_INLINE int tile_tokens(int n_panels, const block_shape *shape) {
    return (n_panels > 1 ? PAIRED_TOKENS : TILE_TOKENS) / count_digits(shape);
}

static ALWAYS_INLINE int thin_tile_tokens(const block_shape *shape) {
    return min_i32(tile_tokens(1, shape), count_gemv_tokens(shape, IS_THIN_FOR_ALL));
}

/* ---- Operands: the bytes that meet the activations ---- */

static ALWAYS_INLINE uvec operand_of(uvec values, int digit, const block_shape *shape) {
    if (count_digits(shape) == 2)
        return move_bits(values, digit == 0 ? 4 : 0, 0, 4);
    return operand_zero(shape) == shape->zero ? values : values ^ 0x80 * EVERY_BYTE;
}

typedef struct operand_tables {
    uvec of_digit[MAX_DIGITS];
} operand_tables;

static ALWAYS_INLINE operand_tables load_tables(const panel_layout *layout, const block_shape *shape) {
    operand_tables tables;
    unrolled_for (int digit = 0; digit < MAX_DIGITS; digit++)
        tables.of_digit[digit] =
            operand_of(add_to_bytes(load_levels(layout, shape), shape->zero), digit, shape);
    return tables;
}

static ALWAYS_INLINE uvec code_operand(uvec codes, const operand_tables *tables, int digit,
                                       const block_shape *shape) {
    return shape->has_table ? look_up_bytes(tables->of_digit[digit], codes) : operand_of(codes, digit, shape);
}

/* One digit of a group, with a byte per operand. A group's digits follow each other. */
typedef struct expanded_group {
    uvec quads[GROUP_QUADS][STRIP_VECS];
} expanded_group;

/* Where a group's operands come from. A few tokens decode them as they go; many share an expanded copy. A
 * chain of one digit may run on into the next group. */
typedef struct group_source {
    bool is_expanded; /* a constant */
    const void *data;
    const operand_tables *tables;
    const uint8_t *signs; /* if it has_quad_signs */
    bool is_paired;       /* a constant: the next panel's expanded copy comes with it */
} group_source;

static ALWAYS_INLINE group_source expanded_source(const expanded_group *digits, int n_panels) {
    return (group_source){true, digits, .is_paired = n_panels > 1};
}

static ALWAYS_INLINE int count_source_panels(group_source group) {
    return 1 + group.is_paired;
}

/* Short tables leave room for their negatives, which a code's sign then selects. */
static ALWAYS_INLINE uvec look_up_signed(uvec table, const uint8_t *group, const uint8_t *signs, int quad,
                                         int part, const block_shape *shape) {
    if (shape->bits < 4)
        return look_up_bytes(table, load_signed_codes(group, signs, quad, part, shape->bits));
    const uvec values = look_up_bytes(table, load_codes(group, quad, part, shape->bits));
    return select_negated(values, 2 * (uint32_t)shape->zero * EVERY_BYTE - values, signs, quad, part,
                          shape->bits);
}

static ALWAYS_INLINE uvec load_operand(group_source group, int quad, int part, int digit,
                                       const block_shape *shape) {
    const int g = quad / GROUP_QUADS;
    if (group.is_expanded)
        return ((const expanded_group *)group.data)[g + digit].quads[quad % GROUP_QUADS][part];
    const uint8_t *lines = (const uint8_t *)group.data + g * group_bytes(shape);
    if (has_quad_signs(shape))
        return look_up_signed(group.tables->of_digit[0], lines, group.signs + g * PANEL_ROWS,
                              quad % GROUP_QUADS, part, shape);
    return code_operand(load_codes(lines, quad % GROUP_QUADS, part, shape->bits), group.tables, digit, shape);
}

/* Quads are to come in order. */
static ALWAYS_INLINE void store_operand(expanded_group *out, int quad, int part, uvec operand) {
    out->quads[quad][part] = operand;
#ifdef HAS_TILE_PRODUCT
    if (quad % 2)
        arrange_for_tiles(&out->quads[quad - 1][part], &out->quads[quad][part]);
#endif
}

static ALWAYS_INLINE void expand_group(expanded_group *out, group_source group, const block_shape *shape) {
    unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
        unrolled_for (int part = 0; part < STRIP_VECS; part++) {
            uvec operands[MAX_DIGITS];
            unrolled_for (int digit = 0; digit < count_digits(shape); digit++)
                operands[digit] = load_operand(group, quad, part, digit, shape);
            unrolled_for (int digit = 0; digit < count_digits(shape); digit++)
                store_operand(out + digit, quad, part, operands[digit]);
        }
    }
}

/* ---- Activations ---- */

/* A tile's activations, and those of the tile after it, which are fetched from the second cache meanwhile. */
typedef struct tile_inputs {
    const int8_t *rows[TILE_TOKENS], *next[TILE_TOKENS];
} tile_inputs;

static ALWAYS_INLINE void find_rows(const int8_t **rows, const input_row *inputs, size_t offset,
                                    int n_tokens) {
    unrolled_for (int t = 0; t < n_tokens; t++)
        rows[t] = (const int8_t *)inputs[t].blocks + offset;
}

/* `n_left` counts this tile's tokens and all later ones. The next tile's sums are fetched too. */
static ALWAYS_INLINE tile_inputs find_inputs(const float *sums, const input_row *inputs, int32_t n_left,
                                             size_t offset, int n_panels, int n_tokens) {
    const int to_next = n_left >= 2 * n_tokens ? n_tokens : 0;
    tile_inputs x;
    find_rows(x.rows, inputs, offset, n_tokens);
    find_rows(x.next, inputs + to_next, offset, n_tokens);
    unrolled_for (int t = 0; t < n_tokens; t++)
        unrolled_for (int p = 0; p < n_panels; p++)
            __builtin_prefetch(sums + (to_next + t) * SUMS_STRIDE + p * PANEL_ROWS);
    return x;
}

static ALWAYS_INLINE void advance_inputs(tile_inputs *x, intptr_t n_bytes, int n_tokens) {
    unrolled_for (int t = 0; t < n_tokens; t++) {
        x->rows[t] = opaque(x->rows[t] + n_bytes);
        x->next[t] += n_bytes;
    }
}

/* Larger tiles have no registers left for the pointers. */
static ALWAYS_INLINE void prefetch_inputs(const tile_inputs *x, intptr_t offset, int n_tokens) {
    unrolled_for (int t = 0; t < n_tokens; t++)
        if (n_tokens > 1 && n_tokens <= 4)
            __builtin_prefetch(x->next[t] + offset);
}

/* ---- Chains ---- */

typedef struct chain_tile {
    uvec of[MAX_DIGITS][TILE_TOKENS][STRIP_VECS];
} chain_tile;

static inline uvec in_both_halves(ivec lanes) {
    return ((uvec)lanes & 0xFFFF) | (uvec)lanes << 16;
}

#if HAS_DOT_PRODUCT

static ALWAYS_INLINE void extend_chains(uvec chains[STRIP_VECS], const uvec operands[STRIP_VECS],
                                        const int8_t *activations, int quad) {
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        chains[part] = add_dot(chains[part], operands[part], activations + quad / 4 * 16, quad % 4);
}

static inline uvec as_multiplier(ivec factors) {
    return (uvec)factors;
}

static ALWAYS_INLINE uvec widen_chain(const chain_tile *chains, int token, int part, uvec multiplier,
                                      const block_shape *shape) {
    (void)shape;
    return chains->of[0][token][part] * multiplier;
}

#else

static inline uvec add_halves(uvec a, uvec b) {
    return (uvec)((usvec)a + (usvec)b);
}

/* Keeping the products ahead of the additions is faster on Zen 3. */
static ALWAYS_INLINE void extend_chains(uvec chains[STRIP_VECS], const uvec operands[STRIP_VECS],
                                        const int8_t *activations, int quad) {
    uvec products[STRIP_VECS];
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        products[part] = pinned(multiply_bytes(operands[part], broadcast_word(activations + 4 * quad)));
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        chains[part] = pinned(add_halves(chains[part], products[part]));
}

static inline uvec as_multiplier(ivec factors) {
    return in_both_halves(factors);
}

static ALWAYS_INLINE uvec widen_chain(const chain_tile *chains, int token, int part, uvec multiplier,
                                      const block_shape *shape) {
    if (count_digits(shape) == 1)
        return multiply_pairs(chains->of[0][token][part], multiplier);
    return multiply_pairs(chains->of[0][token][part], (uvec)((usvec)multiplier << 4)) +
           multiply_pairs(chains->of[1][token][part], multiplier);
}

#endif

/* code * factor + addend, less 128 if operands are signed. Two bytes are folded in each 16 bits. Neither
 * leaves 0 to 255, so no carry passes between them. */
static ALWAYS_INLINE uvec fold_codes(uvec codes, ivec factors, ivec addends) {
    const usvec folded =
        (usvec)codes * (usvec)in_both_halves(factors) + (usvec)in_both_halves(addends) * 0x0101;
    return (uvec)folded ^ (128 - FOLDED_ZERO) * EVERY_BYTE;
}

static ALWAYS_INLINE void add_widened(uvec (*totals)[STRIP_VECS], const chain_tile *chains,
                                      const uvec *multipliers, int n_tokens, const block_shape *shape) {
    unrolled_for (int part = 0; part < STRIP_VECS; part++) {
        const uvec multiplier = shape->was_folded ? (uvec){0} + 1 : multipliers[part];
        unrolled_for (int t = 0; t < n_tokens; t++)
            totals[t][part] += widen_chain(chains, t, part, multiplier, shape);
    }
}

static ALWAYS_INLINE void start_chains(chain_tile *chains, const int8_t *const *rows, intptr_t centre_at,
                                       int n_tokens, const block_shape *shape) {
    unrolled_for (int digit = 0; digit < count_digits(shape); digit++)
        unrolled_for (int t = 0; t < n_tokens; t++)
            unrolled_for (int part = 0; part < STRIP_VECS; part++)
                chains->of[digit][t][part] =
                    digit == 0 && operand_zero(shape) ? broadcast_word(rows[t] + centre_at) : (uvec){0};
}

static ALWAYS_INLINE void load_operands(uvec out[STRIP_VECS], group_source group, int panel, int quad,
                                        int digit, int n_tokens, const block_shape *shape) {
    group.data = in_panel(group.data, panel);
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        out[part] = load_operand(group, quad, part, digit, shape);
    unrolled_for (int part = 0; part < STRIP_VECS; part++)
        out[part] = n_tokens > 1 ? held(out[part]) : out[part];
}

/* Runs the chains that start at `first_quad` of a group, into a tile for each of its panels. In each token's
 * row, the group's activations are `codes_at` bytes in, and the chain's centre `centre_at`. */
static ALWAYS_INLINE void run_chains(chain_tile *chains, group_source group, const int8_t *const *rows,
                                     intptr_t codes_at, intptr_t centre_at, int first_quad, int n_tokens,
                                     const block_shape *shape) {
    const int end_quad = first_quad + chain_quads(shape), n_panels = count_source_panels(group);
    unrolled_for (int p = 0; p < n_panels; p++)
        start_chains(chains + p, rows, centre_at, n_tokens, shape);
#ifdef HAS_TILE_PRODUCT
    if (group.is_expanded) {
        add_tile_dots(chains->of[0], group.data, rows, codes_at, first_quad, end_quad, n_tokens);
        return;
    }
#endif
    unrolled_for (int quad = first_quad; quad < end_quad; quad++) {
        unrolled_for (int digit = 0; digit < count_digits(shape); digit++) {
            uvec operands[CHAIN_PANELS][STRIP_VECS];
            unrolled_for (int p = 0; p < n_panels; p++)
                load_operands(operands[p], group, p, quad, digit, n_tokens, shape);
            unrolled_for (int t = 0; t < n_tokens; t++)
                unrolled_for (int p = 0; p < n_panels; p++)
                    extend_chains(chains[p].of[digit][t], operands[p], rows[t] + codes_at, quad);
        }
    }
}

#endif
