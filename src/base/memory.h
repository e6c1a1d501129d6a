/* Allocation through the host's hook. A NULL allocator is the system's. Sizes are checked for overflow. */
#ifndef INFER_BASE_MEMORY_H
#define INFER_BASE_MEMORY_H

#include <stdbool.h>

#include "infer.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Not zeroed, so that pages which are never used are never committed. */
void *infer_alloc_aligned(const infer_allocator *allocator, size_t n_bytes, size_t alignment);

/* Zeroed. NULL only on failure, even for a count of 0. */
void *infer_alloc(const infer_allocator *allocator, size_t count, size_t item_bytes);

void infer_release(const infer_allocator *allocator, void *memory);

/* Makes room for `needed` items in a growing array; `items` is the address of its pointer. New room is
 * zeroed. On failure the array is unchanged. */
bool infer_reserve(const infer_allocator *allocator, void *items, size_t *capacity, size_t needed,
                   size_t item_bytes);

/* Many allocations with one lifetime. Start from {.allocator = ...}. */
typedef struct arena {
    const infer_allocator *allocator;
    struct arena_chunk *chunks;
    size_t n_bytes; /* taken from the allocator so far */
} arena;

/* Zeroed, and aligned for any type. */
void *infer_arena_alloc(arena *arena, size_t count, size_t item_bytes);
void infer_arena_release(arena *arena);

#endif
