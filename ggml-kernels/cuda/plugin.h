/* What libinfer-cuda.so offers its host. It exports one symbol, a cuda_plugin named CUDA_PLUGIN_SYMBOL. */
#ifndef INFER_CUDA_PLUGIN_H
#define INFER_CUDA_PLUGIN_H

#include "backend.h"

#define CUDA_PLUGIN_SYMBOL "infer_cuda_plugin"

enum {
    CUDA_PLUGIN_VERSION = 6 /* changes with any struct that crosses over, those of backend.h included */
};

/* The fast paths. Without one, its work goes to a plainer kernel; the plainest are always there. */
typedef enum kernel_family {
    FAMILY_BLAS = 1 << 0,     /* cuBLAS, behind a dequantizer where need be */
    FAMILY_GEMV = 1 << 1,     /* tiles times one token */
    FAMILY_MMA = 1 << 2,      /* tiles times a batch */
    FAMILY_WGMMA = 1 << 3,    /* tiles times a large batch, on sm_90 */
    FAMILY_INT8 = 1 << 4,     /* tiles times 8-bit activations */
    FAMILY_FLASH = 1 << 5,    /* attention on tensor cores */
    FAMILY_GRAPHS = 1 << 6,   /* small steps are replayed as a CUDA graph */
    FAMILY_OVERLAP = 1 << 7,  /* dependent launch, on sm_90 */
    FAMILY_INT4 = 1 << 8,     /* W4A4 on int4 tensor cores, before sm_90 */
    FAMILY_SKIPPING = 1 << 9, /* quiet neurons' rows and columns are left unread; needs FAMILY_MMA */
    ALL_FAMILIES = (1 << 10) - 1
} kernel_family;

typedef struct cuda_request {
    int32_t ordinal;
    host_memory memory;
    uint32_t families; /* those that may be used, where the device has them */
    /* Unless this is NULL, each family must first agree with it, or is left out with a warning. Only `open`
     * uses the reference, but `prepare` may warn too. */
    const backend *reference;
    void (*warn)(const void *user, const char *message);
    const void *user;
} cuda_request;

typedef struct cuda_plugin {
    uint32_t version;
    /* Without a driver or a GPU, the count is 0 and the fault says why. */
    device_fault (*count_devices)(int32_t *out);
    /* Fails for a GPU older than sm_80, and for one whose plainest kernels disagree with the reference. */
    device_fault (*open)(backend **out, const cuda_request *request);
    uint32_t (*families_of)(const backend *device); /* those in use */
} cuda_plugin;

#endif
