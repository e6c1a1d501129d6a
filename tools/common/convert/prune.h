/* Which weights a sparse type leaves out. It does so in units: a weight for a bitmask, and for blocks, 32
 * columns of a tile's rows. All rows lose equally many, as they have equal room. */
#ifndef INFER_TOOLS_PRUNE_H
#define INFER_TOOLS_PRUNE_H

#include "formats/sparse.h"

typedef enum prune_pattern {
    PRUNE_NOTHING,
    PRUNE_ROWS,  /* a share of each row */
    PRUNE_FOURS, /* a share of each 4 consecutive weights */
    PRUNE_ZEROS  /* the units that are zero already */
} prune_pattern;

typedef struct pruning {
    prune_pattern pattern;
    float share;
    sparse_kind kind; /* SPARSE_NONE: whichever suits the type */
} pruning;

/* "0.5", "50%", "2:4" or "keep". */
bool infer_prune_parse(pruning *out, const char *text);

static inline bool prune_changes_weights(const pruning *p) {
    return p->pattern == PRUNE_ROWS || p->pattern == PRUNE_FOURS;
}

/* Of `n_units`, those that a share takes. */
static inline size_t count_pruned(float share, size_t n_units) {
    return (size_t)((double)share * (double)n_units + 0.5);
}

static inline size_t prune_tile_rows(sparse_kind kind) {
    return kind == SPARSE_BLOCKS ? SPARSE_TILE_ROWS : 1;
}

/* Whole tiles of one matrix. */
typedef struct prune_rows {
    const float *weights;    /* [n_rows][n_cols] */
    const float *importance; /* of the columns, or NULL */
    size_t n_rows, n_cols;
    sparse_kind kind;
    uint32_t *scratch; /* [n_cols] */
} prune_rows;

/* Marks the units with the least sum of importance * weight², in `is_pruned`, which has an item for each
 * weight. Those that are marked already count first, so the share may be raised in steps. */
void infer_prune_mark(bool *is_pruned, const prune_rows *rows, prune_pattern pattern, float share);

/* The most units that any of the tiles has with a weight other than zero. */
size_t infer_prune_count_used(const prune_rows *rows);

#endif
