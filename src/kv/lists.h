/* The inside of a sequence, for the files of this folder. */
#ifndef INFER_KV_LISTS_H
#define INFER_KV_LISTS_H

#include "base/memory.h"
#include "cache_rows.h"
#include "kv/sequence.h"

/* What the backend need not know of a page_list. */
typedef struct list_state {
    const cache_spec *cache;
    const compute_device *device;
    int32_t layer, head;
    size_t page_bytes;
    int32_t side_pages[N_SIDE_PAGES];
    int32_t n_pages;
    size_t capacity;
    float *tallies; /* by slot: the attention that a policy has seen it get. NULL if none has looked. */
    size_t tallies_capacity;
} list_state;

typedef struct kv_history {
    int32_t length;
    int32_t n_tallied;  /* tokens whose chunks have been tallied */
    int32_t evicted_at; /* the length at the last eviction, or 0 */
    int32_t shift;      /* by which all positions but the sinks' have been lowered */
} kv_history;

struct kv_sequence {
    kv_store *store;
    kv_history history;
    bool is_idle, wants[N_SIDE_PAGES];
    int32_t mark; /* a length, if SIDE_MARK is wanted */
    size_t n_lists;
    page_list *lists; /* layer by layer, head by head */
    list_state *states;
    const page_list **by_layer;
};

/* The pages that hold `n_slots` from the start of a page on. */
static inline int32_t count_pages(const cache_spec *cache, int32_t n_slots) {
    return cache->kind == CACHE_RECURRENT ? n_slots > 0 : (n_slots + PAGE_SLOTS - 1) / PAGE_SLOTS;
}

static inline int32_t pages_after(const kv_sequence *s, size_t i, int32_t n_tokens) {
    return count_pages(s->states[i].cache, s->lists[i].end_slot - s->lists[i].first_slot + n_tokens);
}

/* The start of the oldest page that the token after `length` others reads. */
static inline int32_t first_needed_slot(const cache_spec *cache, int32_t length) {
    bool has_moved = cache->kind == CACHE_WINDOW && length >= cache->window;
    return has_moved ? (length - cache->window + 1) / PAGE_SLOTS * PAGE_SLOTS : 0;
}

static inline size_t page_bytes(const cache_spec *cache, const compute_device *device) {
    return cache->kind == CACHE_NONE
               ? 0
               : device_align(device, device->backend->page_bytes(device->backend, cache));
}

static inline size_t first_list_of(const kv_sequence *s, int32_t layer) {
    return (size_t)(s->by_layer[layer] - s->lists);
}

/* ---- The pages of list `i`. False means that memory ran out, or that the pool has a fault. ---- */

bool infer_list_share(kv_sequence *s, size_t i, const kv_sequence *parent,
                      int32_t n_pages); /* of an empty list */
bool infer_list_grow(kv_sequence *s, size_t i, int32_t n_pages);
bool infer_list_own_page(kv_sequence *s, size_t i, int32_t index); /* copies it if it is shared */
void infer_list_keep_pages(kv_sequence *s, size_t i, int32_t n_pages);
bool infer_list_reserve_tallies(kv_sequence *s, size_t i);

/* ---- Their contents, as the records of cache_rows.h ---- */

/* Host memory for any page of a store. */
typedef struct page_buffer {
    uint8_t *records; /* [PAGE_SLOTS] */
    uint8_t *page;
} page_buffer;

bool infer_page_buffer_create(page_buffer *out, const kv_store *store, arena *memory);

/* By the list's device. A fault goes to the pool. */
bool infer_list_copy(const kv_sequence *s, size_t i, void *to, const void *from, size_t n_bytes);

/* The slots of a page that are in use. */
int32_t infer_list_count_slots(const kv_sequence *s, size_t i, int32_t index);

bool infer_list_read(const page_buffer *out, const kv_sequence *s, size_t i, int32_t index);

/* The page must be the sequence's own. Zeroes the records after the first `n_slots`. */
bool infer_list_write(kv_sequence *s, size_t i, int32_t index, const page_buffer *from, int32_t n_slots);

#endif
