/* What running a file would take, found without loading its weights. */
#ifndef INFER_ENGINE_PLAN_H
#define INFER_ENGINE_PLAN_H

#include "gguf/gguf.h"

typedef struct model_plan {
    const char *kernel_layer;
    int32_t context_length;
    uint64_t packed_bytes;          /* the copy of the weights that loading makes */
    uint64_t mapped_bytes;          /* weights that are read from the file as needed */
    uint64_t step_bytes;            /* activations and workspace of an engine with default options, at most */
    uint64_t cache_bytes;           /* of one request that fills the context */
    uint64_t cache_bytes_per_token; /* in the layers whose cache keeps growing */
} model_plan;

/* Of the options, this reads the allocator, isa, flags, context_length and n_threads. */
infer_status infer_plan_model(model_plan *out, const gguf_file *file, const infer_model_options *given,
                              infer_error *error);

/* The kernel that would multiply a matrix of this type; NULL if there is none. `isa` may be NULL. */
const char *infer_plan_kernel(const type_info *type, const char *isa, int32_t activation_bits);

#endif
