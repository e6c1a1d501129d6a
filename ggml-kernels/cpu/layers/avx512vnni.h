/* The primitives of the avx512vnni layer, which the two layers above it share. */
#ifndef INFER_CPU_LAYERS_AVX512VNNI_H
#define INFER_CPU_LAYERS_AVX512VNNI_H

#define HAS_DOT_PRODUCT 1

enum {
    TILE_TOKENS = 8 /* each needs an address register */
};

#include "cpu/layers/zmm.h"

static ALWAYS_INLINE uvec add_dot(uvec sums, uvec codes, const int8_t *activations, int quad) {
    return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes,
                                     (__m512i)broadcast_word(activations + 4 * quad));
}

#endif
