/* AVX-512 with VNNI and BF16: AMD from Zen 4 on, Intel's Cooper Lake. It adds one product to avx512vnni. As
 * in the exact kernel, each group of 32 columns is summed from zero and then added to the total. */
#include "cpu/layers.h"
#include "cpu/layers/avx512vnni.h"

#include "cpu/layers/bf16.h"

static ALWAYS_INLINE vec add_pair_products(vec sums, uvec weights, const uint8_t *activations) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)broadcast_word(activations));
}

/* Clang keeps the sums in registers only if the bounds of their loops are known before inlining. */
static ALWAYS_INLINE void multiply_bf16(float *sums, const uint8_t *lines, const input_row *inputs,
                                        intptr_t first_group, intptr_t n_groups, int n_tokens) {
    const uint8_t *rows[TILE_ROWS];
    unrolled_for (int t = 0; t < n_tokens; t++)
        rows[t] = inputs[t].blocks;
    for (intptr_t g = first_group; g < first_group + n_groups; g++) {
        vec group_sums[TILE_ROWS] = {0};
        unrolled_for (int pair = 0; pair < GROUP_PAIRS; pair++, lines += LINE_BYTES) {
            prefetch_ahead(lines, LINE_BYTES);
            const uvec weights = load_bytes(lines);
            unrolled_for (int t = 0; t < TILE_ROWS; t++)
                if (t < n_tokens)
                    group_sums[t] =
                        add_pair_products(group_sums[t], weights, rows[t] + g * BF16_INPUT_BYTES + 4 * pair);
        }
        unrolled_for (int t = 0; t < TILE_ROWS; t++)
            if (t < n_tokens)
                vec_store(sums + t * SUMS_STRIDE, vec_load(sums + t * SUMS_STRIDE) + group_sums[t]);
    }
}

static void gemm_bf16(float *sums, const panel_layout *layout, const void *blocks, const input_row *inputs,
                      int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    (void)layout;
    FOR_EACH_TILE(t, size, n_tokens, TILE_ROWS,
                  multiply_bf16(sums + t * SUMS_STRIDE, blocks, inputs + t, first_block, n_blocks, size))
}

static const matmul_kernel bf16_avx512 = {.name = "bf16_avx512",
                                          .arithmetic = ARITHMETIC_FLOAT,
                                          .input_cols = GROUP_COLS,
                                          .input_bytes = BF16_INPUT_BYTES,
                                          .chunk_cols = BF16_CHUNK_COLS,
                                          .prepare = prepare_bf16,
                                          .gemm = gemm_bf16};

void infer_cpu_layer_avx512(cpu_kernels *table) {
    infer_cpu_layer_avx512vnni(table);
    table->rounded_matmul[FLOAT_B16] = &bf16_avx512;
}
