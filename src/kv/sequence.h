/* What all layers remember of one sequence, as lists of pages.
 *
 * A fork shares its parent's pages, and whichever of them next writes to one copies it first. A fork that is
 * left alone is therefore a snapshot, which is how a recurrent state, or a window that has moved on, returns
 * to an earlier point. */
#ifndef INFER_KV_SEQUENCE_H
#define INFER_KV_SEQUENCE_H

#include "kv/pool.h"

/* What the host must know to read a layer's keys. */
typedef struct key_format {
    rope_step rope;
    bool meets_cap;           /* some op caps their scores, so a basis must not centre them */
    const float *frequencies; /* [rope.n_pairs] */
    const float *basis;       /* cache_spec.key_basis in host memory */
} key_format;

/* Where sequences live. */
typedef struct kv_store {
    page_pool pool;
    const cache_spec *caches;             /* [n_layers] */
    const compute_device *const *devices; /* likewise */
    int32_t n_layers;
    const key_format *keys; /* [n_layers] */
    int32_t max_slots;      /* to which eviction holds the lists of full layers, on average; or 0 */
    /* NULL, or [n_layers][lists] where ranks divide the lists. Their pages are of the layer's device's size.
     */
    const compute_device *const *const *list_devices;
} kv_store;

/* Whether a sequence can return to any earlier length without a snapshot, eviction aside. */
bool infer_kv_keeps_all(const kv_store *store);

bool infer_kv_has_states(const kv_store *store);

/* The bytes that a sequence of this length holds, sharing aside. */
uint64_t infer_kv_bytes_at(const kv_store *store, int32_t length);

/* One page for each of a layer's heads, and how many of those it can hold during a step of `n_rows`. */
uint64_t infer_kv_page_row_bytes(const cache_spec *cache, const compute_device *device);
int32_t infer_kv_max_pages(const cache_spec *cache, int32_t n_rows, int32_t max_slots);

typedef struct kv_sequence kv_sequence;

/* Both give NULL if memory ran out. */
kv_sequence *infer_kv_create(kv_store *store);
kv_sequence *infer_kv_fork(const kv_sequence *parent);
void infer_kv_free(kv_sequence *sequence);

/* For one that will not grow again, and is only kept to be forked. */
void infer_kv_set_idle(kv_sequence *sequence);

int32_t infer_kv_length(const kv_sequence *sequence);

/* In the pages of its lists, shared and reserved ones included. */
uint64_t infer_kv_bytes_held(const kv_sequence *sequence);

/* That of the next token. It is the length, until an endless stream is renumbered. */
int32_t infer_kv_position(const kv_sequence *sequence);

/* [layer][head], as a batch_segment wants them. */
const page_list *const *infer_kv_lists(const kv_sequence *sequence);

/* Pages beside a list, which a fork does not inherit. */
typedef enum side_page {
    SIDE_QUERIES, /* of full layers */
    SIDE_CHOICE,  /* likewise */
    /* Marks the present length for infer_kv_rewind: recurrent states are copied, and windows keep their
     * pages. Unlike a fork, this takes nothing from the host's allocator. */
    SIDE_MARK,
    N_SIDE_PAGES
} side_page;

uint64_t infer_kv_side_bytes(const kv_store *store, side_page kind);

/* The next `reserve` takes those that are wanted. The others go at once. */
void infer_kv_want(kv_sequence *sequence, side_page kind, bool is_wanted);

/* Growing takes two calls around the step that fills the pages. `reserve` makes room for `n_tokens` more, in
 * pages of the sequence's own, and takes `bytes_to_reserve` from the pool. If it fails, the contents are
 * unchanged. `commit` counts the tokens in, and gives up pages that a window has left behind. */
uint64_t infer_kv_bytes_to_reserve(const kv_sequence *sequence, int32_t n_tokens);
bool infer_kv_reserve(kv_sequence *sequence, int32_t n_tokens);
void infer_kv_commit(kv_sequence *sequence, int32_t n_tokens);

/* Forgets the tokens from `length` on, which is possible if every layer still has what the next token needs,
 * and none was evicted since. */
bool infer_kv_can_roll_back(const kv_sequence *sequence, int32_t length);
void infer_kv_roll_back(kv_sequence *sequence, int32_t length);

/* Rolls back, and clears any mark. If a recurrent state has passed `length`, the whole sequence returns to
 * the mark. False, and no change, if neither is possible. */
bool infer_kv_rewind(kv_sequence *sequence, int32_t length);

#endif
