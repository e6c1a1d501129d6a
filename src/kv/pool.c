#include "kv/pool.h"

#include "base/memory.h"

enum {
    SLAB_BYTES = 2 << 20 /* one huge page */
};

struct page {
    int32_t n_holders;
    int32_t next_free;
    int32_t size; /* an index into free_lists */
    bool starts_slab;
};

struct free_list {
    size_t page_bytes;
    int32_t first;
};

static struct free_list *find_free_list(page_pool *pool, size_t page_bytes) {
    for (size_t i = 0; i < pool->n_sizes; i++)
        if (pool->free_lists[i].page_bytes == page_bytes)
            return &pool->free_lists[i];
    if (!infer_reserve(pool->allocator, &pool->free_lists, &pool->sizes_capacity, pool->n_sizes + 1,
                       sizeof *pool->free_lists))
        return NULL;
    pool->free_lists[pool->n_sizes] = (struct free_list){page_bytes, NO_PAGE};
    return &pool->free_lists[pool->n_sizes++];
}

static bool add_slab(page_pool *pool, struct free_list *list) {
    size_t slab_bytes = list->page_bytes > SLAB_BYTES ? list->page_bytes : SLAB_BYTES;
    size_t first = pool->n_pages, end = first + slab_bytes / list->page_bytes;
    if (end > INT32_MAX ||
        !infer_reserve(pool->allocator, &pool->memory, &pool->memory_capacity, end, sizeof *pool->memory) ||
        !infer_reserve(pool->allocator, &pool->pages, &pool->pages_capacity, end, sizeof *pool->pages))
        return false;
    char *slab = pool->device->allocate(pool->device, slab_bytes, true);
    if (!slab)
        return false;
    for (size_t id = first; id < end; id++) {
        pool->memory[id] = slab + (id - first) * list->page_bytes;
        pool->pages[id] = (struct page){0, id + 1 < end ? (int32_t)id + 1 : NO_PAGE,
                                        (int32_t)(list - pool->free_lists), id == first};
    }
    pool->n_pages = end;
    list->first = (int32_t)first;
    return true;
}

int32_t infer_pool_take(page_pool *pool, size_t page_bytes) {
    struct free_list *list = find_free_list(pool, page_bytes);
    if (!list || (list->first == NO_PAGE && !add_slab(pool, list)))
        return NO_PAGE;
    int32_t id = list->first;
    list->first = pool->pages[id].next_free;
    pool->pages[id].n_holders = 1;
    pool->bytes_in_use += page_bytes;
    return id;
}

void infer_pool_share(page_pool *pool, int32_t id) {
    pool->pages[id].n_holders++;
}

bool infer_pool_is_shared(const page_pool *pool, int32_t id) {
    return pool->pages[id].n_holders > 1;
}

void infer_pool_drop(page_pool *pool, int32_t id) {
    struct page *page = &pool->pages[id];
    if (--page->n_holders > 0)
        return;
    struct free_list *list = &pool->free_lists[page->size];
    page->next_free = list->first;
    list->first = id;
    pool->bytes_in_use -= list->page_bytes;
}

void infer_pool_release(page_pool *pool) {
    for (size_t id = 0; id < pool->n_pages; id++)
        if (pool->pages[id].starts_slab)
            pool->device->release(pool->device, pool->memory[id]);
    infer_release(pool->allocator, pool->memory);
    infer_release(pool->allocator, pool->pages);
    infer_release(pool->allocator, pool->free_lists);
    *pool = (page_pool){pool->allocator, pool->device};
}
