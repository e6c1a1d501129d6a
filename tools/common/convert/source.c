/* Opening a model's source: a GGUF file, or else a checkpoint's folder. */
#include <sys/stat.h>

#include "base/memory.h"
#include "common/convert/convert.h"
#include "common/import/import.h"

static infer_status read_gguf_rows(float *out, const model_source *source, size_t index, int64_t first_row,
                                   int64_t n_rows, infer_error *error) {
    (void)error;
    const gguf_tensor *tensor = &source->tensors[index];
    size_t n_cols = (size_t)tensor->shape[0], row_bytes = type_row_bytes(tensor->type, n_cols);
    for (int64_t row = first_row; row < first_row + n_rows; row++, out += n_cols)
        infer_decode_row(out, tensor->type, (const uint8_t *)tensor->data + (size_t)row * row_bytes, n_cols);
    return INFER_OK;
}

/* Not the whole file, whose page tables the system would search after every batch of rows. */
static void discard_gguf(const model_source *source, size_t index) {
    infer_gguf_discard_around(source->file, source->tensors[index].data, source->tensors[index].n_bytes);
}

static void close_gguf(model_source *source) {
    infer_gguf_close(source->file);
    infer_release(NULL, source);
}

infer_status infer_source_open(model_source **out, const char *path, infer_error *error) {
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return infer_import_open(out, path, error);
    gguf_file *file;
    *out = NULL;
    TRY(infer_gguf_open(&file, path, NULL, error));
    if (!(*out = infer_alloc(NULL, 1, sizeof **out))) {
        infer_gguf_close(file);
        return FAIL_MEMORY(error, "the model");
    }
    **out = (model_source){file->entries,  file->n_entries, file->tensors, file->n_tensors,
                           read_gguf_rows, discard_gguf,    close_gguf,    .file = file};
    return INFER_OK;
}
