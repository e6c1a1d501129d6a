/* Sorted indexes of entries and tensors. */
#include "gguf/internal.h"

static const void *find_repeated(const sorted_index *index) {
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

infer_status infer_gguf_index_entries(sorted_index *out, const gguf_entry *entries, size_t n_entries,
                                      arena *memory, infer_error *error) {
    if (!infer_index_build(out, entries, n_entries, sizeof *entries, compare_keys, memory))
        return FAIL_MEMORY(error, "the index of keys");
    const gguf_entry *repeated = find_repeated(out);
    if (repeated)
        return FAIL(error, INFER_ERROR_FORMAT, "the key %.*s occurs twice", STR_ARGS(repeated->key));
    return INFER_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const gguf_tensor *)a)->name, ((const gguf_tensor *)b)->name);
}

infer_status infer_gguf_index_tensors(sorted_index *out, const gguf_tensor *tensors, size_t n_tensors,
                                      arena *memory, infer_error *error) {
    if (!infer_index_build(out, tensors, n_tensors, sizeof *tensors, compare_names, memory))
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
