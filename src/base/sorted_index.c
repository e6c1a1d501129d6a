#include "base/sorted_index.h"

static void sift_down(const sorted_index *heap, size_t at, size_t n_items) {
    const void **items = heap->items, *sinking = items[at];
    for (size_t child; (child = 2 * at + 1) < n_items; at = child) {
        if (child + 1 < n_items && heap->compare(items[child], items[child + 1]) < 0)
            child++;
        if (heap->compare(sinking, items[child]) >= 0)
            break;
        items[at] = items[child];
    }
    items[at] = sinking;
}

bool infer_index_build(sorted_index *out, const void *items, size_t n_items, size_t item_bytes,
                       index_compare_fn *compare, arena *memory) {
    const void **sorted = infer_arena_alloc(memory, n_items, sizeof *sorted);
    if (!sorted)
        return false;
    *out = (sorted_index){sorted, n_items, compare};
    for (size_t i = 0; i < n_items; i++)
        sorted[i] = (const char *)items + i * item_bytes;
    for (size_t i = n_items / 2; i-- > 0;)
        sift_down(out, i, n_items);
    for (size_t n_left = n_items; n_left-- > 1;) {
        const void *largest = sorted[0];
        sorted[0] = sorted[n_left];
        sorted[n_left] = largest;
        sift_down(out, 0, n_left);
    }
    return true;
}

size_t infer_index_count_below(const sorted_index *index, const void *probe) {
    size_t low = 0;
    for (size_t high = index->n_items; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (index->compare(index->items[middle], probe) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const void *infer_index_find(const sorted_index *index, const void *probe) {
    const size_t at = infer_index_count_below(index, probe);
    return at < index->n_items && index->compare(index->items[at], probe) == 0 ? index->items[at] : NULL;
}
