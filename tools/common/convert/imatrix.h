/* An importance matrix, as llama-imatrix writes it: for each column of each weight matrix, the sum of the
 * squares of the inputs that it met on some text. A stack of experts has these sums for each expert. */
#ifndef INFER_TOOLS_IMATRIX_H
#define INFER_TOOLS_IMATRIX_H

#include "gguf/writer.h"

typedef struct imatrix imatrix;
typedef struct imatrix_entry imatrix_entry;

/* Reads the GGUF format or the older .dat one, whatever the file's name, and checks every number. `path`
 * must outlive the result. */
infer_status infer_imatrix_open(imatrix **out, const char *path, infer_error *error);
void infer_imatrix_close(imatrix *self);

/* Fails if the file was made for another model. Else counts the entries that name none of the tensors. */
infer_status infer_imatrix_check(size_t *n_unused, const imatrix *self, const gguf_tensor *tensors,
                                 size_t n_tensors, infer_error *error);

/* NULL if there is no entry of the tensor's name and size. */
const imatrix_entry *infer_imatrix_find(const imatrix *self, const gguf_tensor *tensor);

/* Gives [shape[2] * shape[3]][shape[0]] importances, with a mean of 1 in each matrix. A matrix that met no
 * input, as an expert that never fired, gets 1 throughout. */
void infer_imatrix_importance(float *out, const imatrix_entry *entry, const gguf_tensor *tensor);

#define IMATRIX_KEY_PREFIX "quantize.imatrix."

/* Sets the keys that tell which file a model was quantized with. */
void infer_imatrix_record(gguf_writer *writer, const imatrix *self);

/* For a file of its own: sets the keys, and declares a tensor's entry. The entry's data is floats: the sums
 * as [n_matrices][n_cols], then the number of inputs that each matrix met. */
void infer_imatrix_describe(gguf_writer *writer, const char *text_path, int32_t n_chunks,
                            int32_t chunk_tokens);
void infer_imatrix_declare(gguf_writer *writer, const gguf_tensor *tensor);

#endif
