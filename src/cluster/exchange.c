#include "cluster/exchange.h"

#include <string.h>

#include "integers.h"

_Static_assert(MAX_PARCELS_PER_PEER >= 2 * MAX_OP_VALUES, "each value may go to a peer and come from it");

/* The columns of a value that this rank holds. */
typedef struct holding {
    float *data;
    span columns;
    int32_t n_rows;
} holding;

/* Those of them that lie in `wanted`. */
static parcel cut(holding h, span wanted, int32_t peer, bool is_incoming) {
    const int32_t first = max_i32(h.columns.first, wanted.first);
    const int32_t end = min_i32(h.columns.first + h.columns.count, wanted.first + wanted.count);
    if (first >= end)
        return (parcel){0};
    return (parcel){peer,
                    is_incoming,
                    h.data + (first - h.columns.first),
                    (end - first) * (int32_t)sizeof(float),
                    h.n_rows,
                    (size_t)h.columns.count * sizeof(float)};
}

static void start_move(infer_cluster *c, const column_move *move, float *out, float *in, int32_t n_rows) {
    const int32_t rank = c->info.rank, n_ranks = c->info.n_ranks;
    const holding before = {in, span_of(move->from, rank, move->width), n_rows * move->n_subrows};
    const holding after = {out, span_of(move->to, rank, move->width), before.n_rows};
    /* Each starts with its neighbour, so that they do not all write to one rank first. */
    for (int32_t i = 1; move->from && i < n_ranks; i++) {
        const int32_t next = (rank + i) % n_ranks, previous = (rank + n_ranks - i) % n_ranks;
        infer_cluster_post(c, cut(after, move->from[previous], previous, true));
        infer_cluster_post(c, cut(before, span_of(move->to, next, move->width), next, false));
    }
    const parcel kept = cut(before, after.columns, rank, false),
                 place = cut(after, before.columns, rank, true);
    for (size_t row = 0; kept.data && place.data && row < (size_t)kept.n_rows; row++)
        memcpy((char *)place.data + row * place.stride_bytes, (char *)kept.data + row * kept.stride_bytes,
               (size_t)kept.row_bytes);
}

void infer_exchange(infer_cluster *c, const program *p, const op *node,
                    const column_move moves[MAX_OP_VALUES], int32_t n_rows) {
    for (int i = 0; i < MAX_OP_VALUES && node->outputs[i]; i++)
        start_move(c, &moves[i], p->values[node->outputs[i]].data, p->values[node->inputs[i]].data, n_rows);
    infer_cluster_wait(c);
}

void infer_exchange_rows(infer_cluster *c, value_buffer value, division owners, const int32_t *tokens,
                         int32_t n_rows) {
    const int32_t rank = c->info.rank, row_bytes = value.width * (int32_t)sizeof(float);
    for (int32_t row = 0; row < n_rows; row++) {
        float *data = value.data + (size_t)row * (size_t)value.width;
        const bool is_own = span_has(owners[rank], tokens[row]);
        for (int32_t peer = 0; peer < c->info.n_ranks; peer++)
            if (is_own ? peer != rank : span_has(owners[peer], tokens[row]))
                infer_cluster_post(c, (parcel){peer, !is_own, data, row_bytes, 1});
        if ((row + 1) % MAX_PARCELS_PER_PEER == 0 || row + 1 == n_rows)
            infer_cluster_wait(c);
    }
}
