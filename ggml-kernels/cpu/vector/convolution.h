/* One row of a convolution in which each channel has taps of its own. */

static ALWAYS_INLINE void sum_taps(float *restrict out, const float *const *inputs, const float *taps,
                                   int32_t n_taps, int32_t n) {
    for (int32_t i = 0; i < n; i += LANES) {
        vec sum = {0};
        for (int32_t tap = 0; tap < n_taps; tap++)
            sum = vec_madd(vec_load_upto(inputs[tap] + i, n - i), vec_load_upto(taps + tap * n + i, n - i),
                           sum);
        vec_store_upto(out + i, sum, n - i);
    }
}

static void convolve_row(float *restrict out, const float *const *inputs, const float *taps, int32_t n_taps,
                         int32_t n) {
    if (n_taps == USUAL_TAPS)
        sum_taps(out, inputs, taps, USUAL_TAPS, n);
    else
        sum_taps(out, inputs, taps, n_taps, n);
}
