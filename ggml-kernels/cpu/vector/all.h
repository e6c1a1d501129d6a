/* Every kernel of this folder, for a layer to install. */
#include "cpu/vector/attention.h"
#include "cpu/vector/delta_rule.h"
#include "cpu/vector/float_matmul.h"
#include "cpu/vector/prepare.h"
#include "cpu/vector/rows.h"

static void install_vector_kernels(cpu_kernels *table, expand_fn *dequantize) {
    install_row_kernels(table);
    install_prepare_kernels(table);
    install_float_matmul(table, dequantize);
    table->attend = attend_split;
    table->delta_rule = delta_rule_step;
}
