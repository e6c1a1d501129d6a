/* A Hugging Face checkpoint, seen as the GGUF model that llama.cpp's converter would make of it. */
#ifndef INFER_TOOLS_IMPORT_H
#define INFER_TOOLS_IMPORT_H

#include "common/convert/convert.h"

/* `folder` holds config.json, safetensors weights and a tokenizer. Every tensor is matched and its shape
 * checked here, and converted as it is read. Of a multimodal checkpoint, the language model is taken. Free
 * the result with its `close`. */
infer_status infer_import_open(model_source **out, const char *folder, infer_error *error);

#endif
