/* Byte-pair merging, for every model that uses it: a word starts as characters, and the best-ranked pair of
 * neighbours is joined until no pair has a rank. It takes O(n log n), so a word may be a whole text. */
#ifndef INFER_TOKENIZER_MERGE_H
#define INFER_TOKENIZER_MERGE_H

#include "base/str.h"
#include "text/tokenizer/span_queue.h"

#define NO_MERGE UINT32_MAX

/* The rank of joining the first `n_left` bytes of `pair` with the rest, or NO_MERGE. */
typedef uint32_t pair_rank_fn(void *user, str pair, size_t n_left);

/* Scratch space. Start from {.queue.allocator = ...}. */
typedef struct merger {
    span_queue queue;
    struct symbol {
        uint32_t previous, end; /* `end` is 0 once the symbol has been joined to the previous one */
    } * symbols;                /* by the offset where a symbol starts */
    size_t capacity;
} merger;

/* Merges a word of less than 4 GiB. Its first symbol then ends at symbols[0].end, the next at
 * symbols[symbols[0].end].end, and so on. False if memory ran out. */
bool infer_merge(merger *merger, str word, pair_rank_fn *rank, void *user);

void infer_merger_release(merger *merger);

/* Where the character at `start` ends. As in llama.cpp, only its first byte is consulted, which decides the
 * tokens of invalid UTF-8. */
static inline size_t character_end(str text, size_t start) {
    uint8_t lead = (uint8_t)text.data[start];
    size_t end = start + (lead < 0xC0 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4);
    return end < text.length ? end : text.length;
}

#endif
