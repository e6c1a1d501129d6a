/* Fitting for the types whose blocks hold whole steps under the scale of their row. Their weights are
 * rotated, so all matter alike, and a block has so few grids that the likely ones are simply measured. */
#include "formats/fit.h"

enum {
    N_TRIALS = 8, /* side by side, as in encode.c */
    N_SHARED_TRIALS = 16,
    QUAD = 4
};

/* ---- Even levels: W4A8 and W4A4 ---- */

/* Steps are not 0. */
static void keep_best(fit *best, const encoder *e, const float *values, const grid trials[N_TRIALS]) {
    float per_step[N_TRIALS], origin[N_TRIALS], sums[N_TRIALS] = {0};
    for (int t = 0; t < N_TRIALS; t++) {
        per_step[t] = 1 / trials[t].step;
        origin[t] = trials[t].origin;
    }
    for (int i = 0; i < e->group_size; i++) {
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
    return largest_magnitude(values, e->group_size) / -e->lowest;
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
static const float trial_reach = 0.12f;

void infer_fit_tabulate_errors(encoder *e) {
    for (int i = 0; i < N_POSITIONS; i++) {
        const float position = ((float)i + 0.5f) / POSITIONS_PER_LEVEL - MAX_POSITION;
        const float residual = position - nearest_level(e, position, true);
        e->errors[i][0] = e->errors[N_POSITIONS - 1 - i][1] = residual * residual;
    }
}

/* A table suits weights of a certain RMS, but a lone large one must stay within the tabulated errors. Squares
 * are taken in doubles, where those of tiny weights do not vanish. */
static float likely_shared_step(const encoder *e, const float *values) {
    static const float rms_of_levels[] = {[2] = 13.76f, [3] = 12.09f, [4] = 11.16f}; /* by bits */
    const int n = e->n_groups * QUAD;
    double squares = 0;
    for (int i = 0; i < n; i++)
        squares += (double)values[i] * values[i];
    return fmaxf((float)sqrt(squares / n) / rms_of_levels[e->format.bits],
                 largest_magnitude(values, n) / (MAX_POSITION * (1 - trial_reach)));
}

/* The error of a block under one step, if each quad takes the better sign. Bit s of `signs` is quad s's. */
static float measure_shared_step(unsigned *signs, const encoder *e, const float *values, float step) {
    const float per_step = POSITIONS_PER_LEVEL / step;
    int32_t places[MAX_BLOCK_SIZE];
    for (int i = 0; i < e->n_groups * QUAD; i++)
        places[i] = (int32_t)clamp(values[i] * per_step + 0.5f * N_POSITIONS, 0, N_POSITIONS - 1);
    float total = 0;
    *signs = 0;
    for (int s = 0; s < e->n_groups; s++) {
        float sums[2] = {0, 0};
        for (int i = 0; i < QUAD; i++)
            for (int sign = 0; sign < 2; sign++)
                sums[sign] += e->errors[places[s * QUAD + i]][sign];
        total += sums[1] < sums[0] ? sums[1] : sums[0];
        *signs |= (unsigned)(sums[1] < sums[0]) << s;
    }
    return total * step * step;
}

static void fit_shared_step(block_codes *out, const encoder *e, const float *values) {
    const float likely = likely_shared_step(e, values);
    /* No level is 0, so only a step of 0 keeps zeros. */
    float best_step = 0, least_error = 0;
    unsigned best_signs = 0;
    for (int i = 0; i < e->n_groups * QUAD; i++)
        least_error += values[i] * values[i];
    for (int t = 0; t < N_SHARED_TRIALS; t++) {
        const float stretch = 1 + trial_reach * (2 * (float)t / (N_SHARED_TRIALS - 1) - 1);
        const float step = round_to_whole(clamp(likely * stretch, 1, e->most.step));
        unsigned signs;
        const float error = measure_shared_step(&signs, e, values, step);
        if (error < least_error) {
            least_error = error;
            best_step = step;
            best_signs = signs;
        }
    }
    for (int s = 0; s < e->n_groups; s++)
        out->sub_scales[s] = (int8_t)(best_signs >> s & 1 ? -best_step : best_step);
}

/* ---- Both ---- */

float infer_fit_row_scale(const encoder *e, const float *rotated, size_t n) {
    float largest = 0;
    for (size_t i = 0; i < n; i += (size_t)e->n_groups * (size_t)e->group_size)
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
