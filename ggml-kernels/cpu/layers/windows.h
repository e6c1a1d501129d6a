/* What look_up_windows is made of on x86, with AVX2 alone. */
#ifndef INFER_CPU_LAYERS_WINDOWS_H
#define INFER_CPU_LAYERS_WINDOWS_H

/* Two whole loads and a blend leave the shuffle units to the look-up. */
static ALWAYS_INLINE __m128i look_up_window(const lane_window *window) {
    const __m128i low = _mm_loadu_si128((const __m128i *)window->low_indexes);
    const __m128i high =
        _mm_loadu_si128((const __m128i *)((const char *)window->high_indexes - sizeof(uint64_t)));
    return _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)window->bytes), _mm_blend_epi32(low, high, 0xC));
}

static ALWAYS_INLINE __m256i look_up_two_windows(const lane_window *windows) {
    return _mm256_setr_m128i(look_up_window(windows), look_up_window(windows + 1));
}

#endif
