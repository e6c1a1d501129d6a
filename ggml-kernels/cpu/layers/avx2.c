/* The AVX2 layer, which also uses FMA and F16C. vector/types.h says what each function must do. */
#define LAYER_NAME      "avx2"
#define HAS_DOT_PRODUCT 0

enum {
    TILE_TOKENS = 4 /* 8 chains, 2 vectors of codes and their products fill the 16 registers */
};

#include "cpu/layers/ymm.h"

static inline uvec multiply_bytes(uvec codes, uvec activations) {
    return (uvec)_mm256_maddubs_epi16((__m256i)codes, (__m256i)activations);
}

#include "cpu/vector/all.h"

void infer_cpu_layer_avx2(cpu_kernels *table) {
    install_vector_kernels(table);
}
