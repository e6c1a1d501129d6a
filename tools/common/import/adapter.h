/* A LoRA adapter as PEFT saves it, made into the GGUF adapter for one model. */
#ifndef INFER_TOOLS_IMPORT_ADAPTER_H
#define INFER_TOOLS_IMPORT_ADAPTER_H

#include "gguf/writer.h"

/* `folder` holds adapter_config.json and adapter_model.safetensors. Of `model`, only the keys and the
 * tensors' shapes are read. All but the weights' values is checked before the first byte goes to the sink. */
infer_status infer_import_adapter(const char *folder, const gguf_file *model, gguf_sink_fn *sink, void *user,
                                  infer_error *error);

#endif
