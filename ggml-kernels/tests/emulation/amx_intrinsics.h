/* Included after x86.h, this turns the intrinsics of AMX, VBMI, VBMI2 and AVX-512 BF16 into calls to a model.
 * SIMDe has a vdpbf16ps too, but it keeps subnormals and rounds otherwise. */
#ifndef INFER_KERNEL_TESTS_EMULATION_AMX_INTRINSICS_H
#define INFER_KERNEL_TESTS_EMULATION_AMX_INTRINSICS_H

#include "amx.h"

typedef union emulated_lanes {
    __m512 vector;
    __m512bh pairs;
    float floats[16];
    uint16_t halves[32];
} emulated_lanes;

static inline __m512 emulated_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    emulated_lanes out = {sums};
    model_vdpbf16ps(out.floats, (emulated_lanes){.pairs = a}.halves, (emulated_lanes){.pairs = b}.halves);
    return out.vector;
}

static inline __m512bh emulated_cvtne2ps_pbh(__m512 high, __m512 low) {
    emulated_lanes out;
    model_vcvtne2ps2bf16(out.halves, (emulated_lanes){high}.floats, (emulated_lanes){low}.floats);
    return out.pairs;
}

static inline __m512i emulated_expandloadu(__m512i kept, uint64_t mask, const void *values, size_t size) {
    uint8_t bytes[64];
    memcpy(bytes, &kept, sizeof bytes);
    const uint8_t *next = values;
    for (size_t i = 0; i < sizeof bytes / size; i++)
        if (mask >> i & 1) {
            memcpy(bytes + i * size, next, size);
            next += size;
        }
    return _mm512_loadu_si512(bytes);
}

/* These two are inlined by the hundred otherwise. */
__attribute__((noinline, unused)) static __m512i emulated_permutex2var_epi8(__m512i a, __m512i indexes,
                                                                            __m512i b) {
    return simde_mm512_permutex2var_epi8(a, indexes, b);
}

__attribute__((noinline, unused)) static __m512i emulated_multishift(__m512i places, __m512i words) {
    uint8_t bytes[64];
    uint64_t sources[8];
    memcpy(bytes, &places, sizeof bytes);
    memcpy(sources, &words, sizeof sources);
    for (int i = 0; i < 64; i++)
        bytes[i] = (uint8_t)(sources[i / 8] >> bytes[i] % 64 | sources[i / 8] << (64 - bytes[i] % 64) % 64);
    return _mm512_loadu_si512(bytes);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are Intel's */
#undef _mm512_dpbf16_ps
#undef _mm512_cvtne2ps_pbh
#undef _mm512_mask_expandloadu_epi8
#undef _mm512_mask_expandloadu_epi16
#undef _mm512_permutex2var_epi8
#undef _mm512_multishift_epi64_epi8
#undef _mm512_permutexvar_epi8
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _mm512_dpbf16_ps    emulated_dpbf16_ps
#define _mm512_cvtne2ps_pbh emulated_cvtne2ps_pbh
#define _tile_loadconfig    model_ldtilecfg
#define _tile_storeconfig   model_sttilecfg
#define _tile_zero          model_tilezero
#define _tile_loadd         model_tileloadd
#define _tile_stream_loadd  model_tileloadd
#define _tile_stored        model_tilestored
#define _tile_dpbssd        model_tdpbssd
#define _tile_dpbsud        model_tdpbsud
#define _tile_dpbf16ps      model_tdpbf16ps

#define _mm512_mask_expandloadu_epi8(kept, mask, values)  emulated_expandloadu(kept, mask, values, 1)
#define _mm512_mask_expandloadu_epi16(kept, mask, values) emulated_expandloadu(kept, mask, values, 2)
#define _mm512_permutex2var_epi8                          emulated_permutex2var_epi8
#define _mm512_multishift_epi64_epi8                      emulated_multishift
#define _mm512_permutexvar_epi8(indexes, table)           emulated_permutex2var_epi8(table, indexes, table)
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
