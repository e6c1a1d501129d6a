/* An engine's caches: those that the model declares, with what the options change about them. */
#ifndef INFER_ENGINE_CACHES_H
#define INFER_ENGINE_CACHES_H

#include "graph/compiled.h"
#include "kv/prefixes.h"

/* Start from {{allocator}}, and release the arena even after a failure. */
typedef struct cache_setup {
    arena memory;
    cache_spec *caches; /* [n_layers], still without their bases */
    key_format *keys;   /* likewise */
    kv_losses losses;   /* without the eviction's threads and token classes */
} cache_setup;

/* What can be told without a model. */
infer_status infer_caches_check_options(const infer_engine_options *options, infer_error *error);

/* Whether the model can run an endless stream. */
infer_status infer_caches_check_endless(const graph *g, int32_t context_length, infer_error *error);

/* The options have been checked so. */
infer_status infer_caches_set_up(cache_setup *out, const graph *g, int32_t context_length,
                                 const infer_engine_options *options, infer_error *error);

#endif
