/* Brings a graph's weights from the file into the layout of each device that uses them. */
#ifndef INFER_ENGINE_WEIGHTS_H
#define INFER_ENGINE_WEIGHTS_H

#include "gguf/gguf.h"
#include "graph/split.h"

typedef struct weight_storage {
    void *memory[MAX_DEVICES];
    size_t n_bytes[MAX_DEVICES];
    bool is_locked; /* the CPU's, at least in part */
} weight_storage;

/* The size of the packed copy of one weight, or of all that a part has; 0 for a weight that stays in the
 * file. A device with its own memory always packs. */
size_t infer_weight_packed_bytes(const op_weight *w, const compute_device *device, bool packs_matrices);
size_t infer_weights_packed_bytes(const split_graph *split, int32_t part, bool packs_matrices);

/* The size of the weights that a part reads from the file. */
size_t infer_weights_mapped_bytes(const split_graph *split, int32_t part, bool packs_matrices);

/* Of the progress of loading in a cluster, where each rank first hashes the file. */
#define HASHING_SHARE 0.5f

/* Tells the host and any other ranks that loading goes on. Fails if either has ended it. */
infer_status infer_report_progress(const infer_model_options *options, float fraction, infer_error *error);

/* Sets each weight's `packed`. If the host's memory is short, the CPU's matrices stay in the file, with a
 * warning. options->n_threads is not 0. */
infer_status infer_weights_load(weight_storage *out, split_graph *split, const gguf_file *file,
                                const infer_model_options *options, infer_error *error);
void infer_weights_release(weight_storage *storage, const split_graph *split);

#endif
