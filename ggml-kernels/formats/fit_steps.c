/* Fitting for the types whose blocks hold whole steps under the scale of their row. Their weights are
 * rotated, so all matter alike, and a block has so few grids that the likely ones are simply measured. */
#include "formats/fit.h"

enum {
    N_TRIALS = 8, /* side by side, as in encode.c */
    N_SHARED_TRIALS = 16,
    BLOCK_SIZE = 64,
    N_QUADS = BLOCK_SIZE / 4
};

/* ---- Even levels: W4A8 and W4A4 ---- */

/* Steps are not 0. */
static void keep_best(fit *best, const encoder *e, const float *values, const grid trials[N_TRIALS]) {
    float per_step[N_TRIALS], origin[N_TRIALS], sums[N_TRIALS] = {0};
    for (int t = 0; t < N_TRIALS; t++) {
        per_step[t] = 1 / trials[t].step;
        origin[t] = trials[t].origin;
    }
    for (int i = 0; i < BLOCK_SIZE; i++) {
#pragma GCC unroll 1
        for (int t = 0; t < N_TRIALS; t++) {
            float position = (values[i] - origin[t]) * per_step[t];
            float residual = position - nearest_level(e, position, false);
            sums[t] += residual * residual;
        }
    }
    for (int t = 0; t < N_TRIALS; t++) {
        const float error = sums[t] * trials[t].step * trials[t].step;
        if (error < best->error)
            *best = (fit){trials[t], error};
    }
}

static float likely_even_step(const encoder *e, const float *values) {
    return largest_magnitude(values, BLOCK_SIZE) / -e->lowest;
}

/* Tries the four steps around the likely one, with every other offset, or with both signs. */
static void fit_even_step(block_codes *out, const encoder *e, const float *values) {
    const float first = clamp(round_to_whole(likely_even_step(e, values) - 1.5f), 1, e->most.step - 3);
    fit best = {{1, 0}, INFINITY};
    grid trials[N_TRIALS];
    if (e->format.has_offset) {
        for (int round = 0; round < 4; round++) {
            for (int t = 0; t < N_TRIALS; t++)
                trials[t] = (grid){first + (float)round, (float)(2 * t)};
            keep_best(&best, e, values, trials);
        }
    } else {
        for (int t = 0; t < N_TRIALS; t++) {
            const float step = first + (float)(t >> 1);
            trials[t] = (grid){t & 1 ? fmaxf(-step, e->least.step) : step, 0};
        }
        keep_best(&best, e, values, trials);
    }
    out->sub_scales[0] = (int8_t)best.grid.step;
    out->sub_offsets[0] = (int8_t)best.grid.origin;
}

/* ---- A table, and a sign for each quad: HIGGS ---- */

/* The trials reach this far to either side of the likely step. */
static const float trial_reach = 0.25f;

void infer_fit_tabulate_errors(encoder *e) {
    for (int i = 0; i < N_POSITIONS; i++) {
        const float position = ((float)i + 0.5f) / POSITIONS_PER_LEVEL - MAX_POSITION;
        const float residual = position - nearest_level(e, position, true);
        e->errors[i][0] = e->errors[N_POSITIONS - 1 - i][1] = residual * residual;
    }
}

/* In doubles, where the squares of tiny weights do not vanish. */
static double sum_of_squares(const float *values) {
    double total = 0;
    for (int i = 0; i < BLOCK_SIZE; i++)
        total += (double)values[i] * values[i];
    return total;
}

/* A table suits weights of a certain RMS, but a lone large one must stay within the tabulated errors. */
static float likely_shared_step(const encoder *e, const float *values) {
    static const float rms_of_levels[] = {[2] = 13.76f, [3] = 12.09f, [4] = 11.16f}; /* by bits */
    return fmaxf((float)sqrt(sum_of_squares(values) / BLOCK_SIZE) / rms_of_levels[e->format.bits],
                 largest_magnitude(values, BLOCK_SIZE) / (MAX_POSITION * (1 - trial_reach)));
}

/* The squared error of each quad under either sign, in steps. */
static ALWAYS_INLINE void measure_quads(float errors[N_QUADS][2], const encoder *e, const float *values,
                                        float step) {
    const float per_step = POSITIONS_PER_LEVEL / step;
    int32_t places[BLOCK_SIZE];
    for (int i = 0; i < BLOCK_SIZE; i++)
        places[i] = (int32_t)clamp(values[i] * per_step + 0.5f * N_POSITIONS, 0, N_POSITIONS - 1);
    for (int s = 0, i = 0; s < N_QUADS; s++, i += 4) {
        const float *a = e->errors[places[i]], *b = e->errors[places[i + 1]];
        const float *c = e->errors[places[i + 2]], *d = e->errors[places[i + 3]];
        errors[s][0] = (a[0] + b[0]) + (c[0] + d[0]);
        errors[s][1] = (a[1] + b[1]) + (c[1] + d[1]);
    }
}

static void fit_shared_step(block_codes *out, const encoder *e, const float *values) {
    const float likely = likely_shared_step(e, values);
    float errors[N_QUADS][2];
    fit best = {{0, 0}, (float)sum_of_squares(values)}; /* no level is 0, so only a step of 0 keeps zeros */
    for (int t = 0; t < N_SHARED_TRIALS; t++) {
        const float stretch = 1 + trial_reach * (2 * (float)t / (N_SHARED_TRIALS - 1) - 1);
        const float step = round_to_whole(clamp(likely * stretch, 1, e->most.step));
        measure_quads(errors, e, values, step);
        float total = 0;
        for (int s = 0; s < N_QUADS; s++)
            total += errors[s][0] < errors[s][1] ? errors[s][0] : errors[s][1];
        if (total * step * step < best.error)
            best = (fit){{step, 0}, total * step * step};
    }
    const float step = best.grid.step;
    measure_quads(errors, e, values, step > 0 ? step : 1);
    for (int s = 0; s < N_QUADS; s++)
        out->sub_scales[s] = (int8_t)copysignf(step, errors[s][1] - errors[s][0]);
}

/* ---- Both ---- */

float infer_fit_row_scale(const encoder *e, const float *rotated, size_t n) {
    float largest = 0;
    for (size_t i = 0; i < n; i += BLOCK_SIZE)
        largest =
            fmaxf(largest, e->format.shares_step ? (1 + trial_reach) * likely_shared_step(e, rotated + i)
                                                 : likely_even_step(e, rotated + i));
    return largest < 0x1p-100f ? 0 : largest / e->most.step;
}

void infer_fit_steps(block_codes *out, const encoder *e, const float *values) {
    if (e->format.shares_step)
        fit_shared_step(out, e, values);
    else
        fit_even_step(out, e, values);
}
