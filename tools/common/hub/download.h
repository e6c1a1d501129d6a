/* Brings one file into the cache: locked, resumed, verified, and visible only once it is whole. */
#ifndef INFER_TOOLS_HUB_DOWNLOAD_H
#define INFER_TOOLS_HUB_DOWNLOAD_H

#include "common/hub/cache.h"
#include "common/hub/http.h"

typedef struct hub_file {
    const char *path;
    int64_t n_bytes;                  /* -1 if unknown */
    char blob[HUB_SHA256_DIGITS + 1]; /* its name in the cache */
    bool blob_is_sha256;              /* of the file's bytes */
} hub_file;

/* Does nothing, and needs no write access, if the snapshot has the file already. */
infer_status infer_hub_download(hub_client *client, const char *url, const hub_cache *cache,
                                const hub_commit *commit, const hub_file *file, infer_error *error);

/* The SHA-256 of `text` in hexadecimal, cut to `size` with its NUL. */
void infer_hub_digest(char *out, size_t size, const char *text);

#endif
