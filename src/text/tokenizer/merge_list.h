/* Ranks pairs by their place in tokenizer.ggml.merges, whose entries are "LEFT RIGHT". */
#ifndef INFER_TOKENIZER_MERGE_LIST_H
#define INFER_TOKENIZER_MERGE_LIST_H

#include "text/tokenizer/model.h"

static inline infer_status load_merge_list(string_index *merges, const gguf_file *file, arena *memory,
                                           infer_error *error) {
    const gguf_entry *list;
    TRY(infer_vocabulary_get_strings(&list, file, "tokenizer.ggml.merges", error));
    if (!infer_string_index_build(merges, list->strings, list->n_items, memory))
        return FAIL_MEMORY(error, "the merges");
    return INFER_OK;
}

/* For a pair_rank_fn under merge_word, which makes room for the key. */
static inline uint32_t rank_in_merge_list(const string_index *merges, encoder *encoder, str pair,
                                          size_t n_left) {
    char *key = encoder->key.data;
    memcpy(key, pair.data, n_left);
    key[n_left] = ' ';
    memcpy(key + n_left + 1, pair.data + n_left, pair.length - n_left);
    int32_t rank = infer_string_index_find(merges, (str){key, pair.length + 1});
    return rank < 0 ? NO_MERGE : (uint32_t)rank;
}

#endif
