#include "cache_rows.h"

#include <math.h>

#include "formats/half.h"
#include "formats/rotation.h"

enum {
    N_SUMS = 8 /* are kept apart, so that a loop vectorizes without reordering */
};

/* Keeps a NaN. */
static float clamped(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

static void write_half(uint8_t *out, float x) {
    const uint16_t half = f16_from_float(clamped(x, -F16_MAX, F16_MAX));
    memcpy(out, &half, sizeof half);
}

static float read_half(const uint8_t *bytes) {
    uint16_t half;
    memcpy(&half, bytes, sizeof half);
    return f16_to_float(half);
}

/* ---- The Hadamard matrix ---- */

static void turn(float *x, int32_t span) {
    const float gain = 1 / sqrtf((float)span);
    for (int32_t i = 0; i < span; i++)
        x[i] *= gain;
    if (span == MAX_TURN_SPAN) /* lets the compiler see each length */
        hadamard_transform(x, MAX_TURN_SPAN);
    else if (span == MAX_TURN_SPAN / 2)
        hadamard_transform(x, MAX_TURN_SPAN / 2);
    else
        hadamard_transform(x, ROW_GROUP);
}

void infer_row_turn(float *x, row_type type, int32_t size) {
    const int32_t n_stored = stored_size(type, size), span = turn_span(n_stored);
    for (int32_t i = size; i < n_stored; i++)
        x[i] = 0;
    for (int32_t first = 0; type != ROW_F16 && first < n_stored; first += span)
        turn(x + first, span);
}

/* ---- Groups ---- */

/* A NaN becomes `low`. */
static float nearest_code(float x, float low, float high) {
    x = x > low ? x : low;
    return ((x < high ? x : high) + 0x1.8p23f) - 0x1.8p23f;
}

/* The least squares scale for the best of some grids. */
static float fit_four_bits(const float *x, float extreme) {
    float best_scale = extreme / -8, best_energy = 0;
    for (int grid = 0; grid < N_Q4_GRIDS; grid++) {
        const float inverse = -(Q4_FIRST_REACH + (float)grid * Q4_REACH_STEP) / extreme;
        float products[N_SUMS] = {0}, squares[N_SUMS] = {0}, product = 0, square = 0;
        for (int first = 0; first < ROW_GROUP; first += N_SUMS)
            for (int i = 0; i < N_SUMS; i++) {
                const float code = nearest_code(x[first + i] * inverse, -8, 7);
                products[i] += code * x[first + i];
                squares[i] += code * code;
            }
        for (int i = 0; i < N_SUMS; i++) {
            product += products[i];
            square += squares[i];
        }
        if (product * product / square > best_energy) {
            best_energy = product * product / square;
            best_scale = product / square;
        }
    }
    return best_scale;
}

static void encode_group(uint8_t *block, row_type type, const float *x) {
    const float extreme = extreme_value(x, ROW_GROUP);
    write_half(block, type == ROW_Q8 ? fabsf(extreme) / 127 : fit_four_bits(x, extreme));
    const float scale = read_half(block), inverse = scale != 0 ? 1 / scale : 0;
    uint8_t *codes = block + 2;
    for (int i = 0; type == ROW_Q8 && i < ROW_GROUP; i++)
        codes[i] = (uint8_t)(int32_t)nearest_code(x[i] * inverse, -127, 127);
    for (int i = 0; type == ROW_Q4 && i < ROW_GROUP / 2; i++)
        codes[i] = (uint8_t)(nearest_code(x[i] * inverse, -8, 7) + 8 +
                             16 * (nearest_code(x[ROW_GROUP / 2 + i] * inverse, -8, 7) + 8));
}

static void decode_group(float *x, row_type type, const uint8_t *block) {
    const float scale = read_half(block);
    const uint8_t *codes = block + 2;
    for (int i = 0; type == ROW_Q8 && i < ROW_GROUP; i++)
        x[i] = scale * (float)(int8_t)codes[i];
    for (int i = 0; type == ROW_Q4 && i < ROW_GROUP / 2; i++) {
        x[i] = scale * (float)((codes[i] & 15) - 8);
        x[ROW_GROUP / 2 + i] = scale * (float)((codes[i] >> 4) - 8);
    }
}

/* ---- Rows ---- */

void infer_row_store(uint8_t *row, row_type type, float *x, int32_t size, const float *basis) {
    for (int32_t i = 0; basis && i < size; i++)
        x[i] = (x[i] - basis[i]) * basis[size + i];
    infer_row_turn(x, type, size);
    for (int32_t i = 0; type == ROW_F16 && i < size; i++)
        write_half(row + 2 * i, x[i]);
    for (int32_t i = 0; type != ROW_F16 && i < size; i += ROW_GROUP)
        encode_group(row + stored_bytes(type, i), type, x + i);
}

/* `n` dimensions from the start of a span on, in the basis. */
static void load_part(float *x, row_type type, const uint8_t *row, int32_t first, int32_t n) {
    for (int32_t i = 0; type == ROW_F16 && i < n; i++)
        x[i] = read_half(row + 2 * (first + i));
    for (int32_t i = 0; type != ROW_F16 && i < n; i += ROW_GROUP)
        decode_group(x + i, type, row + stored_bytes(type, first + i));
    infer_row_turn(x, type, n);
}

void infer_row_load(float *x, row_type type, const uint8_t *row, int32_t size, const float *basis) {
    load_part(x, type, row, 0, stored_size(type, size));
    for (int32_t i = 0; basis && i < size; i++)
        x[i] = x[i] / basis[size + i] + basis[i];
}

/* ---- Sketches ---- */

typedef float span_of_keys[PAGE_SLOTS][MAX_TURN_SPAN];

/* Of the `n` dimensions from `first` on. */
static void sketch_span(uint8_t *sketch, int32_t size, span_of_keys keys, int32_t first, int32_t n) {
    float highest[MAX_TURN_SPAN], lowest[MAX_TURN_SPAN], lows[MAX_TURN_SPAN], inverses[MAX_TURN_SPAN];
    for (int32_t i = 0; i < n; i++)
        highest[i] = lowest[i] = keys[0][i];
    for (int32_t slot = 1; slot < PAGE_SLOTS; slot++)
        for (int32_t i = 0; i < n; i++) {
            highest[i] = keys[slot][i] > highest[i] ? keys[slot][i] : highest[i];
            lowest[i] = keys[slot][i] < lowest[i] ? keys[slot][i] : lowest[i];
        }
    for (int32_t i = 0; i < n; i++) {
        const float step = (highest[i] - lowest[i]) / SKETCH_RANGE_STEPS;
        lows[i] = (highest[i] + lowest[i]) / 2 - 1.5f * step;
        inverses[i] = step > 0 ? 1 / step : 0;
        write_half(sketch + 2 * (first + i), lows[i]);
        write_half(sketch + 2 * (size + first + i), step);
    }
    for (int32_t slot = 0; slot < PAGE_SLOTS; slot++)
        for (int32_t start = 0; start < n; start += 16) {
            uint32_t codes[16], word = 0;
            for (int32_t i = 0; i < 16; i++)
                codes[i] = (uint32_t)(int32_t)nearest_code(
                    (keys[slot][start + i] - lows[start + i]) * inverses[start + i], 0, 3);
            for (int32_t i = 0; i < 16; i++)
                word |= codes[i] << (i % 4 * 8 + i / 4 * 2);
            memcpy(sketch + 4 * (size + (first + start) / 16 * PAGE_SLOTS + slot), &word, sizeof word);
        }
}

void infer_row_sketch_keys(uint8_t *sketch, const cache_spec *cache, const uint8_t *records) {
    const record_layout record = record_layout_of(cache);
    const int32_t size = sketch_size(cache), span = turn_span(size);
    for (int32_t first = 0; first < size; first += span) {
        const int32_t n_real = cache->key_size - first < span ? cache->key_size - first : span;
        span_of_keys keys = {0};
        for (int32_t slot = 0; slot < PAGE_SLOTS; slot++)
            load_part(keys[slot], cache->key_type, records + slot * record.n_bytes + record.key_offset, first,
                      cache->key_type == ROW_F16 ? n_real : span);
        sketch_span(sketch, size, keys, first, span);
    }
}
