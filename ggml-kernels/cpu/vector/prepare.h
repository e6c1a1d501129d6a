/* Rows of activations into the input formats of kernels.h. */
#include "cpu/vector/math.h"
#include "formats/half.h"

enum {
    MAX_CODE = 127,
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

static float prepare_floats(void *out, const float *x, int32_t n) {
    size_t n_bytes = (size_t)n * sizeof *x;
    memcpy(out, x, n_bytes);
    memset((char *)out + n_bytes, 0, align_up(n_bytes, GROUP_COLS * sizeof *x) - n_bytes);
    return 1;
}

static float prepare_plain(void *out, const float *x, int32_t n) {
    float largest = largest_magnitude(x, n);
    if (largest < SMALLEST_MAGNITUDE || !isfinite(largest)) {
        memset(out, 0, (size_t)(n / GROUP_COLS) * sizeof(plain_input));
        return largest;
    }
    float steps_per_unit = MAX_STEP / largest;
    for (plain_input *block = out; n > 0; block++, x += GROUP_COLS, n -= GROUP_COLS) {
        /* Rounding the step up keeps every code within range. */
        int32_t step = (int32_t)(largest_magnitude(x, GROUP_COLS) * steps_per_unit) + 1;
        step = step < MAX_STEP ? step : MAX_STEP;
        pair_sums sums = round_group(block->codes, x, steps_per_unit * (MAX_CODE / (float)step));
        int32_t total = 0;
        for (int pair = 0; pair < 2; pair++) {
            int32_t sum = sums.of_half[0][pair] + sums.of_half[1][pair];
            block->step[pair] = (int16_t)step;
            block->centre[pair] = (int16_t)(-16 * sum);
            total += sum;
        }
        block->sum = (float)(step * total);
    }
    return largest / (MAX_STEP * MAX_CODE);
}

static float prepare_super(void *out, const float *x, int32_t n) {
    for (super_input *block = out; n > 0; block++, x += SUPER_COLS, n -= SUPER_COLS) {
        float largest = largest_magnitude(x, SUPER_COLS);
        if (largest < SMALLEST_MAGNITUDE || !isfinite(largest)) {
            *block = (super_input){.scale = largest};
            continue;
        }
        block->scale = largest / MAX_CODE;
        for (int g = 0; g < SUPER_GROUPS; g++) {
            pair_sums sums =
                round_group(block->codes + g * GROUP_COLS, x + g * GROUP_COLS, MAX_CODE / largest);
            for (int half = 0; half < 2; half++) {
                const int16_t *pairs = sums.of_half[half];
                block->centres[2 * g + half][0] = (int16_t)(-32 * pairs[0]);
                block->centres[2 * g + half][1] = (int16_t)(-32 * pairs[1]);
                block->half_sums[2 * g + half] = (int16_t)(pairs[0] + pairs[1]);
            }
            block->sums[g] = (int16_t)(block->half_sums[2 * g] + block->half_sums[2 * g + 1]);
        }
    }
    return 1;
}

static void install_prepare_kernels(cpu_kernels *table) {
    table->prepare[INPUT_FLOAT] = prepare_floats;
    table->prepare[INPUT_PLAIN] = prepare_plain;
    table->prepare[INPUT_SUPER] = prepare_super;
}
