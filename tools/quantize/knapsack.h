/* Picks one option for each item, with the least total loss that fits in some bytes. */
#ifndef INFER_QUANTIZE_KNAPSACK_H
#define INFER_QUANTIZE_KNAPSACK_H

#include "base/error.h"

enum {
    MAX_OPTIONS = 20,
    KNAPSACK_SLOTS = 16384
};

typedef struct knapsack_item {
    uint64_t bytes[MAX_OPTIONS];
    double losses[MAX_OPTIONS]; /* finite */
    int32_t n_options, chosen;
} knapsack_item;

uint64_t infer_knapsack_least_bytes(const knapsack_item *items, size_t n_items);

/* Sets each `chosen`. The capacity is at least the least bytes. The choice always fits. It is the best one if
 * the capacity exceeds the least bytes by less than KNAPSACK_SLOTS; else it is as good as any that leaves
 * 1 / KNAPSACK_SLOTS of that excess unused for each item. */
infer_status infer_knapsack_solve(knapsack_item *items, size_t n_items, uint64_t capacity,
                                  infer_error *error);

#endif
