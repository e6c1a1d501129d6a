/* A loaded model with the user's settings, which answers one prompt after another. One-shot generation and
 * the chat are both built on it. */
#ifndef INFER_TOOL_SESSION_H
#define INFER_TOOL_SESSION_H

#include <signal.h>

#include "base/str.h"

typedef struct session {
    infer_model *model, *draft_model;
    infer_engine *engine;
    infer_chat chat;       /* the template's settings, without messages */
    infer_request request; /* every request's settings, without tokens or sampling */
    infer_sampling sampling;
    bool is_endless, is_single_turn;
    bool streams;     /* print the reply as it comes */
    bool shows_speed; /* and a line of statistics after it */
} session;

/* Start from zero, and release with reply_release. */
typedef struct reply {
    str_buffer text;
    infer_token *tokens; /* the end-of-generation token included */
    size_t n_tokens, token_capacity;
    infer_finish_reason finish_reason; /* INFER_FINISH_NONE: interrupted */
    int32_t n_prompt_tokens, n_cached_tokens, n_drafted_tokens, n_accepted_tokens;
    bool was_read;             /* by session_read_prompt, whose count of cached tokens then stands */
    double prompt_seconds;     /* up to the first token, which the prompt's last step yields */
    double generation_seconds; /* from there to the last */
} reply;

infer_status session_render(infer_prompt **out, const session *session, const infer_message *messages,
                            size_t n_messages, infer_error *error);

/* Reads all but the last token, which leaves a cache that session_reply, or a later run, can go on from. */
infer_status session_read_prompt(reply *out, session *session, const infer_prompt *prompt,
                                 infer_error *error);

/* Generates until the reply ends or `*interrupted` is set. That pointer may be NULL. */
infer_status session_reply(reply *out, session *session, const infer_prompt *prompt,
                           const volatile sig_atomic_t *interrupted, infer_error *error);

/* Whether the reply was cut short by the context, as against by -n. */
bool session_ran_out_of_context(const session *session, const reply *reply);

/* In tokens per second; 0 if nothing was timed. */
double reply_prompt_speed(const reply *reply);
double reply_generation_speed(const reply *reply);

void reply_release(reply *reply);

/* Talks with the user on the terminal until they leave. Either text may have NULL for its data. */
infer_status session_chat(session *session, str system_prompt, str first_message, infer_error *error);

#endif
