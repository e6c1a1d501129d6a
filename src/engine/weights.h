/* Brings a graph's weights from the file into the backend's layout. */
#ifndef INFER_ENGINE_WEIGHTS_H
#define INFER_ENGINE_WEIGHTS_H

#include "backend.h"
#include "gguf/gguf.h"
#include "graph/graph.h"

typedef struct weight_storage {
    void *memory;
    size_t n_bytes;
    bool is_locked; /* at least in part */
} weight_storage;

/* The size of the packed copy of one weight, or of all; 0 for a weight that stays in the file. */
size_t infer_weight_packed_bytes(const op_weight *w, const backend *device, bool packs_matrices);
size_t infer_weights_packed_bytes(const graph *g, const backend *device, bool packs_matrices);

/* Its size in the file. */
size_t infer_weight_file_bytes(const op_weight *w);

/* Sets each weight's `packed`. If memory is short, matrices stay in the file, with a warning.
 * options->n_threads is not 0. */
infer_status infer_weights_load(weight_storage *out, graph *g, const backend *device, const gguf_file *file,
                                const infer_model_options *options, infer_error *error);
void infer_weights_release(weight_storage *storage, const graph *g, const backend *device);

#endif
