/* The kept caches of an index as a stream of bytes. docs/formats.md has the layout. */
#ifndef INFER_KV_CACHE_FILE_H
#define INFER_KV_CACHE_FILE_H

#include "kv/prefixes.h"

/* What a saved cache is only good for. */
typedef struct cache_origin {
    uint64_t model, settings, kernels; /* hashes; the last binds only within one release */
    int32_t release;                   /* the library's version, as a number */
} cache_origin;

/* What a loaded one must keep within. */
typedef struct cache_bounds {
    int32_t n_vocab, context_length;
    uint64_t max_bytes;
} cache_bounds;

/* After a fault of the pool, both fail with INFER_ERROR_DEVICE. */
infer_status infer_cache_file_write(const prefix_index *index, cache_origin origin, infer_write_fn *write,
                                    void *user, infer_error *error);

/* Adds all of the caches or none. */
infer_status infer_cache_file_read(prefix_index *index, cache_origin origin, cache_bounds bounds,
                                   infer_read_fn *read, void *user, infer_error *error);

#endif
