/* Finds where a growing text has ended in the same way before. A search looks at a bounded number of places,
 * and each token is indexed in constant time on average. */
#ifndef INFER_ENGINE_NGRAMS_H
#define INFER_ENGINE_NGRAMS_H

#include <stdbool.h>

#include "infer.h"

enum {
    MIN_NGRAM = 2,
    MAX_NGRAM = 32,        /* longer matches count as this long */
    NGRAM_WINDOW = 1 << 18 /* how far back the index reaches, so that an endless stream's stops growing */
};

typedef struct ngram_match {
    int32_t distance; /* back to the earlier place */
    int32_t length;   /* 0 if there is none */
} ngram_match;

/* Hash chains of the places that follow each run of MIN_NGRAM tokens, newest first. Start from zero. */
typedef struct ngram_index {
    int32_t *newest;  /* [capacity], by hash; 0 is no place */
    int32_t *older;   /* [capacity], by place modulo that */
    int32_t capacity; /* a power of two */
    int32_t end;      /* of the places that are indexed */
    int32_t distance; /* of the last match, which is tried first */
} ngram_index;

/* The longest match of the text's end, which is `n_tokens` long and only ever grows. There is none if memory
 * ran out. */
ngram_match infer_ngrams_find(ngram_index *index, const infer_token *tokens, int32_t n_tokens,
                              const infer_allocator *allocator);

void infer_ngrams_release(ngram_index *index, const infer_allocator *allocator);

#endif
