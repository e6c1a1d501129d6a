/* From what a user names as a model to something on the local disk. */
#ifndef INFER_TOOLS_RESOLVE_H
#define INFER_TOOLS_RESOLVE_H

#include <stdbool.h>

#include "infer.h"

typedef struct hub_options {
    const char *file;  /* an exact path in the repository, or NULL */
    const char *token; /* NULL: from the environment */
    bool offline;      /* use the cache alone */
    int32_t n_threads; /* for a conversion; 0: chosen from the machine */
} hub_options;

/* `name` is "USER/REPO[:QUANT]". Gives the path of a GGUF file: the repository's own, or its checkpoint
 * converted once and cached. The caller frees the path with free(). Progress goes to stderr. */
infer_status infer_resolve_gguf(char **path, const char *name, const hub_options *options,
                                infer_error *error);

/* The same without converting: the path is a checkpoint's folder or a GGUF file. */
infer_status infer_resolve_source(char **path, const char *name, const hub_options *options,
                                  infer_error *error);

#endif
