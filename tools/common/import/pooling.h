/* What a checkpoint is for, if not for generating: sentence-transformers' modules, or a classifier. */
#ifndef INFER_TOOLS_IMPORT_POOLING_H
#define INFER_TOOLS_IMPORT_POOLING_H

#include "models/hparams.h"

#include <jansson.h>

/* `config` is the contents of `folder`'s config.json. Fails on a module that would change the result. */
infer_status infer_import_pooling(pooling_kind *out, const json_t *config, const char *folder,
                                  infer_error *error);

#endif
