/* Moving values among the ranks. Floats are only ever copied, never added, so no bit changes. */
#ifndef INFER_CLUSTER_EXCHANGE_H
#define INFER_CLUSTER_EXCHANGE_H

#include "backend.h"
#include "cluster/cluster.h"

/* Consecutive columns, rows or heads. */
typedef struct span {
    int32_t first, count;
} span;

static inline bool span_has(span s, int32_t index) {
    return index >= s.first && index - s.first < s.count;
}

/* A span for each rank. They follow each other and cover the whole, though some may be empty. NULL means that
 * each rank has the whole. */
typedef const span *division;

static inline span span_of(division d, int32_t rank, int32_t whole_count) {
    return d ? d[rank] : (span){0, whole_count};
}

/* How a value is divided before and after an exchange. */
typedef struct column_move {
    division from, to;
    int32_t width;
    int32_t n_subrows; /* a row of the value is so many of that width, which are divided alike */
} column_move;

/* An OP_GATHER without sources gathers from the other ranks, and no backend runs it. Each of its outputs is
 * the input of that number, after a column_move. An input of which this rank has nothing is 0. */
static inline bool is_exchange(const op *node) {
    return node->kind == OP_GATHER && !node->sources;
}

void infer_exchange(infer_cluster *c, const program *p, const op *node,
                    const column_move moves[MAX_OP_VALUES], int32_t n_rows);

/* Gives all ranks each row of a value, from the rank whose span has that row's token. */
void infer_exchange_rows(infer_cluster *c, value_buffer value, division owners, const int32_t *tokens,
                         int32_t n_rows);

#endif
