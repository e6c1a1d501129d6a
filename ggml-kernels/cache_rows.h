/* Cached keys and values, apart from any backend's layout of a page.
 *
 * A quantized row is padded with zeros to whole groups of 32, turned by a Hadamard matrix, which spreads its
 * outliers, and stored as Q8_0 or Q4_0 blocks. Queries are turned too, and attention's output is turned back.
 * Before that a key goes into its head's basis: (key - centres) * factors. Queries are divided by the
 * factors, so all of a query's products fall by query · centres. A softmax ignores that if its sink falls
 * as well. A cap would not, so under one the centres must be zero.
 *
 * A latent cache keeps keys alone, like any others, and its value_type is its key_type. Attention takes the
 * mean of the stored keys from first_value_dim on, turns it back by the keys' spans, takes it out of their
 * basis, and puts out its last value_size numbers. */
#ifndef INFER_CACHE_ROWS_H
#define INFER_CACHE_ROWS_H

#include "backend.h"

enum {
    ROW_GROUP = 32,
    MAX_TURN_SPAN = 128,
    N_Q4_GRIDS = 8
};

static inline int32_t stored_size(row_type type, int32_t size) {
    return type == ROW_F16 ? size : (size + ROW_GROUP - 1) / ROW_GROUP * ROW_GROUP;
}

/* Of a group's codes, which follow its F16 scale. */
static inline int32_t group_code_bytes(row_type type) {
    return type == ROW_Q8 ? ROW_GROUP : ROW_GROUP / 2;
}

static inline int32_t stored_bytes(row_type type, int32_t size) {
    return type == ROW_F16 ? 2 * size : stored_size(type, size) / ROW_GROUP * (2 + group_code_bytes(type));
}

/* The size of the Hadamard matrices that cover a stored row. */
static inline int32_t turn_span(int32_t n_stored) {
    const int32_t lowest_bit = n_stored & -n_stored;
    return lowest_bit < MAX_TURN_SPAN ? lowest_bit : MAX_TURN_SPAN;
}

/* In a latent cache: the first stored dimension that the value has a part in. */
static inline int32_t first_value_dim(const cache_spec *cache) {
    const row_type type = cache->key_type;
    const int32_t span = type == ROW_F16 ? 1 : turn_span(stored_size(type, cache->key_size));
    return (cache->key_size - cache->value_size) / span * span;
}

/* Of a slot's key and value. */
static inline int32_t stored_slot_bytes(const cache_spec *cache) {
    return stored_bytes(cache->key_type, cache->key_size) +
           (cache->is_latent ? 0 : stored_bytes(cache->value_type, cache->value_size));
}

/* A 4-bit group tries grids on which its value of largest magnitude falls at -(FIRST + grid * STEP). */
#define Q4_FIRST_REACH 6.9f
#define Q4_REACH_STEP  0.3f

/* One head's [centres | factors], or NULL. */
static inline const float *basis_of_head(const float *key_basis, int32_t key_size, int32_t head) {
    return key_basis ? key_basis + (size_t)head * 2 * (size_t)key_size : NULL;
}

/* ---- Records: one slot as  position i32 | key | value (unless latent),  padded to whole words. A recurrent
 * state is one record:  matrices f32[heads][key_size][value_size] | inputs f32[taps - 1][channels] ---- */
typedef struct record_layout {
    int32_t key_offset, value_offset, n_bytes;
} record_layout;

static inline record_layout record_layout_of(const cache_spec *cache) {
    const int32_t value_offset = 4 + stored_bytes(cache->key_type, cache->key_size);
    const record_layout layout = {4, value_offset, 4 + (stored_slot_bytes(cache) + 3) / 4 * 4};
    return layout;
}

static inline int32_t record_position(const uint8_t *record) {
    int32_t position;
    memcpy(&position, record, sizeof position);
    return position;
}

/* ---- Rows. Each `x` has room for the stored size, and a basis may be NULL. ---- */

/* Pads and turns in place; F16 rows stay as they are. It is its own inverse, given the stored size. */
void infer_row_turn(float *x, row_type type, int32_t size);

/* Overwrites `x`. A row saturates, and a NaN spoils all of its span. */
void infer_row_store(uint8_t *row, row_type type, float *x, int32_t size, const float *basis);

/* Without the basis, this leaves a key in it. */
void infer_row_load(float *x, row_type type, const uint8_t *row, int32_t size, const float *basis);

/* ---- Sketches of full pages, for sparse attention ----
 *
 * Each dimension's bounds over the page, and 2 bits for where between them each key lies, in the keys' basis:
 *
 *     lows f16[n] | steps f16[n] | codes u32[n / 16][PAGE_SLOTS]        key ≈ low + step * code
 *
 * n is the key's size, padded with zeros. Dimension 4j + c of a word's 16 has bits 2j and 2j + 1 of byte c.
 */

#define SKETCH_RANGE_STEPS 4.3f /* in the distance between the bounds; few keys lie near either */

static inline int32_t sketch_size(const cache_spec *cache) {
    return cache->sparsity > 0 ? stored_size(ROW_Q8, cache->key_size) : 0;
}

static inline int32_t sketch_bytes(int32_t n) {
    return n * (2 + 2 + PAGE_SLOTS / 4);
}

/* From PAGE_SLOTS records. */
void infer_row_sketch_keys(uint8_t *sketch, const cache_spec *cache, const uint8_t *records);

#endif
