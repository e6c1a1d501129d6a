/* Where a model runs: its sizes are measured, fitted to the GPUs, and its graph is split accordingly. */
#ifndef INFER_ENGINE_PLACEMENT_H
#define INFER_ENGINE_PLACEMENT_H

#include "engine/device.h"
#include "graph/split.h"

enum {
    MAX_WORK_TEXT = 112
};

/* Start from zero, and open the CPU. It must not move from then on. */
typedef struct placement {
    device_set devices;        /* the CPU, and the GPUs that have work */
    struct graph_shard *shard; /* in a cluster, this is what is split */
    split_graph split;
    bool has_lowered_context;
    infer_device_info infos[MAX_DEVICES]; /* their weight_bytes is left to whoever packs */
    char works[MAX_DEVICES][MAX_WORK_TEXT];
    char summary[MAX_DEVICES * 2 * MAX_WORK_TEXT];
} placement;

/* Opens the GPUs and divides the graph. Reads n_vocab, context_length and n_threads of `info`, may lower its
 * context_length, and sets its n_gpu_layers and placement. */
infer_status infer_place(placement *out, infer_model_info *info, const graph *g,
                         const infer_model_options *options, bool checks_kernels, infer_error *error);

void infer_placement_release(placement *p);

#endif
