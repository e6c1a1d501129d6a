/* Items in the order of a comparison. Sorting takes O(n log n) whatever a file holds, and allocates only from
 * the arena; neither hashing nor qsort gives both. */
#ifndef INFER_BASE_SORTED_INDEX_H
#define INFER_BASE_SORTED_INDEX_H

#include "base/memory.h"

typedef int index_compare_fn(const void *a, const void *b);

typedef struct sorted_index {
    const void **items;
    size_t n_items;
    index_compare_fn *compare;
} sorted_index;

/* It points into `items`. False if memory ran out. */
bool infer_index_build(sorted_index *out, const void *items, size_t n_items, size_t item_bytes,
                       index_compare_fn *compare, arena *memory);

/* How many items come before `probe`. */
size_t infer_index_count_below(const sorted_index *index, const void *probe);

/* An item that compares equal to `probe`, or NULL. */
const void *infer_index_find(const sorted_index *index, const void *probe);

#endif
