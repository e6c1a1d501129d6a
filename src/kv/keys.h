/* Stored keys as floats, and RoPE on the host. */
#ifndef INFER_KV_KEYS_H
#define INFER_KV_KEYS_H

#include "kv/lists.h"
#include "rope.h"

/* The two dimensions that RoPE turns together. */
typedef struct rope_pair {
    int32_t first, second;
} rope_pair;

static inline rope_pair rope_pair_of(const rope_step *rope, int32_t pair) {
    return rope->pairing == ROPE_ADJACENT ? (rope_pair){2 * pair, 2 * pair + 1}
                                          : (rope_pair){pair, pair + rope->n_pairs};
}

/* [cosines | sines] with which rope_turn_head moves a key by `distance` positions. */
void infer_key_angles(float *angles, const key_format *format, int32_t distance);

/* Between a record of list `i` and the key that the model made. `key` has room for the stored size, and
 * storing overwrites it. */
void infer_key_load(float *key, const kv_sequence *s, size_t i, const uint8_t *record);
void infer_key_store(uint8_t *record, const kv_sequence *s, size_t i, float *key);

#endif
