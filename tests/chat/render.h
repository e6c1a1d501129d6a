/* Renders chats for the suites of this folder, with fixed special tokens and a fixed clock. */
#ifndef INFER_TESTS_CHAT_RENDER_H
#define INFER_TESTS_CHAT_RENDER_H

#include "support/support.h"

#include "text/chat.h"

#define TEST_TIME 1709622489 /* 2024-03-05 07:08:09 UTC */

/* No template of its own; <s> and </s>. */
extern const chat_format test_format;

/* Either may be NULL. */
infer_chat chat_of(const char *source, const char *request_json);

void assert_renders(const chat_format *format, infer_chat chat, const char *expected);
void assert_fails(infer_chat chat, infer_status status, const char *part_of_message);

#endif
