/* What a prompt's reply may hold: the template says how it is written, and an OpenAI request what is wanted.
 * Rules are immutable once read, and a copy shares their JSON. */
#ifndef INFER_TEXT_CALLS_RULES_H
#define INFER_TEXT_CALLS_RULES_H

#include "text/calls/value_types.h"
#include "text/chat.h"

enum {
    MAX_TOOLS = 2048,
    MAX_TOOL_NAME_BYTES = 256
};

typedef enum reasoning_state {
    REASONING_CLOSED, /* or the model has none */
    REASONING_MAY_OPEN,
    REASONING_OPEN
} reasoning_state;

/* Zeroed, they are those of plain text. */
typedef struct reply_rules {
    const reasoning_style *style; /* or NULL */
    reasoning_state reasoning;    /* where the prompt ends */
    const call_format *format;    /* NULL without tools, or if the template has none that is known */
    json_t *tools;                /* the request's list */
    json_t *callable;             /* from the name of each that may be called to its index there */
    json_t *answer_schema;        /* NULL for text */
    bool needs_call, is_one_call;
    bool is_from_request;
} reply_rules;

/* Renders a chat as infer_chat_render does, and finds the rules of its reply. On failure there is nothing to
 * release. */
infer_status infer_rules_render(reply_rules *rules, rendered_chat *prompt, const chat_format *format,
                                const infer_chat *chat, const infer_allocator *allocator, infer_error *error);

reply_rules infer_rules_copy(const reply_rules *rules);
void infer_rules_release(reply_rules *rules);

/* The `function` object of a tool that may be called, or NULL. */
const json_t *infer_rules_find_function(const reply_rules *rules, str name);

/* Its schema, or NULL if it takes no arguments. */
static inline json_t *parameters_of(const json_t *function) {
    json_t *parameters = json_object_get(function, "parameters");
    return json_is_object(parameters) ? parameters : NULL;
}

/* Empty if the tool has none. */
static inline str tool_name(const json_t *tool) {
    const json_t *name = json_object_get(json_object_get(tool, "function"), "name");
    return json_is_string(name) ? string_of(name) : str_from("");
}

#endif
