#include "kv/sequence.h"

#include <string.h>

#include "base/memory.h"

/* What the backend need not know of a page_list. */
typedef struct list_state {
    const cache_spec *cache;
    const compute_device *device;
    size_t page_bytes;
    int32_t n_pages;
    size_t capacity;
} list_state;

struct kv_sequence {
    kv_store *store;
    int32_t length;
    size_t n_lists;
    page_list *lists; /* layer by layer, head by head */
    list_state *states;
    const page_list **by_layer;
};

/* ---- What the kinds of cache mean for pages ---- */

static int32_t count_lists(const cache_spec *cache) {
    return cache->kind == CACHE_NONE ? 0 : cache->kind == CACHE_RECURRENT ? 1 : cache->n_heads;
}

/* The pages that hold `n_slots` from the start of a page on. */
static int32_t count_pages(const cache_spec *cache, int32_t n_slots) {
    return cache->kind == CACHE_RECURRENT ? n_slots > 0 : (n_slots + PAGE_SLOTS - 1) / PAGE_SLOTS;
}

/* The start of the oldest page that the token at `position` reads. */
static int32_t first_needed_slot(const cache_spec *cache, int32_t position) {
    bool has_moved = cache->kind == CACHE_WINDOW && position >= cache->window;
    return has_moved ? (position - cache->window + 1) / PAGE_SLOTS * PAGE_SLOTS : 0;
}

static int32_t next_written_page(const cache_spec *cache, const page_list *list) {
    return cache->kind == CACHE_RECURRENT ? 0 : (list->end_slot - list->first_slot) / PAGE_SLOTS;
}

static size_t page_bytes(const cache_spec *cache, const compute_device *device) {
    return cache->kind == CACHE_NONE
               ? 0
               : device_align(device, device->backend->page_bytes(device->backend, cache));
}

uint64_t infer_kv_page_row_bytes(const cache_spec *cache, const compute_device *device) {
    return (uint64_t)count_lists(cache) * page_bytes(cache, device);
}

int32_t infer_kv_max_pages(const cache_spec *cache, int32_t n_rows) {
    if (cache->kind == CACHE_WINDOW) /* it may begin and end inside a page */
        return (int32_t)(((int64_t)cache->window + n_rows) / PAGE_SLOTS + 2);
    return cache->kind == CACHE_RECURRENT ? 1 : INT32_MAX;
}

uint64_t infer_kv_bytes_at(const kv_store *store, int32_t length) {
    uint64_t n_bytes = 0;
    for (int32_t layer = 0; layer < store->n_layers; layer++) {
        const cache_spec *cache = &store->caches[layer];
        n_bytes += infer_kv_page_row_bytes(cache, store->devices[layer]) *
                   (uint64_t)count_pages(cache, length - first_needed_slot(cache, length));
    }
    return n_bytes;
}

/* ---- Sequences ---- */

static bool make_room(kv_sequence *s, size_t i, int32_t n_pages) {
    return infer_reserve(s->store->pool.allocator, &s->lists[i].pages, &s->states[i].capacity,
                         (size_t)n_pages, sizeof(int32_t));
}

static void keep_pages(kv_sequence *s, size_t i, int32_t n_pages) {
    if (s->states[i].n_pages <= n_pages)
        return;
    infer_pool_drop(&s->store->pool, s->lists[i].pages + n_pages, s->states[i].n_pages - n_pages);
    s->states[i].n_pages = n_pages;
}

kv_sequence *infer_kv_create(kv_store *store) {
    const infer_allocator *allocator = store->pool.allocator;
    kv_sequence *s = infer_alloc(allocator, 1, sizeof *s);
    if (!s)
        return NULL;
    size_t n_lists = 0;
    for (int32_t layer = 0; layer < store->n_layers; layer++)
        n_lists += (size_t)count_lists(&store->caches[layer]);
    *s = (kv_sequence){store};
    s->lists = infer_alloc(allocator, n_lists, sizeof *s->lists);
    s->states = infer_alloc(allocator, n_lists, sizeof *s->states);
    s->by_layer = infer_alloc(allocator, (size_t)store->n_layers, sizeof(page_list *));
    if (!s->lists || !s->states || !s->by_layer) {
        infer_kv_free(s);
        return NULL;
    }
    for (int32_t layer = 0; layer < store->n_layers; layer++) {
        s->by_layer[layer] = s->lists + s->n_lists;
        const cache_spec *cache = &store->caches[layer];
        const list_state empty = {cache, store->devices[layer], page_bytes(cache, store->devices[layer])};
        for (int32_t head = 0; head < count_lists(cache); head++)
            s->states[s->n_lists++] = empty;
    }
    return s;
}

kv_sequence *infer_kv_fork(const kv_sequence *parent) {
    kv_sequence *s = infer_kv_create(parent->store);
    for (size_t i = 0; s && i < s->n_lists; i++) {
        const page_list *from = &parent->lists[i];
        int32_t n_pages = count_pages(parent->states[i].cache, from->end_slot - from->first_slot);
        if (!make_room(s, i, n_pages)) {
            infer_kv_free(s);
            return NULL;
        }
        s->lists[i].first_slot = from->first_slot;
        s->lists[i].end_slot = from->end_slot;
        s->states[i].n_pages = n_pages;
        for (int32_t p = 0; p < n_pages; p++)
            infer_pool_share(&s->store->pool, s->lists[i].pages[p] = from->pages[p]);
    }
    if (s)
        s->length = parent->length;
    return s;
}

void infer_kv_free(kv_sequence *s) {
    if (!s)
        return;
    const infer_allocator *allocator = s->store->pool.allocator;
    for (size_t i = s->n_lists; i-- > 0;) { /* backwards, so that the pages are taken again in order */
        keep_pages(s, i, 0);
        infer_release(allocator, s->lists[i].pages);
    }
    infer_release(allocator, s->lists);
    infer_release(allocator, s->states);
    infer_release(allocator, s->by_layer);
    infer_release(allocator, s);
}

int32_t infer_kv_length(const kv_sequence *s) {
    return s->length;
}

const page_list *const *infer_kv_lists(const kv_sequence *s) {
    return s->by_layer;
}

static bool must_copy(const kv_sequence *s, size_t i) {
    int32_t index = next_written_page(s->states[i].cache, &s->lists[i]);
    return index < s->states[i].n_pages && infer_pool_is_shared(&s->store->pool, s->lists[i].pages[index]);
}

static int32_t pages_after(const kv_sequence *s, size_t i, int32_t n_tokens) {
    return count_pages(s->states[i].cache, s->lists[i].end_slot - s->lists[i].first_slot + n_tokens);
}

uint64_t infer_kv_bytes_to_reserve(const kv_sequence *s, int32_t n_tokens) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < s->n_lists; i++) {
        int32_t n_new = pages_after(s, i, n_tokens) - s->states[i].n_pages;
        n_bytes += (uint64_t)((n_new > 0 ? n_new : 0) + must_copy(s, i)) * s->states[i].page_bytes;
    }
    return n_bytes;
}

static bool copy_before_writing(kv_sequence *s, size_t i) {
    page_pool *pool = &s->store->pool;

    int32_t *shared = &s->lists[i].pages[next_written_page(s->states[i].cache, &s->lists[i])];
    int32_t own = infer_pool_copy(pool, *shared);
    if (own == NO_PAGE)
        return false;
    infer_pool_drop(pool, shared, 1);
    *shared = own;
    return true;
}

bool infer_kv_reserve(kv_sequence *s, int32_t n_tokens) {
    for (size_t i = 0; i < s->n_lists; i++) {
        list_state *state = &s->states[i];
        int32_t n_pages = pages_after(s, i, n_tokens);
        if (must_copy(s, i) && !copy_before_writing(s, i))
            return false;
        if (n_pages > state->n_pages && make_room(s, i, n_pages))
            state->n_pages += infer_pool_take(s->lists[i].pages + state->n_pages, &s->store->pool,
                                              n_pages - state->n_pages, state->device, state->page_bytes);
        if (n_pages > state->n_pages)
            return false;
    }
    return true;
}

void infer_kv_commit(kv_sequence *s, int32_t n_tokens) {
    s->length += n_tokens;
    for (size_t i = 0; i < s->n_lists; i++) {
        page_list *list = &s->lists[i];
        list->end_slot += n_tokens;
        int32_t n_behind = (first_needed_slot(s->states[i].cache, s->length) - list->first_slot) / PAGE_SLOTS;
        if (n_behind == 0)
            continue;
        infer_pool_drop(&s->store->pool, list->pages, n_behind);
        s->states[i].n_pages -= n_behind;
        memmove(list->pages, list->pages + n_behind, (size_t)s->states[i].n_pages * sizeof *list->pages);
        list->first_slot += n_behind * PAGE_SLOTS;
    }
}

bool infer_kv_can_roll_back(const kv_sequence *s, int32_t length) {
    for (size_t i = 0; i < s->n_lists && length < s->length; i++) {
        const cache_spec *cache = s->states[i].cache;
        if (cache->kind == CACHE_RECURRENT || first_needed_slot(cache, length) < s->lists[i].first_slot)
            return false;
    }
    return length <= s->length;
}

void infer_kv_roll_back(kv_sequence *s, int32_t length) {
    for (size_t i = 0; i < s->n_lists; i++) {
        s->lists[i].end_slot -= s->length - length;
        keep_pages(s, i, pages_after(s, i, 0));
    }
    s->length = length;
}
