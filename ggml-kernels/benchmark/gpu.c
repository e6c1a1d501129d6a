#include "gpu.h"

#include <dlfcn.h>

#include "cuda/plugin.h"
#include "product.h"

backend *open_gpu(const char *plugin_path) {
    void *library = dlopen(plugin_path, RTLD_NOW);
    const cuda_plugin *plugin = library ? dlsym(library, CUDA_PLUGIN_SYMBOL) : NULL;
    backend *device = NULL;
    require_success(plugin ? plugin->open(&device, &(cuda_request){0, heap_memory(), ALL_FAMILIES})
                           : dlerror());
    return device;
}
