/* The AVX2 layer, which also uses FMA and F16C. */
#include "cpu/avx2/codes.h"

#include "cpu/vector/all.h"

/* Writes the four columns of a quad as code * scales + bases. */
static ALWAYS_INLINE void dequantize_quad(float *out, __m256i codes, vec scales, vec bases) {
    unrolled_for (int col = 0; col < 4; col++) {
        __m256i bytes = _mm256_and_si256(_mm256_srli_epi32(codes, 8 * col), _mm256_set1_epi32(0xFF));
        vec_store(out + col * PANEL_ROWS, vec_madd(_mm256_cvtepi32_ps(bytes), scales, bases));
    }
}

static ALWAYS_INLINE void dequantize_block(float *out, const panel_layout *layout, const uint8_t *block,
                                           int bits) {
    const code_format format = layout->type->codes;
    const bool is_super = layout->family == PANEL_SUPER;
    sub_factors factors;
    if (is_super)
        unpack_sub_factors(&factors, block, format.has_offset);

    const uint8_t *group = block + layout->header_bytes;
    for (int g = 0; g < layout->block_cols / GROUP_COLS;
         g++, group += bits * LINE_BYTES, out += GROUP_WEIGHTS) {
        prefetch_ahead(group, (bits + 1) * LINE_BYTES);
        unrolled_for (int part = 0; part < 2; part++) { /* of 16 columns: the smallest sub-block */
            int s = format.sub_block_size == 16 ? 2 * g + part : g;
            unrolled_for (int half = 0; half < HALVES; half++) {
                vec scales = load_scales(block, half);
                if (is_super)
                    scales *= _mm256_cvtepi32_ps(load_sub_factor(&factors, s, half));
                vec bases = format.has_offset ? load_offsets(block, half) : scales * -(float)format.zero;
                if (is_super && format.has_offset)
                    bases *= _mm256_cvtepi32_ps(load_sub_factor(&factors, SUPER_GROUPS + s, half));
                unrolled_for (int quad = 4 * part; quad < 4 * part + 4; quad++)
                    dequantize_quad(out + 4 * quad * PANEL_ROWS + half * LANES,
                                    load_quad(group, quad, half, bits), scales, bases);
            }
        }
    }
}

static void dequantize_avx2(void *expanded, const panel_layout *layout, const uint8_t *block,
                            int32_t n_blocks) {
    float *out = expanded;
    for (; n_blocks > 0; n_blocks--, block += layout->block_bytes, out += layout->block_cols * PANEL_ROWS) {
        switch (layout->type->codes.bits) {
        case 4: dequantize_block(out, layout, block, 4); break;
        case 5: dequantize_block(out, layout, block, 5); break;
        case 6: dequantize_block(out, layout, block, 6); break;
        default: dequantize_block(out, layout, block, 8); break;
        }
    }
}

void infer_cpu_layer_avx2(cpu_kernels *table) {
    install_vector_kernels(table, dequantize_avx2);
    table->integer_matmul[PANEL_PLAIN] = infer_cpu_plain_q8_avx2;
    table->integer_matmul[PANEL_SUPER] = infer_cpu_super_q8_avx2;
}
