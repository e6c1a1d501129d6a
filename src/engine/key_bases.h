/* Gives quantized keys their bases, by running the model on a short text of its own. */
#ifndef INFER_ENGINE_KEY_BASES_H
#define INFER_ENGINE_KEY_BASES_H

#include "engine/caches.h"
#include "engine/model.h"

/* Does nothing for F16 keys. Release the bases even after a failure. */
infer_status infer_key_bases_create(cache_setup *setup, const infer_model *model, run_options options,
                                    infer_error *error);
void infer_key_bases_release(cache_setup *setup, const infer_model *model);

#endif
