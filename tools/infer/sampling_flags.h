/* The flags of sampling, which generating shares with the server. */
#ifndef INFER_TOOL_SAMPLING_FLAGS_H
#define INFER_TOOL_SAMPLING_FLAGS_H

#include "common/flags.h"

typedef struct sampling_flags {
    int64_t seed; /* -1: random */
    infer_sampling sampling;
} sampling_flags;

extern const flag sampling_flag_table[];

/* What to start from. */
sampling_flags sampling_flags_unset(void);

/* The model's defaults, but for what was given. */
infer_status sampling_flags_apply(infer_sampling *out, const sampling_flags *flags, const infer_model *model,
                                  infer_error *error);

#endif
