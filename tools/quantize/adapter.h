/* quantize --lora: PEFT's folder as a GGUF adapter. */
#ifndef INFER_QUANTIZE_ADAPTER_H
#define INFER_QUANTIZE_ADAPTER_H

#include "infer.h"

infer_status infer_convert_adapter(const char *out, const char *folder, const char *model_path,
                                   infer_error *error);

#endif
