/* Reads and writes pages from the host, whichever device has them. */
#include "kv/lists.h"

bool infer_page_buffer_create(page_buffer *out, const kv_store *store, arena *memory) {
    size_t n_bytes = BACKEND_ALIGNMENT;
    for (int32_t layer = 0; layer < store->n_layers; layer++) {
        const size_t of_layer = page_bytes(&store->caches[layer], store->devices[layer]);
        n_bytes = of_layer > n_bytes ? of_layer : n_bytes;
    }
    /* Records are no larger than their page, but for their padding. */
    out->page = infer_arena_alloc(memory, 1, 2 * n_bytes + 4 * PAGE_SLOTS);
    out->records = out->page ? out->page + n_bytes : NULL;
    return out->page;
}

bool infer_list_copy(const kv_sequence *s, size_t i, void *to, const void *from, size_t n_bytes) {
    page_pool *pool = &s->store->pool;
    const compute_device *device = s->states[i].device;
    if (!pool->fault && (pool->fault = device->backend->copy(device->backend, to, from, n_bytes)))
        pool->failed_device = device;
    return !pool->fault;
}

int32_t infer_list_count_slots(const kv_sequence *s, size_t i, int32_t index) {
    const int32_t n_left = s->lists[i].end_slot - s->lists[i].first_slot - index * PAGE_SLOTS;
    return n_left < PAGE_SLOTS ? n_left : PAGE_SLOTS;
}

bool infer_list_read(const page_buffer *out, const kv_sequence *s, size_t i, int32_t index) {
    const list_state *state = &s->states[i];
    const backend *device = state->device->backend;
    const void *page = s->store->pool.memory[s->lists[i].pages[index]];
    if (device->has_own_memory && !infer_list_copy(s, i, out->page, page, state->page_bytes))
        return false;
    device->unpack_page(out->records, state->cache, device->has_own_memory ? out->page : page);
    return true;
}

bool infer_list_write(kv_sequence *s, size_t i, int32_t index, const page_buffer *from, int32_t n_slots) {
    const list_state *state = &s->states[i];
    const backend *device = state->device->backend;
    const size_t record_bytes = (size_t)record_layout_of(state->cache).n_bytes;
    void *page = s->store->pool.memory[s->lists[i].pages[index]];
    if (state->cache->kind != CACHE_RECURRENT)
        memset(from->records + (size_t)n_slots * record_bytes, 0,
               (size_t)(PAGE_SLOTS - n_slots) * record_bytes);
    device->pack_page(device->has_own_memory ? from->page : page, state->cache, from->records);
    return !device->has_own_memory || infer_list_copy(s, i, page, from->page, state->page_bytes);
}
