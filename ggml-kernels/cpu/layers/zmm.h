/* The primitives that the AVX-512 layers share. They need F, BW, VL and DQ. A vector spans a whole panel. */
#ifndef INFER_CPU_LAYERS_ZMM_H
#define INFER_CPU_LAYERS_ZMM_H

#include <immintrin.h>

#define LOOK_UP_WRAPS 1
#define TILE_PANELS   2

enum {
    LANES = 16,
    /* Enough to hide the latency of two multiply-adds a cycle. More rows would lack address registers. */
    TILE_ROWS = 12,
    PAIRED_ROWS = 8,
    PAIRED_TOKENS = 5 /* 10 chains and their totals; with 12, gcc spills some */
};

#include "cpu/vector/types.h"

#include "cpu/layers/windows.h"

static inline vec vec_madd(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

static inline vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

static inline vec vec_min(vec a, vec b) {
    return _mm512_min_ps(a, b);
}

static inline vec vec_load_f16(const uint16_t *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)halves));
}

static inline void vec_store_f16(uint16_t *halves, vec v) {
    _mm256_storeu_si256((__m256i *)halves, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

static inline ivec vec_load_i8(const int8_t *bytes) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes));
}

static inline void round_group(int8_t codes[32], const float *x, float factor) {
    for (int i = 0; i < 32; i += LANES)
        _mm_storeu_si128((__m128i *)(codes + i),
                         _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(vec_load(x + i) * factor)));
}

static inline uvec multiply_signed(uvec levels, uvec codes) {
    const __m512i w = (__m512i)levels, x = (__m512i)codes;
    const __m512i flipped = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
    return (uvec)_mm512_maddubs_epi16(_mm512_abs_epi8(w), flipped);
}

static inline uvec multiply_pairs(uvec a, uvec b) {
    return (uvec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

static inline uvec look_up_bytes(uvec table, uvec indexes) {
    return (uvec)_mm512_shuffle_epi8((__m512i)table, (__m512i)indexes);
}

static ALWAYS_INLINE uvec weave_items(uvec a, uvec b, int item_bytes, bool is_high) {
    const __m512i x = (__m512i)a, y = (__m512i)b;
    if (item_bytes == 1)
        return (uvec)(is_high ? _mm512_unpackhi_epi8(x, y) : _mm512_unpacklo_epi8(x, y));
    return (uvec)(is_high ? _mm512_unpackhi_epi32(x, y) : _mm512_unpacklo_epi32(x, y));
}

static inline uvec gather_pieces(const uint8_t *const *rows, size_t at) {
    __m512i v = _mm512_castsi128_si512(_mm_loadu_si128((const __m128i *)(rows[0] + at)));
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const __m128i *)(rows[4] + at)), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const __m128i *)(rows[8] + at)), 2);
    return (uvec)_mm512_inserti32x4(v, _mm_loadu_si128((const __m128i *)(rows[12] + at)), 3);
}

static inline uvec select_by_bit(uvec v, int bit, uvec yes, uvec no) {
    return (uvec)_mm512_mask_blend_epi32(_mm512_test_epi32_mask((__m512i)v, _mm512_set1_epi32(1 << bit)),
                                         (__m512i)no, (__m512i)yes);
}

static ALWAYS_INLINE uvec look_up_windows(const lane_window *windows) {
    return (uvec)_mm512_inserti64x4(_mm512_castsi256_si512(look_up_two_windows(windows)),
                                    look_up_two_windows(windows + 2), 1);
}

static inline uvec gather_words(const any_word *table, const uint32_t *indexes) {
    return (uvec)_mm512_i32gather_epi32(_mm512_loadu_si512(indexes), table, sizeof *table);
}

#endif
