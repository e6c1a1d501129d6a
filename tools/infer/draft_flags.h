/* The flags of speculative decoding. */
#ifndef INFER_TOOL_DRAFT_FLAGS_H
#define INFER_TOOL_DRAFT_FLAGS_H

#include "command.h"

typedef struct draft_flags {
    flag_list drafts;   /* as typed: "ngram", or llama.cpp's spelling of max_tokens */
    int32_t max_tokens; /* start it at -1, for the default */
    float token_cost;
    model_flags model; /* only where it differs from the main one */

    bool uses_ngrams;
} draft_flags;

extern const flag draft_flag_table[];

/* Checks all that can be without a model. */
infer_status draft_flags_settle(draft_flags *flags, const model_flags *main_model, infer_error *error);

/* `*out` stays NULL if none is wanted. Call it before loading the main model, which fills the GPUs. */
infer_status draft_flags_load_model(infer_model **out, const draft_flags *flags, model_flags *main_model,
                                    infer_error *error);

void draft_flags_apply(infer_engine_options *options, const draft_flags *flags, const infer_model *model);

#endif
