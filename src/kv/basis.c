/* Rounding a turned key adds noise to a score in proportion to |key| * |query|. Centring shortens the keys,
 * most of all where a projection has a large bias. Factors of (query's power / key's power)^(1/4) then make
 * the product least. */
#include "kv/basis.h"

#include <math.h>

#include "formats/half.h"
#include "kv/keys.h"

#define MEAN_POSITION 2048.0 /* of the exponential distribution that centres are made for */
#define POWER_FLOOR   0.02   /* of the mean power; what the sample shows of a dimension is not all there is */

/* Of one dimension. Keys are taken before RoPE. */
typedef struct moments {
    double key_mean, key_power, query_power;
} moments;

static bool measure_keys(moments *dims, const kv_sequence *s, size_t i, arena *memory) {
    const cache_spec *cache = s->states[i].cache;
    const key_format *format = &s->store->keys[s->states[i].layer];
    const int32_t n_slots = s->lists[i].end_slot;
    float *key = infer_arena_alloc(memory, 2 * (size_t)cache->key_size, sizeof *key);
    page_buffer buffer;
    if (!key || !infer_page_buffer_create(&buffer, s->store, memory))
        return false;
    float *angles = key + cache->key_size;
    for (int32_t slot = 0; slot < n_slots; slot++) {
        if (slot % PAGE_SLOTS == 0 && !infer_list_read(&buffer, s, i, slot / PAGE_SLOTS))
            return false;
        infer_key_load(key, s, i, buffer.records + slot % PAGE_SLOTS * record_layout_of(cache).n_bytes);
        infer_key_angles(angles, format, -slot);
        rope_turn_head(key, &format->rope, angles);
        for (int32_t d = 0; d < cache->key_size; d++) {
            dims[d].key_mean += (double)key[d] / n_slots;
            dims[d].key_power += (double)key[d] * key[d] / n_slots;
        }
    }
    return true;
}

static bool measure_queries(moments *dims, const kv_sequence *s, size_t i, arena *memory) {
    const cache_spec *cache = s->states[i].cache;
    const size_t size = (size_t)cache->key_size, n = (size_t)s->lists[i].end_slot * (size_t)cache->group_size;
    uint16_t *queries = infer_arena_alloc(memory, n * size, sizeof *queries);
    if (!queries || !infer_list_copy(s, i, queries, s->lists[i].queries, n * size * sizeof *queries))
        return false;
    for (size_t q = 0; q < n; q++)
        for (size_t d = 0; d < size; d++) {
            const double x = f16_to_float(queries[q * size + d]);
            dims[d].query_power += x * x / (double)n;
        }
    return true;
}

/* As a complex number, a pair's mean is multiplied by that of e^(i * frequency * position). So a slow pair
 * keeps its mean, and a fast one has none. */
static void average_over_positions(moments *a, moments *b, double frequency) {
    const double turn = frequency * MEAN_POSITION, shrink = 1 / (1 + turn * turn);
    const double real = (a->key_mean - b->key_mean * turn) * shrink;
    const double imaginary = (b->key_mean + a->key_mean * turn) * shrink;
    const double variance = (a->key_power + b->key_power - real * real - imaginary * imaginary) / 2;
    const double query_power = (a->query_power + b->query_power) / 2;
    *a = (moments){real, variance + real * real, query_power};
    *b = (moments){imaginary, variance + imaginary * imaginary, query_power};
}

static double key_variance(moments m) {
    return fmax(m.key_power - m.key_mean * m.key_mean, 0);
}

static void write_basis(float *out, const moments *dims, int32_t size) {
    double mean_variance = 0, mean_power = 0;
    for (int32_t d = 0; d < size; d++) {
        mean_variance += key_variance(dims[d]) / size;
        mean_power += dims[d].query_power / size;
    }
    for (int32_t d = 0; d < size; d++) {
        const double factor = pow((dims[d].query_power / mean_power + POWER_FLOOR) /
                                      (key_variance(dims[d]) / mean_variance + POWER_FLOOR),
                                  0.25);
        out[d] = isfinite(dims[d].key_mean) ? (float)dims[d].key_mean : 0;
        out[size + d] = isfinite(factor) ? (float)factor : 1;
    }
}

bool infer_kv_fit_basis(float *out, const kv_sequence *sample, int32_t layer) {
    const cache_spec *cache = &sample->store->caches[layer];
    const key_format *format = &sample->store->keys[layer];
    bool is_done = true;
    for (int32_t head = 0; head < cache->n_heads && is_done; head++, out += 2 * cache->key_size) {
        const size_t i = first_list_of(sample, layer) + (size_t)head;
        arena memory = {sample->store->pool.allocator};
        moments *dims = infer_arena_alloc(&memory, (size_t)cache->key_size, sizeof *dims);
        is_done = dims && measure_keys(dims, sample, i, &memory) && measure_queries(dims, sample, i, &memory);
        for (int32_t pair = 0; is_done && pair < format->rope.n_pairs; pair++) {
            const rope_pair where = rope_pair_of(&format->rope, pair);
            average_over_positions(&dims[where.first], &dims[where.second], format->frequencies[pair]);
        }
        for (int32_t d = 0; is_done && format->meets_cap && d < cache->key_size; d++)
            dims[d].key_mean = 0;
        if (is_done)
            write_basis(out, dims, cache->key_size);
        infer_arena_release(&memory);
    }
    return is_done;
}
