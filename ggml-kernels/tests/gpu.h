/* The CUDA plug-in that $INFER_CUDA_PLUGIN names, real or emulated, with one set of kernel families. */
#ifndef INFER_KERNEL_TESTS_GPU_H
#define INFER_KERNEL_TESTS_GPU_H

#include "cuda/plugin.h"

enum {
    TILE_FAMILIES = FAMILY_GEMV | FAMILY_MMA | FAMILY_WGMMA | FAMILY_INT8 | FAMILY_INT4,
    MIN_INT8_TOKENS = 65 /* smaller batches keep their F16 activations */
};

typedef struct gpu_variant {
    const char *name;
    uint32_t families;
} gpu_variant;

extern const gpu_variant gpu_variants[]; /* up to one without a name */

typedef struct test_gpu {
    backend *device;
    uint32_t families; /* in use */
    bool is_emulated;
    void *library; /* from dlopen */
} test_gpu;

/* $INFER_TEST_FAMILIES masks the variant's families. Prints why if `device` stays NULL, and returns false if
 * that is a failure, which the lack of a plug-in or a GPU is not. */
bool open_test_gpu(test_gpu *out, const gpu_variant *variant, host_memory memory);

/* Whether the tile families serve a type. */
bool is_tiled(const type_info *type);

/* Whether FAMILY_INT8 does. */
bool has_integer_kernel(const type_info *type);

#endif
