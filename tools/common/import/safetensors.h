/* The weights of a Hugging Face checkpoint. The files are untrusted, and are mapped rather than read. */
#ifndef INFER_TOOLS_SAFETENSORS_H
#define INFER_TOOLS_SAFETENSORS_H

#include <string.h>

#include "base/str.h"
#include "formats/formats.h"
#include "infer.h"

#define WEIGHTS_FILE         "model.safetensors"
#define INDEX_FILE           "model.safetensors.index.json"
#define GPTQ_WEIGHTS_PATTERN "gptq_model-*.safetensors"

enum {
    SAFETENSORS_MAX_DIMS = 8
};

typedef struct safetensor {
    const char *name;
    const char *dtype;     /* as the file spells it */
    const type_info *type; /* F32, F16 or BF16; NULL for any other dtype, which cannot be read */
    int32_t n_dims;
    int64_t shape[SAFETENSORS_MAX_DIMS]; /* outermost first, unlike in GGUF */
    int64_t n_values;
    const void *data; /* with any alignment */
    size_t n_bytes;
    size_t shard; /* which of the checkpoint's files holds it */
} safetensor;

/* The size of a tensor is checked on opening only if its dtype can be read. */
static inline bool safetensor_holds_bytes(const safetensor *tensor) {
    return strcmp(tensor->dtype, "U8") == 0 && tensor->n_bytes == (uint64_t)tensor->n_values;
}

typedef struct safetensors {
    const safetensor *tensors; /* of all shards, sorted by name */
    size_t n_tensors;
} safetensors;

/* Opens `folder`'s WEIGHTS_FILE, or else the shards that INDEX_FILE names, or else the only file that matches
 * GPTQ_WEIGHTS_PATTERN. */
infer_status infer_safetensors_open(safetensors **out, const char *folder, infer_error *error);

/* Opens just one file of the folder. Its name must outlive the result. */
infer_status infer_safetensors_open_file(safetensors **out, const char *folder, const char *name,
                                         infer_error *error);

void infer_safetensors_close(safetensors *checkpoint);

/* NULL if absent. */
const safetensor *infer_safetensors_find(const safetensors *checkpoint, const char *name);
const safetensor *infer_safetensors_find_part(const safetensors *checkpoint, str stem, const char *suffix);

/* Values [first, first + count) in storage order, so row r of a matrix starts at r * shape[1]. Fails on a
 * dtype that cannot be read, or a range outside the tensor. Any thread may call it. */
infer_status infer_safetensors_read(float *out, const safetensor *tensor, int64_t first, int64_t count,
                                    infer_error *error);

/* Gives back the memory of the tensor's whole shard, since the system maps more than is read. It can still be
 * read again. */
void infer_safetensors_discard(const safetensors *checkpoint, const safetensor *tensor);

#endif
