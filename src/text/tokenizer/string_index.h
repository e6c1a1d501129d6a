/* Finds a string's position in an array that it borrows. A GGUF file holds tokens and merges as such arrays,
 * so indexing them copies nothing and takes six bytes a string. */
#ifndef INFER_TOKENIZER_STRING_INDEX_H
#define INFER_TOKENIZER_STRING_INDEX_H

#include "base/memory.h"
#include "base/str.h"

enum {
    STRING_INDEX_MAX = 1 << 24
};

typedef struct string_index {
    const str *strings;
    /* Open addressing. A slot is 0, or holds a position + 1 under `position_mask` and hash bits above it. */
    uint32_t *slots;
    uint32_t n_slots, position_mask;
} string_index;

/* `n_strings` <= STRING_INDEX_MAX. False if memory ran out. */
bool infer_string_index_build(string_index *index, const str *strings, size_t n_strings, arena *memory);

/* The first position that holds `key`, or -1. */
int32_t infer_string_index_find(const string_index *index, str key);

#endif
