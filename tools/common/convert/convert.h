/* Writes a model, from wherever it comes, as a GGUF file of a given type. */
#ifndef INFER_TOOLS_CONVERT_H
#define INFER_TOOLS_CONVERT_H

#include "base/mapped_file.h"
#include "base/memory.h"
#include "common/convert/imatrix.h"
#include "common/convert/prune.h"
#include "common/output_file.h"
#include "ops.h"

typedef struct convert_options convert_options;

/* A whole tensor in the file's layout, to stand in for the source's. */
typedef struct encoded_tensor {
    const type_info *type; /* NULL: the source's own serves */
    const void *data;
    const float *column_map;    /* [2][n_cols], as in ops.h, or NULL */
    const mapped_file *mapping; /* NULL, or the one that holds `data`; its pages are given back once read */
} encoded_tensor;

/* A model under its GGUF keys, tensor names and shapes. An implementation embeds this as its first field. */
typedef struct model_source model_source;
struct model_source {
    const gguf_entry *entries;
    size_t n_entries;
    /* `type` is how the source stores a tensor. `data` is NULL unless the stored bytes can be copied as they
     * are; then `n_bytes` is set too. */
    const gguf_tensor *tensors;
    size_t n_tensors;

    /* Gives `n_rows` rows of shape[0] floats. The rows of all of a tensor's matrices are numbered through.
     * Several threads call it at once. */
    infer_status (*read_rows)(float *out, const model_source *source, size_t tensor, int64_t first_row,
                              int64_t n_rows, infer_error *error);
    /* Gives back the memory of what has been read of a tensor, and perhaps of others. */
    void (*discard)(const model_source *source, size_t tensor);
    void (*close)(model_source *source);

    /* For a source with integer codes in a layout of its own; else NULL. `read_blocks` is as `read_rows`, for
     * a type of which `keeps_codes` holds. `types` has an item for each tensor. */
    bool (*keeps_codes)(const model_source *source, size_t tensor, const type_info *type);
    void (*read_blocks)(uint8_t *out, const type_info *type, const model_source *source, size_t tensor,
                        int64_t first_row, int64_t n_rows);
    void (*warn_of_losses)(const model_source *source, const type_info *const *types,
                           const convert_options *options);

    gguf_file *file; /* NULL for a checkpoint */
    /* NULL, or by tensor: how the file stores a matrix whose column map `read_rows` undoes, else zeroed. */
    const encoded_tensor *mapped;
    bool is_ternary; /* it says so itself, whatever its architecture */
};

/* `path` is a GGUF file or a checkpoint's folder. */
infer_status infer_source_open(model_source **out, const char *path, infer_error *error);

/* Replaces a file that has column maps by a source of its true weights, which has none. Close the source even
 * if this fails. */
infer_status infer_source_undo_maps(model_source **source, infer_error *error);

static inline int64_t count_tensor_rows(const gguf_tensor *tensor) {
    return tensor->shape[1] * tensor->shape[2] * tensor->shape[3];
}

static inline size_t tensor_bytes_as(const gguf_tensor *tensor, const type_info *type) {
    return type_row_bytes(type, (size_t)tensor->shape[0]) * (size_t)count_tensor_rows(tensor);
}

static inline size_t column_map_bytes(const gguf_tensor *matrix) {
    return COLUMN_MAP_ROWS * (size_t)matrix->shape[0] * sizeof(float);
}

/* Whether the stored bytes can be spread into rows of this type. */
static inline bool holds_sparse_form(const gguf_tensor *tensor, const type_info *twin) {
    return tensor->data && type_is_sparse(tensor->type) && type_dense(tensor->type) == twin;
}

static inline bool source_keeps_codes(const model_source *source, const gguf_tensor *tensor,
                                      const type_info *type) {
    return source->keeps_codes && source->keeps_codes(source, (size_t)(tensor - source->tensors), type);
}

/* As `read_rows`, for rows that are `step` apart. */
static inline infer_status source_read_spaced_rows(float *out, const model_source *source, size_t tensor,
                                                   int64_t first_row, int64_t n_rows, int64_t step,
                                                   infer_error *error) {
    if (step == 1)
        return source->read_rows(out, source, tensor, first_row, n_rows, error);
    for (int64_t i = 0; i < n_rows; i++, out += source->tensors[tensor].shape[0])
        TRY(source->read_rows(out, source, tensor, first_row + i * step, 1, error));
    return INFER_OK;
}

struct convert_options {
    const char *type;                /* a name that infer_convert_type_named knows */
    bool pure;                       /* every matrix gets the type itself instead of its mix */
    const char *const *tensor_types; /* "PATTERN=TYPE", with an extended regex; the first match wins */
    size_t n_tensor_types;
    const char *embedding_type, *output_type; /* tensor types that overrule the above, or NULL */
    const char *imatrix;                      /* the path of an importance matrix, or NULL */
    pruning pruning;                          /* for the matrices that the caller gives sparse types */
    const char *calibration_text,
        *evaluation_text; /* paths, or NULL; the first counts as an imatrix in a mix */
    int32_t n_threads;    /* 0: chosen from the machine; the result does not depend on it */

    /* Each may be NULL. The progress is that of writing. */
    infer_log_fn *log;
    infer_progress_fn *progress;
    void *user;
};

/* Passes a line to the options' `log`. Names taken from a file are safe to include. */
void infer_convert_warn(const convert_options *options, const char *format, ...) PRINTF_LIKE(2);
void infer_convert_inform(const convert_options *options, const char *format, ...) PRINTF_LIKE(2);

/* A stretch of the progress bar. */
typedef struct progress_part {
    const convert_options *options;
    float start, end;
} progress_part;

/* An infer_progress_fn whose `user` is such a part. */
int infer_convert_report_part(void *user, float fraction);

/* The usual spelling of one of llama-quantize's type names, given in any case. NULL if there is none. */
const char *infer_convert_type_named(const char *name);

/* Fails with INFER_ERROR_ARGUMENT on a type or a pattern that infer_convert would refuse. */
infer_status infer_convert_check(const convert_options *options, infer_error *error);

/* `in` is a GGUF file or a checkpoint's folder. Tensors that are never quantized are written as F32. `out`
 * appears whole or not at all, and may not be one of the files that are read. */
infer_status infer_convert(const char *out, const char *in, const convert_options *options,
                           infer_error *error);

/* ---- The same in steps, in this order ---- */

typedef struct conversion {
    const char *in; /* names the source in messages */
    const convert_options *options;
    model_source *source;

    /* From infer_convert_choose_types on. The arrays have an item for each of the source's tensors. */
    imatrix *imatrix; /* or NULL */
    const type_info **types;
    bool *is_free; /* a matrix whose type no flag has set */

    gguf_writer *new_keys; /* the caller's, which are written over the source's */
    bool changes_model;    /* by more than rounding, so that what the source has measured is stale */
} conversion;

/* The type of a tensor that is left out. It takes no bytes. */
extern const type_info infer_convert_dropped;

static inline bool is_dropped(const conversion *c, size_t tensor) {
    return c->types[tensor] == &infer_convert_dropped;
}

/* Once types are chosen. */
str infer_convert_architecture(const conversion *c);
uint64_t infer_convert_count_weights(const conversion *c); /* of the tensors that are written */

/* Borrows `in` and the options. Close the conversion even if this fails. */
infer_status infer_convert_open(conversion *out, const char *in, const convert_options *options,
                                infer_error *error);
void infer_convert_close(conversion *c);

/* These refuse a path that leads to any file that is read. The first serves without a conversion, and takes
 * a GGUF file, a folder or both. */
infer_status infer_convert_spare_inputs(const char *path, const gguf_file *file, const char *folder,
                                        infer_error *error);
infer_status infer_convert_open_output(output_file **out, const conversion *c, const char *path,
                                       infer_error *error);

/* The caller may then change the types of free matrices. With the type "auto" it has to: they are Q8_0. */
infer_status infer_convert_choose_types(conversion *c, infer_error *error);

/* Once the types are final. */
void infer_convert_warn_of_losses(const conversion *c);

/* Writes the file and commits it. `finished` is NULL or has an item for each tensor, which is copied if it
 * has a type. The other tensors are encoded. */
infer_status infer_convert_write(output_file *file, const conversion *c, const encoded_tensor *finished,
                                 infer_error *error);

/* ---- For what comes between choosing and writing ---- */

/* Finds the NaNs and overflows that would stop the writing; before types are chosen, only the former. */
infer_status infer_convert_check_weights(const conversion *c, infer_error *error);

/* The file's size is at most the header's plus each tensor's, whatever the types. A tensor's counts its
 * padding and its column map. */
infer_status infer_convert_header_bytes(uint64_t *out, const conversion *c, infer_error *error);
uint64_t infer_convert_tensor_bytes(const conversion *c, size_t index, const type_info *type);

/* The source's own bytes, if writing would copy them for this type; else zeroed. */
encoded_tensor infer_convert_unchanged(const conversion *c, size_t index, const type_info *type);

/* Whether writing sets weights to zero. */
static inline bool is_pruned_as(const conversion *c, size_t index, const type_info *type) {
    return c->is_free[index] && type_is_sparse(type) && prune_changes_weights(&c->options->pruning);
}

/* Whether writing would lose nothing, as it keeps the source's bytes or codes. */
bool infer_convert_keeps_values(const conversion *c, size_t index, const type_info *type);

/* A rotated matrix gets a column map if anything is known of its inputs, or keeps the one that it has. */
bool infer_convert_has_map(const conversion *c, size_t index, const type_info *type);
infer_status infer_convert_choose_map(float *map, const conversion *c, size_t index, const type_info *type,
                                      infer_error *error);

/* infer_sparse_compact, for some rows of a tensor whose zeros have been counted or made. */
infer_status infer_convert_compact(uint8_t *out, const type_info *type, const uint8_t *twin_rows,
                                   const gguf_tensor *tensor, size_t n_rows, infer_error *error);

/* The bytes that writing would give a tensor in this type, and then its map: piece by piece, or all at once.
 */
infer_status infer_convert_stream(const conversion *c, size_t index, const type_info *type,
                                  gguf_sink_fn *sink, void *user, infer_error *error);
infer_status infer_convert_encode(encoded_tensor *out, arena *memory, const conversion *c, size_t index,
                                  const type_info *type, infer_error *error);

#endif
