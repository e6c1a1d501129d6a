/* The order of a reranker's results, which `infer rerank` shares with the server. */
#ifndef INFER_TOOL_RANKING_H
#define INFER_TOOL_RANKING_H

#include <stddef.h>

typedef struct ranked_document {
    size_t index;
    float score;
} ranked_document;

/* For qsort, on items that begin with a ranked_document. Ties go to the lower index. */
static inline int best_first(const void *first, const void *second) {
    const ranked_document *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : (a->index > b->index) - (a->index < b->index);
}

#endif
