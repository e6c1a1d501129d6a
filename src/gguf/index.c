/* Sorted indexes of entries and tensors. */
#include "gguf/internal.h"

static void sift_down(const gguf_index *heap, size_t at, size_t n_items) {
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

bool infer_gguf_index_build(gguf_index *out, const void *items, size_t n_items, size_t item_bytes,
                            gguf_compare_fn *compare, arena *memory) {
    const void **sorted = infer_arena_alloc(memory, n_items, sizeof *sorted);
    if (!sorted)
        return false;
    *out = (gguf_index){sorted, n_items, compare};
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

const void *infer_gguf_index_find(const gguf_index *index, const void *probe) {
    for (size_t low = 0, high = index->n_items; low < high;) {
        size_t middle = low + (high - low) / 2;
        int order = index->compare(probe, index->items[middle]);
        if (order == 0)
            return index->items[middle];
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    return NULL;
}

static const void *find_repeated(const gguf_index *index) {
    for (size_t i = 1; i < index->n_items; i++)
        if (index->compare(index->items[i - 1], index->items[i]) == 0)
            return index->items[i];
    return NULL;
}

static int compare_keys(const void *a, const void *b) {
    str left = ((const gguf_entry *)a)->key, right = ((const gguf_entry *)b)->key;
    if (left.length != right.length)
        return left.length < right.length ? -1 : 1;
    return memcmp(left.data, right.data, left.length);
}

infer_status infer_gguf_index_entries(gguf_index *out, const gguf_entry *entries, size_t n_entries,
                                      arena *memory, infer_error *error) {
    if (!infer_gguf_index_build(out, entries, n_entries, sizeof *entries, compare_keys, memory))
        return FAIL_MEMORY(error, "the index of keys");
    const gguf_entry *repeated = find_repeated(out);
    if (repeated)
        return FAIL(error, INFER_ERROR_FORMAT, "the key %.*s occurs twice", STR_ARGS(repeated->key));
    return INFER_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const gguf_tensor *)a)->name, ((const gguf_tensor *)b)->name);
}

infer_status infer_gguf_index_tensors(gguf_index *out, const gguf_tensor *tensors, size_t n_tensors,
                                      arena *memory, infer_error *error) {
    if (!infer_gguf_index_build(out, tensors, n_tensors, sizeof *tensors, compare_names, memory))
        return FAIL_MEMORY(error, "the index of tensors");
    const gguf_tensor *repeated = find_repeated(out);
    if (repeated)
        return FAIL(error, INFER_ERROR_FORMAT, "the tensor %s occurs twice", repeated->name);
    return INFER_OK;
}

const gguf_entry *infer_gguf_scan(const gguf_entry *entries, size_t n_entries, str key) {
    for (size_t i = 0; i < n_entries; i++)
        if (str_equal(entries[i].key, key))
            return &entries[i];
    return NULL;
}
