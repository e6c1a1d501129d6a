/* Which type each tensor gets when a model is written as a named type such as Q4_K_M. */
#ifndef INFER_TOOLS_MIX_H
#define INFER_TOOLS_MIX_H

#include "common/convert.h"
#include "gguf/writer.h"

/* Declares each of the source's tensors in `writer`, in the same order, and sets general.file_type. */
infer_status infer_mix_declare(gguf_writer *writer, const model_source *source,
                               const convert_options *options, infer_error *error);

#endif
