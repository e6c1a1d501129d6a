/* Counted pages, in a few sizes, on any of the devices under one series of ids. Memory is taken in slabs as
 * pages are needed, and is kept for reuse until the pool is released. */
#ifndef INFER_KV_POOL_H
#define INFER_KV_POOL_H

#include "base/device.h"

enum {
    NO_PAGE = -1
};

/* Start from {allocator}. */
typedef struct page_pool {
    const infer_allocator *allocator;

    uint64_t bytes_in_use;
    uint64_t idle_bytes; /* of those, in pages whose holders all keep them only for later */
    void **memory;       /* by page id */
    struct page *pages;
    size_t n_pages, memory_capacity, pages_capacity;
    struct free_list *free_lists; /* one per device and size */
    size_t n_sizes, sizes_capacity;
    /* Set by a call that fails because of a GPU, for the caller to clear. Without a fault, it is full. */
    const compute_device *failed_device;
    device_fault fault;
} page_pool;

/* Writes the ids of pages with one holder and unspecified contents. Returns how many, which is less than
 * `n_pages` if memory ran out. */
int32_t infer_pool_take(int32_t *ids, page_pool *pool, int32_t n_pages, const compute_device *device,
                        size_t page_bytes);

/* A page with one holder and the contents of another, or NO_PAGE. */
int32_t infer_pool_copy(page_pool *pool, int32_t id);

void infer_pool_share(page_pool *pool, int32_t id);
bool infer_pool_is_shared(const page_pool *pool, int32_t id);

/* Says that one holder of each page has become idle, or is about to drop it and so no longer is. */
void infer_pool_set_idle(page_pool *pool, const int32_t *ids, int32_t n_pages, bool is_idle);

/* The pages are of one device and size. Those that come free are taken again in this order. */
void infer_pool_drop(page_pool *pool, const int32_t *ids, int32_t n_pages);

void infer_pool_release(page_pool *pool);

#endif
