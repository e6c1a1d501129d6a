/* PEFT's adapter_config.json: whether it is a plain LoRA, and how much each module's pair counts. */
#ifndef INFER_TOOLS_IMPORT_ADAPTER_CONFIG_H
#define INFER_TOOLS_IMPORT_ADAPTER_CONFIG_H

#include "base/str.h"

typedef struct adapter_config adapter_config;

/* Fails on a setting that asks for more than to add low-rank products. Free the config even then. */
infer_status infer_adapter_config_load(adapter_config **out, const char *folder, infer_error *error);
void infer_adapter_config_free(adapter_config *config);

/* The setting under which training may have changed the base's own tensors, or NULL. It does no harm unless
 * such a tensor was saved: many adapters ask to train the biases of a model that has none. */
const char *infer_adapter_config_replacing_key(const adapter_config *config);

/* What multiplies B A. `module` is as the base model names it. */
infer_status infer_adapter_config_factor(double *out, const adapter_config *config, str module, int64_t rank,
                                         infer_error *error);

#endif
