/* Quantized panels to floats [column][16]. With it, the float kernels serve 16-bit activations. */
#include "cpu/vector/super_block.h"

/* weight = level * scales + offsets. The product is exact, so fusing it changes nothing. */
static ALWAYS_INLINE void dequantize_run(float *out, const uint8_t *group, int run, int part, vec scales,
                                         vec offsets, uvec table, const block_shape *shape) {
    unrolled_for (int quad = run * shape->run_cols / 4; quad < (run + 1) * shape->run_cols / 4; quad++) {
        const uvec codes = load_codes(group, quad, part, shape->bits);
        const uvec levels = shape->has_table ? look_up_bytes(table, codes)
                                             : add_to_bytes(codes, shape->has_offset ? 0 : -shape->zero);
        unrolled_for (int col = 0; col < 4; col++)
            vec_store(out + (4 * quad + col) * PANEL_ROWS + part * LANES,
                      vec_madd(vec_from_ints((ivec)(levels << (24 - 8 * col)) >> 24), scales, offsets));
    }
}

/* The one addend that changes nothing, not even the sign of a zero. */
static inline vec no_offsets(void) {
    return -(vec){0};
}

static ALWAYS_INLINE void dequantize_plain(float *out, const panel_layout *layout, const uint8_t *block,
                                           int32_t n_blocks, const block_shape *shape) {
    const uvec table = load_levels(layout, shape);
    for (; n_blocks > 0; n_blocks--, block += layout->block_bytes) {
#pragma GCC unroll 1
        for (intptr_t g = 0; g < count_groups(shape); g++, out += GROUP_COLS * PANEL_ROWS) {
            const uint8_t *group = block + layout->header_bytes + g * group_bytes(shape);
            prefetch_ahead(group, group_bytes(shape) + LINE_BYTES);
#pragma GCC unroll 1
            for (int part = 0; part < STRIP_VECS; part++)
                unrolled_for (int run = 0; run < count_runs(shape); run++)
                    dequantize_run(
                        out, group, run, part, load_scales(block, g * count_runs(shape) + run, part, shape),
                        shape->has_offset ? load_offsets(block, part) : no_offsets(), table, shape);
        }
    }
}

static ALWAYS_INLINE void dequantize_super_group(float *out, const uint8_t *group, const super_block *block,
                                                 intptr_t g, uvec table, const block_shape *shape) {
#pragma GCC unroll 1
    for (int part = 0; part < STRIP_VECS; part++) {
        unrolled_for (int run = 0; run < count_runs(shape); run++) {
            const intptr_t index = g * count_runs(shape) + run;
            const vec scales = block->scales[part] * vec_from_ints(load_factor(block, index, part));
            const vec offsets =
                shape->has_offset
                    ? block->offsets[part] *
                          vec_from_ints(load_factor(block, count_block_runs(shape) + index, part))
                    : no_offsets();
            dequantize_run(out, group, run, part, scales, offsets, table, shape);
        }
    }
}

static ALWAYS_INLINE void dequantize_super(float *out, const panel_layout *layout, const uint8_t *block,
                                           int32_t n_blocks, const block_shape *shape) {
    const uvec table = load_levels(layout, shape);
    super_block opened;
    for (; n_blocks > 0; n_blocks--, block += layout->block_bytes) {
        open_block(&opened, layout, block, shape);
#pragma GCC unroll 1
        for (intptr_t g = 0; g < SUPER_GROUPS; g++, out += GROUP_COLS * PANEL_ROWS) {
            spelled_group room;
            dequantize_super_group(out, find_group(&room, &opened, layout, block, g, 0, shape), &opened, g,
                                   table, shape);
        }
    }
}

/* Without the row's scale. */
static ALWAYS_INLINE void dequantize_stepped_group(float *out, const uint8_t *group, const uint8_t *block,
                                                   intptr_t g, uvec table, const block_shape *shape) {
    const block_shape quads = {
        .bits = shape->bits, .zero = shape->zero, .run_cols = 4, .has_table = shape->has_table};
#pragma GCC unroll 1
    for (int part = 0; part < STRIP_VECS; part++) {
        const ivec steps = load_steps(block, part, shape);
        const vec offsets =
            shape->has_offset ? vec_from_ints(load_step_offsets(block, part, shape)) : no_offsets();
        unrolled_for (int quad = 0; quad < GROUP_QUADS; quad++) {
            const ivec signed_steps =
                has_quad_signs(shape) ? (ivec)select_negated((uvec)steps, (uvec)-steps, find_signs(block, g),
                                                             quad, part, shape->bits)
                                      : steps;
            dequantize_run(out, group, quad, part, vec_from_ints(signed_steps), offsets, table, &quads);
        }
    }
}

static ALWAYS_INLINE void dequantize_stepped(float *out, const panel_layout *layout, const uint8_t *block,
                                             int32_t n_blocks, const block_shape *shape) {
    const uvec table = load_levels(layout, shape);
    for (; n_blocks > 0; n_blocks--, block += layout->block_bytes) {
#pragma GCC unroll 1
        for (intptr_t g = 0; g < STEPPED_GROUPS; g++, out += GROUP_COLS * PANEL_ROWS) {
            const uint8_t *group = block + layout->header_bytes + g * group_bytes(shape);
            prefetch_ahead(group, group_bytes(shape) + LINE_BYTES);
            dequantize_stepped_group(out, group, block, g, table, shape);
        }
    }
}

static void dequantize_blocks(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                              int32_t n_blocks) {
    WITH_PLAIN_SHAPE(layout->id, dequantize_plain, expanded, layout, blocks, n_blocks)
    WITH_SUPER_SHAPE(layout->id, dequantize_super, expanded, layout, blocks, n_blocks)
    WITH_STEPPED_SHAPE(layout->id, dequantize_stepped, expanded, layout, blocks, n_blocks)
}
