/* infer_model_options.mlp_sparsity, and the thresholds that a file may hold for it. */
#ifndef INFER_ENGINE_SPARSITY_H
#define INFER_ENGINE_SPARSITY_H

#include "gguf/gguf.h"
#include "graph/graph.h"

/* F32 [layer][N_THRESHOLD_STEPS]. With the thresholds of step i, the model as a whole skips about
 * (i + 1) / (N_THRESHOLD_STEPS + 1) of its neurons. */
#define MLP_THRESHOLDS_KEY "infer.mlp_thresholds"

enum {
    N_THRESHOLD_STEPS = 19
};

/* Masks every dense MLP of a finished graph. */
infer_status infer_mlp_sparsify(graph *g, const gguf_file *file, float share, infer_error *error);

#endif
