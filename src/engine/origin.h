/* What ties a saved cache to a model and to the settings that decide its bits. */
#ifndef INFER_ENGINE_ORIGIN_H
#define INFER_ENGINE_ORIGIN_H

#include "engine/caches.h"
#include "engine/model.h"

/* Reads the whole file, whose tensors must not have been discarded from a copy. Never 0. */
uint64_t infer_hash_model(const gguf_file *file);

/* The same, with reports of its progress. */
infer_status infer_hash_while_loading(uint64_t *out, const gguf_file *file,
                                      const infer_model_options *options, infer_error *error);

uint64_t infer_hash_settings(const infer_model *model, const cache_setup *setup, int32_t activation_bits);

/* Of each layer's kernel layer or GPU. */
uint64_t infer_hash_kernels(const infer_model *model);

#endif
