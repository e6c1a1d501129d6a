#include "kv/leverage.h"

#include <math.h>

#include "base/memory.h"
#include "kv/keys.h"
#include "kv/policies/policy.h"

enum {
    SKETCH_SIZE = 48,
    N_FINE_ANGLES = 64 /* RoPE is undone in two turns, so that few positions need sines of their own */
};

#define RIDGE 0.01

typedef float sketch[SKETCH_SIZE];
typedef double square[SKETCH_SIZE][SKETCH_SIZE];

typedef struct sketcher {
    const key_format *format;
    sketch *projection; /* by dimension */
    float *fine_angles; /* [N_FINE_ANGLES][2 * n_pairs] */
    float *coarse_angles;
    int32_t coarse_position;
    float *row;
} sketcher;

static bool begin_sketching(sketcher *k, const cache_spec *cache, arena *memory) {
    const size_t n_angles = 2 * (size_t)k->format->rope.n_pairs;
    k->projection = infer_arena_alloc(memory, (size_t)cache->key_size, sizeof(sketch));
    k->fine_angles = infer_arena_alloc(memory, (N_FINE_ANGLES + 1) * n_angles, sizeof(float));
    k->row = infer_arena_alloc(memory, (size_t)cache->key_size + (size_t)cache->value_size + ROW_GROUP,
                               sizeof(float));
    if (!k->projection || !k->fine_angles || !k->row)
        return false;
    k->coarse_angles = k->fine_angles + N_FINE_ANGLES * n_angles;
    k->coarse_position = -1;
    for (int32_t position = 0; position < N_FINE_ANGLES; position++)
        infer_key_angles(k->fine_angles + (size_t)position * n_angles, k->format, -position);
    for (int32_t dim = 0; dim < cache->key_size; dim++) /* uniform, with a variance of 1 / SKETCH_SIZE */
        for (int32_t c = 0; c < SKETCH_SIZE; c++)
            k->projection[dim][c] = (infer_policy_noise(dim, c) - 0.5f) * sqrtf(12.0f / SKETCH_SIZE);
    return true;
}

static void sketch_key(float *restrict out, sketcher *k, int32_t size, int32_t position) {
    const int32_t fine = position % N_FINE_ANGLES;
    if (k->coarse_position != position - fine)
        infer_key_angles(k->coarse_angles, k->format, fine - position);
    k->coarse_position = position - fine;
    rope_turn_head(k->row, &k->format->rope, k->coarse_angles);
    rope_turn_head(k->row, &k->format->rope, k->fine_angles + fine * 2 * k->format->rope.n_pairs);
    sketch sums = {0};
    for (int32_t dim = 0; dim < size; dim++)
        for (int32_t c = 0; c < SKETCH_SIZE; c++)
            sums[c] += k->row[dim] * k->projection[dim][c];
    memcpy(out, sums, sizeof sums);
}

/* `row` holds the record's key, and may be overwritten. */
static float value_norm(float *row, const cache_spec *cache, const uint8_t *record) {
    if (cache->is_latent)
        row += cache->key_size - cache->value_size;
    else
        infer_row_load(row, cache->value_type, record + record_layout_of(cache).value_offset,
                       cache->value_size, NULL);
    float squares = 0;
    for (int32_t dim = 0; dim < cache->value_size; dim++)
        squares += row[dim] * row[dim];
    return sqrtf(squares);
}

static void centre(sketch *rows, int32_t n_rows) {
    double sums[SKETCH_SIZE] = {0};
    for (int32_t r = 0; r < n_rows; r++)
        for (int32_t c = 0; c < SKETCH_SIZE; c++)
            sums[c] += rows[r][c];
    for (int32_t r = 0; r < n_rows; r++)
        for (int32_t c = 0; c < SKETCH_SIZE; c++)
            rows[r][c] -= (float)(sums[c] / n_rows);
}

/* The upper triangle U, for which UᵀU is the rows' Gram matrix plus the ridge. Start from zeros. */
static void factor_gram(square u, sketch *rows, int32_t n_rows) {
    for (int32_t r = 0; r < n_rows; r++)
        for (int32_t a = 0; a < SKETCH_SIZE; a++)
            for (int32_t b = a; b < SKETCH_SIZE; b++)
                u[a][b] += (double)rows[r][a] * rows[r][b];
    for (int32_t a = 0; a < SKETCH_SIZE; a++) {
        const double pivot = sqrt(fmax(u[a][a], 0) + RIDGE);
        u[a][a] = pivot;
        for (int32_t b = a + 1; b < SKETCH_SIZE; b++)
            u[a][b] /= pivot;
        for (int32_t b = a + 1; b < SKETCH_SIZE; b++)
            for (int32_t c = b; c < SKETCH_SIZE; c++)
                u[b][c] -= u[a][b] * u[a][c];
    }
}

/* |U⁻ᵀ row|² for a page of rows, which are solved side by side. */
static void solve_page(float *out, square u, sketch *rows, int32_t n_rows) {
    float solved[SKETCH_SIZE][PAGE_SLOTS], squares[PAGE_SLOTS] = {0};
    for (int32_t a = 0; a < SKETCH_SIZE; a++) {
        float rest[PAGE_SLOTS] = {0};
        for (int32_t r = 0; r < n_rows; r++)
            rest[r] = rows[r][a];
        for (int32_t b = 0; b < a; b++)
            for (int32_t r = 0; r < PAGE_SLOTS; r++)
                rest[r] -= (float)u[b][a] * solved[b][r];
        for (int32_t r = 0; r < PAGE_SLOTS; r++) {
            solved[a][r] = rest[r] / (float)u[a][a];
            squares[r] += solved[a][r] * solved[a][r];
        }
    }
    memcpy(out, squares, (size_t)n_rows * sizeof *out);
}

static bool measure(float *leverages, float *value_norms, const kv_sequence *s, size_t i,
                    const page_buffer *buffer, arena *memory) {
    const cache_spec *cache = s->states[i].cache;
    const int32_t n_slots = s->lists[i].end_slot, record_bytes = record_layout_of(cache).n_bytes;
    sketcher k = {&s->store->keys[s->states[i].layer]};
    sketch *rows = infer_arena_alloc(memory, (size_t)n_slots, sizeof(sketch));
    square *factor = infer_arena_alloc(memory, 1, sizeof(square));
    if (!rows || !factor || !begin_sketching(&k, cache, memory))
        return false;
    for (int32_t slot = 0; slot < n_slots; slot++) {
        if (slot % PAGE_SLOTS == 0 && !infer_list_read(buffer, s, i, slot / PAGE_SLOTS))
            return false;
        const uint8_t *record = buffer->records + slot % PAGE_SLOTS * record_bytes;
        infer_key_load(k.row, s, i, record);
        sketch_key(rows[slot], &k, cache->key_size, record_position(record));
        value_norms[slot] = value_norm(k.row, cache, record);
    }
    centre(rows, n_slots);
    factor_gram(*factor, rows, n_slots);
    for (int32_t slot = 0; slot < n_slots; slot += PAGE_SLOTS)
        solve_page(leverages + slot, *factor, rows + slot, infer_list_count_slots(s, i, slot / PAGE_SLOTS));
    return true;
}

bool infer_list_measure(float *leverages, float *value_norms, const kv_sequence *s, size_t i,
                        const page_buffer *buffer) {
    arena memory = {s->store->pool.allocator};
    const bool is_done = measure(leverages, value_norms, s, i, buffer, &memory);
    infer_arena_release(&memory);
    return is_done;
}
