/* Finds each declared tensor in a checkpoint, and reads it in the layout of a GGUF file. */
#ifndef INFER_TOOLS_IMPORT_TENSORS_H
#define INFER_TOOLS_IMPORT_TENSORS_H

#include "common/import/packed.h"
#include "common/import/rope.h"

typedef struct tensor_recipe tensor_recipe;

typedef struct tensor_import {
    const import_config *config;
    const safetensors *checkpoint;
    arena *memory;

    /* Set by infer_import_find_text_model. */
    str prefix; /* of the language model's tensor names */
    const safetensor *embedding;

    /* Set by infer_import_plan_tensors, in `memory`. */
    gguf_tensor *tensors;
    tensor_recipe *recipes;
    size_t n_tensors;
    bool *is_used; /* for each of the checkpoint's tensors */
} tensor_import;

infer_status infer_import_find_text_model(tensor_import *self, infer_error *error);

/* Fails on a tensor that is missing, misshapen, or left over. `rope` must outlive the plan. */
infer_status infer_import_plan_tensors(tensor_import *self, const model_hparams *hp,
                                       const imported_rope *rope, infer_error *error);

/* As model_source's read_rows. */
infer_status infer_import_read_rows(float *out, const tensor_import *self, size_t tensor, int64_t first_row,
                                    int64_t n_rows, infer_error *error);

/* As model_source's discard. */
void infer_import_discard(const tensor_import *self, size_t tensor);

/* Whether a tensor comes from GPTQ or AWQ matrices, and if so their packed_traits. */
bool infer_import_is_packed(uint32_t *traits, const tensor_import *self, size_t tensor);

/* As model_source's keeps_codes and read_blocks. */
bool infer_import_keeps_codes(const tensor_import *self, size_t tensor, const type_info *type);
void infer_import_read_blocks(uint8_t *out, const type_info *type, const tensor_import *self, size_t tensor,
                              int64_t first_row, int64_t n_rows);

#endif
