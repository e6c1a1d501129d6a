/* A graph bound to buffers on a backend. All memory is taken at creation; running allocates nothing. */
#ifndef INFER_GRAPH_EXECUTOR_H
#define INFER_GRAPH_EXECUTOR_H

#include "backend.h"
#include "graph/graph.h"

typedef struct executor executor;

/* The graph and the backend must outlive the executor. */
infer_status infer_executor_create(executor **out, const graph *g, const backend *device,
                                   const run_options *options, const infer_allocator *allocator,
                                   infer_error *error);
void infer_executor_free(executor *e);

/* The backend memory that such an executor would take. */
infer_status infer_executor_measure(uint64_t *n_bytes, const graph *g, const backend *device,
                                    const run_options *options, const infer_allocator *allocator,
                                    infer_error *error);

const program *infer_executor_program(const executor *e);

/* Returns the logits, [batch->n_selected][n_vocab], which are valid until the next run. */
const float *infer_executor_run(executor *e, const step_batch *batch);

#endif
