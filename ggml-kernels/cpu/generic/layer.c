/* The portable layer. It reads panels row by row through panel.c, and leaves vectors to the compiler. */
#include "cpu/generic/vector.h"

#include "cpu/vector/all.h"

static void dequantize(void *expanded, const panel_layout *layout, const uint8_t *blocks, int32_t n_blocks) {
    int32_t n_cols = n_blocks * layout->block_cols;
    for (int32_t row = 0; row < PANEL_ROWS; row++) {
        float weights[FLOAT_CHUNK_COLS];
        infer_panel_decode_row(weights, layout, blocks, row, n_cols);
        for (int32_t col = 0; col < n_cols; col++)
            ((float *)expanded)[col * PANEL_ROWS + row] = weights[col];
    }
}

/* One row of 256 columns: weight = scales[block] * levels[i] + offsets[group]. */
typedef struct expanded_row {
    int16_t levels[SUPER_COLS]; /* sub-scale * (code - zero) */
    float scales[SUPER_GROUPS], offsets[SUPER_GROUPS];
} expanded_row;

static void expand_levels(void *expanded, const panel_layout *layout, const uint8_t *blocks,
                          int32_t n_blocks) {
    const code_format format = layout->type->codes;
    const int32_t n_cols = layout->block_cols,
                  sub_cols = format.sub_block_size ? format.sub_block_size : n_cols;
    for (int32_t row = 0; row < PANEL_ROWS; row++) {
        expanded_row *out = (expanded_row *)expanded + row;
        for (int32_t b = 0; b < n_blocks; b++) {
            block_codes block;
            infer_panel_read_codes(&block, layout, blocks + b * layout->block_bytes, row);
            out->scales[b] = f16_to_float(block.scale);
            for (int32_t g = 0; g < n_cols / GROUP_COLS; g++)
                out->offsets[b + g] = f16_to_float(block.offset) * (float)block.sub_offsets[g];
            for (int32_t s = 0; s < n_cols / sub_cols; s++)
                for (int32_t i = s * sub_cols; i < (s + 1) * sub_cols; i++)
                    out->levels[b * n_cols + i] =
                        (int16_t)(block.sub_scales[s] * (block.codes[i] - format.zero));
        }
    }
}

static inline float dot_levels(const int16_t *levels, const int8_t *codes, int n) {
    int32_t sum = 0;
    for (int i = 0; i < n; i++)
        sum += levels[i] * codes[i];
    return (float)sum;
}

static void gemm_plain_generic(float *sums, const panel_layout *layout, const void *expanded,
                               const input_row *inputs, int32_t n_tokens, int32_t first_block,
                               int32_t n_blocks) {
    (void)layout;
    for (int32_t token = 0; token < n_tokens; token++, sums += SUMS_STRIDE) {
        const plain_input *x = (const plain_input *)inputs[token].blocks + first_block;
        for (int32_t b = 0; b < n_blocks; b++) {
            for (int32_t row = 0; row < PANEL_ROWS; row++) {
                const expanded_row *w = (const expanded_row *)expanded + row;
                float dot = dot_levels(w->levels + b * GROUP_COLS, x[b].codes, GROUP_COLS);
                sums[row] += dot * (float)x[b].step[0] * w->scales[b] + x[b].sum * w->offsets[b];
            }
        }
    }
}

static void gemm_super_generic(float *sums, const panel_layout *layout, const void *expanded,
                               const input_row *inputs, int32_t n_tokens, int32_t first_block,
                               int32_t n_blocks) {
    (void)layout, (void)n_blocks; /* a chunk is one block */
    for (int32_t token = 0; token < n_tokens; token++, sums += SUMS_STRIDE) {
        const super_input *x = (const super_input *)inputs[token].blocks + first_block;
        for (int32_t row = 0; row < PANEL_ROWS; row++) {
            const expanded_row *w = (const expanded_row *)expanded + row;
            float sum = dot_levels(w->levels, x->codes, SUPER_COLS) * w->scales[0];
            for (int g = 0; g < SUPER_GROUPS; g++)
                sum += (float)x->sums[g] * w->offsets[g];
            sums[row] += sum * x->scale;
        }
    }
}

void infer_cpu_layer_generic(cpu_kernels *table) {
    install_vector_kernels(table, dequantize);
    table->integer_matmul[PANEL_PLAIN] =
        (matmul_kernel){"plain_q8_generic", INPUT_PLAIN, SUPER_COLS, NULL, expand_levels, gemm_plain_generic};
    table->integer_matmul[PANEL_SUPER] =
        (matmul_kernel){"super_q8_generic", INPUT_SUPER, SUPER_COLS, NULL, expand_levels, gemm_super_generic};
}
