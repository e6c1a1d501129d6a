/* OP_CONVOLVE and OP_DELTA_SCAN. In both, a token's arithmetic is the same wherever a step begins.
 *
 * A layer's state is  matrices f32[heads][strips][key_size][16] | last inputs f32[taps - 1][channels]. */
#include <math.h>
#include <string.h>

#include "cpu/worker.h"

enum {
    CHANNELS_PER_ITEM = 128,
    ROWS_AHEAD = 4,       /* an item reads a short piece of each row, which the hardware does not foresee */
    SCAN_TOKENS = 32,     /* of a tile: its extra pass is then under 1% of the work */
    SLICES_PER_THREAD = 4 /* enough that the last one to finish wastes little */
};

static size_t matrix_floats(const cache_spec *cache) {
    return (size_t)cache->key_size * align_up((size_t)cache->value_size, STRIP);
}

static size_t history_floats(const cache_spec *cache) {
    return (size_t)max_i32(cache->conv_taps - 1, 0) * (size_t)cache->conv_channels;
}

size_t infer_cpu_state_bytes(const cache_spec *cache) {
    return ((size_t)cache->n_heads * matrix_floats(cache) + history_floats(cache)) * sizeof(float);
}

void infer_cpu_move_state(float *to, const float *from, const cache_spec *cache, bool is_to_page) {
    const size_t n_heads = (size_t)cache->n_heads, key_size = (size_t)cache->key_size,
                 value_size = (size_t)cache->value_size;
    if (is_to_page)
        memset(to, 0, infer_cpu_state_bytes(cache));
    size_t in_record = 0;
    for (size_t head = 0; head < n_heads; head++)
        for (size_t key = 0; key < key_size; key++)
            for (size_t value = 0; value < value_size; value++, in_record++) {
                const size_t in_page =
                    head * matrix_floats(cache) + (value / STRIP * key_size + key) * STRIP + value % STRIP;
                to[is_to_page ? in_page : in_record] = from[is_to_page ? in_record : in_page];
            }
    const size_t in_page = n_heads * matrix_floats(cache);
    memcpy(to + (is_to_page ? in_page : in_record), from + (is_to_page ? in_record : in_page),
           history_floats(cache) * sizeof(float));
}

static float *state_of(const worker *w, const op *node, const batch_segment *segment) {
    return w->batch->page_memory[segment->lists[node->layer]->pages[0]];
}

static bool starts_sequence(const worker *w, const batch_segment *segment) {
    return w->batch->positions[segment->first_row] == 0;
}

static void prefetch_floats(const float *x, int32_t n) {
    for (int32_t i = 0; i < n; i += LINE_BYTES / (int32_t)sizeof *x)
        __builtin_prefetch(x + i);
}

/* ---- The convolution ---- */

/* Some channels, and a thread's room for them. */
typedef struct channel_piece {
    int32_t first, n;
    float *taps;          /* [taps][n] */
    const float **window; /* [taps]: the inputs that a row sees, oldest first */
} channel_piece;

static ALWAYS_INLINE void transpose_taps(float *restrict out, const float *restrict taps, int32_t n_taps,
                                         int32_t n) {
    for (intptr_t c = 0; c < n; c++)
        for (intptr_t tap = 0; tap < n_taps; tap++)
            out[tap * n + c] = taps[c * n_taps + tap];
}

static void select_channels(channel_piece *piece, const op *node, const cache_spec *cache, int32_t first) {
    const float *taps =
        (const float *)node->convolution.taps->packed + (size_t)first * (size_t)cache->conv_taps;
    piece->first = first;
    piece->n = min_i32(CHANNELS_PER_ITEM, cache->conv_channels - first);
    if (cache->conv_taps == USUAL_TAPS && piece->n == CHANNELS_PER_ITEM) /* constants make it shuffles */
        transpose_taps(piece->taps, taps, USUAL_TAPS, CHANNELS_PER_ITEM);
    else
        transpose_taps(piece->taps, taps, cache->conv_taps, piece->n);
}

static void convolve_piece(const worker *w, const op *node, const batch_segment *segment,
                           const channel_piece *piece) {
    const cache_spec *cache = &w->program->caches[node->layer];
    const int32_t n_kept = cache->conv_taps - 1, n = piece->n;
    const size_t stride = (size_t)cache->conv_channels, n_bytes = (size_t)n * sizeof(float);
    float *history =
        state_of(w, node, segment) + (size_t)cache->n_heads * matrix_floats(cache) + piece->first;
    const float **window = piece->window;
    for (int32_t i = 0; i < n_kept; i++) {
        window[i] = history + i * stride;
        if (starts_sequence(w, segment))
            memset(history + i * stride, 0, n_bytes);
    }

    const float *x = value_row(w, node->inputs[0], segment->first_row) + piece->first;
    float *out = value_row(w, node->outputs[0], segment->first_row) + piece->first;
    for (int32_t n_left = segment->n_rows; n_left > 0; n_left--, x += stride, out += stride) {
        if (n_left > ROWS_AHEAD) {
            prefetch_floats(x + ROWS_AHEAD * stride, n);
            prefetch_floats(out + ROWS_AHEAD * stride, n);
        }
        window[n_kept] = x;
        w->kernels->convolve(out, window, piece->taps, cache->conv_taps, n);
        if (node->convolution.function != ACTIVATION_NONE)
            w->kernels->activate(out, out, node->convolution.function, n);
        memmove(window, window + 1, (size_t)n_kept * sizeof *window);
    }
    for (int32_t i = 0; i < n_kept; i++)
        memcpy(history + i * stride, window[i], n_bytes);
}

void infer_cpu_convolve(worker *w, const op *node) {
    const cache_spec *cache = &w->program->caches[node->layer];
    channel_piece piece = {.first = -1};
    piece.taps = scratch_take(&w->own, (size_t)cache->conv_taps, CHANNELS_PER_ITEM * sizeof(float));
    piece.window = scratch_take(&w->own, (size_t)cache->conv_taps, sizeof *piece.window);
    if (is_measuring(w))
        return;
    const int32_t n_segments = w->batch->n_segments,
                  n_pieces = divide_up(cache->conv_channels, CHANNELS_PER_ITEM);
    for (int64_t item; infer_team_next(&w->team, &item, (int64_t)n_pieces * n_segments);) {
        const int32_t first = (int32_t)(item / n_segments) * CHANNELS_PER_ITEM;
        if (first != piece.first)
            select_channels(&piece, node, cache, first);
        convolve_piece(w, node, &w->batch->segments[item % n_segments], &piece);
    }
}

/* ---- The delta rule ---- */

/* An item of work: some columns of one head's state, for one sequence. */
typedef struct state_slice {
    const batch_segment *segment;
    int32_t head, first_column, n_columns;
    float *state;
} state_slice;

/* Each slice normalizes its head's queries and keys anew, so heads are cut only to occupy more threads. */
static int32_t count_slice_columns(const cache_spec *cache, int32_t n_threads) {
    const int32_t n_wanted = divide_up(SLICES_PER_THREAD * n_threads, cache->n_heads);
    return (int32_t)align_up((size_t)divide_up(cache->value_size, n_wanted), DELTA_STRIPS * STRIP);
}

/* Segments change fastest, so that each thread's share has its part of a long prompt. */
static state_slice find_slice(const worker *w, const op *node, int32_t slice_columns, int64_t item) {
    const cache_spec *cache = &w->program->caches[node->layer];
    const int32_t index = (int32_t)(item / w->batch->n_segments),
                  per_head = divide_up(cache->value_size, slice_columns);
    state_slice s = {&w->batch->segments[item % w->batch->n_segments], index / per_head,
                     index % per_head * slice_columns};
    s.n_columns = min_i32(slice_columns, cache->value_size - s.first_column);
    s.state = state_of(w, node, s.segment) + (size_t)s.head * matrix_floats(cache) +
              (size_t)s.first_column * (size_t)cache->key_size;
    return s;
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static void scale_to_length(const worker *w, float *out, const float *x, int32_t n, float length,
                            float epsilon) {
    w->kernels->scale(out, x, length / sqrtf(w->kernels->sum_squares(x, n) + epsilon), NULL, n);
}

/* The query and the key go to `room`. */
static delta_token read_token(const worker *w, const op *node, const state_slice *slice, int32_t row,
                              float *room) {
    const cache_spec *cache = &w->program->caches[node->layer];
    const int32_t head = slice->head, size = cache->key_size, keys_width = node->scan.n_key_heads * size;
    const float *qkv = value_row(w, node->inputs[0], row),
                *query = qkv + head % node->scan.n_key_heads * size;
    if (row + ROWS_AHEAD < slice->segment->first_row + slice->segment->n_rows) {
        const float *later = query + ROWS_AHEAD * (size_t)value_width(w, node->inputs[0]);
        prefetch_floats(later, size);
        prefetch_floats(later + keys_width, size);
    }
    scale_to_length(w, room, query, size, 1 / sqrtf((float)size), node->scan.epsilon);
    scale_to_length(w, room + size, query + keys_width, size, 1, node->scan.epsilon);

    const float alpha =
        value_row(w, node->inputs[1], row)[head] + ((const float *)node->scan.alpha_bias->packed)[head];
    const int32_t column = head * cache->value_size + slice->first_column;
    return (delta_token){.query = room,
                         .key = room + size,
                         .value = qkv + 2 * keys_width + column,
                         .out = value_row(w, node->outputs[0], row) + column,
                         .decay =
                             expf(((const float *)node->scan.decay_rate->packed)[head] * softplus(alpha)),
                         .beta = 1 / (1 + expf(-value_row(w, node->inputs[2], row)[head]))};
}

static void scan_slice(const worker *w, const op *node, const state_slice *slice, const float *next_state,
                       float *room) {
    const int32_t key_size = w->program->caches[node->layer].key_size;
    const batch_segment *segment = slice->segment;
    if (starts_sequence(w, segment))
        memset(slice->state, 0, (size_t)key_size * align_up((size_t)slice->n_columns, STRIP) * sizeof(float));

    delta_token tokens[SCAN_TOKENS];
    delta_tile tile = {key_size, slice->n_columns, slice->state, .tokens = tokens};
    for (int32_t row = segment->first_row, end = row + segment->n_rows; row < end; row += tile.n_tokens) {
        tile.n_tokens = min_i32(SCAN_TOKENS, end - row);
        tile.upcoming = row + tile.n_tokens < end ? slice->state : next_state;
        for (int32_t t = 0; t < tile.n_tokens; t++)
            tokens[t] = read_token(w, node, slice, row + t, room + (size_t)t * 2 * (size_t)key_size);
        w->kernels->delta_rule(&tile);
    }
}

void infer_cpu_delta_scan(worker *w, const op *node) {
    const cache_spec *cache = &w->program->caches[node->layer];
    float *room = scratch_take(&w->own, 2 * (size_t)cache->key_size, SCAN_TOKENS * sizeof(float));
    if (is_measuring(w))
        return;
    const int32_t slice_columns = count_slice_columns(cache, w->team.n_threads);
    const int64_t n_items =
        (int64_t)cache->n_heads * divide_up(cache->value_size, slice_columns) * w->batch->n_segments;
    for (int64_t item; infer_team_next(&w->team, &item, n_items);) {
        const state_slice slice = find_slice(w, node, slice_columns, item);
        const state_slice likely_next = find_slice(w, node, slice_columns, item + (item + 1 < n_items));
        scan_slice(w, node, &slice, likely_next.state, room);
    }
}
