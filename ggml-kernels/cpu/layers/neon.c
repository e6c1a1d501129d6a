/* The baseline of AArch64, as on the Cortex-A53 and A72. */
#define LAYER_NAME      "neon"
#define HAS_DOT_PRODUCT 0

enum {
    TILE_TOKENS = 4 /* 16 chains, 4 vectors of codes and their products fill the 32 registers */
};

#include "cpu/layers/neon.h"

static inline uvec multiply_bytes(uvec codes, uvec activations) {
    return multiply_signed(codes, activations);
}

#include "cpu/vector/all.h"

void infer_cpu_layer_neon(cpu_kernels *table) {
    install_vector_kernels(table);
}
