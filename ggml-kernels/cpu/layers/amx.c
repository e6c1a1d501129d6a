/* AMX: Intel's servers from Sapphire Rapids on. Tiles take the BF16 products, and the integer products of 16
 * tokens or more, and VBMI2 spreads what a bitmask keeps. All else is the avx512vnni layer's. */
#define LAYER_NAME "amx"
#define HAS_EXPAND

#include "cpu/layers.h"
#include "cpu/layers/avx512vnni.h"

static ALWAYS_INLINE uvec expand_values(const void *values, uint64_t mask, size_t size) {
    return (uvec)(size == 1 ? _mm512_maskz_expandloadu_epi8(mask, values)
                            : _mm512_maskz_expandloadu_epi16((uint32_t)mask, values));
}

#include "cpu/layers/amx/bf16.h"
#include "cpu/layers/amx/peak.h"
#include "cpu/layers/amx/plain.h"
#include "cpu/layers/amx/stepped.h"
#include "cpu/layers/amx/super.h"
#include "cpu/vector/bitmask.h"

void infer_cpu_layer_amx(cpu_kernels *table) {
    infer_cpu_layer_avx512vnni(table);
    for (shape_id id = 0; id < N_SHAPES; id++) {
        const panel_family family = block_shapes[id].family;
        table->batch_matmul[id] = family == PANEL_PLAIN     ? &plain_tiles
                                  : family == PANEL_SUPER   ? &super_tiles
                                  : family == PANEL_STEPPED ? &stepped_tiles
                                                            : NULL;
    }
    table->rounded_matmul[FLOAT_B16] = &bf16_tiles;
    table->spread_bitmask = spread_bitmask;
    table->bitmask_gemv = gemv_bitmask_q8;
    table->peak_integer = peak_integer_tiles;
}
