/* From floats to any supported type.
 *
 * A group of weights (a block, or a sub-block) is stored as the nearest points of an evenly spaced grid, so
 * encoding means choosing the grid. Several grids near the one that spans the group are tried, each is
 * improved by least squares, and the best is rounded to what the block can store.
 *
 * The trials run side by side, one per vector lane, and each sums in the order of the weights. The bytes
 * therefore do not depend on the compiler or the vector width. */
#include <math.h>

#include "formats/blocks.h"
#include "formats/half.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))

enum {
    N_TRIALS = 8,
    MAX_GROUP_SIZE = 32
};

/* weight = step * level + origin */
typedef struct grid {
    float step, origin;
} grid;

typedef struct group {
    float values[MAX_GROUP_SIZE];
    float importance[MAX_GROUP_SIZE]; /* multiplies each value's squared error */
    float total_importance;
    float min, max;
    int size;
    float lowest, highest; /* levels */
} group;

/* For each trial, sums weighted by importance, of the nearest level l and the residual r, both in steps. */
typedef struct moments {
    float l[N_TRIALS], r[N_TRIALS], ll[N_TRIALS], lr[N_TRIALS], rr[N_TRIALS];
} moments;

static inline float clamp(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

/* Exact below 2^22, and larger values stay large. Unlike rintf, it vectorizes everywhere. */
static inline float round_to_whole(float value) {
    return (value + 0x1.8p23f) - 0x1.8p23f;
}

static inline float reciprocal(float step) {
    return fabsf(step) > 0x1p-40f ? 1 / step : 0;
}

/* Rounding away from zero keeps the largest weight in range even when the scale is subnormal. */
static uint16_t storable_scale(float scale) {
    scale = clamp(scale, -F16_MAX, F16_MAX);
    uint16_t half = f16_from_float(scale);
    return (uint16_t)(half + (fabsf(f16_to_float(half)) < 0.999f * fabsf(scale)));
}

static void load_group(group *g, const float *values, const float *importance, int size, code_format format) {
    /* ggml's kernels negate 8-bit levels, so -128 is left unused. */
    *g = (group){.min = F16_MAX, .max = -F16_MAX, .size = size};
    g->lowest = (float)(format.bits == 8 ? -127 : -format.zero);
    g->highest = (float)((1 << format.bits) - 1 - format.zero);
    float total = 0;
    for (int i = 0; i < size; i++) {
        float value = g->values[i] = clamp(values[i], -F16_MAX, F16_MAX);
        g->min = value < g->min ? value : g->min;
        g->max = value > g->max ? value : g->max;
        total += fabsf(value);
    }
    /* Large weights tend to meet large activations, above all in the output matrix. Finer grids can favour
     * them more for the same cost in plain RMS error, which is 1 to 2% with these factors. */
    float emphasis = format.bits == 4 ? 0.125f : format.bits == 5 ? 0.25f : 1;
    float per_mean = reciprocal(total / (float)size);
    float most = 0;
    for (int i = 0; importance && i < size; i++)
        most = importance[i] > most ? importance[i] : most;
    for (int i = 0; i < size; i++) {
        float relative = g->values[i] * per_mean;
        g->importance[i] = 1 + emphasis * relative * relative;
        if (most > 0)
            g->importance[i] *= clamp(importance[i] / most * 4096, 1, 4096);
        g->total_importance += g->importance[i];
    }
}

/* Inlined, so that each caller pays only for the sums that it uses. */
static ALWAYS_INLINE moments measure(const group *g, const grid trials[N_TRIALS]) {
    float per_step[N_TRIALS], origin[N_TRIALS], lowest = g->lowest, highest = g->highest;
    for (int t = 0; t < N_TRIALS; t++) {
        per_step[t] = reciprocal(trials[t].step);
        origin[t] = trials[t].origin;
    }
    moments sums = {0};
    for (int i = 0; i < g->size; i++) {
        float value = g->values[i], importance = g->importance[i];
#pragma GCC unroll 1 /* else GCC unrolls the loop before it can vectorize it */
        for (int t = 0; t < N_TRIALS; t++) {
            float position = (value - origin[t]) * per_step[t];
            float level = round_to_whole(clamp(position, lowest, highest)), residual = position - level;
            sums.l[t] += importance * level;
            sums.r[t] += importance * residual;
            sums.ll[t] += importance * level * level;
            sums.lr[t] += importance * level * residual;
            sums.rr[t] += importance * residual * residual;
        }
    }
    return sums;
}

/* Fits trial `t`'s grid to the levels that it chose, and returns the error that remains. */
static inline float refit(grid *trial, const group *g, const moments *sums, int t, bool moves_origin) {
    float mean_l = moves_origin ? sums->l[t] / g->total_importance : 0;
    float mean_r = moves_origin ? sums->r[t] / g->total_importance : 0;
    float variance = sums->ll[t] - mean_l * sums->l[t], covariance = sums->lr[t] - mean_l * sums->r[t];
    float slope = variance > 0.25f ? covariance / variance : 0;
    float error = (sums->rr[t] - mean_r * sums->r[t] - slope * covariance) * trial->step * trial->step;
    trial->origin += trial->step * (mean_r - slope * mean_l);
    trial->step += trial->step * slope;
    return error;
}

static ALWAYS_INLINE grid best_refit(const group *g, grid trials[N_TRIALS], bool moves_origin) {
    moments sums = measure(g, trials);
    float errors[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++)
        errors[t] = refit(&trials[t], g, &sums, t, moves_origin);
    int best = 0;
    for (int t = 1; t < N_TRIALS; t++)
        best = errors[t] < errors[best] ? t : best;
    return trials[best];
}

/* The origin is 0. There is one more level below it than above, so the step takes the sign that puts the
 * largest weight at or near the lowest level. */
static grid fit_step(const group *g) {
    /* How far past that level it is tried, in steps. On a fine grid, a wider step costs next to nothing. */
    static const float coarse[N_TRIALS] = {0, 0.25f, -0.25f, 0.5f, -0.5f, 0.8f, -0.8f, -1.15f};
    static const float fine[N_TRIALS] = {0, -0.4f, -0.8f, -1.2f, -1.7f, -2.2f, -2.8f, -3.5f};
    const float *reaches = g->lowest < -16 ? fine : coarse;
    float extreme = g->max > -g->min ? g->max : g->min;
    grid trials[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++)
        trials[t] = (grid){extreme / (g->lowest - reaches[t]), 0};
    return best_refit(g, trials, false);
}

/* Each end of the range from `min` up is tried some way past the grid's end, or short of it. */
static grid fit_step_and_origin(const group *g, float min) {
    static const float overhangs[N_TRIALS][2] = {{0, 0},     {0.35f, 0}, {0, 0.35f},     {0.35f, 0.35f},
                                                 {-0.3f, 0}, {0, -0.3f}, {-0.3f, 0.35f}, {0.35f, -0.3f}};
    if (reciprocal((g->max - min) / (g->highest + 1)) == 0)
        return (grid){0, min};
    grid trials[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++) {
        float below = overhangs[t][0], above = overhangs[t][1];
        float step = (g->max - min) / (g->highest + below + above);
        trials[t] = (grid){step, min + below * step};
    }
    return best_refit(g, trials, true);
}

static void choose_codes(uint8_t *restrict codes, const group *restrict g, grid stored, int zero) {
    float per_step = reciprocal(stored.step), lowest = g->lowest, highest = g->highest;
    for (int i = 0; i < g->size; i++) {
        float level = round_to_whole(clamp((g->values[i] - stored.origin) * per_step, lowest, highest));
        codes[i] = (uint8_t)((int)level + zero);
    }
}

static void encode_flat_block(block_codes *out, const type_info *type, const float *values,
                              const float *importance) {
    group g;
    load_group(&g, values, importance, type->block_size, type->codes);
    grid best = type->codes.has_offset ? fit_step_and_origin(&g, g.min) : fit_step(&g);
    out->scale = storable_scale(best.step);
    out->offset = f16_from_float(clamp(best.origin, -F16_MAX, F16_MAX));
    choose_codes(out->codes, &g, (grid){f16_to_float(out->scale), f16_to_float(out->offset)},
                 type->codes.zero);
}

/* Sub-block `s` can only have whole multiples of the block's `unit` grid: tries those around its ideal. */
static void encode_sub_block(block_codes *out, int s, const group *g, grid ideal, grid unit,
                             code_format format) {
    int n_origins = format.has_offset ? 4 : 1, n_steps = N_TRIALS / n_origins;
    float least = format.has_offset ? 0 : -128, most = format.has_offset ? 63 : 127;
    float first_step = round_to_whole(ideal.step * reciprocal(unit.step) - 0.5f * (float)(n_steps - 1));
    float first_origin =
        round_to_whole(ideal.origin * reciprocal(unit.origin) - 0.5f * (float)(n_origins - 1));
    grid multiples[N_TRIALS], trials[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++) {
        int step_index = t / n_origins, origin_index = t % n_origins;
        float step = clamp(first_step + (float)step_index, least, most);
        /* A step of 0 has no residuals to measure. */
        multiples[t] = (grid){step == 0 ? 1 : step, clamp(first_origin + (float)origin_index, 0, most)};
        trials[t] = (grid){unit.step * multiples[t].step, unit.origin * multiples[t].origin};
    }
    moments sums = measure(g, trials);
    int best = 0;
    float least_error = INFINITY;
    for (int t = 0; t < N_TRIALS; t++) {
        float error = sums.rr[t] * multiples[t].step * multiples[t].step;
        if (error < least_error) {
            least_error = error;
            best = t;
        }
    }
    out->sub_scales[s] = (int8_t)multiples[best].step;
    out->sub_offsets[s] = (int8_t)multiples[best].origin;
    choose_codes(out->codes + s * g->size, g, trials[best], format.zero);
}

/* Sub-scales are 6 bits wide beside sub-offsets, and else signed bytes. Origins cannot be positive. */
static void encode_nested_block(block_codes *out, const type_info *type, const float *values,
                                const float *importance) {
    code_format format = type->codes;
    int n_groups = type->block_size / format.sub_block_size;
    group groups[MAX_SUB_BLOCKS];
    grid ideals[MAX_SUB_BLOCKS], largest = {0, 0};
    for (int s = 0; s < n_groups; s++) {
        group *g = &groups[s];
        load_group(g, values + s * format.sub_block_size,
                   importance ? importance + s * format.sub_block_size : NULL, format.sub_block_size, format);
        ideals[s] = format.has_offset ? fit_step_and_origin(g, g->min < 0 ? g->min : 0) : fit_step(g);
        if (ideals[s].origin > 0)
            ideals[s] = (grid){g->max / g->highest, 0};
        largest.step = fabsf(ideals[s].step) > fabsf(largest.step) ? ideals[s].step : largest.step;
        largest.origin = ideals[s].origin < largest.origin ? ideals[s].origin : largest.origin;
    }
    /* The step is never 0, so that even a block of constants is measured. */
    float step = largest.step / (format.has_offset ? 63.0f : -128.0f);
    out->scale = storable_scale(step == 0 ? 0x1p-24f : step);
    out->offset = storable_scale(-fabsf(largest.origin) / 63);
    grid unit = {f16_to_float(out->scale), f16_to_float(out->offset)};
    for (int s = 0; s < n_groups; s++)
        encode_sub_block(out, s, &groups[s], ideals[s], unit, format);
}

void infer_encode_weighted_row(void *out, const type_info *type, const float *values, const float *importance,
                               size_t n) {
    uint8_t *bytes = out;
    switch (type->type) {
    case TYPE_F32: memcpy(bytes, values, n * sizeof *values); break;
    case TYPE_F16:
        for (size_t i = 0; i < n; i++)
            store_u16(bytes + 2 * i, f16_from_float(values[i]));
        break;
    case TYPE_BF16:
        for (size_t i = 0; i < n; i++)
            store_u16(bytes + 2 * i, bf16_from_float(values[i]));
        break;
    default:
        for (size_t i = 0; i < n; i += (size_t)type->block_size, bytes += type->block_bytes) {
            block_codes block;
            (type->codes.sub_block_size ? encode_nested_block : encode_flat_block)(
                &block, type, values + i, importance ? importance + i : NULL);
            type->pack(bytes, &block);
        }
    }
}

void infer_encode_row(void *out, const type_info *type, const float *values, size_t n) {
    infer_encode_weighted_row(out, type, values, NULL, n);
}
