/* Which of a repository's GGUF files a tag such as Q4_K_M means. */
#ifndef INFER_TOOLS_HUB_CHOICE_H
#define INFER_TOOLS_HUB_CHOICE_H

#include "common/hub/repo.h"

bool infer_hub_is_gguf(const char *path);

/* Chooses a model by the first of `tags` that matches one, and leaves `path` empty if none does. `tags` ends
 * with NULL, and an empty tag matches any model. Without a listing, only the usual names can be found. */
infer_status infer_hub_choose_gguf(hub_location *path, hub_repo *repo, const char *const *tags,
                                   infer_error *error);

/* "Q4_K_M, Q8_0": a tag for each model that is known. */
hub_location infer_hub_list_tags(const hub_repo *repo);

/* Fetches a file, or all parts of a split one; `path` then becomes that of the first part. */
infer_status infer_hub_fetch_gguf(hub_location *path, hub_repo *repo, infer_error *error);

#endif
