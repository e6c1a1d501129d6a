/* The encoder's steps, for code that rounds weights in its own way. A row is encoded so:
 *
 * 1. If the type is rotated, rotate_row turns it.
 * 2. If its scales are SCALE_ROW, infer_fit_row_scale gives the row's header, and the row is divided by that.
 * 3. infer_fit_block chooses each block's factors, and so its grids.
 * 4. Each weight is rounded to its stored_grid, and the type's `pack` stores the block. */
#ifndef INFER_FORMATS_FIT_H
#define INFER_FORMATS_FIT_H

#include <math.h>

#include "formats/formats.h"
#include "formats/half.h"

#ifndef ALWAYS_INLINE
#define ALWAYS_INLINE inline __attribute__((always_inline))
#endif

enum {
    N_HALF_STEPS = 512, /* across the range of a table's levels */
    MAX_POSITION = 64,  /* in levels */
    POSITIONS_PER_LEVEL = 8,
    N_POSITIONS = 2 * MAX_POSITION * POSITIONS_PER_LEVEL
};

/* weight = step * level + origin */
typedef struct grid {
    float step, origin;
} grid;

typedef struct fit {
    grid grid;
    float error;
} fit;

/* What all blocks of a row share. */
typedef struct encoder {
    code_format format;
    int group_size, n_groups;
    bool has_importance;
    int n_rounds;
    float lowest, highest; /* levels */
    float gap;             /* between levels, on average */
    float max_stretch;     /* the share by which least squares may change a step */
    grid least, most;      /* the range of a sub-block's factors */
    /* With a table of levels, the nearest to each half step from `lowest` up. Levels are whole numbers, so
     * the nearest changes only at a half step. */
    uint8_t nearest_codes[N_HALF_STEPS];
    float nearest_levels[N_HALF_STEPS];
    /* With a shared step, the squared error at positions from -MAX_POSITION up, under either sign. */
    float errors[N_POSITIONS][2];
} encoder;

void infer_fit_start(encoder *e, const type_info *type, bool has_importance);

/* 0 for a row that is all but zero, whose weights then count as zeros. The scale of a row is the largest of
 * those of its pieces, cut between blocks. */
float infer_fit_row_scale(const encoder *e, const float *rotated, size_t n);

/* Sets all of `out` but its codes. `importance` may be NULL. */
void infer_fit_block(block_codes *out, const encoder *e, const float *weights, const float *importance);

/* The grid of which a sub-block's are whole multiples. Zero for a type without sub-blocks. */
grid infer_fit_unit(const encoder *e, const block_codes *block);

/* Gives a fitted block's sub-block `s`, or a block without any, the storable grid nearest to `wanted`, and
 * returns that. Of a shared step, only the sign changes. */
grid infer_fit_store(block_codes *block, int s, const encoder *e, grid wanted);

/* What infer_fit_start does for a shared step, and infer_fit_block for SCALE_ROW. */
void infer_fit_tabulate_errors(encoder *e);
void infer_fit_steps(block_codes *out, const encoder *e, const float *values);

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

static inline float largest_magnitude(const float *values, int n) {
    float largest = 0;
    for (int i = 0; i < n; i++)
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    return largest;
}

static inline uint16_t nearest_half(float value) {
    return f16_from_float(clamp(value, -F16_MAX, F16_MAX));
}

/* ---- Rounding ---- */

static inline grid stored_grid(const code_format *format, const block_codes *block, int s) {
    return (grid){infer_decode_scale(format, block, s), infer_decode_offset(format, block, s)};
}

static inline int half_step_at(float position, float lowest, float highest) {
    return (int)(2 * (clamp(position, lowest, highest) - lowest));
}

static ALWAYS_INLINE float nearest_level(const encoder *e, float position, bool has_table) {
    return has_table ? e->nearest_levels[half_step_at(position, e->lowest, e->highest)]
                     : round_to_whole(clamp(position, e->lowest, e->highest));
}

static inline void round_to_grid(uint8_t *restrict codes, const encoder *restrict e,
                                 const float *restrict values, int n, grid stored) {
    float per_step = reciprocal(stored.step), lowest = e->lowest, highest = e->highest;
    if (e->format.levels) {
        for (int i = 0; i < n; i++) { /* a power of 2 may be too small for a reciprocal */
            float position = stored.step == 0 ? 0 : values[i] / stored.step;
            codes[i] = e->nearest_codes[half_step_at(position, lowest, highest)];
        }
        return;
    }
    for (int i = 0; i < n; i++) {
        float position = (clamp(values[i], -F16_MAX, F16_MAX) - stored.origin) * per_step;
        codes[i] = (uint8_t)((int)round_to_whole(clamp(position, lowest, highest)) + e->format.zero);
    }
}

#endif
