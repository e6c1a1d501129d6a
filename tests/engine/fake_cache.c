#include "fake_cache.h"

#include "base/memory.h"

static void *allocate(const backend *self, size_t n_bytes, bool is_dense) {
    (void)is_dense;
    return infer_alloc_aligned(&((const fake_cache *)self)->allocator.hook, n_bytes, BACKEND_ALIGNMENT);
}

static void release(const backend *self, void *memory) {
    infer_release(&((const fake_cache *)self)->allocator.hook, memory);
}

static device_fault copy(const backend *self, void *to, const void *from, size_t n_bytes) {
    (void)self;
    memcpy(to, from, n_bytes);
    return NULL;
}

static size_t page_bytes(const backend *self, const cache_spec *cache) {
    (void)self;
    return (size_t)cache->key_size * FAKE_PAGE_BYTES;
}

void fake_cache_init(fake_cache *fake, const cache_spec *caches, int32_t n_layers) {
    fake->device =
        (backend){.allocate = allocate, .release = release, .copy = copy, .page_bytes = page_bytes};
    counting_allocator_init(&fake->allocator);
    fake->holder = (compute_device){&fake->device, "fake"};
    for (size_t layer = 0; layer < COUNT(fake->devices); layer++)
        fake->devices[layer] = &fake->holder;
    fake->store = (kv_store){{&fake->allocator.hook}, caches, fake->devices, n_layers};
}

void fake_cache_release(fake_cache *fake) {
    assert_int_equal(fake->store.pool.bytes_in_use, 0);
    infer_pool_release(&fake->store.pool);
    assert_int_equal(fake->allocator.n_live, 0);
}

static void run_list(void *const *memory, const cache_spec *cache, const page_list *list, uint32_t hash,
                     const infer_token *tokens, int32_t first, int32_t n_rows) {
    const bool is_recurrent = cache->kind == CACHE_RECURRENT;
    const int32_t oldest = is_recurrent                  ? first - 1
                           : cache->kind == CACHE_WINDOW ? first - cache->window + 1
                                                         : 0;
    assert_int_equal(list->end_slot, first);
    for (int32_t position = 0; position < first + n_rows; position++) {
        hash = hash * 1000003 + (uint32_t)tokens[position] + 1;
        if (position < oldest)
            continue;
        int32_t slot = is_recurrent ? 0 : position - list->first_slot;
        assert_true(slot >= 0);
        uint32_t *stored = (uint32_t *)memory[list->pages[slot / PAGE_SLOTS]] + slot % PAGE_SLOTS;
        if (position < first)
            assert_int_equal(*stored, hash);
        else
            *stored = hash;
    }
}

void fake_cache_run(const fake_cache *fake, const page_list *const *lists, const infer_token *tokens,
                    int32_t first, int32_t n_rows) {
    for (int32_t layer = 0; layer < fake->store.n_layers; layer++) {
        const cache_spec *cache = &fake->store.caches[layer];
        for (int32_t head = 0; head < (cache->kind == CACHE_RECURRENT ? 1 : cache->n_heads); head++)
            run_list(fake->store.pool.memory, cache, &lists[layer][head], (uint32_t)(layer * 64 + head),
                     tokens, first, n_rows);
    }
}
