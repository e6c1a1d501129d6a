/* Every kernel of this folder, for a layer to install. */
#include "cpu/vector/attention.h"
#include "cpu/vector/bitmask.h"
#include "cpu/vector/columns.h"
#include "cpu/vector/convolution.h"
#include "cpu/vector/delta_rule.h"
#include "cpu/vector/float_matmul.h"
#include "cpu/vector/four_bit.h"
#include "cpu/vector/neurons.h"
#include "cpu/vector/peak.h"
#include "cpu/vector/plain.h"
#include "cpu/vector/rows.h"
#include "cpu/vector/sketch.h"
#include "cpu/vector/skipping.h"
#include "cpu/vector/stepped.h"
#include "cpu/vector/strips.h"
#include "cpu/vector/super.h"

static void install_vector_kernels(cpu_kernels *table) {
    for (shape_id id = 0; id < N_SHAPES; id++) {
        const panel_family family = block_shapes[id].family;
        table->exact_matmul[id] = family == PANEL_FLOAT ? &float_matmul : &dequantized_matmul;
        table->rounded_matmul[id] = family == PANEL_PLAIN     ? &plain_q8
                                    : family == PANEL_SUPER   ? &super_q8
                                    : family == PANEL_STEPPED ? &stepped_q8
                                                              : NULL;
    }
    table->four_bit_matmul[PLAIN_4] = &plain_q4;
    table->four_bit_matmul[STEPPED_4] = &stepped_q4;
    table->multiply_by_row = multiply_by_row;
    table->multiply_by_column = multiply_by_column;
    table->multiply_strips = multiply_strips;
    table->spread_bitmask = spread_bitmask;
    table->bitmask_gemv = gemv_bitmask_q8;
    table->map_columns = map_columns;
    table->rotate = rotate_columns;
    table->silence = silence_neurons;
    table->gate = gate_loud_neurons;
    table->peak_float = peak_float;
    table->peak_integer = peak_integer;
    table->attend = attend_split;
    table->max_queries = TILE_QUERIES;
    table->estimate_page = estimate_page;
    table->convolve = convolve_row;
    table->delta_rule = scan_delta_tile;
    install_row_kernels(table);
}
