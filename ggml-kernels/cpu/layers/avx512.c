/* AVX-512 with VNNI, BF16, VBMI and VBMI2: AMD from Zen 4 on, Intel from Sapphire Rapids on. It adds a
 * product for BF16 to avx512vnni, looks up codebooks by permutes, and spreads what a bitmask keeps by
 * vpexpand. */
#define LAYER_NAME "avx512"
#define HAS_EXPAND

#include "cpu/layers.h"
#include "cpu/layers/avx512vnni.h"

#include "cpu/vector/registers.h"

/* On Zen 5, the forms that zero wait for their register's old value. */
static ALWAYS_INLINE uvec expand_values(const void *values, uint64_t mask, size_t size) {
    const __m512i zeros = (__m512i)held((uvec){0});
    return (uvec)(size == 1 ? _mm512_mask_expandloadu_epi8(zeros, mask, values)
                            : _mm512_mask_expandloadu_epi16(zeros, (uint32_t)mask, values));
}

#include "cpu/layers/bf16.h"
#include "cpu/layers/books.h"
#include "cpu/vector/bitmask.h"

/* ---- BF16. As in the exact kernel, each group of 32 columns is summed from zero and then added. ---- */

static ALWAYS_INLINE vec add_pair_products(vec sums, uvec weights, const uint8_t *activations) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)broadcast_word(activations));
}

/* Clang keeps the sums in registers only if the bounds of their loops are known before inlining. */
static ALWAYS_INLINE void multiply_bf16(float *sums, const uint8_t *lines, const input_row *inputs,
                                        intptr_t first_group, intptr_t n_groups, int n_panels, int n_tokens) {
    const uint8_t *rows[TILE_ROWS];
    unrolled_for (int t = 0; t < n_tokens; t++)
        rows[t] = inputs[t].blocks;
    for (intptr_t g = first_group; g < first_group + n_groups; g++) {
        vec group_sums[TILE_ROWS][TILE_PANELS] = {0};
        unrolled_for (int pair = 0; pair < GROUP_PAIRS; pair++, lines += LINE_BYTES) {
            if (n_panels == 1)
                prefetch_for_gemv(lines, LINE_BYTES);
            unrolled_for (int t = 0; t < TILE_ROWS; t++)
                unrolled_for (int p = 0; p < TILE_PANELS; p++)
                    if (t < n_tokens && p < n_panels)
                        group_sums[t][p] = add_pair_products(group_sums[t][p], load_bytes(in_panel(lines, p)),
                                                             rows[t] + g * BF16_INPUT_BYTES + 4 * pair);
        }
        unrolled_for (int t = 0; t < TILE_ROWS; t++)
            unrolled_for (int p = 0; p < TILE_PANELS; p++)
                if (t < n_tokens && p < n_panels)
                    ((vec *)(sums + t * SUMS_STRIDE))[p] += group_sums[t][p];
    }
}

static void gemm_bf16(float *sums, const panel_layout *layout, const void *blocks, const input_row *inputs,
                      int32_t n_tokens, int32_t first_block, int32_t n_blocks) {
    (void)layout;
    FOR_EACH_TILE(t, size, n_tokens, TILE_ROWS,
                  multiply_bf16(sums + t * SUMS_STRIDE, blocks, inputs + t, first_block, n_blocks, 1, size))
}

static void paired_gemm_bf16(float *sums, const panel_layout *layout, const void *copies,
                             const input_row *inputs, int32_t n_tokens, int32_t first_block,
                             int32_t n_blocks) {
    (void)layout;
    FOR_EACH_TILE(t, size, n_tokens, PAIRED_ROWS,
                  multiply_bf16(sums + t * SUMS_STRIDE, copies, inputs + t, first_block, n_blocks, 2, size))
}

enum {
    MIN_COPYING_TOKENS = 32 /* an estimate of how many repay the copy */
};

_Static_assert(BF16_CHUNK_COLS / GROUP_COLS * BF16_GROUP_BYTES <= MAX_EXPANDED_BYTES, "a chunk must fit");

/* Panels are multiplied as they are, but those of a pair must lie side by side. */
static void copy_bf16(void *copy, const panel_layout *layout, const uint8_t *blocks, int32_t n_blocks) {
    for (intptr_t at = 0; at < (intptr_t)n_blocks * layout->block_bytes; at += LINE_BYTES) {
        prefetch_ahead(blocks + at, LINE_BYTES);
        store_bytes((char *)copy + at, load_bytes(blocks + at));
    }
}

static const matmul_kernel bf16_avx512 = {.name = "bf16_avx512",
                                          .arithmetic = ARITHMETIC_FLOAT,
                                          .input_cols = GROUP_COLS,
                                          .input_bytes = BF16_INPUT_BYTES,
                                          .chunk_cols = BF16_CHUNK_COLS,
                                          .prepare = prepare_bf16,
                                          .gemm = gemm_bf16};

static const matmul_kernel bf16_pairs = {.name = "bf16_avx512",
                                         .arithmetic = ARITHMETIC_FLOAT,
                                         .input_cols = GROUP_COLS,
                                         .input_bytes = BF16_INPUT_BYTES,
                                         .chunk_cols = BF16_CHUNK_COLS,
                                         .min_tokens = MIN_COPYING_TOKENS,
                                         .expand = copy_bf16,
                                         .gemm = gemm_bf16,
                                         .paired_gemm = paired_gemm_bf16};

void infer_cpu_layer_avx512(cpu_kernels *table) {
    infer_cpu_layer_avx512vnni(table);
    for (shape_id id = 0; id < N_SHAPES; id++)
        if (block_shapes[id].has_book)
            table->rounded_matmul[id] = &book_q8;
    table->rounded_matmul[FLOAT_B16] = &bf16_avx512;
    table->batch_matmul[FLOAT_B16] = &bf16_pairs;
    table->spread_bitmask = spread_bitmask;
    table->bitmask_gemv = gemv_bitmask_q8;
}
