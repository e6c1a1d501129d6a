/* The chat template flags, which generating, serving and `infer template` share. */
#ifndef INFER_TOOL_TEMPLATE_FLAGS_H
#define INFER_TOOL_TEMPLATE_FLAGS_H

#include "base/str.h"
#include "common/flags.h"

/* Start from template_flags_unset. */
typedef struct template_flags {
    const char *path, *variables_json, *reasoning;
    int32_t reasoning_budget;
    bool thinks_only_if_asked; /* for the command to set */

    str_buffer source;
    char *changed_variables;
} template_flags;

extern const flag template_flag_table[];

static inline template_flags template_flags_unset(void) {
    return (template_flags){.reasoning_budget = -1};
}

/* Gives a chat without messages, as the flags and SOURCE_DATE_EPOCH describe it. It borrows from them. */
infer_status template_flags_apply(infer_chat *chat, template_flags *flags, infer_error *error);
void template_flags_release(template_flags *flags);

#endif
