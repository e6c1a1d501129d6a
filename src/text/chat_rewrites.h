/* Rewrites a request's variables from the forms that clients send into those that a template knows. */
#ifndef INFER_TEXT_CHAT_REWRITES_H
#define INFER_TEXT_CHAT_REWRITES_H

enum {
    /* As transformers does: a message's null fields go, and its reasoning gets all of its usual names. */
    ADAPT_FIELDS = 1 << 0,
    /* An assistant without content gets "", text parts become their lines, and `developer` is `system`. */
    ADAPT_MESSAGES = 1 << 1,
    ADAPT_ARGUMENTS = 1 << 2, /* a call's arguments in a JSON string become the object */
    /* Null variables and empty lists of tools and calls go, opening system messages become one, and a call's
     * name precedes its arguments. */
    ADAPT_REQUEST = 1 << 3,
    ADAPT_TOOLS = 1 << 4,                /* a tool without a description or parameters gets empty ones */
    ADAPT_CALL_IDS = 1 << 5,             /* ids of another length than CALL_ID_LENGTH are hashed to it */
    ADAPT_CALLS_ALONE = 1 << 6,          /* a message with calls has null content */
    ADAPT_CONTENT_TO_REASONING = 1 << 7, /* in a message with calls and both, content joins the reasoning */
    ADAPT_REASONING_TO_PART = 1 << 8     /* reasoning becomes a part of the content, of the type "thinking" */
};

struct jinja;
struct dict;

void infer_chat_adapt(struct jinja *j, struct dict *variables, unsigned rewrites);

#endif
