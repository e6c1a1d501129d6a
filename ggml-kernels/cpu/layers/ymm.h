/* The primitives that the 256-bit layers share. They need AVX2, FMA and F16C. */
#ifndef INFER_CPU_LAYERS_YMM_H
#define INFER_CPU_LAYERS_YMM_H

#include <immintrin.h>

#define LOOK_UP_WRAPS 1

enum {
    LANES = 8,
    TILE_ROWS = 5 /* 10 sums, 2 weights and a broadcast; with 6, gcc spills a sum and halves the speed */
};

#include "cpu/vector/types.h"

#include "cpu/layers/windows.h"

static inline vec vec_madd(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

static inline vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

static inline vec vec_min(vec a, vec b) {
    return _mm256_min_ps(a, b);
}

static inline vec vec_load_f16(const uint16_t *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves));
}

static inline void vec_store_f16(uint16_t *halves, vec v) {
    _mm_storeu_si128((__m128i *)halves, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

static inline void round_group(int8_t codes[32], const float *x, float factor) {
    __m256i words[4];
    for (int i = 0; i < 4; i++)
        words[i] = _mm256_cvtps_epi32(vec_load(x + i * LANES) * factor);
    __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
    /* Packing works within 128-bit halves, which shuffles the quads. */
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)codes, bytes);
}

static inline ivec vec_load_i8(const int8_t *bytes) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}

static inline uvec multiply_signed(uvec levels, uvec codes) {
    const __m256i w = (__m256i)levels;
    return (uvec)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)codes, w));
}

static inline uvec multiply_pairs(uvec a, uvec b) {
    return (uvec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

static inline uvec look_up_bytes(uvec table, uvec indexes) {
    return (uvec)_mm256_shuffle_epi8((__m256i)table, (__m256i)indexes);
}

static ALWAYS_INLINE uvec weave_items(uvec a, uvec b, int item_bytes, bool is_high) {
    const __m256i x = (__m256i)a, y = (__m256i)b;
    if (item_bytes == 1)
        return (uvec)(is_high ? _mm256_unpackhi_epi8(x, y) : _mm256_unpacklo_epi8(x, y));
    return (uvec)(is_high ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y));
}

static inline uvec gather_pieces(const uint8_t *const *rows, size_t at) {
    return (uvec)_mm256_loadu2_m128i((const __m128i *)(rows[4] + at), (const __m128i *)(rows[0] + at));
}

static inline uvec select_by_bit(uvec v, int bit, uvec yes, uvec no) {
    return (uvec)_mm256_blendv_ps((vec)no, (vec)yes, (vec)(v << (31 - bit)));
}

static ALWAYS_INLINE uvec look_up_windows(const lane_window *windows) {
    return (uvec)look_up_two_windows(windows);
}

/* vpgatherdd is slow on AMD, and on Intel since the Downfall patches. */
static ALWAYS_INLINE uvec gather_words(const any_word *table, const uint32_t *indexes) {
    __m256i pairs[LANES / 2];
    unrolled_for (int i = 0; i < LANES / 2; i++) {
        uint64_t both;
        memcpy(&both, indexes + 2 * i, sizeof both);
        __asm__("" : "+r"(both)); /* loads are the bottleneck, so this one must not become two */
        pairs[i] = _mm256_blend_epi32(_mm256_set1_epi32((int)table[(uint32_t)both]),
                                      _mm256_set1_epi32((int)table[both >> 32]), 0xAA);
    }
    return (uvec)_mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xCC),
                                    _mm256_blend_epi32(pairs[2], pairs[3], 0xCC), 0xF0);
}

#endif
