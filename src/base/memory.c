#include "base/memory.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

void *infer_alloc_aligned(const infer_allocator *allocator, size_t n_bytes, size_t alignment) {
    if (n_bytes > PTRDIFF_MAX)
        return NULL;
    if (n_bytes == 0)
        n_bytes = 1;
    if (allocator)
        return allocator->allocate(allocator->user, n_bytes, alignment);
    if (alignment <= alignof(max_align_t))
        return malloc(n_bytes);
    void *memory;
    return posix_memalign(&memory, alignment, n_bytes) == 0 ? memory : NULL;
}

void *infer_alloc(const infer_allocator *allocator, size_t count, size_t item_bytes) {
    size_t n_bytes;
    if (__builtin_mul_overflow(count, item_bytes, &n_bytes))
        return NULL;
    void *memory = infer_alloc_aligned(allocator, n_bytes, alignof(max_align_t));
    return memory ? memset(memory, 0, n_bytes) : NULL;
}

void infer_release(const infer_allocator *allocator, void *memory) {
    if (!allocator)
        free(memory);
    else if (memory)
        allocator->release(allocator->user, memory);
}

bool infer_reserve(const infer_allocator *allocator, void *items, size_t *capacity, size_t needed,
                   size_t item_bytes) {
    if (needed <= *capacity)
        return true;
    size_t new_capacity = needed > 2 * *capacity ? needed : 2 * *capacity;
    void *old, *grown = infer_alloc(allocator, new_capacity, item_bytes);
    if (!grown)
        return false;
    memcpy(&old, items, sizeof old);
    if (old)
        memcpy(grown, old, *capacity * item_bytes);
    infer_release(allocator, old);
    memcpy(items, &grown, sizeof grown);
    *capacity = new_capacity;
    return true;
}

enum {
    ARENA_CHUNK_BYTES = 32 << 10
};

struct arena_chunk {
    struct arena_chunk *next;
    size_t n_used, capacity; /* in units of `data` */
    max_align_t data[];
};

void *infer_arena_alloc(arena *arena, size_t count, size_t item_bytes) {
    size_t n_bytes;
    if (__builtin_mul_overflow(count, item_bytes, &n_bytes) || n_bytes > PTRDIFF_MAX)
        return NULL;
    size_t n_units = (n_bytes + sizeof(max_align_t) - 1) / sizeof(max_align_t);
    struct arena_chunk *chunk = arena->chunks;
    if (!chunk || n_units > chunk->capacity - chunk->n_used) {
        /* A large request gets a chunk of its own, behind the one that is being filled. */
        bool is_large = n_bytes > ARENA_CHUNK_BYTES / 4;
        struct arena_chunk **link = is_large && chunk ? &chunk->next : &arena->chunks;
        size_t capacity = is_large ? n_units : ARENA_CHUNK_BYTES / sizeof(max_align_t);
        size_t chunk_bytes = sizeof *chunk + capacity * sizeof(max_align_t);
        chunk = infer_alloc(arena->allocator, 1, chunk_bytes);
        if (!chunk)
            return NULL;
        *chunk = (struct arena_chunk){*link, 0, capacity};
        *link = chunk;
        arena->n_bytes += chunk_bytes;
    }
    chunk->n_used += n_units;
    return chunk->data + chunk->n_used - n_units;
}

void infer_arena_release(arena *arena) {
    while (arena->chunks) {
        struct arena_chunk *next = arena->chunks->next;
        infer_release(arena->allocator, arena->chunks);
        arena->chunks = next;
    }
    arena->n_bytes = 0;
}
