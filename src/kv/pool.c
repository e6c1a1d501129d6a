#include "kv/pool.h"

#include "base/memory.h"

enum {
    SLAB_BYTES = 2 << 20, /* one huge page */
    /* Allocating on a GPU is slow and stops its work, so slabs there double from the one size to the other.
     */
    FIRST_GPU_SLAB_BYTES = 32 << 20,
    MAX_GPU_SLAB_BYTES = 256 << 20
};

struct page {
    int32_t n_holders, n_idle; /* the idle ones are among the holders */
    int32_t next_free;
    int32_t size; /* an index into free_lists */
    bool starts_slab;
};

struct free_list {
    const compute_device *device;
    size_t page_bytes;
    size_t slab_bytes; /* of all its slabs */
    int32_t first;
};

static struct free_list *find_free_list(page_pool *pool, const compute_device *device, size_t page_bytes) {
    for (size_t i = 0; i < pool->n_sizes; i++)
        if (pool->free_lists[i].page_bytes == page_bytes && pool->free_lists[i].device == device)
            return &pool->free_lists[i];
    if (!infer_reserve(pool->allocator, &pool->free_lists, &pool->sizes_capacity, pool->n_sizes + 1,
                       sizeof *pool->free_lists))
        return NULL;
    pool->free_lists[pool->n_sizes] = (struct free_list){device, page_bytes, .first = NO_PAGE};
    return &pool->free_lists[pool->n_sizes++];
}

static uint64_t clamp(uint64_t value, uint64_t low, uint64_t high) {
    return value < low ? low : value > high ? high : value;
}

/* On a GPU that is filling up, a slab leaves room for pages of other sizes, and the last leaves some for the
 * driver. 0 if it is full. */
static size_t next_slab_bytes(const struct free_list *list) {
    const backend *device = list->device->backend;
    if (!device->has_own_memory)
        return clamp(SLAB_BYTES, list->page_bytes, SIZE_MAX);
    const uint64_t n_free = device->free_bytes(device), n_kept = list->device->spare_bytes / 4;
    if (n_free < n_kept + list->page_bytes)
        return 0;
    const uint64_t wanted = clamp(list->slab_bytes, FIRST_GPU_SLAB_BYTES, MAX_GPU_SLAB_BYTES);
    const uint64_t n_pages = clamp(wanted, 0, (n_free - n_kept) / 4) / list->page_bytes;
    return clamp(n_pages, 1, INT32_MAX) * list->page_bytes;
}

static bool add_slab(page_pool *pool, struct free_list *list) {
    const backend *device = list->device->backend;
    const size_t slab_bytes = next_slab_bytes(list);
    size_t first = pool->n_pages, end = first + slab_bytes / list->page_bytes;
    if (end > INT32_MAX ||
        !infer_reserve(pool->allocator, &pool->memory, &pool->memory_capacity, end, sizeof *pool->memory) ||
        !infer_reserve(pool->allocator, &pool->pages, &pool->pages_capacity, end, sizeof *pool->pages))
        return false;
    char *slab = slab_bytes > 0 ? device->allocate(device, slab_bytes, true) : NULL;
    if (!slab) {
        pool->failed_device = device->has_own_memory ? list->device : NULL;
        return false;
    }
    for (size_t id = first; id < end; id++) {
        pool->memory[id] = slab + (id - first) * list->page_bytes;
        pool->pages[id] = (struct page){0, 0, id + 1 < end ? (int32_t)id + 1 : NO_PAGE,
                                        (int32_t)(list - pool->free_lists), id == first};
    }
    pool->n_pages = end;
    list->slab_bytes += slab_bytes;
    list->first = (int32_t)first;
    return true;
}

int32_t infer_pool_take(int32_t *ids, page_pool *pool, int32_t n_pages, const compute_device *device,
                        size_t page_bytes) {
    struct free_list *list = find_free_list(pool, device, page_bytes);
    int32_t n_taken = 0;
    while (list && n_taken < n_pages && (list->first != NO_PAGE || add_slab(pool, list))) {
        struct page *page = &pool->pages[list->first];
        ids[n_taken++] = list->first;
        list->first = page->next_free;
        page->n_holders = 1;
    }
    pool->bytes_in_use += (size_t)n_taken * page_bytes;
    return n_taken;
}

int32_t infer_pool_copy(page_pool *pool, int32_t id) {
    const struct free_list kind = pool->free_lists[pool->pages[id].size];
    const backend *device = kind.device->backend;
    int32_t copy;
    if (infer_pool_take(&copy, pool, 1, kind.device, kind.page_bytes) == 0)
        return NO_PAGE;
    pool->fault = device->copy(device, pool->memory[copy], pool->memory[id], kind.page_bytes);
    if (!pool->fault)
        return copy;
    pool->failed_device = kind.device;
    infer_pool_drop(pool, &copy, 1);
    return NO_PAGE;
}

static uint64_t idle_bytes(const page_pool *pool, const struct page *page) {
    return page->n_idle > 0 && page->n_idle == page->n_holders ? pool->free_lists[page->size].page_bytes : 0;
}

static void change_holders(page_pool *pool, struct page *page, int32_t n_more, int32_t n_more_idle) {
    pool->idle_bytes -= idle_bytes(pool, page);
    page->n_holders += n_more;
    page->n_idle += n_more_idle;
    pool->idle_bytes += idle_bytes(pool, page);
}

void infer_pool_share(page_pool *pool, int32_t id) {
    change_holders(pool, &pool->pages[id], 1, 0);
}

void infer_pool_set_idle(page_pool *pool, const int32_t *ids, int32_t n_pages, bool is_idle) {
    for (int32_t i = 0; i < n_pages; i++)
        change_holders(pool, &pool->pages[ids[i]], 0, is_idle ? 1 : -1);
}

bool infer_pool_is_shared(const page_pool *pool, int32_t id) {
    return pool->pages[id].n_holders > 1;
}

void infer_pool_drop(page_pool *pool, const int32_t *ids, int32_t n_pages) {
    if (n_pages == 0)
        return;
    struct free_list *list = &pool->free_lists[pool->pages[ids[0]].size];
    int32_t first = list->first;
    size_t n_freed = 0;
    for (int32_t i = n_pages; i-- > 0;) {
        struct page *page = &pool->pages[ids[i]];
        change_holders(pool, page, -1, 0);
        if (page->n_holders > 0)
            continue;
        page->next_free = first;
        first = ids[i];
        n_freed++;
    }
    list->first = first;
    pool->bytes_in_use -= n_freed * list->page_bytes;
}

void infer_pool_release(page_pool *pool) {
    for (size_t id = 0; id < pool->n_pages; id++)
        if (pool->pages[id].starts_slab) {
            const backend *device = pool->free_lists[pool->pages[id].size].device->backend;
            device->release(device, pool->memory[id]);
        }
    infer_release(pool->allocator, pool->memory);
    infer_release(pool->allocator, pool->pages);
    infer_release(pool->allocator, pool->free_lists);
    *pool = (page_pool){pool->allocator};
}
