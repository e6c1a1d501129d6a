/* NAME.column_map, the tensor in which a file keeps the column_map (ops.h) of NAME.weight. */
#ifndef INFER_MODELS_COLUMN_MAP_H
#define INFER_MODELS_COLUMN_MAP_H

#include "gguf/gguf.h"

#define COLUMN_MAP_SUFFIX ".column_map"

/* False if a tensor of this name cannot have a map. */
bool infer_models_name_column_map(char out[GGUF_MAX_NAME], const char *matrix_name);

/* Checks the type, the shape and every value. */
infer_status infer_models_check_column_map(const gguf_tensor *map, int64_t n_cols,
                                           const infer_allocator *allocator, infer_error *error);

#endif
