/* The baseline of AArch64, as on the Cortex-A53 and A72. */
#define LAYER_NAME      "neon"
#define HAS_DOT_PRODUCT 0

enum {
    TILE_TOKENS = 4 /* 16 chains, 4 vectors of codes and their products fill the 32 registers */
};

#include "cpu/layers/neon.h"

static inline uvec multiply_bytes(uvec codes, uvec activations) {
    const int8x16_t w = (int8x16_t)codes, a = (int8x16_t)activations;
    return (uvec)vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a));
}

#include "cpu/vector/all.h"

void infer_cpu_layer_neon(cpu_kernels *table) {
    install_vector_kernels(table);
}
