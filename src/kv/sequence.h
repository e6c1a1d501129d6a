/* What all layers remember of one sequence, as lists of pages.
 *
 * A fork shares its parent's pages, and whichever of them next writes to one copies it first. A fork that is
 * left alone is therefore a snapshot, which is how a recurrent state, or a window that has moved on, returns
 * to an earlier point. */
#ifndef INFER_KV_SEQUENCE_H
#define INFER_KV_SEQUENCE_H

#include "kv/pool.h"

/* Where sequences live. */
typedef struct kv_store {
    page_pool pool;
    const cache_spec *caches;             /* [n_layers] */
    const compute_device *const *devices; /* likewise */
    int32_t n_layers;
} kv_store;

/* The bytes that a sequence of this length holds, sharing aside. */
uint64_t infer_kv_bytes_at(const kv_store *store, int32_t length);

/* One page for each of a layer's heads, and how many of those it can hold during a step of `n_rows`. */
uint64_t infer_kv_page_row_bytes(const cache_spec *cache, const compute_device *device);
int32_t infer_kv_max_pages(const cache_spec *cache, int32_t n_rows);

typedef struct kv_sequence kv_sequence;

/* Both give NULL if memory ran out. */
kv_sequence *infer_kv_create(kv_store *store);
kv_sequence *infer_kv_fork(const kv_sequence *parent);
void infer_kv_free(kv_sequence *sequence);

int32_t infer_kv_length(const kv_sequence *sequence);

/* [layer][head], as a batch_segment wants them. */
const page_list *const *infer_kv_lists(const kv_sequence *sequence);

/* Growing takes two calls around the step that fills the pages. `reserve` makes room for `n_tokens` more, in
 * pages of the sequence's own, and takes `bytes_to_reserve` from the pool. If it fails, the contents are
 * unchanged. `commit` counts the tokens in, and gives up pages that a window has left behind. */
uint64_t infer_kv_bytes_to_reserve(const kv_sequence *sequence, int32_t n_tokens);
bool infer_kv_reserve(kv_sequence *sequence, int32_t n_tokens);
void infer_kv_commit(kv_sequence *sequence, int32_t n_tokens);

/* Forgets the tokens from `length` on, which is possible if every layer still has what the next token needs.
 */
bool infer_kv_can_roll_back(const kv_sequence *sequence, int32_t length);
void infer_kv_roll_back(kv_sequence *sequence, int32_t length);

#endif
