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

/* The model's defaults, but for what was given, in llama.cpp's terms: a top_p of 0 keeps one token, a
 * penalty_window of 0 is empty, and a top_k of -1 is off. */
infer_status sampling_flags_apply(infer_sampling *out, const sampling_flags *flags, const infer_model *model,
                                  infer_error *error);

/* From those terms to the library's. Call it last, since it overwrites what such a value overrules. */
static inline void sampling_translate(infer_sampling *s) {
    s->top_k = s->top_p == 0 ? 1 : s->top_k < 0 ? 0 : s->top_k;
    if (s->penalty_window == 0)
        s->repeat_penalty = 1;
    if (s->penalty_window == 0 && s->counted_from == 0)
        s->presence_penalty = s->frequency_penalty = 0;
}

#endif
