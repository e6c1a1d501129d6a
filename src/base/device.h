/* A backend as the library holds it. */
#ifndef INFER_BASE_DEVICE_H
#define INFER_BASE_DEVICE_H

#include "backend.h"
#include "base/error.h"

enum {
    MAX_GPUS = 16,
    MAX_DEVICES = 1 + MAX_GPUS, /* the CPU comes first */
    GPU_ALIGNMENT = 256
};

typedef struct compute_device {
    backend *backend;
    char name[16];        /* "CPU", "CUDA0" */
    uint64_t spare_bytes; /* of its own memory, kept for what its driver and libraries take later */
    bool is_remote;       /* the CPU of another rank */
} compute_device;

/* Rounds the size of a buffer that is cut from a larger one. */
static inline size_t device_align(const compute_device *device, size_t n_bytes) {
    return align_up(n_bytes, device->backend->has_own_memory && !device->is_remote ? GPU_ALIGNMENT
                                                                                   : BACKEND_ALIGNMENT);
}

/* The page_lists that a layer has for each sequence. */
static inline int32_t count_lists(const cache_spec *cache) {
    return cache->kind == CACHE_NONE ? 0 : cache->kind == CACHE_RECURRENT ? 1 : cache->n_heads;
}

static inline infer_status device_status(const compute_device *device, device_fault fault,
                                         infer_error *error) {
    if (fault && device->is_remote)
        return FAIL(error, INFER_ERROR_DEVICE, "%s", fault);
    return fault ? FAIL(error, INFER_ERROR_DEVICE, "%s failed: %s; `--device none` runs on the CPU",
                        device->name, fault)
                 : INFER_OK;
}

#endif
