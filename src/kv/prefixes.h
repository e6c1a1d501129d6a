/* Caches that are kept, so that a later text which starts the same way need not be read again. Each is a
 * fork, so they share pages with one another and with running requests. Tokens are compared, never hashed. */
#ifndef INFER_KV_PREFIXES_H
#define INFER_KV_PREFIXES_H

#include "kv/eviction.h"

enum {
    MAX_PREFIXES = 256
};

/* What makes a cache depend on more than its tokens. */
typedef struct kv_losses {
    kv_eviction eviction;
    bool skips_pages, skips_neurons; /* after the context */
} kv_losses;

typedef struct kv_prefix {
    kv_sequence *sequence;
    kv_text text;      /* an index owns the tokens */
    const void *owner; /* a running request, or NULL */
    int32_t n_owned;   /* tokens that may exceed the limit on idle pages for its sake */
    bool is_borrowed;  /* the owner did not make it */
} kv_prefix;

void infer_prefix_release(kv_prefix prefix, const kv_store *store);

/* Start from {store, losses}. */
typedef struct prefix_index {
    kv_store *store;
    kv_losses losses;
    int32_t n_prefixes;
    kv_prefix prefixes[MAX_PREFIXES]; /* the least recently used first */
} prefix_index;

typedef struct prefix_match {
    const kv_sequence *sequence;
    int32_t n_reusable; /* a fork of it, rolled back to this length, is what reading the text would give */
    int32_t n_common;   /* the most tokens that any had in common with the text, usable or not */
} prefix_match;

/* How many of the first `limit` tokens two texts share and read in the same way. */
int32_t infer_prefix_count_common(const kv_losses *losses, kv_text a, kv_text b, int32_t limit);

/* Improves the match if it can. `max_tokens` of the text may be reused. */
void infer_prefix_consider(prefix_match *match, const kv_losses *losses, const kv_prefix *candidate,
                           kv_text text, int32_t max_tokens);

prefix_match infer_prefixes_find(const prefix_index *index, kv_text text, int32_t max_tokens);

/* Makes it the most recently used, if it is in the index. An owner has use for its first `n_tokens`. */
void infer_prefixes_touch(prefix_index *index, const kv_sequence *sequence, const void *owner,
                          int32_t n_tokens);

/* Takes the sequence and the tokens over, and drops the prefixes that it makes needless. */
void infer_prefixes_add(prefix_index *index, kv_prefix prefix);

/* The same for copies of both, unless memory runs out. */
void infer_prefixes_add_copy(prefix_index *index, kv_prefix prefix);

void infer_prefixes_disown(prefix_index *index, const void *owner);

/* Before an eviction, whose pages they would hold on to. Drops what the owner made, and what it borrowed if
 * that alone would exceed `max_idle_bytes`. */
void infer_prefixes_let_go(prefix_index *index, const void *owner, uint64_t max_idle_bytes);

/* Gives up the end of the least recently used prefix, in the hope of freeing `n_bytes`; or all of it if it
 * cannot be cut. False if there is none. */
bool infer_prefixes_reclaim(prefix_index *index, uint64_t n_bytes, bool spares_owned);

void infer_prefixes_clear(prefix_index *index);

#endif
