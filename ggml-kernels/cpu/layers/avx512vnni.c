/* AVX-512 with VNNI: Intel from Cascade Lake on, AMD from Zen 4 on. */
#define LAYER_NAME "avx512vnni"

#include "cpu/layers/avx512vnni.h"
#include "cpu/vector/all.h"

void infer_cpu_layer_avx512vnni(cpu_kernels *table) {
    install_vector_kernels(table);
}
