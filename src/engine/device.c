/* Choosing a backend. */
#include <stdio.h>

#include "cpu/cpu.h"
#include "engine/model.h"

static void *allocate_host(void *allocator, size_t n_bytes, size_t alignment) {
    return infer_alloc_aligned(allocator, n_bytes, alignment);
}

static void release_host(void *allocator, void *memory) {
    infer_release(allocator, memory);
}

infer_status infer_device_open(backend **out, const char *isa, const infer_allocator *allocator,
                               infer_error *error) {
    int32_t layer = infer_cpu_choose_layer(isa);
    if (layer < 0) {
        char names[128] = "";
        for (int32_t i = 0; infer_cpu_layer_name(i); i++)
            snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", i ? ", " : "",
                     infer_cpu_layer_name(i));
        return FAIL(error, INFER_ERROR_ARGUMENT, "unknown instruction set \"%s\"; this build has %s", isa,
                    names);
    }
    *out = infer_cpu_open(layer, (host_memory){allocate_host, release_host, (void *)allocator});
    return *out ? INFER_OK : FAIL_MEMORY(error, "the CPU backend");
}
