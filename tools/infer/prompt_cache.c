#include "prompt_cache.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/output_file.h"
#include "output.h"

static size_t read_bytes(void *file, void *bytes, size_t n_bytes) {
    return fread(bytes, 1, n_bytes, file);
}

static infer_status read_file(const char *path, infer_engine *engine, infer_error *error) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return FAIL(error, INFER_ERROR_UNSUPPORTED, "this is not a regular file");
    FILE *file = fopen(path, "rbe");
    if (!file)
        return FAIL(error, INFER_ERROR_IO, "cannot open: %s", strerror(errno));
    const infer_status outcome = infer_engine_load_cache(engine, read_bytes, file, 0, error);
    fclose(file);
    return outcome;
}

infer_status prompt_cache_load(prompt_cache *cache, infer_engine *engine, infer_error *error) {
    if (!cache->path)
        return INFER_OK;
    struct stat status;
    if (!cache->is_read_only && stat(cache->path, &status) != 0 && errno == ENOENT) {
        output_file *trial; /* fails now rather than after a long prompt */
        TRY(infer_output_open(&trial, cache->path, error));
        infer_output_close(trial);
        return INFER_OK;
    }
    const infer_status outcome = read_file(cache->path, engine, error);
    if (outcome == INFER_ERROR_DEVICE)
        return outcome;
    cache->is_read_only |= outcome != INFER_OK && outcome != INFER_ERROR_FORMAT;
    if (outcome != INFER_OK)
        output_note("%s: %s; the prompt is recomputed, and the file %s", cache->path, error->message,
                    cache->is_read_only ? "left as it is" : "replaced");
    return INFER_OK;
}

typedef struct sink {
    output_file *file;
    infer_error error;
} sink;

static int write_bytes(void *user, const void *bytes, size_t n_bytes) {
    sink *out = user;
    return infer_output_write(out->file, bytes, n_bytes, &out->error) != INFER_OK;
}

infer_status prompt_cache_save(const prompt_cache *cache, infer_engine *engine, infer_error *error) {
    if (!cache->path || cache->is_read_only)
        return INFER_OK;
    sink out = {0};
    TRY(infer_output_open(&out.file, cache->path, error));
    infer_status status = infer_engine_save_cache(engine, write_bytes, &out, 0, error);
    if (out.error.status != INFER_OK)
        *error = out.error;
    if (status == INFER_OK)
        status = infer_output_commit(out.file, error);
    infer_output_close(out.file);
    return status;
}
