#include "session.h"

#include <stdio.h>

#include "base/memory.h"
#include "command.h"
#include "common/clock.h"
#include "output.h"

infer_status session_render(infer_prompt **out, const session *session, const infer_message *messages,
                            size_t n_messages, infer_error *error) {
    infer_chat chat = session->chat;
    chat.messages = messages;
    chat.n_messages = n_messages;
    return infer_prompt_from_chat(out, session->model, &chat, error);
}

static infer_status take_event(reply *reply, const session *session, const infer_event *event,
                               infer_error *error) {
    TRY(command_event_status(event, error));
    reply->finish_reason = event->finish_reason;
    reply->n_drafted_tokens = event->n_drafted_tokens;
    reply->n_accepted_tokens = event->n_accepted_tokens;
    if (!reply->was_read)
        reply->n_cached_tokens = event->n_cached_tokens;
    if (!infer_str_append(&reply->text, event->text, event->text_length) ||
        !infer_reserve(NULL, &reply->tokens, &reply->token_capacity, reply->n_tokens + 1,
                       sizeof(infer_token)))
        return FAIL_MEMORY(error, "the reply");
    if (event->kind == INFER_EVENT_TOKEN)
        reply->tokens[reply->n_tokens++] = event->token;
    return session->streams ? output_text((str){event->text, event->text_length}, error) : INFER_OK;
}

/* Only the engine's time counts, so a slow reader of the stream does not lower the speeds. */
static infer_status take_step(reply *reply, session *session, infer_error *error) {
    double start = seconds_now();
    TRY(infer_engine_step(session->engine, error));
    *(reply->n_tokens == 0 ? &reply->prompt_seconds : &reply->generation_seconds) += seconds_now() - start;
    for (const infer_event *event; (event = infer_engine_next_event(session->engine));)
        TRY(take_event(reply, session, event, error));
    return INFER_OK;
}

static infer_status submit(infer_request_id *id, session *session, const infer_request *request,
                           infer_error *error) {
    if (request->n_tokens == 0)
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the prompt is empty, and this model has no BOS to start from");
    return infer_engine_submit(id, session->engine, request, error);
}

infer_status session_read_prompt(reply *out, session *session, const infer_prompt *prompt,
                                 infer_error *error) {
    infer_request request = {sizeof request, .flags = INFER_REQUEST_PROMPT_ONLY,
                             .adapters = session->request.adapters,
                             .n_adapters = session->request.n_adapters};
    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
    const size_t context_length = (size_t)infer_model_get_info(session->model)->context_length;
    if (request.n_tokens < 2 || (request.n_tokens > context_length && !session->is_endless))
        return INFER_OK; /* session_reply has the words for that */
    request.n_context_tokens = (int32_t)--request.n_tokens;
    TRY(infer_engine_submit(NULL, session->engine, &request, error));
    while (out->finish_reason == INFER_FINISH_NONE)
        TRY(take_step(out, session, error));
    out->finish_reason = INFER_FINISH_NONE;
    out->was_read = true;
    return INFER_OK;
}

static void print_speed(const reply *reply) {
    fprintf(stderr, "[prompt: %d tokens", reply->n_prompt_tokens);
    if (reply->n_cached_tokens > 0)
        fprintf(stderr, ", %d cached", reply->n_cached_tokens);
    fprintf(stderr, ", %.1f t/s | reply: %zu tokens", reply_prompt_speed(reply), reply->n_tokens);
    if (reply->n_tokens > 1)
        fprintf(stderr, ", %.1f t/s", reply_generation_speed(reply));
    if (reply->n_drafted_tokens > 0)
        fprintf(stderr, " | draft: %d of %d accepted", reply->n_accepted_tokens, reply->n_drafted_tokens);
    fputs("]\n", stderr);
}

infer_status session_reply(reply *out, session *session, const infer_prompt *prompt,
                           const volatile sig_atomic_t *interrupted, infer_error *error) {
    infer_request request = session->request;
    request.sampling = &session->sampling;
    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);
    infer_request_id id;
    TRY(submit(&id, session, &request, error));
    out->n_prompt_tokens = (int32_t)request.n_tokens;

    infer_status status = INFER_OK;
    while (status == INFER_OK && out->finish_reason == INFER_FINISH_NONE && !(interrupted && *interrupted))
        status = take_step(out, session, error);
    infer_engine_cancel(session->engine, id);

    /* The line is ended after a failure too, so that the error starts its own. */
    if (session->streams && out->text.length > 0 && out->text.data[out->text.length - 1] != '\n') {
        infer_status ending = output_text(str_from("\n"), status == INFER_OK ? error : NULL);
        status = status == INFER_OK ? ending : status;
    }
    if (status == INFER_OK && session->shows_speed && out->finish_reason != INFER_FINISH_NONE)
        print_speed(out);
    return status;
}

bool session_ran_out_of_context(const session *session, const reply *reply) {
    bool met_limit =
        session->request.flags & INFER_REQUEST_PROMPT_ONLY ||
        (session->request.max_tokens > 0 && reply->n_tokens >= (size_t)session->request.max_tokens);
    return reply->finish_reason == INFER_FINISH_LENGTH && !met_limit;
}

double reply_prompt_speed(const reply *reply) {
    int32_t n_computed = reply->n_prompt_tokens - reply->n_cached_tokens;
    return reply->prompt_seconds > 0 ? n_computed / reply->prompt_seconds : 0;
}

double reply_generation_speed(const reply *reply) {
    return reply->generation_seconds > 0 ? (double)(reply->n_tokens - 1) / reply->generation_seconds : 0;
}

void reply_release(reply *reply) {
    infer_str_release(&reply->text);
    infer_release(NULL, reply->tokens);
    *reply = (struct reply){0};
}
