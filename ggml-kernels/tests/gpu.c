#include "gpu.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const gpu_variant gpu_variants[] = {
    {"cuda_plain", 0},
    {"cuda_blas", FAMILY_BLAS},
    {"cuda_sm80",
     FAMILY_GEMV | FAMILY_MMA | FAMILY_INT8 | FAMILY_INT4 | FAMILY_FLASH | FAMILY_GRAPHS | FAMILY_SKIPPING},
    {"cuda_all", ALL_FAMILIES},
    {NULL},
};

static void print_warning(const void *name, const char *message) {
    printf("%s: %s\n", (const char *)name, message);
}

bool open_test_gpu(test_gpu *out, const gpu_variant *variant, host_memory memory) {
    const char *path = getenv("INFER_CUDA_PLUGIN"), *mask = getenv("INFER_TEST_FAMILIES");
    *out = (test_gpu){0};
    if (!path) {
        printf("%s: skipped, as $INFER_CUDA_PLUGIN is not set\n", variant->name);
        return true;
    }
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const cuda_plugin *plugin = library ? dlsym(library, CUDA_PLUGIN_SYMBOL) : NULL;
    if (!plugin || plugin->version != CUDA_PLUGIN_VERSION) {
        print_warning(variant->name, plugin ? "the plug-in is of another version" : dlerror());
        return false;
    }
    int32_t n_devices = 0;
    device_fault fault = plugin->count_devices(&n_devices);
    if (n_devices == 0) {
        printf("%s: skipped: %s\n", variant->name, fault ? fault : "there is no GPU");
        return true;
    }

    /* Without a reference there is no self-check, behind which a broken family could hide. */
    const uint32_t families = variant->families & (mask ? strtoul(mask, NULL, 0) : ALL_FAMILIES);
    fault =
        plugin->open(&out->device, &(cuda_request){0, memory, families, NULL, print_warning, variant->name});
    if (fault) {
        print_warning(variant->name, fault);
        return false;
    }
    out->families = plugin->families_of(out->device);
    out->library = library;
    out->is_emulated = strstr(path, "-emulated.");
    if (families && !out->families) {
        printf("%s: skipped, as %s lacks those families\n", variant->name, out->device->name);
        out->device->close(out->device);
        out->device = NULL;
    }
    return true;
}

bool is_tiled(const type_info *type) {
    static const tensor_type tiled[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_Q4_K,   TYPE_Q5_0,   TYPE_Q5_1, TYPE_Q5_K,
                                        TYPE_Q6_K, TYPE_Q8_0, TYPE_IQ4_NL, TYPE_IQ4_XS, TYPE_MXFP4};
    for (size_t i = 0; i < sizeof tiled / sizeof *tiled; i++)
        if (type->type == tiled[i])
            return true;
    return type_is_own(type) && !type_is_sparse(type);
}

bool has_integer_kernel(const type_info *type) {
    return is_tiled(type) && type->codes.bits == 4 && type->type != TYPE_HIGGS4;
}
