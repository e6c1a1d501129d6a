/* Turns a chat request into the variables of a template. */
#ifndef INFER_TEXT_CHAT_REQUEST_H
#define INFER_TEXT_CHAT_REQUEST_H

#include "text/chat.h"
#include "text/jinja/value.h"

/* Ends the run with INFER_ERROR_ARGUMENT if the request is malformed. */
dict infer_chat_variables(jinja *j, const chat_format *format, const infer_chat *chat);

/* NULL if the value is no object, or lacks the key. */
static inline value *field(jinja *j, const value *object, const char *key) {
    return object && object->kind == VALUE_DICT ? infer_jinja_lookup_name(j, object->dict, str_from(key))
                                                : NULL;
}

static inline void put(jinja *j, dict *d, const char *key, value item) {
    infer_jinja_put(j, d, infer_jinja_text(j, key), item);
}

#endif
