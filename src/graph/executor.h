/* A split graph bound to buffers on its devices. All memory is taken at creation; running allocates nothing.
 */
#ifndef INFER_GRAPH_EXECUTOR_H
#define INFER_GRAPH_EXECUTOR_H

#include "graph/split.h"

typedef struct executor executor;

/* The split and the caches, which are by layer, must outlive the executor. */
infer_status infer_executor_create(executor **out, const split_graph *split, const cache_spec *caches,
                                   const run_options *options, infer_error *error);
void infer_executor_free(executor *e);

/* The memory that such an executor would take on each device. */
infer_status infer_executor_measure(uint64_t n_bytes[MAX_DEVICES], const split_graph *split,
                                    const cache_spec *caches, const run_options *options, infer_error *error);

const program *infer_executor_program(const executor *e, int32_t part);

/* The highest n_top that a batch may ask for; 0 if it must take whole rows of logits. */
int32_t infer_executor_max_top(const executor *e);

/* Runs the whole graph, by whose ops batch->op_seconds is indexed. Unless the batch asks for `top`, `*logits`
 * is [batch->n_selected][n_vocab], in host memory and valid until the next run. */
infer_status infer_executor_run(const float **logits, executor *e, const step_batch *batch,
                                infer_error *error);

#endif
