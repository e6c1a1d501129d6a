/* Adapters as a backend sees them. An adapter adds  scale * factor * B(A x)  to some products of OP_LINEAR,
 * before their function. x is the op's input after its norm, and before any column map or rotation. It may
 * add to an OP_EMBED likewise, where x is 1 at the row that is looked up and 0 elsewhere.
 *
 * On every device A and B are F16, in strips of 16 rows that end in zeros:  [strips][columns][16]. */
#ifndef INFER_LOW_RANK_H
#define INFER_LOW_RANK_H

#include "backend.h"

enum {
    STRIP_ROWS = 16,
    MAX_ADAPTERS = 8,    /* of one sequence */
    MAX_TOTAL_RANK = 512 /* of those, in whole strips */
};

/* What one adapter has for one product. Zeroed if it has nothing. */
typedef struct low_rank {
    const uint16_t *a; /* `rank` rows, as long as the input; in the backend's memory */
    const uint16_t *b; /* a row of `rank` for each output; likewise */
    int32_t rank;
    float factor;
} low_rank;

/* What it has for one program. Both are [n_ops][MAX_OP_VALUES]. */
typedef struct adapter_part {
    const low_rank *on_host, *on_device;
} adapter_part;

/* The adapters of a sequence, in the order that they are added. */
typedef struct adapter_mix {
    int32_t count;
    const adapter_part *parts[MAX_ADAPTERS]; /* each by program.part */
    float scales[MAX_ADAPTERS];
} adapter_mix;

static inline int32_t count_strips(int32_t n_rows) {
    return (n_rows + STRIP_ROWS - 1) / STRIP_ROWS;
}

static inline size_t strips_bytes(int32_t n_rows, int32_t n_cols) {
    return (size_t)count_strips(n_rows) * (size_t)n_cols * STRIP_ROWS * sizeof(uint16_t);
}

static inline size_t strip_index(int32_t row, int32_t col, int32_t n_cols) {
    return ((size_t)(row / STRIP_ROWS) * (size_t)n_cols + (size_t)col) * STRIP_ROWS +
           (size_t)(row % STRIP_ROWS);
}

static inline int32_t count_adaptable(const op *node) {
    return node->kind == OP_LINEAR ? node->linear.n_products : node->kind == OP_EMBED;
}

/* Where an adapter_part has the op's first product. */
static inline int32_t first_slot_of(const program *p, const op *node) {
    return (int32_t)(node - p->ops) * MAX_OP_VALUES;
}

static inline const low_rank *find_low_rank(const adapter_mix *mix, int32_t adapter, const program *p,
                                            const op *node, int32_t product) {
    return &mix->parts[adapter][p->part].on_host[first_slot_of(p, node) + product];
}

/* The most values, in whole strips, that a row's adapters reduce its input to for one of the op's products.
 * 0 if no adapter of the step acts on the op. */
static inline int32_t total_rank(const program *p, const op *node, const step_batch *batch) {
    int32_t most = 0;
    for (int32_t s = 0; s < batch->n_segments; s++) {
        const adapter_mix *mix = batch->segments[s].adapters;
        for (int32_t product = 0; mix && product < count_adaptable(node); product++) {
            int32_t n_strips = 0;
            for (int32_t i = 0; i < mix->count; i++)
                n_strips += count_strips(find_low_rank(mix, i, p, node, product)->rank);
            most = n_strips > most ? n_strips : most;
        }
    }
    return most * STRIP_ROWS;
}

#endif
