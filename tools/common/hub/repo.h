/* The files of a repository at one commit. They are known in one of three ways: from the hub's listing, from
 * a snapshot in the cache, or, on a mirror that has no listing, by asking for each in turn. */
#ifndef INFER_TOOLS_HUB_REPO_H
#define INFER_TOOLS_HUB_REPO_H

#include "base/memory.h"
#include "common/hub/download.h"

/* Start from {.settings, .cache}, and open it once. Release it even if that fails. */
typedef struct hub_repo {
    const hub_settings *settings;
    const hub_cache *cache;
    hub_client *client;     /* borrowed; NULL for a snapshot */
    hub_commit commit;      /* without a listing, empty until a file is found */
    bool commit_is_made_up; /* the server named none */
    bool is_listed;         /* `files` is complete, and sorted by path */
    hub_file *files;
    size_t n_files, files_capacity;
    arena paths;
} hub_repo;

infer_status infer_hub_repo_open_remote(hub_repo *repo, hub_client *client, infer_error *error);
infer_status infer_hub_repo_open_snapshot(hub_repo *repo, const hub_commit *commit, infer_error *error);
void infer_hub_repo_release(hub_repo *repo);

/* Any text may be given as `path`; an unsafe one is never there. */
infer_status infer_hub_repo_has(bool *has, hub_repo *repo, const char *path, infer_error *error);

/* Fails unless the file is there. */
infer_status infer_hub_repo_require(hub_repo *repo, const char *path, infer_error *error);

/* Likewise, and makes sure that the commit's snapshot holds it. */
infer_status infer_hub_repo_fetch(hub_repo *repo, const char *path, infer_error *error);

#endif
