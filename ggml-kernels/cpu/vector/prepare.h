/* Rounding rows of activations to bytes, with all that the chains of one shape will want to know of them. */
#ifndef INFER_CPU_VECTOR_PREPARE_H
#define INFER_CPU_VECTOR_PREPARE_H

#include "cpu/vector/chains.h"
#include "cpu/vector/math.h"
#include "formats/half.h"

/* x[i] = row scale * step * codes[i]. Each block has its own scale, as an integer step under the row's, since
 * a 16-bit chain is multiplied by an integer for free when it is widened. */
typedef struct plain_input {
    int8_t codes[GROUP_COLS]; /* within ±127 */
    union {
        int16_t step_pair[2]; /* if has_integer_steps */
        float step;
    };
    union {
        uint32_t centres[2]; /* of each chain */
        struct {             /* with offsets */
            uint32_t only_centre;
            float sum; /* step * the sum of the codes */
        };
    };
} plain_input;

/* x[i] = scale * codes[i] */
typedef struct super_input {
    _Alignas(LANES == 16 ? LINE_BYTES : 4) int8_t codes[SUPER_COLS]; /* AMX loads them by the line */
    float scale;
    int32_t folded_centre; /* of the whole block */
    union {
        uint32_t centres[SUPER_COLS / 8]; /* of each chain */
        int16_t sums[MAX_SUB_BLOCKS];     /* with offsets: of each run */
    };
} super_input;

static ALWAYS_INLINE bool has_integer_steps(const block_shape *shape) {
    return !HAS_DOT_PRODUCT && count_digits(shape) == 1;
}

enum {
    MAX_CODE = 127,
    MAX_FOUR_BIT_CODE = 7,
    MAX_STEP = INT16_MAX
};

/* Below this a row counts as zero, since the reciprocal of its scale could overflow. */
#define SMALLEST_MAGNITUDE 1e-30f

/* Compares bits, so that a NaN wins and then spoils the scale as it should. */
static inline float largest_magnitude(const float *x, int32_t n) {
    int32_t largest = 0;
    for (int32_t i = 0; i < n; i++) {
        int32_t bits = (int32_t)(float_to_bits(x[i]) & 0x7FFFFFFF);
        largest = bits > largest ? bits : largest;
    }
    return float_from_bits((uint32_t)largest);
}

/* The sums over columns 0 and 1 of some quads, and over columns 2 and 3: the halves of a 16-bit chain. */
typedef struct pair_sums {
    int32_t low, high;
} pair_sums;

/* Adds eight codes at a time, made unsigned, in the lanes of one word. */
static ALWAYS_INLINE pair_sums sum_quads(const int8_t *codes, int n_quads) {
    const uint64_t signs = 0x8080808080808080u, even_bytes = 0x00FF00FF00FF00FFu;
    uint64_t sums = 0;
    unrolled_for (int quad = 0; quad < n_quads; quad += 2) {
        uint64_t word;
        memcpy(&word, codes + 4 * quad, sizeof word);
        sums += ((word ^ signs) & even_bytes) + ((word ^ signs) >> 8 & even_bytes);
    }
    sums += sums >> 32;
    return (pair_sums){(uint16_t)sums - 256 * n_quads, (uint16_t)(sums >> 16) - 256 * n_quads};
}

static ALWAYS_INLINE uint32_t centre_of(pair_sums sums, const block_shape *shape) {
    const uint32_t low = (uint32_t)(-operand_zero(shape) * sums.low);
    const uint32_t high = (uint32_t)(-operand_zero(shape) * sums.high);
    return HAS_DOT_PRODUCT ? low + high : (low & 0xFFFF) | high << 16;
}

static ALWAYS_INLINE void describe_plain(plain_input *block, int32_t step, const block_shape *shape) {
    if (has_integer_steps(shape))
        block->step_pair[0] = block->step_pair[1] = (int16_t)step;
    else
        block->step = (float)step;
    if (shape->run_cols == 16) {
        block->centres[0] = centre_of(sum_quads(block->codes, 4), shape);
        block->centres[1] = centre_of(sum_quads(block->codes + 16, 4), shape);
    } else {
        const pair_sums sums = sum_quads(block->codes, GROUP_QUADS);
        block->only_centre = centre_of(sums, shape);
        block->sum = (float)(step * (sums.low + sums.high));
    }
}

/* Leaves the largest magnitude of each block in its `step`, and returns that of all. */
static float measure_blocks(plain_input *blocks, const float *x, intptr_t n_blocks) {
    uint32_t largest = 0;
    for (intptr_t b = 0; b < n_blocks; b++, x += GROUP_COLS) {
        prefetch_ahead(x, GROUP_COLS * sizeof *x);
        blocks[b].step = largest_magnitude(x, GROUP_COLS);
        largest = float_to_bits(blocks[b].step) > largest ? float_to_bits(blocks[b].step) : largest;
    }
    return float_from_bits(largest);
}

/* In separate passes, whose steps are so short that the processor overlaps many blocks. */
static float prepare_plain(plain_input *blocks, const panel_layout *layout, const float *x, int32_t n,
                           float max_code) {
    const block_shape shape = block_shapes[layout->id];
    const intptr_t n_blocks = n / GROUP_COLS;
    const float largest = measure_blocks(blocks, x, n_blocks);
    if (largest < SMALLEST_MAGNITUDE || !isfinite(largest)) {
        memset(blocks, 0, (size_t)n_blocks * sizeof *blocks);
        return largest;
    }
    const float steps_per_unit = MAX_STEP / largest;
    for (intptr_t b = 0; b < n_blocks; b++, x += GROUP_COLS) {
        /* Rounding the step up keeps every code within range. */
        blocks[b].step = (float)min_i32((int32_t)(blocks[b].step * steps_per_unit) + 1, MAX_STEP);
        round_group(blocks[b].codes, x, steps_per_unit * (max_code / blocks[b].step));
    }
    for (intptr_t b = 0; b < n_blocks; b++)
        describe_plain(blocks + b, (int32_t)blocks[b].step, &shape);
    return largest / (MAX_STEP * max_code);
}

static inline float prepare_plain_q8(void *out, const panel_layout *layout, const float *x, int32_t n) {
    return prepare_plain(out, layout, x, n, MAX_CODE);
}

static inline float prepare_plain_q4(void *out, const panel_layout *layout, const float *x, int32_t n) {
    return prepare_plain(out, layout, x, n, MAX_FOUR_BIT_CODE);
}

static ALWAYS_INLINE void describe_super(super_input *block, const block_shape *shape) {
    const int n_quads = shape->has_offset ? shape->run_cols / 4 : chain_quads(shape);
    int32_t total = 0;
    for (int i = 0; i < SUPER_COLS / 4 / n_quads; i++) {
        const pair_sums sums = sum_quads(block->codes + 4 * n_quads * i, n_quads);
        total += sums.low + sums.high;
        if (shape->has_offset)
            block->sums[i] = (int16_t)(sums.low + sums.high);
        else
            block->centres[i] = centre_of(sums, shape);
    }
    block->folded_centre = is_folded(shape) ? -FOLDED_ZERO * total : 0;
}

static float prepare_super(void *out, const panel_layout *layout, const float *x, int32_t n) {
    for (super_input *block = out; n > 0; block++, x += SUPER_COLS, n -= SUPER_COLS) {
        const float largest = largest_magnitude(x, SUPER_COLS);
        if (largest < SMALLEST_MAGNITUDE || !isfinite(largest)) {
            memset(block, 0, sizeof *block);
            block->scale = largest;
            continue;
        }
        block->scale = largest / MAX_CODE;
        for (int col = 0; col < SUPER_COLS; col += GROUP_COLS)
            round_group(block->codes + col, x + col, MAX_CODE / largest);
        WITH_SUPER_SHAPE(layout->id, describe_super, block)
    }
    return 1;
}

#endif
