/* Attention of a few queries over one split: scores, softmax weights, then the weighted values.
 *
 * Queries that share a call may see different slots. A slot that one of them cannot see gets a weight of
 * exactly zero, which changes none of its sums. */
#include "cpu/vector/math.h"
#include "cpu/vector/tile.h"

enum {
    TILE_QUERIES = (int)TILE_ROWS < MAX_SPLIT_QUERIES ? TILE_ROWS : MAX_SPLIT_QUERIES
};

typedef float split_scores[SPLIT_SLOTS];

static ALWAYS_INLINE void score_keys(split_scores *scores, const attention_split *split, slot_range strips,
                                     int n_queries) {
    const int32_t key_size = split->key_size, to_values = split->next_pages ? key_size * PAGE_SLOTS : 0;
    const float *rows[TILE_QUERIES];
    unrolled_for (int q = 0; q < n_queries; q++)
        rows[q] = split->queries + q * key_size;
    for (int32_t slot = strips.first; slot < strips.end; slot += STRIP) {
        const uint16_t *keys = split->pages[slot / PAGE_SLOTS] + slot % PAGE_SLOTS * key_size;
        tile t = {0};
        accumulate_tile(&t, rows, 0, keys, keys + to_values, key_size, n_queries, FLOAT_16);
        unrolled_for (int q = 0; q < n_queries; q++)
            store_tile_row(scores[q] + slot, &t, q);
    }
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

static ALWAYS_INLINE void weigh_values(partial_attention *const *results, const attention_split *split,
                                       split_scores *weights, slot_range slots, int n_queries) {
    const float *rows[TILE_QUERIES];
    unrolled_for (int q = 0; q < n_queries; q++)
        rows[q] = weights[q];
    for (int32_t dim = 0; dim < split->value_size; dim += STRIP) {
        tile t = {0};
        for (int32_t slot = slots.first, end; slot < slots.end; slot = end) {
            end = (slot / PAGE_SLOTS + 1) * PAGE_SLOTS;
            end = end < slots.end ? end : slots.end;
            const uint16_t *strip = split->pages[slot / PAGE_SLOTS] + (split->key_size + dim) * PAGE_SLOTS;
            const uint16_t *next = split->next_pages ? split->next_pages[slot / PAGE_SLOTS] : NULL;
            accumulate_tile(&t, rows, slot, strip + slot % PAGE_SLOTS * STRIP,
                            next ? next + dim * PAGE_SLOTS : strip, end - slot, n_queries, FLOAT_16);
        }
        unrolled_for (int q = 0; q < n_queries; q++)
            store_tile_row(results[q]->values + dim, &t, q);
    }
}

static ALWAYS_INLINE void attend_tile(const attention_split *split, int n_queries) {
    const slot_range *visible = split->visible;
    partial_attention *results[TILE_QUERIES];
    slot_range slots = {SPLIT_SLOTS, 0}; /* that any of the queries sees */
    for (int q = 0; q < n_queries; q++) {
        size_t offset = (size_t)q * partial_attention_bytes(split->value_size);
        results[q] = (partial_attention *)((char *)split->results + offset);
        if (visible[q].first < visible[q].end) {
            slots.first = visible[q].first < slots.first ? visible[q].first : slots.first;
            slots.end = visible[q].end > slots.end ? visible[q].end : slots.end;
        }
    }
    slot_range strips = {slots.first / STRIP * STRIP, (int32_t)align_up((size_t)slots.end, STRIP)};

    _Alignas(64) split_scores scores[TILE_QUERIES];
    score_keys(scores, split, strips, n_queries);
    for (int q = 0; q < n_queries; q++)
        scores_to_weights(results[q], scores[q], strips, visible[q]);
    weigh_values(results, split, scores, slots, n_queries);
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
