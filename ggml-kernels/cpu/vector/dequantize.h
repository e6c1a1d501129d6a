/* Quantized panels to floats [column][16]. With it, the float kernels serve 16-bit activations. */
#include "cpu/vector/codes.h"

/* Of one sub-block: weight = code * scales + bases. */
typedef struct code_line {
    vec scales, bases;
} code_line;

static ALWAYS_INLINE code_line find_code_line(const panel_layout *layout, const uint8_t *block,
                                              const sub_factors *factors, int s, int part, int width) {
    const code_format *format = &layout->type->codes;
    const bool is_super = layout->family == PANEL_SUPER;
    vec scales = load_scales(block, part);
    if (is_super)
        scales *= __builtin_convertvector(load_sub_factor(factors, s, part), vec);
    if (!format->has_offset)
        return (code_line){scales, scales * -(float)(width == TABLE_CODES ? 128 : format->zero)};
    vec offsets = load_offsets(block, part);
    if (is_super)
        offsets *= __builtin_convertvector(load_sub_factor(factors, count_sub_blocks(width) + s, part), vec);
    return (code_line){scales, offsets};
}

static ALWAYS_INLINE void dequantize_quad(float *out, uvec codes, code_line line) {
    unrolled_for (int col = 0; col < 4; col++) {
        vec column = __builtin_convertvector((ivec)(codes >> 8 * col & 0xFF), vec);
        vec_store(out + col * PANEL_ROWS, vec_madd(column, line.scales, line.bases));
    }
}

static ALWAYS_INLINE void dequantize_block(float *out, const panel_layout *layout, const uint8_t *block,
                                           int width) {
    const uvec table = load_table(layout, width);
    const int sub_quads = count_sub_blocks(width) == 16 ? 4 : 8; /* PLAIN blocks have widths that give 8 */
    sub_factors factors;
    if (layout->family == PANEL_SUPER)
        unpack_sub_factors(&factors, block, width);

    const uint8_t *group = block + layout->header_bytes;
    for (int g = 0; g < layout->block_cols / GROUP_COLS; g++, group += stored_bits(width) * LINE_BYTES) {
        prefetch_ahead(group, (stored_bits(width) + 1) * LINE_BYTES);
#pragma GCC unroll 1
        for (int part = 0; part < STRIP_VECS; part++) {
            unrolled_for (int first = 0; first < GROUP_QUADS; first += sub_quads) {
                const int s = (g * GROUP_QUADS + first) / sub_quads;
                const code_line line = find_code_line(layout, block, &factors, s, part, width);
                unrolled_for (int quad = first; quad < first + sub_quads; quad++)
                    dequantize_quad(out + (g * GROUP_COLS + 4 * quad) * PANEL_ROWS + part * LANES,
                                    load_quad(group, quad, part, width, table), line);
            }
        }
    }
}

static void dequantize_blocks(void *expanded, const panel_layout *layout, const uint8_t *block,
                              int32_t n_blocks) {
    float *out = expanded;
    for (; n_blocks > 0; n_blocks--, block += layout->block_bytes, out += layout->block_cols * PANEL_ROWS) {
        switch (layout->width) {
        case 2: dequantize_block(out, layout, block, 2); break;
        case 3: dequantize_block(out, layout, block, 3); break;
        case 4: dequantize_block(out, layout, block, 4); break;
        case 5: dequantize_block(out, layout, block, 5); break;
        case 6: dequantize_block(out, layout, block, 6); break;
        case 8: dequantize_block(out, layout, block, 8); break;
        default: dequantize_block(out, layout, block, TABLE_CODES); break;
        }
    }
}
