/* The chat template flags, which generating, serving and `infer template` share. */
#ifndef INFER_TOOL_TEMPLATE_FLAGS_H
#define INFER_TOOL_TEMPLATE_FLAGS_H

#include "base/str.h"
#include "common/flags.h"

typedef struct template_flags {
    const char *path, *variables_json;
} template_flags;

extern const flag template_flag_table[];

/* Gives a chat without messages, as the flags and SOURCE_DATE_EPOCH describe it. It borrows from `source`,
 * which the caller releases. */
infer_status template_prepare(infer_chat *chat, str_buffer *source, const template_flags *flags,
                              infer_error *error);

#endif
