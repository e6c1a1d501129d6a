#include "inputs.h"

infer_status inputs_read_tokens(infer_prompt **out, const service *service, const json_t *array,
                                infer_error *error) {
    if (!json_is_array(array))
        return REFUSE(error, "must be an array of tokens");
    const size_t n_tokens = json_array_size(array);
    for (size_t i = 0; i < n_tokens; i++) {
        const json_t *item = json_array_get(array, i);
        if (!json_is_integer(item) || json_integer_value(item) < 0 ||
            json_integer_value(item) >= service->info->n_vocab)
            return REFUSE(error, "item %zu must be a token, from 0 to %d", i, service->info->n_vocab - 1);
    }
    infer_token *tokens = infer_alloc(NULL, n_tokens, sizeof *tokens);
    if (!tokens)
        return FAIL_MEMORY(error, "the tokens");
    for (size_t i = 0; i < n_tokens; i++)
        tokens[i] = (infer_token)json_integer_value(json_array_get(array, i));
    const infer_status status = infer_prompt_from_tokens(out, service->model, tokens, n_tokens, 0, error);
    infer_release(NULL, tokens);
    return status;
}

static infer_status add_prompt(exchange *x, const json_t *input, int32_t n_more, infer_error *error) {
    infer_prompt *prompt;
    if (json_is_string(input))
        TRY(infer_prompt_from_text(&prompt, x->service->model, json_string_value(input),
                                   json_string_length(input),
                                   INFER_TEXT_PARSE_CONTROL | x->service->text_flags, error));
    else if (json_array_size(input) > 0)
        TRY(inputs_read_tokens(&prompt, x->service, input, error));
    else
        return REFUSE(error, "must be a string, or an array that is not empty");
    return exchange_add_prompt(x, prompt, n_more, error);
}

infer_status inputs_add_prompts(exchange *x, const json_t *request, const char *field, int32_t n_more,
                                infer_error *error) {
    TRY(field_require(request, field, error));
    x->prompt_field = field;
    const json_t *given = field_get(request, field), *first = json_array_get(given, 0);
    if (!first || json_is_number(first))
        return blame(field, add_prompt(x, given, n_more, error), error);
    if (json_array_size(given) > MAX_TASKS)
        return REFUSE(error, "%s: may have at most %d items", field, MAX_TASKS);
    for (size_t i = 0; i < json_array_size(given); i++)
        if (add_prompt(x, json_array_get(given, i), n_more, error) != INFER_OK) {
            infer_error_prefix(error, "%s[%zu]", field, i);
            return error->status;
        }
    return INFER_OK;
}

/* A template would print anything else, such as an image's URL, as if it were the message. */
static infer_status check_content(const json_t *message, size_t index, infer_error *error) {
    const json_t *content = field_get(message, "content"), *part;
    const str role = string_of(field_get(message, "role"));
    const bool is_required = str_is(role, "user") || str_is(role, "system") || str_is(role, "developer");
    if (content ? !json_is_string(content) && !json_is_array(content) : is_required)
        return REFUSE(error, "messages[%zu].content: must be a string or an array of parts", index);
    for (size_t i = 0; (part = json_array_get(content, i)); i++)
        if (!str_is(string_of(field_get(part, "type")), "text") || !json_is_string(field_get(part, "text")))
            return REFUSE(error, "messages[%zu].content[%zu]: only parts of the type \"text\" are supported",
                          index, i);
    return INFER_OK;
}

infer_status inputs_read_chat(infer_prompt **out, const exchange *x, const json_t *request, bool must_fit,
                              infer_error *error) {
    static const unsupported_field unsupported[] = {{"functions", "[]"},
                                                    {"function_call", "\"none\""},
                                                    {"chat_template"},
                                                    {"audio"},
                                                    {"continue_final_message", "false"},
                                                    {"modalities", "[\"text\"]"},
                                                    {"echo", "false"},
                                                    {"web_search_options"},
                                                    {"add_special_tokens", "false"},
                                                    {NULL}};
    TRY(fields_refuse(request, unsupported, error));
    const json_t *messages = field_get(request, "messages");
    if (json_array_size(messages) == 0)
        return REFUSE(error, "messages: must be an array of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++)
        TRY(check_content(json_array_get(messages, i), i, error));
    bool opens_turn = true;
    TRY(field_bool(&opens_turn, request, "add_generation_prompt", error));

    infer_chat chat = x->service->chat;
    chat.request_json = x->body.data;
    chat.request_json_length = x->body.length;
    chat.flags |= INFER_CHAT_OPENAI | (must_fit ? INFER_CHAT_MUST_FIT : 0) |
                  (opens_turn ? 0 : INFER_CHAT_NO_GENERATION_PROMPT);
    const infer_status status = infer_prompt_from_chat(out, x->service->model, &chat, error);
    return status == INFER_OK || blames_chat_field(error->message) ? status
                                                                   : blame("messages", status, error);
}
