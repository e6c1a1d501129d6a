/* What the type "auto" may spend, and on which types. */
#ifndef INFER_QUANTIZE_BUDGET_H
#define INFER_QUANTIZE_BUDGET_H

#include "common/convert/convert.h"
#include "quantize/knapsack.h"

typedef struct budget {
    uint64_t file_bytes;   /* 0 if the next is given */
    float bits_per_weight; /* of all tensors, as the report counts them */
    bool allows_own_types;
} budget;

/* "4GB", "1.5 GiB", "700m", or a number of bytes. Units are decimal unless they have an "i". */
bool infer_budget_parse_size(uint64_t *out, const char *text);

typedef struct type_list {
    const type_info *types[MAX_OPTIONS];
    int32_t n_types;
} type_list;

/* The types that a tensor may get. Unless it is free, that is the one it has. */
type_list infer_budget_candidates(const budget *b, const conversion *c, size_t tensor);

/* The tensors as items with their candidates' sizes, and the bytes that there are for them. Fails, naming the
 * least budget, if no choice fits. Release the items even then. */
infer_status infer_budget_list_items(knapsack_item **items, uint64_t *capacity, const budget *b,
                                     const conversion *c, infer_error *error);

/* Only for that failure. */
infer_status infer_budget_check(const budget *b, const conversion *c, infer_error *error);

#endif
