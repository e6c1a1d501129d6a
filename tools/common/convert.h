/* Writes a model, from wherever it comes, as a GGUF file of a given type. */
#ifndef INFER_TOOLS_CONVERT_H
#define INFER_TOOLS_CONVERT_H

#include "gguf/gguf.h"

typedef struct convert_options convert_options;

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
    /* Gives back the memory of what has been read so far. */
    void (*discard)(const model_source *source);
    void (*close)(model_source *source);

    /* For a source with integer codes in a layout of its own; else NULL. `read_blocks` is as `read_rows`, for
     * a type of which `keeps_codes` holds. `written` has an item for each tensor. */
    bool (*keeps_codes)(const model_source *source, size_t tensor, const type_info *type);
    void (*read_blocks)(uint8_t *out, const type_info *type, const model_source *source, size_t tensor,
                        int64_t first_row, int64_t n_rows);
    void (*warn_of_losses)(const model_source *source, const gguf_tensor *written,
                           const convert_options *options);
};

static inline bool source_keeps_codes(const model_source *source, const gguf_tensor *tensor,
                                      const type_info *type) {
    return source->keeps_codes && source->keeps_codes(source, (size_t)(tensor - source->tensors), type);
}

/* A whole tensor in the file's layout, to stand in for the source's. */
typedef struct encoded_tensor {
    const type_info *type; /* NULL: the source's own serves */
    const void *data;
    const float *column_map; /* [2][n_cols], as in ops.h, or NULL */
} encoded_tensor;

struct convert_options {
    const char *type;                /* a name that infer_convert_type_named knows */
    bool pure;                       /* every matrix gets the type itself instead of its mix */
    const char *const *tensor_types; /* "PATTERN=TYPE", with an extended regex; the first match wins */
    size_t n_tensor_types;
    const char *embedding_type, *output_type; /* tensor types that overrule the above, or NULL */
    const char *imatrix;                      /* the path of an importance matrix, or NULL */
    bool dry_run;                             /* choose the types and report, but write nothing */
    int32_t n_threads; /* 0: chosen from the machine; the result does not depend on it */

    /* Each may be NULL. `on_tensor` is called for each tensor once its type is chosen. */
    void (*on_tensor)(void *user, const gguf_tensor *stored, const gguf_tensor *written);
    infer_log_fn *log;
    infer_progress_fn *progress;
    void *user;
};

/* Passes a line to the options' `log`. Names taken from a file are safe to include. */
void infer_convert_warn(const convert_options *options, const char *format, ...) PRINTF_LIKE(2);

/* The usual spelling of one of llama-quantize's type names, given in any case. NULL if there is none. */
const char *infer_convert_type_named(const char *name);

/* Fails with INFER_ERROR_ARGUMENT on a type or a pattern that infer_convert would refuse. */
infer_status infer_convert_check(const convert_options *options, infer_error *error);

/* `in` is a GGUF file or a checkpoint's folder. Tensors that are never quantized are written as F32. `out`
 * appears whole or not at all, and may not be one of the files that are read. */
infer_status infer_convert(const char *out, const char *in, const convert_options *options,
                           infer_error *error);

#endif
