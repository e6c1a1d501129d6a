/* A rank other than the leader: it has no engine, and carries out orders. */
#ifndef INFER_ENGINE_FOLLOWER_H
#define INFER_ENGINE_FOLLOWER_H

#include "infer.h"

/* Returns when the leader dismisses it or the cluster fails, with all that it held freed. The options name
 * the cluster. */
void infer_follow(const char *path, const infer_model_options *options);

#endif
