/* What running a file would take, found without loading its weights. */
#ifndef INFER_ENGINE_PLAN_H
#define INFER_ENGINE_PLAN_H

#include "engine/caches.h"
#include "engine/placement.h"
#include "gguf/gguf.h"

typedef struct memory_plan {
    uint64_t packed_bytes;          /* the copy of the weights that loading makes */
    uint64_t mapped_bytes;          /* weights that are read from the file as needed */
    uint64_t step_bytes;            /* activations and workspace of an engine, at most */
    uint64_t cache_bytes;           /* of one request that fills the context */
    uint64_t cache_bytes_per_token; /* in the layers whose cache keeps growing */
} memory_plan;

/* Start from zero. It borrows from the file, and must not move. */
typedef struct model_plan {
    infer_model_info info; /* of which kernel_layer, context_length, n_gpu_layers and placement are set */
    graph *graph;
    placement placement;
    run_options run;
    cache_setup setup;
    double four_bit_share; /* of the multiply-adds with the layers' weights: those of 4-bit activations */
    memory_plan total, memory[MAX_DEVICES];
} model_plan;

/* GPUs are opened without their self-check. Release the plan even after a failure. */
infer_status infer_plan_model(model_plan *out, const gguf_file *file, const infer_model_options *given,
                              infer_error *error);
void infer_plan_release(model_plan *plan);

/* The CPU's kernel for a matrix of this type; NULL if there is none. `isa` may be NULL. */
const char *infer_plan_kernel(const type_info *type, const char *isa, int32_t activation_bits);

/* A GPU's, for the first such matrix that is on one; NULL if none is. */
const char *infer_plan_gpu_kernel(const model_plan *plan, const type_info *type);

#endif
