#include "base/plugin.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

/* The list of mappings has absolute paths. The loader's own may be relative to the working directory. */
static bool find_own_folder(char folder[PATH_MAX]) {
    const uintptr_t own_address = (uintptr_t)infer_plugin_open;
    FILE *mappings = fopen("/proc/self/maps", "re");
    bool is_found = false;
    while (mappings && !is_found && fgets(folder, PATH_MAX, mappings)) {
        char *end;
        is_found = strtoull(folder, &end, 16) <= own_address && *end == '-' &&
                   own_address < strtoull(end + 1, NULL, 16);
    }
    if (mappings)
        fclose(mappings);
    const char *path = is_found && strchr(folder, '\n') ? strchr(folder, '/') : NULL;
    if (!path)
        return false;
    *strrchr(folder, '/') = '\0';
    memmove(folder, path, strlen(path) + 1);
    return true;
}

static infer_status load(const void **out, const char *path, const char *symbol, infer_error *error) {
    /* It is never unloaded, since a driver may keep threads and exit handlers in it. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return FAIL(error, INFER_ERROR_IO, "%s", dlerror());
    *out = dlsym(library, symbol);
    dlclose(library);
    return *out ? INFER_OK : FAIL(error, INFER_ERROR_IO, "%s is not a plug-in: it lacks %s", path, symbol);
}

infer_status infer_plugin_open(const void **out, const char *file_name, const char *prerequisite,
                               const char *variable, const char *symbol, infer_error *error) {
    const char *chosen = secure_getenv(variable);
    if (chosen && !*chosen)
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s is empty, which turns the plug-in off", variable);
    if (chosen)
        return load(out, chosen, symbol, error);

    static const char *const places[] = {".", "../lib", LIBRARIES_FROM_PROGRAMS};
    char folder[PATH_MAX], path[PATH_MAX];
    const bool has_folder = find_own_folder(folder);
    for (size_t i = 0; has_folder && i < COUNT(places); i++)
        if (snprintf(path, sizeof path, "%s/%s/%s", folder, places[i], file_name) < PATH_MAX &&
            access(path, F_OK) == 0)
            return load(out, path, symbol, error);
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "%s is not installed; build with %s, or set %s to its path",
                file_name, prerequisite, variable);
}
