/* Opening a model's source, and keeping an output from replacing any file that is read. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/mapped_file.h"
#include "base/memory.h"
#include "common/convert/convert.h"
#include "common/import/import.h"

/* ---- A GGUF file as a source ---- */

static infer_status read_gguf_rows(float *out, const model_source *source, size_t index, int64_t first_row,
                                   int64_t n_rows, infer_error *error) {
    (void)error;
    const gguf_tensor *tensor = &source->tensors[index];
    size_t n_cols = (size_t)tensor->shape[0], row_bytes = type_row_bytes(tensor->type, n_cols);
    for (int64_t row = first_row; row < first_row + n_rows; row++, out += n_cols)
        infer_decode_row(out, tensor->type, (const uint8_t *)tensor->data + (size_t)row * row_bytes, n_cols);
    return INFER_OK;
}

static void discard_gguf(const model_source *source) {
    infer_gguf_discard_all(source->file);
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

/* ---- Protecting the input ---- */

static infer_status fail_same_file(const char *out, const char *in, infer_error *error) {
    return FAIL(error, INFER_ERROR_IO, "%s: is the same file as the input %s; choose another output", out,
                in);
}

static bool is_gguf_or_empty(const char *path) {
    mapped_file file;
    if (infer_file_map(&file, path, NULL) != INFER_OK)
        return false;
    bool verdict = file.n_bytes == 0 ||
                   str_starts_with((str){(const char *)file.data, file.n_bytes}, str_from(GGUF_MAGIC));
    infer_file_close(&file);
    return verdict;
}

/* Every file in the folder counts as part of the checkpoint, except the output of an earlier run. */
static infer_status protect_folder(const char *out, const char *folder, infer_error *error) {
    if (is_gguf_or_empty(out))
        return INFER_OK;
    DIR *listing = opendir(folder);
    if (!listing)
        return FAIL(error, INFER_ERROR_IO, "%s: cannot list the folder", folder);
    infer_status status = INFER_OK;
    for (const struct dirent *entry; status == INFER_OK && (entry = readdir(listing));) {
        char path[PATH_MAX + NAME_MAX + 1];
        snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
        if (entry->d_type != DT_DIR && infer_same_file(out, path))
            status = fail_same_file(out, path, error);
    }
    closedir(listing);
    return status;
}

static infer_status protect_files(const char *out, const char *const *paths, size_t n_paths,
                                  infer_error *error) {
    for (size_t i = 0; i < n_paths; i++)
        if (paths[i] && infer_same_file(out, paths[i]))
            return fail_same_file(out, paths[i], error);
    return INFER_OK;
}

infer_status infer_convert_open_output(output_file **out, const conversion *c, const char *path,
                                       infer_error *error) {
    const char *const others[] = {c->options->imatrix, c->options->calibration_text,
                                  c->options->evaluation_text};
    const gguf_file *file = c->source->file;
    *out = NULL;
    TRY(protect_files(path, others, COUNT(others), error));
    TRY(file ? protect_files(path, file->part_paths, (size_t)file->n_parts, error)
             : protect_folder(path, c->in, error));
    return infer_output_open(out, path, error);
}
