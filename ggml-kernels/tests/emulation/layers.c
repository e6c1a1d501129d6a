#include "layers.h"

#include "cpu/features.h"

/* The build renames the installers, here and in the layers' sources. */
const cpu_layer emulated_layers[] = {
    {"avxvnni", infer_cpu_layer_avxvnni, CPU_AVX2},
    {"avx512bw", infer_cpu_layer_avx512bw, CPU_AVX2},
    {"avx512vnni", infer_cpu_layer_avx512vnni, CPU_AVX2},
    {"avx512", infer_cpu_layer_avx512, CPU_AVX2},
    {"amx", infer_cpu_layer_amx, CPU_AVX2},
    {NULL},
};
