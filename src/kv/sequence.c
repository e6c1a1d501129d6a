#include "kv/lists.h"

#include <string.h>

#include "base/memory.h"

/* ---- What the kinds of cache mean for pages ---- */

static int32_t next_written_page(const cache_spec *cache, const page_list *list) {
    return cache->kind == CACHE_RECURRENT ? 0 : (list->end_slot - list->first_slot) / PAGE_SLOTS;
}

static bool has_side_page(const cache_spec *cache, side_page kind) {
    return cache->kind == (kind == SIDE_MARK ? CACHE_RECURRENT : CACHE_FULL);
}

static size_t side_bytes(const list_state *state, side_page kind) {
    const cache_spec *cache = state->cache;
    if (kind == SIDE_MARK)
        return page_bytes(cache, state->device);
    const size_t n_query_halves = (size_t)cache->n_watched * (size_t)cache->group_size *
                                  (size_t)stored_size(cache->key_type, cache->key_size);
    return device_align(state->device,
                        kind == SIDE_QUERIES ? n_query_halves * sizeof(uint16_t) : page_choice_bytes(cache));
}

uint64_t infer_kv_side_bytes(const kv_store *store, side_page kind) {
    uint64_t n_bytes = 0;
    for (int32_t layer = 0; layer < store->n_layers; layer++) {
        const list_state any = {&store->caches[layer], store->devices[layer]};
        n_bytes +=
            has_side_page(any.cache, kind) ? (uint64_t)count_lists(any.cache) * side_bytes(&any, kind) : 0;
    }
    return n_bytes;
}

static bool has_layer(const kv_store *store, cache_kind kind) {
    for (int32_t layer = 0; layer < store->n_layers; layer++)
        if (store->caches[layer].kind == kind)
            return true;
    return false;
}

bool infer_kv_keeps_all(const kv_store *store) {
    return !has_layer(store, CACHE_WINDOW) && !has_layer(store, CACHE_RECURRENT);
}

bool infer_kv_has_states(const kv_store *store) {
    return has_layer(store, CACHE_RECURRENT);
}

uint64_t infer_kv_page_row_bytes(const cache_spec *cache, const compute_device *device) {
    return (uint64_t)count_lists(cache) * page_bytes(cache, device);
}

int32_t infer_kv_max_pages(const cache_spec *cache, int32_t n_rows, int32_t max_slots) {
    if (cache->kind == CACHE_WINDOW) /* it may begin and end inside a page */
        return (int32_t)(((int64_t)cache->window + n_rows) / PAGE_SLOTS + 2);
    return cache->kind == CACHE_RECURRENT ? 1 : max_slots > 0 ? max_slots / PAGE_SLOTS : INT32_MAX;
}

uint64_t infer_kv_bytes_at(const kv_store *store, int32_t length) {
    uint64_t n_bytes = 0;
    for (int32_t layer = 0; layer < store->n_layers; layer++) {
        const cache_spec *cache = &store->caches[layer];
        const bool is_capped = cache->kind == CACHE_FULL && store->max_slots > 0 && length > store->max_slots;
        const int32_t n_slots = is_capped ? store->max_slots : length - first_needed_slot(cache, length);
        n_bytes +=
            infer_kv_page_row_bytes(cache, store->devices[layer]) * (uint64_t)count_pages(cache, n_slots);
    }
    return n_bytes;
}

/* ---- Sequences ---- */

static bool make_room(kv_sequence *s, size_t i, int32_t n_pages) {
    return infer_reserve(s->store->pool.allocator, &s->lists[i].pages, &s->states[i].capacity,
                         (size_t)n_pages, sizeof(int32_t));
}

void infer_list_keep_pages(kv_sequence *s, size_t i, int32_t n_pages) {
    if (s->states[i].n_pages <= n_pages)
        return;
    if (s->is_idle)
        infer_pool_set_idle(&s->store->pool, s->lists[i].pages + n_pages, s->states[i].n_pages - n_pages,
                            false);
    infer_pool_drop(&s->store->pool, s->lists[i].pages + n_pages, s->states[i].n_pages - n_pages);
    s->states[i].n_pages = n_pages;
}

bool infer_list_reserve_tallies(kv_sequence *s, size_t i) {
    return infer_reserve(s->store->pool.allocator, &s->states[i].tallies, &s->states[i].tallies_capacity,
                         (size_t)s->lists[i].end_slot, sizeof(float));
}

bool infer_list_share(kv_sequence *s, size_t i, const kv_sequence *parent, int32_t n_pages) {
    if (!make_room(s, i, n_pages))
        return false;
    s->states[i].n_pages = n_pages;
    for (int32_t p = 0; p < n_pages; p++)
        infer_pool_share(&s->store->pool, s->lists[i].pages[p] = parent->lists[i].pages[p]);
    return true;
}

bool infer_list_grow(kv_sequence *s, size_t i, int32_t n_pages) {
    list_state *state = &s->states[i];
    if (n_pages > state->n_pages && make_room(s, i, n_pages))
        state->n_pages += infer_pool_take(s->lists[i].pages + state->n_pages, &s->store->pool,
                                          n_pages - state->n_pages, state->device, state->page_bytes);
    return n_pages <= state->n_pages;
}

bool infer_list_own_page(kv_sequence *s, size_t i, int32_t index) {
    page_pool *pool = &s->store->pool;
    int32_t *id = &s->lists[i].pages[index];
    if (!infer_pool_is_shared(pool, *id))
        return true;
    const int32_t own = infer_pool_copy(pool, *id);
    if (own == NO_PAGE)
        return false;
    infer_pool_drop(pool, id, 1);
    *id = own;
    return true;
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
        const size_t n_bytes = page_bytes(cache, store->devices[layer]);
        for (int32_t head = 0; head < count_lists(cache); head++) {
            const compute_device *device =
                store->list_devices ? store->list_devices[layer][head] : store->devices[layer];
            s->states[s->n_lists++] =
                (list_state){cache, device, layer, head, n_bytes, {NO_PAGE, NO_PAGE, NO_PAGE}};
        }
    }
    return s;
}

static bool fork_list(kv_sequence *s, size_t i, const kv_sequence *parent) {
    s->lists[i].first_slot = parent->lists[i].first_slot;
    s->lists[i].end_slot = parent->lists[i].end_slot;
    const list_state *from = &parent->states[i];
    if (from->tallies) {
        if (!infer_reserve(s->store->pool.allocator, &s->states[i].tallies, &s->states[i].tallies_capacity,
                           from->tallies_capacity, sizeof(float)))
            return false;
        memcpy(s->states[i].tallies, from->tallies, from->tallies_capacity * sizeof(float));
    }
    return infer_list_share(s, i, parent, pages_after(parent, i, 0));
}

kv_sequence *infer_kv_fork(const kv_sequence *parent) {
    kv_sequence *s = infer_kv_create(parent->store);
    for (size_t i = 0; s && i < s->n_lists; i++)
        if (!fork_list(s, i, parent)) {
            infer_kv_free(s);
            return NULL;
        }
    if (s)
        s->history = parent->history;
    return s;
}

static void drop_side_pages(kv_sequence *s) {
    for (side_page kind = 0; kind < N_SIDE_PAGES; kind++)
        infer_kv_want(s, kind, false);
}

void infer_kv_set_idle(kv_sequence *s) {
    drop_side_pages(s);
    infer_kv_roll_back(s, s->history.length);
    s->is_idle = true;
    for (size_t i = 0; i < s->n_lists; i++)
        infer_pool_set_idle(&s->store->pool, s->lists[i].pages, s->states[i].n_pages, true);
}

void infer_kv_free(kv_sequence *s) {
    if (!s)
        return;
    const infer_allocator *allocator = s->store->pool.allocator;
    drop_side_pages(s);
    for (size_t i = s->n_lists; i-- > 0;) { /* backwards, so that the pages are taken again in order */
        infer_list_keep_pages(s, i, 0);
        infer_release(allocator, s->states[i].tallies);
        infer_release(allocator, s->lists[i].pages);
    }
    infer_release(allocator, s->lists);
    infer_release(allocator, s->states);
    infer_release(allocator, s->by_layer);
    infer_release(allocator, s);
}

int32_t infer_kv_length(const kv_sequence *s) {
    return s->history.length;
}

uint64_t infer_kv_bytes_held(const kv_sequence *s) {
    uint64_t n_bytes = 0;
    for (const list_state *state = s->states; state < s->states + s->n_lists; state++)
        n_bytes += (uint64_t)state->n_pages * state->page_bytes;
    return n_bytes;
}

int32_t infer_kv_position(const kv_sequence *s) {
    return s->history.length - s->history.shift;
}

const page_list *const *infer_kv_lists(const kv_sequence *s) {
    return s->by_layer;
}

/* ---- Side pages ---- */

static void show_side_page(kv_sequence *s, size_t i, side_page kind) {
    const int32_t id = s->states[i].side_pages[kind];
    void *memory = id == NO_PAGE ? NULL : s->store->pool.memory[id];
    if (kind == SIDE_QUERIES)
        s->lists[i].queries = memory;
    else if (kind == SIDE_CHOICE)
        s->lists[i].choice = memory;
}

void infer_kv_want(kv_sequence *s, side_page kind, bool is_wanted) {
    for (size_t i = 0; i < s->n_lists && s->wants[kind] && !is_wanted; i++) {
        int32_t *id = &s->states[i].side_pages[kind];
        infer_pool_drop(&s->store->pool, id, *id != NO_PAGE);
        *id = NO_PAGE;
        show_side_page(s, i, kind);
    }
    if (kind == SIDE_MARK && !s->wants[kind])
        s->mark = s->history.length;
    s->wants[kind] = is_wanted;
}

static bool lacks_side_page(const kv_sequence *s, size_t i, side_page kind) {
    return s->wants[kind] && has_side_page(s->states[i].cache, kind) &&
           s->states[i].side_pages[kind] == NO_PAGE;
}

static bool take_side_page(kv_sequence *s, size_t i, side_page kind) {
    list_state *state = &s->states[i];
    if (kind == SIDE_MARK) {
        state->side_pages[kind] = infer_pool_copy(&s->store->pool, s->lists[i].pages[0]);
        return state->side_pages[kind] != NO_PAGE;
    }
    if (!infer_pool_take(&state->side_pages[kind], &s->store->pool, 1, state->device,
                         side_bytes(state, kind)))
        return false;
    show_side_page(s, i, kind);
    return kind != SIDE_CHOICE ||
           infer_list_copy(s, i, s->lists[i].choice, &(page_choice){0}, sizeof(page_choice));
}

/* ---- Growing and shrinking ---- */

static bool must_copy(const kv_sequence *s, size_t i) {
    int32_t index = next_written_page(s->states[i].cache, &s->lists[i]);
    return index < s->states[i].n_pages && infer_pool_is_shared(&s->store->pool, s->lists[i].pages[index]);
}

uint64_t infer_kv_bytes_to_reserve(const kv_sequence *s, int32_t n_tokens) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < s->n_lists; i++) {
        int32_t n_new = pages_after(s, i, n_tokens) - s->states[i].n_pages;
        n_bytes += (uint64_t)((n_new > 0 ? n_new : 0) + must_copy(s, i)) * s->states[i].page_bytes;
        for (side_page kind = 0; kind < N_SIDE_PAGES; kind++)
            n_bytes += lacks_side_page(s, i, kind) ? side_bytes(&s->states[i], kind) : 0;
    }
    return n_bytes;
}

bool infer_kv_reserve(kv_sequence *s, int32_t n_tokens) {
    for (size_t i = 0; i < s->n_lists; i++) {
        if (must_copy(s, i) &&
            !infer_list_own_page(s, i, next_written_page(s->states[i].cache, &s->lists[i])))
            return false;
        if (!infer_list_grow(s, i, pages_after(s, i, n_tokens)))
            return false;
        for (side_page kind = 0; kind < N_SIDE_PAGES; kind++)
            if (lacks_side_page(s, i, kind) && !take_side_page(s, i, kind))
                return false;
    }
    return true;
}

void infer_kv_commit(kv_sequence *s, int32_t n_tokens) {
    s->history.length += n_tokens;
    const int32_t least_length = s->wants[SIDE_MARK] ? s->mark : s->history.length;
    for (size_t i = 0; i < s->n_lists; i++) {
        page_list *list = &s->lists[i];
        list->end_slot += n_tokens;
        int32_t n_behind =
            (first_needed_slot(s->states[i].cache, least_length) - list->first_slot) / PAGE_SLOTS;
        if (n_behind == 0)
            continue;
        infer_pool_drop(&s->store->pool, list->pages, n_behind);
        s->states[i].n_pages -= n_behind;
        memmove(list->pages, list->pages + n_behind, (size_t)s->states[i].n_pages * sizeof *list->pages);
        list->first_slot += n_behind * PAGE_SLOTS;
    }
}

bool infer_kv_can_roll_back(const kv_sequence *s, int32_t length) {
    for (size_t i = 0; i < s->n_lists && length < s->history.length; i++) {
        const cache_spec *cache = s->states[i].cache;
        if (cache->kind == CACHE_RECURRENT || first_needed_slot(cache, length) < s->lists[i].first_slot)
            return false;
    }
    return length <= s->history.length && length >= s->history.evicted_at;
}

void infer_kv_roll_back(kv_sequence *s, int32_t length) {
    for (size_t i = 0; i < s->n_lists; i++) {
        s->lists[i].end_slot -= s->history.length - length;
        infer_list_keep_pages(s, i, pages_after(s, i, 0));
    }
    s->history.length = length;
    s->history.n_tallied = s->history.n_tallied < length ? s->history.n_tallied : length;
}

static void restore_states(kv_sequence *s) {
    for (size_t i = 0; i < s->n_lists; i++) {
        int32_t *copy = &s->states[i].side_pages[SIDE_MARK];
        if (*copy == NO_PAGE)
            continue;
        infer_pool_drop(&s->store->pool, s->lists[i].pages, 1);
        s->lists[i].pages[0] = *copy;
        *copy = NO_PAGE;
    }
}

bool infer_kv_rewind(kv_sequence *s, int32_t length) {
    if (!infer_kv_can_roll_back(s, length)) {
        if (!s->wants[SIDE_MARK] || s->mark > length || s->mark < s->history.evicted_at)
            return false;
        restore_states(s);
        length = s->mark;
    }
    infer_kv_want(s, SIDE_MARK, false);
    infer_kv_roll_back(s, length);
    infer_kv_commit(s, 0);
    return true;
}
