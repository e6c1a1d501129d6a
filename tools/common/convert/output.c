/* Opening a conversion's output, which must not replace any file that is read. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>

#include "base/mapped_file.h"
#include "base/memory.h"
#include "common/convert/convert.h"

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

infer_status infer_convert_spare_inputs(const char *path, const gguf_file *file, const char *folder,
                                        infer_error *error) {
    if (file)
        TRY(protect_files(path, file->part_paths, (size_t)file->n_parts, error));
    return folder ? protect_folder(path, folder, error) : INFER_OK;
}

infer_status infer_convert_open_output(output_file **out, const conversion *c, const char *path,
                                       infer_error *error) {
    const char *const others[] = {c->options->imatrix, c->options->calibration_text,
                                  c->options->evaluation_text};
    const gguf_file *file = c->source->file;
    *out = NULL;
    TRY(protect_files(path, others, COUNT(others), error));
    TRY(infer_convert_spare_inputs(path, file, file ? NULL : c->in, error));
    return infer_output_open(out, path, error);
}
