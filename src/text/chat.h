/* Renders a conversation through a Jinja chat template. */
#ifndef INFER_TEXT_CHAT_H
#define INFER_TEXT_CHAT_H

#include "text/calls/formats.h"

/* What the model's file contributes. Absent strings are empty. */
typedef struct chat_format {
    str source;          /* tokenizer.chat_template */
    str tool_use_source; /* tokenizer.chat_template.tool_use, preferred when there are tools */
    str bos_text, eos_text;
} chat_format;

typedef struct rendered_chat {
    char *text;             /* followed by a NUL */
    uint8_t *from_template; /* one per byte: 1 if the template wrote it, 0 if it came from the request */
    size_t length;
    const reasoning_style *reasoning_style; /* or NULL */
    const call_format *call_format;         /* or NULL, as it always is without INFER_CHAT_OPENAI */
} rendered_chat;

/* Text as a caller passed it, which may be NULL, without its byte-order mark. */
str infer_chat_text(const char *data, size_t length);

/* `chat` has this version's full size. On failure there is nothing to release. */
infer_status infer_chat_render(rendered_chat *out, const chat_format *format, const infer_chat *chat,
                               const infer_allocator *allocator, infer_error *error);
void infer_chat_release(rendered_chat *prompt, const infer_allocator *allocator);

#endif
