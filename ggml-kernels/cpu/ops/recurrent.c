/* OP_CONVOLVE and OP_DELTA_SCAN. Both take their tokens one after another, so chunking changes nothing.
 *
 * A layer's state is  matrices f32[heads][strips][key_size][16] | last inputs f32[taps - 1][channels]. */
#include <math.h>
#include <string.h>

#include "cpu/worker.h"

enum {
    CHANNELS_PER_ITEM = 256
};

static size_t matrix_floats(const cache_spec *cache) {
    return (size_t)cache->key_size * align_up((size_t)cache->value_size, STRIP);
}

size_t infer_cpu_state_bytes(const cache_spec *cache) {
    size_t history_floats = (size_t)max_i32(cache->conv_taps - 1, 0) * (size_t)cache->conv_channels;
    return ((size_t)cache->n_heads * matrix_floats(cache) + history_floats) * sizeof(float);
}

static float *state_of(const worker *w, const op *node, const batch_segment *segment) {
    return w->batch->page_memory[segment->lists[node->layer]->pages[0]];
}

static bool starts_sequence(const worker *w, const batch_segment *segment) {
    return w->batch->positions[segment->first_row] == 0;
}

static void convolve_channels(const worker *w, const op *node, const batch_segment *segment, int32_t first,
                              int32_t n) {
    const cache_spec *cache = &w->program->caches[node->layer];
    const int32_t n_taps = cache->conv_taps, n_kept = n_taps - 1;
    const size_t stride = (size_t)cache->conv_channels, n_bytes = (size_t)n * sizeof(float);
    const float *taps = (const float *)node->convolution.taps->packed + (size_t)first * (size_t)n_taps;
    float *history = state_of(w, node, segment) + (size_t)cache->n_heads * matrix_floats(cache) + first;
    const float *inputs = value_row(w, node->inputs[0], segment->first_row) + first;
    for (int32_t i = 0; i < n_kept && starts_sequence(w, segment); i++)
        memset(history + i * stride, 0, n_bytes);

    /* Index i runs through the history and then on through the inputs. */
    for (int32_t row = 0; row < segment->n_rows; row++) {
        float *restrict out = value_row(w, node->outputs[0], segment->first_row + row) + first;
        memset(out, 0, n_bytes);
        for (int32_t tap = 0, i = row; tap < n_taps; tap++, i++) {
            const float *x = i < n_kept ? history + i * stride : inputs + (i - n_kept) * stride;
            for (int32_t c = 0; c < n; c++)
                out[c] += x[c] * taps[c * n_taps + tap];
        }
    }
    for (int32_t kept = 0, i = segment->n_rows; kept < n_kept; kept++, i++)
        memcpy(history + kept * stride, i < n_kept ? history + i * stride : inputs + (i - n_kept) * stride,
               n_bytes);
}

void infer_cpu_convolve(worker *w, const op *node) {
    const int32_t width = value_width(w, node->inputs[0]), n_pieces = divide_up(width, CHANNELS_PER_ITEM);
    if (is_measuring(w))
        return;
    for (int64_t item; infer_team_next(&w->team, &item, (int64_t)n_pieces * w->batch->n_segments);) {
        int32_t first = (int32_t)(item / w->batch->n_segments) * CHANNELS_PER_ITEM;
        convolve_channels(w, node, &w->batch->segments[item % w->batch->n_segments], first,
                          min_i32(CHANNELS_PER_ITEM, width - first));
    }
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static void scale_to_length(const worker *w, float *out, const float *x, int32_t n, float length,
                            float epsilon) {
    w->kernels->scale(out, x, length / sqrtf(w->kernels->sum_squares(x, n) + epsilon), NULL, n);
}

static void scan_head(const worker *w, const op *node, const batch_segment *segment, int32_t head, float *q,
                      float *k) {
    const cache_spec *cache = &w->program->caches[node->layer];
    const int32_t size = cache->key_size, keys_width = node->scan.n_key_heads * size;
    const float alpha_bias = ((const float *)node->scan.alpha_bias->packed)[head];
    const float decay_rate = ((const float *)node->scan.decay_rate->packed)[head];
    delta_step step = {size, cache->value_size, q, k};
    step.state = state_of(w, node, segment) + (size_t)head * matrix_floats(cache);
    if (starts_sequence(w, segment))
        memset(step.state, 0, matrix_floats(cache) * sizeof(float));

    for (int32_t row = segment->first_row; row < segment->first_row + segment->n_rows; row++) {
        const float *qkv = value_row(w, node->inputs[0], row),
                    *query = qkv + head % node->scan.n_key_heads * size;
        scale_to_length(w, q, query, size, 1 / sqrtf((float)size), node->scan.epsilon);
        scale_to_length(w, k, query + keys_width, size, 1, node->scan.epsilon);
        step.v = qkv + 2 * keys_width + head * cache->value_size;
        step.decay = expf(decay_rate * softplus(value_row(w, node->inputs[1], row)[head] + alpha_bias));
        step.beta = 1 / (1 + expf(-value_row(w, node->inputs[2], row)[head]));
        step.out = value_row(w, node->outputs[0], row) + head * cache->value_size;
        w->kernels->delta_rule(&step);
    }
}

void infer_cpu_delta_scan(worker *w, const op *node) {
    const cache_spec *cache = &w->program->caches[node->layer];
    float *q = scratch_take(&w->own, (size_t)cache->key_size, sizeof(float));
    float *k = scratch_take(&w->own, (size_t)cache->key_size, sizeof(float));
    if (is_measuring(w))
        return;
    const int32_t n_segments = w->batch->n_segments;
    for (int64_t item; infer_team_next(&w->team, &item, (int64_t)cache->n_heads * n_segments);)
        scan_head(w, node, &w->batch->segments[item % n_segments], (int32_t)(item / n_segments), q, k);
}
