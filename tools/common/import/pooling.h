/* What a checkpoint is for, if not for generating: sentence-transformers' modules, or a classifier. */
#ifndef INFER_TOOLS_IMPORT_POOLING_H
#define INFER_TOOLS_IMPORT_POOLING_H

#include "models/hparams.h"

#include <jansson.h>

/* `config` is the contents of `folder`'s config.json. Fails on a module that would change the result. */
infer_status infer_import_pooling(pooling_kind *out, const json_t *config, const char *folder,
                                  infer_error *error);

/* Where in `folder` that would look for the pooling's settings, which need not be there yet. */
typedef struct pooling_file {
    char path[128]; /* empty if it would not look */
} pooling_file;

infer_status infer_import_pooling_file(pooling_file *out, const json_t *config, const char *folder,
                                       infer_error *error);

#endif
