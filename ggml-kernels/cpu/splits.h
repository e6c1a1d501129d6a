/* What the kernels of attention are given, and what they return. */
#ifndef INFER_CPU_SPLITS_H
#define INFER_CPU_SPLITS_H

#include "cpu/page.h"

enum {
    SPLIT_PAGES = 8, /* softmax runs over fixed splits of a page list, which are then merged in order */
    SPLIT_SLOTS = SPLIT_PAGES * PAGE_SLOTS,
    MAX_SPLIT_QUERIES = 8
};

typedef struct slot_range {
    int32_t first, end;
} slot_range;

/* Attention of one query over some slots, not yet divided by `sum`. Scores are in units of log2. */
typedef struct partial_attention {
    float max, sum;
    float values[]; /* [value_size], rounded up to whole strips */
} partial_attention;

static inline size_t partial_attention_bytes(int32_t value_size) {
    return sizeof(partial_attention) + align_up((size_t)value_size, STRIP) * sizeof(float);
}

typedef struct attention_split {
    page_layout layout;
    const uint8_t *pages[SPLIT_PAGES]; /* those without a visible slot may be NULL */
    /* For the first call on a split, which finds it in main memory: the next split's pages, any of them NULL.
     * The kernel then fetches values while it reads keys, and those pages' keys while it reads values. */
    const uint8_t *const *next_pages;
    int32_t n_queries;
    const float *queries;                  /* [n_queries][layout.keys.size], already scaled */
    slot_range visible[MAX_SPLIT_QUERIES]; /* within the split; an empty range gives a `max` of -infinity */
    void *results;                         /* n_queries partial_attention */
    /* If not NULL, receives 2^(score - max) of each query's visible slots, and no values are read. */
    float (*weights)[SPLIT_SLOTS];
    const uint8_t *const *value_pages; /* [SPLIT_PAGES]: `pages`, or the values extracted from them */
    float cap;                         /* as in score_step, but in units of log2 */
} attention_split;

/* Each query's highest score in a page, as far as its sketch (cache_rows.h) tells. */
typedef struct page_estimate {
    const uint8_t *sketch;
    const uint8_t *upcoming; /* another, to be fetched meanwhile */
    int32_t size, n_queries;
    const float *queries; /* [n_queries][size] */
    float *scaled;        /* scratch: [size] */
    int8_t *rounded;      /* scratch: [n_queries][size] */
    float *out;           /* a query's is `out_stride` after the last */
    int32_t out_stride;
} page_estimate;

#endif
