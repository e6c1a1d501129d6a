/* Fitting for the types whose blocks hold small integer steps under the scale of their row. Their weights are
 * rotated, so all matter alike, and there are so few grids that the likely ones are simply measured. */
#include "formats/fit.h"

enum {
    N_TRIALS = 8 /* side by side, as in encode.c */
};

/* The error of each grid. Steps are not 0. */
static ALWAYS_INLINE void measure(float errors[N_TRIALS], const encoder *e, const float *values,
                                  const grid trials[N_TRIALS], bool has_table) {
    float per_step[N_TRIALS], origin[N_TRIALS], sums[N_TRIALS] = {0};
    for (int t = 0; t < N_TRIALS; t++) {
        per_step[t] = 1 / trials[t].step;
        origin[t] = trials[t].origin;
    }
    for (int i = 0; i < e->group_size; i++) {
#pragma GCC unroll 1
        for (int t = 0; t < N_TRIALS; t++) {
            float position = (values[i] - origin[t]) * per_step[t];
            float residual = position - nearest_level(e, position, has_table);
            sums[t] += residual * residual;
        }
    }
    for (int t = 0; t < N_TRIALS; t++)
        errors[t] = sums[t] * trials[t].step * trials[t].step;
}

static void keep_best(fit *best, const encoder *e, const float *values, const grid trials[N_TRIALS]) {
    float errors[N_TRIALS];
    measure(errors, e, values, trials, false);
    for (int t = 0; t < N_TRIALS; t++)
        if (errors[t] < best->error)
            *best = (fit){trials[t], errors[t]};
}

/* The step that is best on average for values with this largest magnitude. */
static float likely_step(const encoder *e, const float *values) {
    return largest_magnitude(values, e->group_size) / 8;
}

static grid fit_step_and_offset(const encoder *e, const float *values) {
    const float first = clamp(round_to_whole(likely_step(e, values) - 1.5f), 1, 13);
    fit best = {{1, 0}, INFINITY};
    for (int round = 0; round < 4; round++) {
        grid trials[N_TRIALS];
        for (int t = 0; t < N_TRIALS; t++)
            trials[t] = (grid){first + (float)round, (float)(2 * t)};
        keep_best(&best, e, values, trials);
    }
    return best.grid;
}

static grid fit_signed_step(const encoder *e, const float *values) {
    const float first = clamp(round_to_whole(likely_step(e, values) - 1.5f), 1, 13);
    grid trials[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++) {
        const float step = first + (float)(t >> 1);
        trials[t] = (grid){t & 1 ? fmaxf(-step, -15) : step, 0};
    }
    fit best = {{1, 0}, INFINITY};
    keep_best(&best, e, values, trials);
    return best.grid;
}

float infer_fit_row_scale(const encoder *e, const float *rotated, size_t n) {
    float largest = 0;
    for (size_t i = 0; i < n; i += (size_t)e->group_size)
        largest = fmaxf(largest, likely_step(e, rotated + i));
    return largest < 0x1p-100f ? 0 : largest / 16;
}

void infer_fit_steps(block_codes *out, const encoder *e, const float *values) {
    const grid best = e->format.has_offset ? fit_step_and_offset(e, values) : fit_signed_step(e, values);
    out->sub_scales[0] = (int8_t)best.step;
    out->sub_offsets[0] = (int8_t)best.origin;
}
