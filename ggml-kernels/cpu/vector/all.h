/* Every kernel of this folder, for a layer to install. */
#include "cpu/vector/attention.h"
#include "cpu/vector/delta_rule.h"
#include "cpu/vector/dequantize.h"
#include "cpu/vector/float_matmul.h"
#include "cpu/vector/plain.h"
#include "cpu/vector/prepare.h"
#include "cpu/vector/rows.h"
#include "cpu/vector/super.h"

static void install_vector_kernels(cpu_kernels *table) {
    install_row_kernels(table);
    install_prepare_kernels(table);
    table->float_matmul[PANEL_FLOAT] = (matmul_kernel){"float_" LAYER_NAME, INPUT_FLOAT,   FLOAT_CHUNK_COLS,
                                                       gemv_floats,         expand_floats, gemm_floats};
    table->float_matmul[PANEL_PLAIN] = table->float_matmul[PANEL_SUPER] = (matmul_kernel){
        "dequantized_" LAYER_NAME, INPUT_FLOAT, FLOAT_CHUNK_COLS, NULL, dequantize_blocks, gemm_floats};
    table->integer_matmul[PANEL_PLAIN] = plain_q8;
    table->integer_matmul[PANEL_SUPER] = super_q8;
    table->attend = attend_split;
    table->delta_rule = delta_rule_step;
}
