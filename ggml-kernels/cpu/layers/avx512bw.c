/* AVX-512 without VNNI, as on Skylake servers. */
#define LAYER_NAME      "avx512bw"
#define HAS_DOT_PRODUCT 0

enum {
    TILE_TOKENS = 8 /* each needs an address register */
};

#include "cpu/layers/zmm.h"

static inline uvec multiply_bytes(uvec codes, uvec activations) {
    return (uvec)_mm512_maddubs_epi16((__m512i)codes, (__m512i)activations);
}

#include "cpu/vector/all.h"

void infer_cpu_layer_avx512bw(cpu_kernels *table) {
    install_vector_kernels(table);
}
