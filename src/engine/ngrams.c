#include "engine/ngrams.h"

#include "base/hash.h"
#include "base/memory.h"

enum {
    MIN_CAPACITY = 1024,
    MAX_PLACES_TRIED = 32
};

static int32_t *chain_of(const ngram_index *index, const infer_token *tokens, int32_t place) {
    const uint64_t hash = infer_hash(0, tokens + place - MIN_NGRAM, MIN_NGRAM * sizeof *tokens);
    return &index->newest[hash & (uint64_t)(index->capacity - 1)];
}

static int32_t *link_of(const ngram_index *index, int32_t place) {
    return &index->older[place & (index->capacity - 1)];
}

/* A larger index starts empty. */
static bool make_room(ngram_index *index, int32_t n_tokens, const infer_allocator *allocator) {
    int32_t capacity = index->capacity > 0 ? index->capacity : MIN_CAPACITY;
    while (capacity < n_tokens && capacity < NGRAM_WINDOW)
        capacity *= 2;
    if (capacity == index->capacity)
        return true;
    int32_t *memory = infer_alloc(allocator, 2 * (size_t)capacity, sizeof *memory);
    if (!memory)
        return false;
    infer_release(allocator, index->newest);
    *index = (ngram_index){memory, memory + capacity, capacity, MIN_NGRAM, index->distance};
    return true;
}

static void add_places(ngram_index *index, const infer_token *tokens, int32_t n_tokens) {
    if (index->end < n_tokens - index->capacity)
        index->end = n_tokens - index->capacity;
    for (; index->end < n_tokens; index->end++) {
        int32_t *chain = chain_of(index, tokens, index->end);
        *link_of(index, index->end) = *chain;
        *chain = index->end;
    }
}

static void try_place(ngram_match *best, const infer_token *tokens, int32_t n_tokens, int32_t place) {
    int32_t length = 0;
    while (length < MAX_NGRAM && length < place &&
           tokens[place - 1 - length] == tokens[n_tokens - 1 - length])
        length++;
    if (length >= MIN_NGRAM && length > best->length)
        *best = (ngram_match){n_tokens - place, length};
}

ngram_match infer_ngrams_find(ngram_index *index, const infer_token *tokens, int32_t n_tokens,
                              const infer_allocator *allocator) {
    ngram_match best = {0};
    if (n_tokens <= MIN_NGRAM || !make_room(index, n_tokens, allocator))
        return best;
    add_places(index, tokens, n_tokens);
    /* A passage that is being copied is then not lost among newer places that end alike. */
    if (index->distance > 0)
        try_place(&best, tokens, n_tokens, n_tokens - index->distance);
    int32_t place = *chain_of(index, tokens, n_tokens);
    for (int32_t i = 0; i < MAX_PLACES_TRIED && best.length < MAX_NGRAM; i++) {
        if (place == 0 || place < n_tokens - index->capacity)
            break;
        try_place(&best, tokens, n_tokens, place);
        place = *link_of(index, place);
    }
    index->distance = best.length > 0 ? best.distance : index->distance;
    return best;
}

void infer_ngrams_release(ngram_index *index, const infer_allocator *allocator) {
    infer_release(allocator, index->newest);
    *index = (ngram_index){0};
}
