/* infer's own types: their layouts against bytes worked out from docs/formats.md, the rotation against its
 * definition, and the encoders at the ends of their range. */
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#include "formats/fit.h"
#include "formats/rotation.h"

enum {
    N_OWN_TYPES = 6,
    BLOCK_SIZE = 64,
    MAX_BLOCK_BYTES = 35,
    N_COLS = 576, /* four long spans and a short one */
    N_MANY = 1 << 14
};

static const type_info *own_type(int index) {
    return infer_type_info(65536 + (uint32_t)index);
}

static uint32_t next_random(uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    return *state >> 8;
}

static void fill_gaussian(float *out, size_t n, float deviation) {
    uint32_t seed = 1;
    for (size_t i = 0; i < n; i++) {
        const double radius = sqrt(-2 * log((next_random(&seed) + 1) * 0x1p-24));
        out[i] = deviation * (float)(radius * cos(2 * M_PI * next_random(&seed) * 0x1p-24));
    }
}

/* At an odd address, and with nothing to spare. */
static void round_trip(float *out, const type_info *type, const float *values, size_t n) {
    uint8_t *allocation = malloc(1 + type_row_bytes(type, n));
    infer_encode_row(allocation + 1, type, values, n);
    infer_decode_row(out, type, allocation + 1, n);
    free(allocation);
}

/* Squared, and relative to the values. */
static double error_of(const type_info *type, const float *values, size_t n) {
    static float found[N_MANY];
    round_trip(found, type, values, n);
    double error = 0, size = 0;
    for (size_t i = 0; i < n; i++) {
        error += pow((double)found[i] - values[i], 2);
        size += pow(values[i], 2);
    }
    return error / size;
}

/* ---- Layouts ---- */

static void known_bytes_give_known_weights(void **state) {
    (void)state;
    static const int columns[4] = {0, 9, 32, 63};
    static const struct {
        const char *name;
        size_t row_bytes; /* of 128 weights */
        uint8_t bytes[MAX_BLOCK_BYTES];
        float weights[4];
    } cases[N_OWN_TYPES] = {
        /* The codes of those columns are 1, 7, 14 and 11, or else 1, 7, 6 and 3, or else 1, 3, 2 and 3. */
        {"W4A8", 70, {0x5B, 0xE1, [10] = 0x07, [32] = 0xB0}, {-79, -7, 77, 41}},
        {"W4A4", 70, {0xE4, 0xE1, [10] = 0x07, [32] = 0xB0}, {77, 11, -66, -33}},
        {"NF4", 68, {0x00, 0xB8, 0xE1, [11] = 0x07, [33] = 0xB0}, {44, 0, -46, -21.5f}},
        {"HIGGS4", 74, {0x83, 0x04, 0x80, 0xE1, [12] = 0x07, [34] = 0xB0}, {-69, 6, 60, -27}},
        {"HIGGS3", 58, {0x03, 0x04, 0x80, 0x21, [12] = 0x03, [18] = 0xC0, 0x10, 0x02}, {-51, -66, 39, 12}},
        {"HIGGS2", 42, {0x03, 0x04, 0x80, 0x21, [12] = 0x03, [18] = 0xC0}, {-27, -48, 9, -48}}};
    for (int t = 0; t < N_OWN_TYPES; t++) {
        const type_info *type = own_type(t);
        assert_string_equal(type->name, cases[t].name);
        assert_int_equal(type_row_bytes(type, 128), cases[t].row_bytes);
        block_codes block;
        float weights[BLOCK_SIZE];
        type->unpack(&block, cases[t].bytes, 1);
        infer_decode_codes(weights, type, &block);
        for (int i = 0; i < 4; i++)
            if (weights[columns[i]] != cases[t].weights[i])
                fail_msg("%s, column %d: %g", type->name, columns[i], weights[columns[i]]);
    }
}

/* Kernels rely on these bounds, so no file may break them. */
static void any_bytes_are_a_block(void **state) {
    (void)state;
    uint32_t seed = 1;
    for (int t = 0; t < N_OWN_TYPES; t++) {
        const type_info *type = own_type(t);
        const float least = type->codes.shares_step ? -127 * 31 : -128;
        for (int first_byte = 0; first_byte < 256; first_byte++) {
            uint8_t bytes[MAX_BLOCK_BYTES] = {(uint8_t)first_byte, 0x3C, 0xF0};
            for (int i = 3; i < MAX_BLOCK_BYTES; i++)
                bytes[i] = (uint8_t)(next_random(&seed) >> 16);
            block_codes block;
            float weights[BLOCK_SIZE], again[BLOCK_SIZE];
            type->unpack(&block, bytes, 1);
            infer_decode_codes(weights, type, &block);
            for (int i = 0; type->codes.scales == SCALE_ROW && i < BLOCK_SIZE; i++)
                assert_true(weights[i] >= least && weights[i] <= (type->codes.shares_step ? -least : 127));

            memset(bytes, 0xA5, sizeof bytes);
            type->pack(bytes, &block);
            type->unpack(&block, bytes, 1);
            infer_decode_codes(again, type, &block);
            assert_memory_equal(again, weights, sizeof weights);
        }
    }
}

static void a_damaged_scale_shows_in_every_weight(void **state) {
    (void)state;
    static const float scales[] = {NAN, INFINITY, -INFINITY};
    float values[N_COLS];
    uint8_t row[N_COLS];
    for (int t = 0; t < N_OWN_TYPES; t++) {
        for (int s = 0; type_header_bytes(own_type(t)) > 0 && s < 3; s++) {
            fill_gaussian(values, N_COLS, 1);
            infer_encode_row(row, own_type(t), values, N_COLS);
            memcpy(row, &scales[s], sizeof(float));
            infer_decode_row(values, own_type(t), row, N_COLS);
            for (int i = 0; i < N_COLS; i++)
                assert_false(isfinite(values[i]));
        }
    }
}

/* ---- The rotation ---- */

static void rotate_by_definition(float *span, int n) {
    static const uint32_t signs[4] = {0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344};
    for (int c = 0; c < n; c++)
        span[c] *= (float)((signs[c / 32] >> c % 32 & 1 ? -1 : 1) / sqrt(n));
    for (int distance = 1; distance < n; distance *= 2) {
        for (int c = 0; c < n; c++) {
            if (c & distance)
                continue;
            const float a = span[c], b = span[c + distance];
            span[c] = a + b;
            span[c + distance] = a - b;
        }
    }
}

static void rotation_gives_the_defined_floats(void **state) {
    (void)state;
    for (int n = 64; n <= N_COLS; n += 64) {
        float values[N_COLS], expected[N_COLS], found[N_COLS];
        fill_gaussian(values, N_COLS, 1);
        memcpy(expected, values, sizeof values);
        for (int first = 0; first < n; first += 128)
            rotate_by_definition(expected + first, n - first < 128 ? 64 : 128);
        rotate_row(found, values, (size_t)n);
        assert_memory_equal(found, expected, (size_t)n * sizeof(float));
        infer_rotation_undo(found, (size_t)n);
        for (int i = 0; i < n; i++)
            assert_true(fabsf(found[i] - values[i]) < 16 * FLT_EPSILON);
    }
}

/* ---- Encoding ---- */

static void gaussian_weights_beat_the_rivals(void **state) {
    (void)state;
    static float values[N_MANY];
    fill_gaussian(values, N_MANY, 0.02f);
    /* Max's errors for the best 16 levels, even and free, under one scale. */
    assert_true(error_of(infer_type_info(TYPE_W4A4), values, N_MANY) < 0.0115);
    assert_true(error_of(infer_type_info(TYPE_NF4), values, N_MANY) < 0.0095);
    /* None of the second types is smaller than the first. */
    static const tensor_type pairs[][2] = {{TYPE_W4A8, TYPE_W4A4},
                                           {TYPE_HIGGS4, TYPE_Q4_K},
                                           {TYPE_HIGGS4, TYPE_IQ4_NL},
                                           {TYPE_HIGGS3, TYPE_Q3_K}};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++)
        assert_true(error_of(infer_type_info(pairs[i][0]), values, N_MANY) <
                    0.95 * error_of(infer_type_info(pairs[i][1]), values, N_MANY));
    /* A quarter of a bit less is worth a factor of sqrt(2). */
    assert_true(error_of(infer_type_info(TYPE_HIGGS2), values, N_MANY) <
                M_SQRT2 * error_of(infer_type_info(TYPE_Q2_K), values, N_MANY));
}

static void a_row_scale_serves_any_size(void **state) {
    (void)state;
    float values[N_COLS], expected[N_COLS], found[N_COLS];
    for (int t = 0; t < N_OWN_TYPES; t++) {
        fill_gaussian(values, N_COLS, 1);
        round_trip(expected, own_type(t), values, N_COLS);
        for (int exponent = -90; type_header_bytes(own_type(t)) > 0 && exponent <= 14; exponent += 13) {
            fill_gaussian(values, N_COLS, ldexpf(1, exponent));
            round_trip(found, own_type(t), values, N_COLS);
            for (int i = 0; i < N_COLS; i++)
                assert_true(found[i] == ldexpf(expected[i], exponent));
        }
    }
}

static void zeros_stay_zeros(void **state) {
    (void)state;
    float values[N_COLS], found[N_COLS];
    for (int t = 0; t < N_OWN_TYPES; t++) {
        for (int n_zeros = 128; n_zeros <= N_COLS; n_zeros += N_COLS - 128) { /* one span, then the row */
            fill_gaussian(values, N_COLS, 1);
            memset(values, 0, (size_t)n_zeros * sizeof(float));
            round_trip(found, own_type(t), values, N_COLS);
            for (int i = 0; i < n_zeros; i++)
                assert_true(found[i] == 0);
        }
    }
}

typedef enum pattern {
    CONSTANT,
    ONE_WEIGHT,
    ONE_ROTATED_WEIGHT,
    FADING_SPANS,
    N_PATTERNS
} pattern;

/* Within +-1. */
static void fill_pattern(float values[N_COLS], pattern p) {
    fill_gaussian(values, N_COLS, 0.125f);
    for (int i = 0; i < N_COLS; i++)
        values[i] = p == FADING_SPANS ? ldexpf(values[i], -i / 128 * 4) : (float)(p == CONSTANT || i == 77);
    if (p == ONE_ROTATED_WEIGHT)
        infer_rotation_undo(values, N_COLS);
}

/* A row loses less than Gaussian weights would with one bit fewer. Beyond the range it only has to be no
 * further from the truth than zeros are, and so does a lone stored weight where no level is 0. */
static void odd_rows_stay_close(void **state) {
    (void)state;
    static const float bounds[] = {[2] = 0.3634f, [3] = 0.1175f, [4] = 0.0345f};
    static const float sizes[] = {1, -0x1p-10f, F16_MAX, FLT_TRUE_MIN * 64, FLT_MIN, 0x1p-99f, -FLT_MAX};
    for (int t = 0; t < N_OWN_TYPES; t++) {
        const type_info *type = own_type(t);
        for (pattern p = 0; p < N_PATTERNS; p++) {
            for (size_t s = 0; s < sizeof sizes / sizeof *sizes; s++) {
                float values[N_COLS];
                fill_pattern(values, p);
                for (int i = 0; i < N_COLS; i++)
                    values[i] *= sizes[s];
                const double error = error_of(type, values, N_COLS);
                const bool is_in_reach = s < 3 && !(p == ONE_ROTATED_WEIGHT && type->codes.shares_step);
                if (!(error <= (is_in_reach ? bounds[type->codes.bits] : 1)))
                    fail_msg("%s, pattern %d times %g: error %g", type->name, p, sizes[s], error);
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_bytes_give_known_weights),
        cmocka_unit_test(any_bytes_are_a_block),
        cmocka_unit_test(a_damaged_scale_shows_in_every_weight),
        cmocka_unit_test(rotation_gives_the_defined_floats),
        cmocka_unit_test(gaussian_weights_beat_the_rivals),
        cmocka_unit_test(a_row_scale_serves_any_size),
        cmocka_unit_test(zeros_stay_zeros),
        cmocka_unit_test(odd_rows_stay_close),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
