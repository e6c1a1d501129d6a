/* One rank's share of a graph, as a graph of its own: narrower values, slices of the weights, and exchanges
 * wherever an op needs columns that another rank has made.
 *
 * Products are divided by their output rows and attention by its KV heads, so each float is still made by one
 * sequence of operations, on one rank. Only the leader ends up with the logits. */
#ifndef INFER_GRAPH_SHARD_H
#define INFER_GRAPH_SHARD_H

#include "cluster/joint.h"
#include "graph/compiled.h"

typedef struct graph_shard {
    graph *graph; /* its caches are still those of the whole; a joint_program narrows them */
    model_share share;
} graph_shard;

/* `whole` is finished, and must outlive the shard. */
infer_status infer_graph_shard(graph_shard **out, const graph *whole, infer_cluster *cluster,
                               infer_error *error);
void infer_shard_free(graph_shard *shard);

#endif
