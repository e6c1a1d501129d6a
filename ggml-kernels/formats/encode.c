/* From floats to any type that can be written.
 *
 * A group of weights (a block, or a sub-block) is stored as the nearest points of a grid: the type's levels,
 * scaled and perhaps shifted. A block is encoded in two steps. Fitting chooses its factors, and so its grids:
 * several near the one that spans a group are tried, each is improved by least squares, and the best is made
 * storable. Rounding then gives each weight a code, and knows only the stored factors.
 *
 * The trials run side by side, one per vector lane, and each sums in the order of the weights. The bytes
 * therefore do not depend on the compiler or the vector width. */
#include "formats/blocks.h"
#include "formats/fit.h"
#include "formats/rotation.h"

enum {
    N_TRIALS = 8, /* in a round */
    N_THOROUGH_ROUNDS = 4,
    HIGHEST_E8M0 = 252 /* with any scale above it, the highest level overflows a float */
};

/* The block that is being fitted. */
typedef struct source {
    const float *weights;
    const float *column_importance; /* NULL if none is known */
    float most_important;
    float values[MAX_BLOCK_SIZE], importance[MAX_BLOCK_SIZE]; /* hold the groups */
} source;

typedef struct group {
    const float *values;
    const float *importance; /* multiplies each value's squared error; at least 1 */
    float total_importance;
    float min, max;
} group;

/* For each trial, sums weighted by importance, of the nearest level l and the residual r, both in steps. */
typedef struct moments {
    float l[N_TRIALS], r[N_TRIALS], ll[N_TRIALS], lr[N_TRIALS], rr[N_TRIALS];
} moments;

/* ---- Levels ---- */

static void index_levels(encoder *e) {
    const int8_t *levels = e->format.levels;
    e->lowest = e->highest = 0;
    for (int code = 0; code < 1 << e->format.bits; code++) {
        e->lowest = fminf(e->lowest, levels[code]);
        e->highest = fmaxf(e->highest, levels[code]);
    }
    for (int h = 0; h <= half_step_at(e->highest, e->lowest, e->highest); h++) {
        float middle = e->lowest + (float)h / 2 + 0.25f;
        int nearest = 0;
        for (int code = 1; code < 1 << e->format.bits; code++)
            if (fabsf((float)levels[code] - middle) < fabsf((float)levels[nearest] - middle))
                nearest = code;
        e->nearest_codes[h] = (uint8_t)nearest;
        e->nearest_levels[h] = levels[nearest];
    }
}

/* Sub-scales are unsigned beside sub-offsets, and else signed. */
static void find_factor_range(encoder *e) {
    const float n_values = (float)(1 << e->format.sub_scale_bits);
    if (e->format.shares_step) {
        e->least = (grid){-127, 0};
        e->most = (grid){127, 0};
    } else if (e->format.scales == SCALE_ROW) {
        e->least = (grid){e->format.has_offset ? 1 : -15, 0};
        e->most = (grid){16, e->format.has_offset ? 15 : 0};
    } else {
        e->least = (grid){e->format.has_offset ? 0 : -n_values / 2, 0};
        e->most = (grid){e->least.step + n_values - 1, e->format.has_offset ? n_values - 1 : 0};
    }
}

void infer_fit_start(encoder *e, const type_info *type, bool has_importance) {
    code_format format = e->format = type->codes;
    e->group_size = format.sub_block_size ? format.sub_block_size : type->block_size;
    e->n_groups = type->block_size / e->group_size;
    e->has_importance = has_importance;
    /* Few levels, uneven levels and uneven importance all move the best grid further from the obvious one. */
    e->n_rounds = format.bits < 4 || format.levels || has_importance ? N_THOROUGH_ROUNDS : 1;
    e->lowest = (float)-format.zero;
    e->highest = (float)((1 << format.bits) - 1 - format.zero);
    if (format.is_symmetric) {
        e->highest = fminf(e->highest, -e->lowest);
        e->lowest = -e->highest;
    }
    if (format.levels)
        index_levels(e);
    if (format.shares_step)
        infer_fit_tabulate_errors(e);
    find_factor_range(e);
    e->gap = format.levels ? (e->highest - e->lowest) / (float)((1 << format.bits) - 1) : 1;
    /* Else one important weight could drag the grid's end far from those that calibration never saw used.
     * Trials with an offset stray less far, which leaves more room. */
    float n_gaps = format.has_offset ? 3 : 1;
    e->max_stretch = has_importance ? n_gaps * e->gap / fmaxf(-e->lowest, e->highest) : INFINITY;
}

/* ---- Fitting a group ---- */

static group load_group(source *block, const encoder *e, int first) {
    float *values = block->values + first, *importance = block->importance + first;
    group g = {values, importance, .min = F16_MAX, .max = -F16_MAX};
    float total = 0;
    for (int i = 0; i < e->group_size; i++) {
        float value = values[i] = clamp(block->weights[first + i], -F16_MAX, F16_MAX);
        g.min = value < g.min ? value : g.min;
        g.max = value > g.max ? value : g.max;
        total += fabsf(value);
    }
    /* Large weights tend to meet large activations, above all in the output matrix. Finer grids can favour
     * them more for the same cost in plain RMS error, which is 1 to 2% with these factors. Measured
     * importance leaves less to guess. */
    float emphasis = e->has_importance || e->format.bits <= 4 ? 0.125f : e->format.bits == 5 ? 0.25f : 1;
    float per_mean = reciprocal(total / (float)e->group_size);
    for (int i = 0; i < e->group_size; i++) {
        float relative = values[i] * per_mean;
        importance[i] = 1 + emphasis * relative * relative;
        /* The floor keeps the sums precise, and lets a column that never fired count for something. */
        if (block->column_importance)
            importance[i] *=
                clamp(block->column_importance[first + i] / block->most_important * 0x1p16f, 1, 0x1p16f);
        g.total_importance += importance[i];
    }
    return g;
}

static ALWAYS_INLINE moments sum_moments(const encoder *e, const group *g, const grid trials[N_TRIALS],
                                         bool has_table) {
    float per_step[N_TRIALS], origin[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++) {
        per_step[t] = reciprocal(trials[t].step);
        origin[t] = trials[t].origin;
    }
    moments sums = {0};
    for (int i = 0; i < e->group_size; i++) {
        float value = g->values[i], importance = g->importance[i];
#pragma GCC unroll 1 /* else GCC unrolls the loop before it can vectorize it */
        for (int t = 0; t < N_TRIALS; t++) {
            float position = (value - origin[t]) * per_step[t];
            float level = nearest_level(e, position, has_table), residual = position - level;
            sums.l[t] += importance * level;
            sums.r[t] += importance * residual;
            sums.ll[t] += importance * level * level;
            sums.lr[t] += importance * level * residual;
            sums.rr[t] += importance * residual * residual;
        }
    }
    return sums;
}

/* Inlined, so that each caller pays only for the sums that it uses. */
static ALWAYS_INLINE moments measure(const encoder *e, const group *g, const grid trials[N_TRIALS]) {
    return e->format.levels ? sum_moments(e, g, trials, true) : sum_moments(e, g, trials, false);
}

static inline int index_of_least(const float errors[N_TRIALS]) {
    int best = 0;
    for (int t = 1; t < N_TRIALS; t++)
        best = errors[t] < errors[best] ? t : best;
    return best;
}

/* Fits trial `t`'s grid to the levels that it chose, and returns the error that remains. */
static inline float refit(grid *trial, const encoder *e, const group *g, const moments *sums, int t,
                          bool moves_origin) {
    float mean_l = moves_origin ? sums->l[t] / g->total_importance : 0;
    float mean_r = moves_origin ? sums->r[t] / g->total_importance : 0;
    float variance = sums->ll[t] - mean_l * sums->l[t], covariance = sums->lr[t] - mean_l * sums->r[t];
    float noise =
        clamp(0x1p-18f * sums->ll[t], 0.25f, INFINITY); /* left by rounding if all levels are equal */
    float slope = variance > noise ? covariance / variance : 0;
    slope = fabsf(slope) <= e->max_stretch ? slope : 0;
    float error = (sums->rr[t] - mean_r * sums->r[t] - slope * covariance) * trial->step * trial->step;
    trial->origin += trial->step * (mean_r - slope * mean_l);
    trial->step += trial->step * slope;
    return error;
}

static ALWAYS_INLINE void keep_best_refit(fit *best, const encoder *e, const group *g, grid trials[N_TRIALS],
                                          bool moves_origin) {
    moments sums = measure(e, g, trials);
    float errors[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++)
        errors[t] = refit(&trials[t], e, g, &sums, t, moves_origin);
    int t = index_of_least(errors);
    if (errors[t] < best->error)
        *best = (fit){trials[t], errors[t]};
}

/* The origin is 0. The lowest level is the furthest from it, so the step takes the sign that puts the largest
 * weight at or near that level. The last round tries the other end. */
static grid fit_step(const encoder *e, const group *g) {
    /* How far past the end it is tried, in strides. On a fine grid, a wider step costs next to nothing. */
    static const float coarse[N_THOROUGH_ROUNDS][N_TRIALS] = {
        {0, 0.25f, -0.25f, 0.5f, -0.5f, 0.8f, -0.8f, -1.15f},
        {0.12f, -0.12f, 0.37f, -0.37f, 0.65f, -0.65f, -1, -1.4f},
        {1, 1.2f, 1.45f, 1.75f, 2.1f, 2.6f, 3.2f, 4},
        {0, 0.2f, -0.2f, 0.4f, -0.4f, 0.7f, -0.7f, 1.1f}};
    static const float fine[N_THOROUGH_ROUNDS][N_TRIALS] = {
        {0, -0.4f, -0.8f, -1.2f, -1.7f, -2.2f, -2.8f, -3.5f},
        {0.2f, -0.2f, -0.6f, -1, -1.45f, -1.95f, -2.5f, -3.15f},
        {0.4f, 0.7f, 1, 1.5f, -4, -4.5f, -5, -5.5f},
        {0.3f, -0.1f, -0.5f, -0.9f, -1.3f, -1.8f, -2.4f, -3}};
    float extreme = g->max > -g->min ? g->max : g->min;
    float stride = e->format.bits == 2 ? 0.5f : e->gap; /* a whole step would be half of that grid */
    fit best = {.error = INFINITY};
    for (int round = 0; round < e->n_rounds; round++) {
        const float *reaches = e->format.bits > 5 ? fine[round] : coarse[round];
        float end = round == N_THOROUGH_ROUNDS - 1 ? e->highest : e->lowest, outward = copysignf(stride, end);
        grid trials[N_TRIALS];
        for (int t = 0; t < N_TRIALS; t++)
            trials[t] = (grid){extreme / (end + outward * reaches[t]), 0};
        keep_best_refit(&best, e, g, trials, false);
    }
    return best.grid;
}

/* Each end of the range from `min` up is tried some way past the grid's end, or short of it. */
static grid fit_step_and_origin(const encoder *e, const group *g, float min) {
    /* clang-format off */
    static const float overhangs[N_THOROUGH_ROUNDS][N_TRIALS][2] = { /* below and above, in steps */
        {{0, 0},          {0.35f, 0},      {0, 0.35f},      {0.35f, 0.35f},
         {-0.3f, 0},      {0, -0.3f},      {-0.3f, 0.35f},  {0.35f, -0.3f}},
        {{-0.3f, -0.3f},  {0.17f, 0.17f},  {-0.15f, 0.17f}, {0.17f, -0.15f},
         {0.7f, 0},       {0, 0.7f},       {-0.65f, 0},     {0, -0.65f}},
        {{0.7f, 0.35f},   {0.35f, 0.7f},   {0.7f, -0.3f},   {-0.3f, 0.7f},
         {-0.65f, 0.35f}, {0.35f, -0.65f}, {-0.65f, -0.3f}, {-0.3f, -0.65f}},
        {{0.7f, 0.7f},    {1.1f, 0},       {0, 1.1f},       {-1, 0},
         {0, -1},         {1.6f, 0.2f},    {0.2f, 1.6f},    {-0.15f, -0.15f}}};
    /* clang-format on */
    if (reciprocal((g->max - min) / (e->highest + 1)) == 0)
        return (grid){0, min};
    fit best = {.error = INFINITY};
    for (int round = 0; round < e->n_rounds; round++) {
        grid trials[N_TRIALS];
        for (int t = 0; t < N_TRIALS; t++) {
            float below = overhangs[round][t][0], above = overhangs[round][t][1];
            float step = (g->max - min) / (e->highest + below + above);
            trials[t] = (grid){step, min + below * step};
        }
        keep_best_refit(&best, e, g, trials, true);
    }
    return best.grid;
}

/* Storable grids are measured as they are. Returns the best of these multiples of `unit`. */
static ALWAYS_INLINE grid best_multiple(const encoder *e, const group *g, const grid multiples[N_TRIALS],
                                        grid unit) {
    grid trials[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++)
        trials[t] = (grid){unit.step * multiples[t].step, unit.origin * multiples[t].origin};
    moments sums = measure(e, g, trials);
    float errors[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++)
        errors[t] = sums.rr[t] * multiples[t].step * multiples[t].step;
    return multiples[index_of_least(errors)];
}

/* ---- Fitting a block ---- */

/* Rounding away from zero keeps the largest weight in range even when the scale is subnormal. */
static uint16_t storable_scale(float scale) {
    scale = clamp(scale, -F16_MAX, F16_MAX);
    uint16_t half = f16_from_float(scale);
    return (uint16_t)(half + (fabsf(f16_to_float(half)) < 0.999f * fabsf(scale)));
}

static void fit_flat_block(block_codes *out, const encoder *e, source *block) {
    group g = load_group(block, e, 0);
    grid best = e->format.has_offset ? fit_step_and_origin(e, &g, g.min) : fit_step(e, &g);
    out->scale = storable_scale(best.step);
    out->offset = nearest_half(best.origin);
}

/* Such a scale has the whole range of a float, which the sums lack, so the largest value is first brought
 * into [1/2, 1). */
static void fit_power_of_2(block_codes *out, const encoder *e, source *block) {
    int exponent;
    frexpf(largest_magnitude(block->weights, e->group_size), &exponent);
    for (int i = 0; i < e->group_size; i++)
        block->values[i] = ldexpf(block->weights[i], -exponent);
    block->weights = block->values;
    group g = load_group(block, e, 0);
    const int bias = 127 + e->format.scale_shift + exponent; /* the byte for a step of 1 */

    grid steps[N_TRIALS]; /* from that which puts it between 8 and 16, around the highest level of 12 */
    for (int t = 0; t < N_TRIALS; t++)
        steps[t] = (grid){ldexpf(1, (int)clamp((float)(bias - 4 + t), 0, HIGHEST_E8M0) - bias), 0};
    out->scale = (uint16_t)(bias + ilogbf(best_multiple(e, &g, steps, (grid){1, 0}).step));
}

/* Sub-block `s` can only have whole multiples of the block's `unit` grid: tries those around its ideal. */
static void fit_sub_block(block_codes *out, int s, const encoder *e, const group *g, grid ideal, grid unit) {
    bool has_offset = e->format.has_offset;
    int n_origins = has_offset ? 4 : 1, n_steps = N_TRIALS / n_origins;
    float least = e->least.step, most = e->most.step;

    float first_step = round_to_whole(ideal.step * reciprocal(unit.step) - 0.5f * (float)(n_steps - 1));
    float first_origin =
        round_to_whole(ideal.origin * reciprocal(unit.origin) - 0.5f * (float)(n_origins - 1));
    grid multiples[N_TRIALS];
    for (int t = 0; t < N_TRIALS; t++) {
        int step_index = t / n_origins, origin_index = t % n_origins;
        float step = clamp(first_step + (float)step_index, least, most);
        /* A step of 0 has no residuals to measure. */
        multiples[t] = (grid){step == 0 ? 1 : step, clamp(first_origin + (float)origin_index, 0, most)};
    }
    grid best = best_multiple(e, g, multiples, unit);
    /* A table may have no level at 0, and then only a step of 0 keeps zeros. */
    if (e->format.levels && fmaxf(g->max, -g->min) < fabsf(unit.step) / 2)
        best.step = 0;
    out->sub_scales[s] = (int8_t)best.step;
    out->sub_offsets[s] = (int8_t)best.origin;
}

/* Once levels and sub-block factors are chosen, a weight is scale * a + offset * b. Least squares then moves
 * the two toward the weights that matter most. */
static void refit_unit(block_codes *block, const encoder *e, const group *groups, grid unit) {
    double aa = 0, ab = 0, bb = 0, ar = 0, br = 0; /* r is the residual */
    for (int s = 0; s < e->n_groups; s++) {
        grid stored = stored_grid(&e->format, block, s);
        float per_step = reciprocal(stored.step);
        for (int i = 0; i < e->group_size; i++) {
            float above_origin = groups[s].values[i] - stored.origin;
            double level = nearest_level(e, above_origin * per_step, e->format.levels != NULL);
            double a = block->sub_scales[s] * level, b = e->format.has_offset ? block->sub_offsets[s] : 0;
            double r = above_origin - stored.step * level, importance = groups[s].importance[i];
            aa += importance * a * a;
            ab += importance * a * b;
            bb += importance * b * b;
            ar += importance * a * r;
            br += importance * b * r;
        }
    }
    double determinant = aa * bb - ab * ab;
    grid change = {0, 0};
    if (determinant > 1e-4 * aa * bb)
        change =
            (grid){(float)((ar * bb - br * ab) / determinant), (float)((br * aa - ar * ab) / determinant)};
    else if (aa > 0)
        change.step = (float)(ar / aa);
    if (fabsf(change.step) <= e->max_stretch * fabsf(unit.step) && fabsf(change.origin) <= fabsf(unit.step)) {
        block->scale = nearest_half(unit.step + change.step);
        block->offset = nearest_half(unit.origin + change.origin);
    }
}

/* Origins cannot be positive. */
static void fit_nested_block(block_codes *out, const encoder *e, source *block) {
    group groups[MAX_SUB_BLOCKS];
    grid ideals[MAX_SUB_BLOCKS], largest = {0, 0};
    for (int s = 0; s < e->n_groups; s++) {
        groups[s] = load_group(block, e, s * e->group_size);
        const group *g = &groups[s];
        ideals[s] =
            e->format.has_offset ? fit_step_and_origin(e, g, g->min < 0 ? g->min : 0) : fit_step(e, g);
        if (ideals[s].origin > 0)
            ideals[s] = (grid){g->max / e->highest, 0};
        largest.step = fabsf(ideals[s].step) > fabsf(largest.step) ? ideals[s].step : largest.step;
        largest.origin = ideals[s].origin < largest.origin ? ideals[s].origin : largest.origin;
    }
    /* The step is never 0, so that even a block of constants is measured. */
    float extreme = e->format.has_offset ? e->most.step : e->least.step, step = largest.step / extreme;
    out->scale = storable_scale(step == 0 ? 0x1p-24f : step);
    out->offset = storable_scale(-fabsf(largest.origin / extreme));
    grid unit = {f16_to_float(out->scale), f16_to_float(out->offset)};
    for (int s = 0; s < e->n_groups; s++)
        fit_sub_block(out, s, e, &groups[s], ideals[s], unit);
    if (e->has_importance)
        refit_unit(out, e, groups, unit);
}

void infer_fit_block(block_codes *out, const encoder *e, const float *weights, const float *importance) {
    source block;
    block.weights = weights;
    block.most_important = importance ? largest_magnitude(importance, e->n_groups * e->group_size) : 0;
    block.column_importance = block.most_important > 0 ? importance : NULL;
    if (e->format.scales == SCALE_ROW)
        infer_fit_steps(out, e, weights);
    else if (e->format.sub_block_size)
        fit_nested_block(out, e, &block);
    else if (e->format.scales == SCALE_E8M0)
        fit_power_of_2(out, e, &block);
    else
        fit_flat_block(out, e, &block);
}

grid infer_fit_unit(const encoder *e, const block_codes *block) {
    if (!e->format.sub_block_size)
        return (grid){0, 0};
    if (e->format.scales == SCALE_ROW)
        return (grid){1, 1};
    return (grid){f16_to_float(block->scale), e->format.has_offset ? f16_to_float(block->offset) : 0};
}

grid infer_fit_store(block_codes *block, int s, const encoder *e, grid wanted) {
    if (e->format.shares_step) {
        block->sub_scales[s] = (int8_t)copysignf(block->sub_scales[s], wanted.step);
    } else if (e->format.sub_block_size) {
        const grid unit = infer_fit_unit(e, block);
        block->sub_scales[s] =
            (int8_t)round_to_whole(clamp(wanted.step * reciprocal(unit.step), e->least.step, e->most.step));
        block->sub_offsets[s] = (int8_t)round_to_whole(
            clamp(wanted.origin * reciprocal(unit.origin), e->least.origin, e->most.origin));
    } else if (e->format.scales == SCALE_E8M0) {
        int exponent;
        frexpf(wanted.step * 0.70710678f, &exponent);
        block->scale = (uint16_t)clamp((float)(127 + e->format.scale_shift + exponent), 0, HIGHEST_E8M0);
    } else {
        block->scale = nearest_half(wanted.step);
        block->offset = nearest_half(wanted.origin);
    }
    return stored_grid(&e->format, block, s);
}

/* ---- Rows ---- */

static void encode_blocks(uint8_t *out, const type_info *type, const encoder *e, const float *values,
                          const float *importance, size_t n) {
    for (size_t i = 0; i < n; i += (size_t)type->block_size, out += type->block_bytes) {
        block_codes block;
        infer_fit_block(&block, e, values + i, importance ? importance + i : NULL);
        for (int s = 0, first = 0; s < e->n_groups; s++, first += e->group_size)
            round_to_grid(block.codes + first, e, values + i + first, e->group_size,
                          stored_grid(&e->format, &block, s));
        type->pack(out, &block);
    }
}

/* Rotates as much of the `n_left` values as fits, and returns how many that is. */
static size_t rotate_piece(float out[MAX_ROTATION_SPAN], const float *values, size_t n_left) {
    const size_t n = n_left < MAX_ROTATION_SPAN ? n_left : MAX_ROTATION_SPAN;
    for (size_t i = 0; i < n; i++)
        out[i] = clamp(values[i], -F16_MAX, F16_MAX);
    rotate_row(out, out, n);
    return n;
}

/* Rotating twice is cheap beside the fitting, and saves a buffer as long as the row. */
static void encode_rotated_row(uint8_t *out, const type_info *type, const encoder *e, const float *values,
                               size_t n) {
    float piece[MAX_ROTATION_SPAN] = {0}, scale = 0;
    for (size_t first = 0; first < n; first += MAX_ROTATION_SPAN)
        scale = fmaxf(scale, infer_fit_row_scale(e, piece, rotate_piece(piece, values + first, n - first)));
    memcpy(out, &scale, sizeof scale);
    const float per_scale = scale > 0 ? 1 / scale : 0;
    for (size_t first = 0; first < n; first += MAX_ROTATION_SPAN) {
        const size_t n_rotated = rotate_piece(piece, values + first, n - first);
        for (size_t i = 0; i < n_rotated; i++)
            piece[i] *= per_scale;
        encode_blocks(out + type_row_bytes(type, first), type, e, piece, NULL, n_rotated);
    }
}

static void encode_quantized_row(uint8_t *out, const type_info *type, const float *values,
                                 const float *importance, size_t n) {
    encoder e;
    infer_fit_start(&e, type, importance != NULL);
    if (type->is_rotated)
        encode_rotated_row(out, type, &e, values, n);
    else
        encode_blocks(out, type, &e, values, importance, n);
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
    default: encode_quantized_row(bytes, type, values, importance, n);
    }
}

void infer_encode_row(void *out, const type_info *type, const float *values, size_t n) {
    infer_encode_weighted_row(out, type, values, NULL, n);
}
