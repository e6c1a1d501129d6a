/* An adapter's GGUF file, checked against that of its model. docs/adapters.md has the format. */
#ifndef INFER_MODELS_ADAPTER_FILE_H
#define INFER_MODELS_ADAPTER_FILE_H

#include "models/tensors.h"

#define ADAPTER_A_SUFFIX  ".lora_a"
#define ADAPTER_B_SUFFIX  ".lora_b"
#define ADAPTER_ALPHA_KEY "adapter.lora.alpha"

/* The target gains  factor * B A.  For a table, which is looked up by row, the file has Aᵀ. */
typedef struct adapter_pair {
    char name[GGUF_MAX_NAME]; /* of the target */
    matrix_place target;
    const gguf_tensor *a, *b;
    int32_t rank;
    float factor;
} adapter_pair;

typedef struct adapter_file {
    str name;
    adapter_pair *pairs;
    int32_t n_pairs;
} adapter_file;

/* The result lives in `memory`, and borrows from both files. */
infer_status infer_adapter_file_read(adapter_file *out, const gguf_file *file, const gguf_file *model,
                                     arena *memory, infer_error *error);

#endif
