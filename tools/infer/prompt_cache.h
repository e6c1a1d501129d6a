/* --prompt-cache: an engine's kept caches in a file. Whatever is wrong with the file costs only time. */
#ifndef INFER_TOOL_PROMPT_CACHE_H
#define INFER_TOOL_PROMPT_CACHE_H

#include <stdbool.h>

#include "infer.h"

typedef struct prompt_cache {
    const char *path; /* NULL: there is none */
    bool is_read_only;
} prompt_cache;

/* Names a file that cannot be used. One that is not a saved cache becomes read-only, so that a mistyped path
 * destroys nothing. Fails if the engine does, or if a new file cannot be made. */
infer_status prompt_cache_load(prompt_cache *cache, infer_engine *engine, infer_error *error);

infer_status prompt_cache_save(const prompt_cache *cache, infer_engine *engine, infer_error *error);

#endif
