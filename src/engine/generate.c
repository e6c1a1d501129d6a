/* infer_generate: the loop that a host would write, for one request. */
#include "engine/model.h"
#include "engine/options.h"

static infer_status make_prompt(infer_prompt **out, const infer_model *model, const char *text, size_t length,
                                infer_error *error) {
    if (!infer_model_get_info(model)->chat_template)
        return infer_prompt_from_text(out, model, text, length, 0, error);
    infer_message message = {"user", text, length};
    infer_chat chat = {sizeof chat, .messages = &message, .n_messages = 1};
    return infer_prompt_from_chat(out, model, &chat, error);
}

static infer_status stream_reply(infer_engine *engine, const infer_request *request, infer_text_fn *on_text,
                                 infer_error *error) {
    TRY(infer_engine_submit(NULL, engine, request, error));
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        TRY(infer_engine_step(engine, error));
        for (const infer_event *event; (event = infer_engine_next_event(engine));) {
            if (event->text_length > 0 && on_text(request->user, event->text, event->text_length))
                return INFER_OK;
            if (event->error)
                return FAIL(error, event->error->status, "%s", event->error->message);
        }
    }
    return INFER_OK;
}

infer_status infer_generate(const infer_model *model, const char *text, size_t length,
                            const infer_request *settings, infer_text_fn *on_text, infer_error *error) {
    REQUIRE_ARGUMENT(error, model);
    REQUIRE_ARGUMENT(error, on_text);
    infer_request request;
    TRY(infer_options_read(&request, sizeof request, settings, "infer_request", error));
    TRY(infer_model_require_output(&model->info, INFER_OUTPUT_LOGITS, error));
    infer_prompt *prompt;
    TRY(make_prompt(&prompt, model, text, length, error));
    request.tokens = infer_prompt_tokens(&request.n_tokens, prompt);

    infer_engine *engine;
    infer_engine_options options = {sizeof options, .max_running = 1};
    infer_status status = infer_engine_create(&engine, model, &options, error);
    if (status == INFER_OK)
        status = stream_reply(engine, &request, on_text, error);
    infer_engine_free(engine);
    infer_prompt_free(prompt);
    return status;
}
