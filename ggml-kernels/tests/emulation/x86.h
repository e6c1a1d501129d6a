/* Included ahead of a layer's source, this turns the intrinsics beyond AVX2 into calls to SIMDe, and supplies
 * those that SIMDe 0.7.4 lacks. */
#ifndef INFER_KERNEL_TESTS_EMULATION_X86_H
#define INFER_KERNEL_TESTS_EMULATION_X86_H

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <string.h>

/* These instructions treat each half of their vector as their 256-bit forms do. */
typedef union emulated_halves {
    __m512 floats;
    __m512i words;
    __m256 float_halves[2];
    __m256i word_halves[2];
} emulated_halves;

static inline __m512 emulated_cvtph_ps(__m256i halves) {
    return (emulated_halves){.float_halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                                              _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}}
        .floats;
}

static inline __m256i emulated_cvtps_ph_nearest(__m512 floats) {
    const emulated_halves in = {floats};
    return _mm256_setr_m128i(_mm256_cvtps_ph(in.float_halves[0], _MM_FROUND_TO_NEAREST_INT),
                             _mm256_cvtps_ph(in.float_halves[1], _MM_FROUND_TO_NEAREST_INT));
}

static inline __m512i emulated_cvtps_epi32(__m512 floats) {
    const emulated_halves in = {floats};
    return (emulated_halves){
        .word_halves = {_mm256_cvtps_epi32(in.float_halves[0]), _mm256_cvtps_epi32(in.float_halves[1])}}
        .words;
}

static inline __m512i emulated_cvtepi8_epi32(__m128i bytes) {
    return (emulated_halves){
        .word_halves = {_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))}}
        .words;
}

static inline __m512i emulated_i32gather_epi32(__m512i indexes, const void *base, int scale) {
    int32_t words[16];
    memcpy(words, &indexes, sizeof words);
    for (int i = 0; i < 16; i++)
        memcpy(&words[i], (const char *)base + (ptrdiff_t)words[i] * scale, sizeof *words);
    return _mm512_loadu_si512(words);
}

/* SIMDe's dot products are long, and slow to compile wherever they are inlined. */
__attribute__((noinline, unused)) static __m256i emulated_dpbusd_256(__m256i sums, __m256i a, __m256i b) {
    return simde_mm256_dpbusd_epi32(sums, a, b);
}

__attribute__((noinline, unused)) static __m512i emulated_dpbusd_512(__m512i sums, __m512i a, __m512i b) {
    return simde_mm512_dpbusd_epi32(sums, a, b);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are Intel's */
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_i32gather_epi32
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_dpbusd_epi32
#undef _mm512_madd_epi16 /* whose alias in SIMDe has too many parameters */
#define _mm512_cvtph_ps                  emulated_cvtph_ps
#define _mm512_cvtps_ph(floats, nearest) emulated_cvtps_ph_nearest(floats)
#define _mm512_cvtps_epi32               emulated_cvtps_epi32
#define _mm512_cvtepi8_epi32             emulated_cvtepi8_epi32
#define _mm512_i32gather_epi32           emulated_i32gather_epi32
#define _mm256_dpbusd_avx_epi32          emulated_dpbusd_256
#define _mm512_dpbusd_epi32              emulated_dpbusd_512
#define _mm512_madd_epi16                simde_mm512_madd_epi16
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
