/* AMX: Intel's servers from Sapphire Rapids on. Tiles take the BF16 products, and the integer products of 16
 * tokens or more. All else is the avx512 layer's. */
#define LAYER_NAME "amx"

#include "cpu/layers.h"
#include "cpu/layers/avx512vnni.h"

#include "cpu/layers/amx/bf16.h"
#include "cpu/layers/amx/peak.h"
#include "cpu/layers/amx/plain.h"
#include "cpu/layers/amx/stepped.h"
#include "cpu/layers/amx/super.h"

void infer_cpu_layer_amx(cpu_kernels *table) {
    infer_cpu_layer_avx512(table);
    for (shape_id id = 0; id < N_SHAPES; id++) {
        const panel_family family = block_shapes[id].family;
        table->batch_matmul[id] = family == PANEL_PLAIN     ? &plain_tiles
                                  : family == PANEL_SUPER   ? &super_tiles
                                  : family == PANEL_STEPPED ? &stepped_tiles
                                                            : NULL;
    }
    table->rounded_matmul[FLOAT_B16] = &bf16_tiles;
    table->peak_integer = peak_integer_tiles;
}
