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

static void log_warning(const void *user, const char *message) {
    const infer_model_options *options = user;
    if (options->log)
        options->log(options->user, INFER_LOG_WARNING, message);
}

static infer_status fail_on_name(const char *isa, infer_error *error) {
    char names[128] = "";
    for (const cpu_layer *layer = infer_cpu_layers(); layer->name; layer++)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", *names ? ", " : "",
                 layer->name);
    return FAIL(error, INFER_ERROR_ARGUMENT, "unknown instruction set \"%s\"; choose from %s", isa, names);
}

infer_status infer_device_open(backend **out, const infer_model_options *options,
                               const infer_allocator *allocator, infer_error *error) {
    layer_request request = {infer_cpu_layers(), infer_cpu_features(), .warn = log_warning, .user = options};
    request.first_choice = infer_cpu_choose_layer(request.layers, request.features, options->isa);
    if (!request.first_choice)
        return fail_on_name(options->isa, error);
    *out = infer_cpu_open_checked(&request, (host_memory){allocate_host, release_host, (void *)allocator});
    return *out ? INFER_OK : FAIL_MEMORY(error, "the CPU backend");
}
