/* Attention of a few queries over one split: scores, softmax weights, then the weighted values.
 *
 * Queries that share a call may see different slots. A slot that one of them cannot see gets a weight of
 * exactly zero, which changes none of its sums. */
#include "cpu/vector/math.h"
#include "cpu/vector/tile.h"

enum {
    TILE_QUERIES = (int)PAIRED_ROWS < MAX_SPLIT_QUERIES ? PAIRED_ROWS : MAX_SPLIT_QUERIES,
    TILE_WIDTH = TILE_PANELS * STRIP /* in slots of keys, or dimensions of values */
};

typedef float split_scores[SPLIT_SLOTS];

/* A tile's blocks as signed bytes, which 4-bit codes first become in `spare`, 16 times as large. */
static ALWAYS_INLINE strip_set blocks_as_bytes(uint8_t (*spare)[BLOCK_CODES], const uint8_t *blocks,
                                               row_type type, int32_t n_skipped_runs) {
    for (int s = 0; s < TILE_PANELS && type != ROW_Q8; s++) {
        unrolled_for (int i = 0; i < BLOCK_CODES / 2; i += 4 * LANES) {
            const uvec pairs = load_bytes(blocks + s * BLOCK_CODES / 2 + i);
            store_bytes(spare[s] + i, pairs << 4 & 0xF0 * EVERY_BYTE);
            store_bytes(spare[s] + BLOCK_CODES / 2 + i, pairs & 0xF0 * EVERY_BYTE);
        }
    }
    return (strip_set){(type == ROW_Q8 ? blocks : (const uint8_t *)spare) + n_skipped_runs * STRIP, PLAIN_8,
                       TILE_PANELS, BLOCK_CODES};
}

static ALWAYS_INLINE void store_wide_row(float *out, const tile *tiles, int row) {
    unrolled_for (int s = 0; s < TILE_PANELS; s++)
        store_tile_row(out + s * STRIP, tiles + s, row);
}

/* What multiplies those bytes, for LANES slots. */
static ALWAYS_INLINE vec load_group_scales(const uint8_t *group, int32_t slot, row_type type) {
    return vec_load_f16((const uint16_t *)group + slot % PAGE_SLOTS) * (type == ROW_Q8 ? 1 : 0x1p-4f);
}

/* ---- Scores ---- */

static ALWAYS_INLINE void score_keys(split_scores *scores, const attention_split *split, slot_range strips,
                                     int n_queries) {
    const int32_t key_size = split->layout.keys.size;
    const int32_t to_values = split->next_pages ? split->layout.values.offset : 0;
    const float *rows[TILE_QUERIES];
    unrolled_for (int q = 0; q < n_queries; q++)
        rows[q] = split->queries + q * key_size;
    for (int32_t slot = strips.first / TILE_WIDTH * TILE_WIDTH; slot < strips.end; slot += TILE_WIDTH) {
        const uint8_t *keys = split->pages[slot / PAGE_SLOTS] + slot % PAGE_SLOTS * key_size * 2;
        tile tiles[TILE_PANELS] = {0};
        accumulate_tiles(tiles, rows, 0, (strip_set){keys, FLOAT_16, TILE_PANELS, STRIP * key_size * 2},
                         keys + to_values, key_size, n_queries);
        unrolled_for (int q = 0; q < n_queries; q++)
            store_wide_row(scores[q] + slot, tiles, q);
    }
}

static ALWAYS_INLINE void score_quantized_keys(split_scores *scores, const attention_split *split,
                                               slot_range strips, int n_queries) {
    const page_part *keys = &split->layout.keys;
    const int32_t to_values = split->next_pages ? split->layout.values.offset : 0;
    const float *rows[TILE_QUERIES];
    unrolled_for (int q = 0; q < n_queries; q++)
        rows[q] = split->queries + q * keys->size;
    for (int32_t slot = strips.first / TILE_WIDTH * TILE_WIDTH; slot < strips.end; slot += TILE_WIDTH) {
        const uint8_t *group = split->pages[slot / PAGE_SLOTS];
        for (int32_t dim = 0; dim < keys->size; dim += ROW_GROUP, group += keys->group_bytes) {
            _Alignas(64) uint8_t spare[TILE_PANELS][BLOCK_CODES];
            const uint8_t *block = group + block_offset_in_group(keys, slot / STRIP % 2);
            __builtin_prefetch(group + to_values);
            tile tiles[TILE_PANELS] = {0};
            accumulate_tiles(tiles, rows, dim, blocks_as_bytes(spare, block, keys->type, 0),
                             block + to_values, ROW_GROUP, n_queries);
            unrolled_for (int v = 0; v < TILE_PANELS * STRIP_VECS; v++) {
                const vec scales = load_group_scales(group, slot + v * LANES, keys->type);
                unrolled_for (int q = 0; q < n_queries; q++) {
                    float *sums = scores[q] + slot + v * LANES;
                    vec_store(sums, vec_madd(tiles[v / STRIP_VECS].sums[q][v % STRIP_VECS], scales,
                                             dim > 0 ? vec_load(sums) : (vec){0}));
                }
            }
        }
    }
}

/* tanh x = 2 sigmoid 2x - 1 */
static void cap_scores(float *scores, slot_range strips, float cap) {
    const float slope = 2 / cap;
    for (int32_t slot = strips.first; slot < strips.end; slot += LANES)
        vec_store(scores + slot,
                  vec_times_sigmoid(vec_splat(2 * cap), vec_load(scores + slot) * slope) - cap);
}

static void scores_to_weights(partial_attention *result, float *scores, slot_range strips,
                              slot_range visible) {
    for (int32_t slot = strips.first; slot < strips.end && slot < visible.first; slot++)
        scores[slot] = -INFINITY;
    for (int32_t slot = strips.end - 1; slot >= strips.first && slot >= visible.end; slot--)
        scores[slot] = -INFINITY;

    vec largest[STRIP_VECS], sums = {0};
    unrolled_for (int v = 0; v < STRIP_VECS; v++)
        largest[v] = vec_splat(-INFINITY);
    for (int32_t slot = strips.first; slot < strips.end; slot += STRIP)
        unrolled_for (int v = 0; v < STRIP_VECS; v++)
            largest[v] = vec_max(vec_load(scores + slot + v * LANES), largest[v]);
    unrolled_for (int v = 1; v < STRIP_VECS; v++)
        largest[0] = vec_max(largest[v], largest[0]);
    result->max = vec_largest(largest[0]);

    float shift = visible.first < visible.end ? result->max : 0; /* avoids infinity minus infinity */
    for (int32_t slot = strips.first; slot < strips.end; slot += LANES) {
        vec weights = vec_exp2(vec_load(scores + slot) - shift);
        vec_store(scores + slot, weights);
        sums += weights;
    }
    result->sum = vec_sum(sums);
}

/* ---- Values ---- */

static ALWAYS_INLINE void weigh_values(partial_attention *const *results, const attention_split *split,
                                       split_scores *weights, slot_range slots, int n_queries) {
    const float *rows[TILE_QUERIES];
    unrolled_for (int q = 0; q < n_queries; q++)
        rows[q] = weights[q];
    for (int32_t dim = 0; dim < split->layout.values.size; dim += TILE_WIDTH) {
        const int32_t to_second =
            dim + STRIP < split->layout.values.size ? STRIP : 0; /* an odd strip is its own partner */
        tile tiles[TILE_PANELS] = {0};
        for (int32_t slot = slots.first, end; slot < slots.end; slot = end) {
            end = (slot / PAGE_SLOTS + 1) * PAGE_SLOTS;
            end = end < slots.end ? end : slots.end;
            const int32_t offset = dim * PAGE_SLOTS * 2;
            const uint8_t *strip =
                split->value_pages[slot / PAGE_SLOTS] + split->layout.values.offset + offset;
            const uint8_t *next = split->next_pages ? split->next_pages[slot / PAGE_SLOTS] : NULL;
            const strip_set strips = {strip + slot % PAGE_SLOTS * STRIP * 2, FLOAT_16, TILE_PANELS,
                                      to_second * PAGE_SLOTS * 2};
            accumulate_tiles(tiles, rows, slot, strips, next ? next + offset : strip, end - slot, n_queries);
        }
        unrolled_for (int q = 0; q < n_queries; q++)
            unrolled_for (int s = 0; s < TILE_PANELS; s++)
                store_tile_row(results[q]->values + dim + s * to_second, tiles + s, q);
    }
}

/* Folds the scales of one group into the weights. Zero stays zero, whatever a stale slot holds. */
static ALWAYS_INLINE void scale_weights(split_scores *out, const attention_split *split,
                                        split_scores *weights, int32_t group_offset, slot_range strips,
                                        int n_queries) {
    for (int32_t slot = strips.first; slot < strips.end; slot += LANES) {
        const vec scales = load_group_scales(split->value_pages[slot / PAGE_SLOTS] + group_offset, slot,
                                             split->layout.values.type);
        unrolled_for (int q = 0; q < n_queries; q++) {
            const vec weight = vec_load(weights[q] + slot);
            vec_store(out[q] + slot, (vec)((ivec)(weight * scales) & (weight != 0)));
        }
    }
}

static ALWAYS_INLINE void weigh_quantized_values(partial_attention *const *results,
                                                 const attention_split *split, split_scores *weights,
                                                 slot_range strips, int n_queries) {
    const page_part *values = &split->layout.values;
    _Alignas(64) split_scores scaled[TILE_QUERIES];
    const float *rows[TILE_QUERIES];
    unrolled_for (int q = 0; q < n_queries; q++)
        rows[q] = scaled[q];
    for (int32_t dim = 0; dim < values->size; dim += TILE_WIDTH) {
        const int32_t group = dim / ROW_GROUP * values->group_bytes;
        const int32_t offset = group + block_offset_in_group(values, dim / STRIP % 2);
        if (dim % ROW_GROUP == 0)
            scale_weights(scaled, split, weights, values->offset + group, strips, n_queries);
        tile tiles[TILE_PANELS] = {0};
        for (int32_t slot = strips.first, end; slot < strips.end; slot = end) {
            end = min_i32((slot / PAGE_SLOTS + 1) * PAGE_SLOTS, strips.end);
            _Alignas(64) uint8_t spare[TILE_PANELS][BLOCK_CODES];
            const uint8_t *own = split->value_pages[slot / PAGE_SLOTS] + values->offset;
            const uint8_t *next = split->next_pages ? split->next_pages[slot / PAGE_SLOTS] : NULL;
            const uint8_t *upcoming = next ? next : own;
            __builtin_prefetch(upcoming + group);
            accumulate_tiles(tiles, rows, slot,
                             blocks_as_bytes(spare, own + offset, values->type, slot % PAGE_SLOTS),
                             upcoming + offset, end - slot, n_queries);
        }
        unrolled_for (int q = 0; q < n_queries; q++)
            store_wide_row(results[q]->values + dim, tiles, q);
    }
}

/* ---- A split ---- */

static ALWAYS_INLINE void attend_tile(const attention_split *split, int n_queries) {
    const slot_range *visible = split->visible;
    partial_attention *results[TILE_QUERIES];
    slot_range slots = {SPLIT_SLOTS, 0}; /* that any of the queries sees */
    for (int q = 0; q < n_queries; q++) {
        size_t offset = (size_t)q * partial_attention_bytes(split->layout.values.size);
        results[q] = (partial_attention *)((char *)split->results + offset);
        if (visible[q].first < visible[q].end) {
            slots.first = visible[q].first < slots.first ? visible[q].first : slots.first;
            slots.end = visible[q].end > slots.end ? visible[q].end : slots.end;
        }
    }
    slot_range strips = {slots.first / STRIP * STRIP, (int32_t)align_up((size_t)slots.end, STRIP)};

    _Alignas(64) split_scores own_scores[TILE_QUERIES];
    split_scores *scores = split->weights ? split->weights : own_scores;
    if (split->layout.keys.type == ROW_F16)
        score_keys(scores, split, strips, n_queries);
    else
        score_quantized_keys(scores, split, strips, n_queries);
    for (int q = 0; q < n_queries && split->cap > 0; q++)
        cap_scores(scores[q], strips, split->cap);
    for (int q = 0; q < n_queries; q++)
        scores_to_weights(results[q], scores[q], strips, visible[q]);
    if (split->weights)
        return;
    if (split->layout.values.type == ROW_F16)
        weigh_values(results, split, scores, slots, n_queries);
    else
        weigh_quantized_values(results, split, scores, strips, n_queries);
}

/* Makes the count a constant. A layer with smaller tiles drops the last cases. */
static void attend_split(const attention_split *split) {
    switch (min_i32(split->n_queries, TILE_QUERIES)) {
    case 1: attend_tile(split, 1); break;
    case 2: attend_tile(split, 2); break;
    case 3: attend_tile(split, min_i32(3, TILE_QUERIES)); break;
    case 4: attend_tile(split, min_i32(4, TILE_QUERIES)); break;
    case 5: attend_tile(split, min_i32(5, TILE_QUERIES)); break;
    case 6: attend_tile(split, min_i32(6, TILE_QUERIES)); break;
    case 7: attend_tile(split, min_i32(7, TILE_QUERIES)); break;
    case 8: attend_tile(split, min_i32(8, TILE_QUERIES)); break;
    default: break;
    }
}
