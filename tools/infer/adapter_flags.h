/* --lora and --lora-scaled, and the adapters that they name. */
#ifndef INFER_TOOL_ADAPTER_FLAGS_H
#define INFER_TOOL_ADAPTER_FLAGS_H

#include "common/flags.h"

/* Start from zero. */
typedef struct adapter_flags {
    flag_list plain, scaled; /* as typed */

    /* In the order of the command line. Loading fills in each item's adapter. */
    infer_scaled_adapter *items;
    const char **paths;
    size_t count;
} adapter_flags;

extern const flag adapter_flag_table[];

infer_status adapter_flags_settle(adapter_flags *flags, infer_error *error);

/* PEFT's folders are converted by the model's file, with its overrides. */
infer_status adapter_flags_load(adapter_flags *flags, const infer_model *model, const char *model_path,
                                const flag_list *overrides, infer_error *error);

/* Before the model is freed. */
void adapter_flags_release(adapter_flags *flags);

#endif
