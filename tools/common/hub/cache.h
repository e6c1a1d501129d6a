/* One repository in the download cache, laid out as huggingface_hub and llama.cpp lay it out:
 *
 *     ROOT/models--USER--REPO/refs/main                      the commit
 *                             blobs/HASH                     a file's bytes
 *                             blobs/HASH.downloadInProgress
 *                             snapshots/COMMIT/PATH          a relative link to a blob
 *                             infer/COMMIT/REPO-TYPE.gguf    our conversions, which the others ignore
 *     ROOT/.locks/models--USER--REPO/HASH.lock
 *
 * Text from a user or a server must pass one of the checks below before it is used here. */
#ifndef INFER_TOOLS_HUB_CACHE_H
#define INFER_TOOLS_HUB_CACHE_H

#include "common/hub/settings.h"

enum {
    HUB_COMMIT_DIGITS = 40,
    HUB_SHA256_DIGITS = 64,
    HUB_MAX_NAME = 96 /* of a user, a repository or a tag */
};

bool infer_hub_is_name(const char *text);
bool infer_hub_is_hex(const char *text, size_t n_digits);

/* Relative, printable, and unable to leave its folder. */
bool infer_hub_is_safe_path(const char *text);

typedef struct hub_cache {
    const char *root;
    char user[HUB_MAX_NAME + 1], name[HUB_MAX_NAME + 1];
} hub_cache;

typedef struct hub_commit {
    char text[HUB_COMMIT_DIGITS + 1];
} hub_commit;

/* An empty `path` gives the folder. */
hub_location infer_hub_snapshot_path(const hub_cache *cache, const hub_commit *commit, const char *path);
hub_location infer_hub_blob_path(const hub_cache *cache, const char *blob);
hub_location infer_hub_conversion_path(const hub_cache *cache, const hub_commit *commit, const char *type);

/* Follows links. -1 unless it is a regular file. */
int64_t infer_hub_file_bytes(const char *path);

/* Creates the folders that lead to `path`. */
infer_status infer_hub_make_parents(const char *path, infer_error *error);

/* Waits until no other process holds the lock `name`, saying so with `subject`. Closing `*fd` releases it. */
infer_status infer_hub_lock(int *fd, const hub_cache *cache, const char *name, const char *subject,
                            infer_error *error);

/* Makes a finished blob appear in a snapshot. */
infer_status infer_hub_link(const hub_cache *cache, const hub_commit *commit, const char *path,
                            const char *blob, infer_error *error);

/* Best effort, since a cache may be read-only. */
void infer_hub_set_main(const hub_cache *cache, const hub_commit *commit);

/* The snapshots in order of preference: main's, then the others from the newest. Returns how many. */
size_t infer_hub_list_snapshots(hub_commit *out, size_t capacity, const hub_cache *cache);

/* Calls `visit` with the path of each file in a snapshot. */
typedef infer_status hub_visit_fn(void *user, const char *path, infer_error *error);
infer_status infer_hub_walk_snapshot(const hub_cache *cache, const hub_commit *commit, hub_visit_fn *visit,
                                     void *user, infer_error *error);

#endif
