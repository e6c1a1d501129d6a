/* AVX2 with VNNI in 256 bits, as on Intel's desktop processors from Alder Lake on. */
#define LAYER_NAME      "avxvnni"
#define HAS_DOT_PRODUCT 1

enum {
    TILE_TOKENS = 6 /* 12 chains, 2 vectors of codes and a broadcast fill the 16 registers */
};

#include "cpu/layers/ymm.h"

static ALWAYS_INLINE uvec add_dot(uvec sums, uvec codes, const int8_t *activations, int quad) {
    return (uvec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes,
                                         (__m256i)broadcast_word(activations + 4 * quad));
}

#include "cpu/vector/all.h"

void infer_cpu_layer_avxvnni(cpu_kernels *table) {
    install_vector_kernels(table);
}
