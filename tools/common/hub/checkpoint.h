/* The files of a safetensors checkpoint. Most have names that are fixed or given by another, and so need no
 * listing. */
#ifndef INFER_TOOLS_HUB_CHECKPOINT_H
#define INFER_TOOLS_HUB_CHECKPOINT_H

#include "common/hub/repo.h"

infer_status infer_hub_has_checkpoint(bool *has, hub_repo *repo, infer_error *error);

/* The type that keeps the weights as its configuration says that they are stored; "F16" if it does not say.
 */
infer_status infer_hub_checkpoint_type(const char **type, hub_repo *repo, infer_error *error);

/* Fetches what a conversion reads. The weights come last, so a snapshot that has them has the rest. */
infer_status infer_hub_fetch_checkpoint(hub_repo *repo, infer_error *error);

#endif
