/* The gated delta rule. The columns of a state are independent, so a few strips of them stay in the first
 * cache while a tile of tokens goes by. Each token makes one pass, which also recalls the next one's key:
 *
 *     correction = (value - recalled * decay) * beta
 *     for each row i:   S[i] = key[i] * correction + S[i] * decay
 *                       out += S[i] * query[i]
 *                       recalled += S[i] * next_key[i]
 *
 * A tile's first token recalls in a pass of its own, by the same operations, so tiles leave no trace. */
#include "cpu/vector/registers.h"

enum {
    /* Four multiplications for each vector of a row must hide the latency of the sums. */
    SPAN_STRIPS = STRIP_VECS < 4 ? DELTA_STRIPS : 1,
    SPAN_VECS = SPAN_STRIPS * STRIP_VECS
};

/* Some strips side by side. The functions below take their number as a constant. */
typedef struct state_span {
    float *cells;
    const float *upcoming; /* the span that comes next */
    intptr_t n_rows;
    int32_t n_columns;
} state_span;

typedef struct span_row {
    vec of[SPAN_VECS];
} span_row;

static ALWAYS_INLINE float *find_cells(const state_span *span, intptr_t row, int v) {
    return span->cells + (v / STRIP_VECS * span->n_rows + row) * STRIP + v % STRIP_VECS * LANES;
}

/* A lone token waits for memory, so its two passes each fetch half of the next span, in several streams. */
static ALWAYS_INLINE void prefetch_span(const state_span *span, int pass, size_t row, int n_strips) {
    const size_t n_rows = (size_t)span->n_rows, turn = ((size_t)pass * n_rows + row) * (size_t)n_strips / 2;
    const size_t stream_lines = n_rows * (size_t)n_strips / PREFETCH_STREAMS;
    __builtin_prefetch(span->upcoming +
                       (turn % PREFETCH_STREAMS * stream_lines + turn / PREFETCH_STREAMS) * STRIP);
}

static ALWAYS_INLINE void add_scaled(span_row *sums, const span_row *cells, float factor, int n_strips) {
    unrolled_for (int v = 0; v < n_strips * STRIP_VECS; v++)
        sums->of[v] = (vec)pinned((uvec)vec_madd(cells->of[v], vec_splat(factor), sums->of[v]));
}

static ALWAYS_INLINE span_row recall_key(const state_span *span, const float *key, int n_strips) {
    span_row recalled = {0};
    for (intptr_t i = 0; i < span->n_rows; i++) {
        prefetch_span(span, 0, (size_t)i, n_strips);
        span_row cells;
        unrolled_for (int v = 0; v < n_strips * STRIP_VECS; v++)
            cells.of[v] = vec_load(find_cells(span, i, v));
        add_scaled(&recalled, &cells, key[i], n_strips);
    }
    return recalled;
}

/* Takes what the token's key recalls and, unless it is the tile's last, returns what the next one's does. */
static ALWAYS_INLINE span_row pass_token(const state_span *span, const delta_token *token, int32_t column,
                                         span_row recalled, bool is_last, int n_strips) {
    const float *key = token->key, *query = token->query, *next_key = is_last ? NULL : token[1].key;
    const float decay = token->decay;
    span_row correction, out = {0}, next = {0};
    unrolled_for (int v = 0; v < n_strips * STRIP_VECS; v++) {
        const int32_t n_left = span->n_columns - v * LANES;
        const vec value = n_left > 0 ? vec_load_upto(token->value + column + v * LANES, n_left) : (vec){0};
        correction.of[v] = (value - recalled.of[v] * decay) * token->beta;
    }
#pragma GCC unroll 2
    for (intptr_t i = 0; i < span->n_rows; i++) {
        span_row cells; /* all are loaded before any is stored, since strips lie whole pages apart */
        unrolled_for (int v = 0; v < n_strips * STRIP_VECS; v++)
            cells.of[v] =
                vec_madd(vec_splat(key[i]), correction.of[v], vec_load(find_cells(span, i, v)) * decay);
        add_scaled(&out, &cells, query[i], n_strips);
        if (is_last)
            prefetch_span(span, 1, (size_t)i, n_strips);
        else
            add_scaled(&next, &cells, next_key[i], n_strips);
        unrolled_for (int v = 0; v < n_strips * STRIP_VECS; v++)
            vec_store(find_cells(span, i, v), cells.of[v]);
    }
    unrolled_for (int v = 0; v < n_strips * STRIP_VECS; v++)
        if (span->n_columns > v * LANES)
            vec_store_upto(token->out + column + v * LANES, out.of[v], span->n_columns - v * LANES);
    return next;
}

static ALWAYS_INLINE void scan_span(const delta_tile *tile, int32_t first_strip, int n_strips) {
    const int32_t column = first_strip * STRIP, n_columns = tile->n_columns - column;
    const size_t strip_floats = (size_t)tile->key_size * STRIP;
    float *cells = tile->state + (size_t)first_strip * strip_floats;
    const float *upcoming = n_columns > n_strips * STRIP ? cells + n_strips * strip_floats : tile->upcoming;
    const state_span span = {cells, upcoming, tile->key_size, n_columns};

    const delta_token *token = tile->tokens;
    span_row recalled = recall_key(&span, token->key, n_strips);
    for (; token < tile->tokens + tile->n_tokens - 1; token++) {
        unrolled_for (int strip = 0; strip < n_strips; strip++) {
            __builtin_prefetch(token[1].value + column + strip * STRIP);
            __builtin_prefetch(token[1].out + column + strip * STRIP, 1);
        }
        recalled = pass_token(&span, token, column, recalled, false, n_strips);
    }
    pass_token(&span, token, column, recalled, true, n_strips);
}

static void scan_delta_tile(const delta_tile *tile) {
    FOR_EACH_TILE(strip, size, divide_up(tile->n_columns, STRIP), SPAN_STRIPS, scan_span(tile, strip, size))
}
