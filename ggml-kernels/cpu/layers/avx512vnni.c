/* AVX-512 with VNNI: Intel from Cascade Lake on, AMD from Zen 4 on. */
#define LAYER_NAME      "avx512vnni"
#define HAS_DOT_PRODUCT 1

enum {
    TILE_TOKENS = 8 /* each needs an address register */
};

#include "cpu/layers/zmm.h"

static ALWAYS_INLINE uvec add_dot(uvec sums, uvec codes, const int8_t *activations, int quad) {
    return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes,
                                     (__m512i)broadcast_word(activations + 4 * quad));
}

#include "cpu/vector/all.h"

void infer_cpu_layer_avx512vnni(cpu_kernels *table) {
    install_vector_kernels(table);
}
