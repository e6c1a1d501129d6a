/* Which layers go on which GPU: a pure function of sizes.
 *
 * A model is a row of stages: its embedding, each layer, and its output. The GPUs take the last stages, in
 * their order, and the CPU keeps the rest. */
#ifndef INFER_ENGINE_FIT_H
#define INFER_ENGINE_FIT_H

#include "base/device.h"

/* What a stage takes on a GPU. */
typedef struct stage_size {
    uint64_t weight_bytes;
    uint64_t page_bytes; /* of PAGE_SLOTS tokens in all its heads */
    int32_t max_pages;   /* its cache grows no further */
} stage_size;

typedef struct fit_problem {
    const stage_size *stages;
    int32_t n_stages;
    uint64_t tied_bytes;     /* of the embedding's weights, those that the output has too */
    uint64_t room[MAX_GPUS]; /* for weights and cache */
    int32_t n_gpus;
    int32_t max_gpu_layers; /* the output counts as one; the embedding joins if all are there and it fits */
    int32_t min_context, max_context;
} fit_problem;

typedef struct fit_result {
    int32_t n_gpu_layers;
    int32_t context_length;
} fit_result;

/* Takes as many layers as fit beside the cache for min_context, then the longest context that fits beside
 * those, and fills the GPUs to equal shares of their room. `devices` is by stage: 0 for the CPU, else 1 + the
 * GPU's index. */
fit_result infer_fit(uint8_t *devices, const fit_problem *problem);

/* The weights and cache of the last so many layers, the output among them. */
double infer_fit_bytes(const fit_problem *problem, int32_t n_gpu_layers, int32_t context_length);

#endif
