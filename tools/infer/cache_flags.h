/* The flags that trade the cache's exactness for memory or speed. */
#ifndef INFER_TOOL_CACHE_FLAGS_H
#define INFER_TOOL_CACHE_FLAGS_H

#include "common/flags.h"

typedef struct cache_flags {
    const char *key_type, *value_type, *policy;
    const char *budget; /* as typed */
    float sparsity;
    bool is_endless;

    int32_t budget_tokens;
    float budget_share;
} cache_flags;

extern const flag cache_flag_table[];

/* Reads the budget, and checks all that can be without a model. */
infer_status cache_flags_settle(cache_flags *flags, infer_error *error);

void cache_flags_apply(infer_engine_options *options, const cache_flags *flags);

#endif
