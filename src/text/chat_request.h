/* Turns a chat request into the variables of a template. */
#ifndef INFER_TEXT_CHAT_REQUEST_H
#define INFER_TEXT_CHAT_REQUEST_H

#include "text/chat.h"
#include "text/jinja/value.h"

/* Text as a caller passed it, which may be NULL, without its byte-order mark. */
str infer_chat_text(const char *data, size_t length);

/* Ends the run with INFER_ERROR_ARGUMENT if the request is malformed. */
dict infer_chat_variables(jinja *j, const chat_format *format, const infer_chat *chat);

/* Rewrites of OpenAI's forms that many templates do not know. */
enum {
    /* Null content becomes "" and other null fields go, a list of text parts becomes their lines, and
     * `developer` becomes `system`. */
    ADAPT_MESSAGES = 1 << 0,
    ADAPT_ARGUMENTS = 1 << 1 /* tool-call arguments in a JSON string become the object */
};

/* Applies the given rewrites to the messages, and returns whether any changed something. */
bool infer_chat_adapt(jinja *j, const dict *variables, unsigned rewrites);

#endif
