#include "kv/keys.h"

#include <math.h>

void infer_key_angles(float *angles, const key_format *format, int32_t distance) {
    const int32_t n_pairs = format->rope.n_pairs;
    for (int32_t pair = 0; pair < n_pairs; pair++) {
        const double angle = (double)distance * format->frequencies[pair];
        angles[pair] = (float)cos(angle);
        angles[n_pairs + pair] = (float)sin(angle);
    }
}

static const float *basis_of(const kv_sequence *s, const list_state *state) {
    return basis_of_head(s->store->keys[state->layer].basis, state->cache->key_size, state->head);
}

void infer_key_load(float *key, const kv_sequence *s, size_t i, const uint8_t *record) {
    const cache_spec *cache = s->states[i].cache;
    infer_row_load(key, cache->key_type, record + record_layout_of(cache).key_offset, cache->key_size,
                   basis_of(s, &s->states[i]));
}

void infer_key_store(uint8_t *record, const kv_sequence *s, size_t i, float *key) {
    const cache_spec *cache = s->states[i].cache;
    infer_row_store(record + record_layout_of(cache).key_offset, cache->key_type, key, cache->key_size,
                    basis_of(s, &s->states[i]));
}
