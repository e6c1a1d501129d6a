/* Text or a conversation, with its tokens. */
#include "engine/model.h"
#include "engine/options.h"

struct infer_prompt {
    token_list tokens;
    char *text;
    size_t length;
};

/* Takes over `text`, which may be NULL after a failed allocation. */
static infer_status make_prompt(infer_prompt **out, const infer_model *model, char *text, size_t length,
                                const encode_options *options, infer_error *error) {
    infer_prompt *prompt = text ? infer_alloc(model->allocator, 1, sizeof *prompt) : NULL;
    if (!prompt) {
        infer_release(model->allocator, text);
        return FAIL_MEMORY(error, "the prompt");
    }
    *prompt = (infer_prompt){{model->allocator}, text, length};
    infer_status status =
        model->tokenizer
            ? infer_tokenizer_encode(&prompt->tokens, model->tokenizer, (str){text, length}, options, error)
            : FAIL(error, INFER_ERROR_UNSUPPORTED, "the model has no tokenizer, so it takes only token ids");
    if (status == INFER_OK)
        *out = prompt;
    else
        infer_prompt_free(prompt);
    return status;
}

infer_status infer_prompt_from_text(infer_prompt **out, const infer_model *model, const char *text,
                                    size_t length, uint32_t flags, infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    if (length > 0)
        REQUIRE_ARGUMENT(error, text);
    TRY(infer_options_check_flags(__func__, flags, INFER_TEXT_PARSE_CONTROL, error));

    str_buffer copy = {model->allocator};
    infer_str_append(&copy, text, length);
    encode_options options = {!(flags & INFER_TEXT_NO_BOS), flags & INFER_TEXT_PARSE_CONTROL};
    return make_prompt(out, model, copy.data, length, &options, error);
}

infer_status infer_prompt_from_chat(infer_prompt **out, const infer_model *model, const infer_chat *chat,
                                    infer_error *error) {
    REQUIRE_ARGUMENT(error, out);
    *out = NULL;
    REQUIRE_ARGUMENT(error, model);
    REQUIRE_ARGUMENT(error, chat);
    infer_chat full;
    TRY(infer_options_read(&full, sizeof full, chat, "infer_chat", error));
    TRY(infer_options_check_flags("infer_chat", full.flags, INFER_CHAT_NO_GENERATION_PROMPT, error));
    TRY(infer_options_check_range("infer_chat.reserved", full.reserved, 0, 0, error));

    rendered_chat rendered;
    TRY(infer_chat_render(&rendered, &model->chat, &full, model->allocator, error));
    encode_options options = {true, true, rendered.from_template};
    infer_status status = make_prompt(out, model, rendered.text, rendered.length, &options, error);
    infer_release(model->allocator, rendered.from_template);
    return status;
}

const infer_token *infer_prompt_tokens(size_t *n_tokens, const infer_prompt *prompt) {
    if (n_tokens)
        *n_tokens = prompt ? prompt->tokens.n_tokens : 0;
    return prompt ? prompt->tokens.tokens : NULL;
}

const char *infer_prompt_text(size_t *length, const infer_prompt *prompt) {
    if (length)
        *length = prompt ? prompt->length : 0;
    return prompt ? prompt->text : NULL;
}

void infer_prompt_free(infer_prompt *prompt) {
    if (!prompt)
        return;
    const infer_allocator *allocator = prompt->tokens.allocator;
    infer_release(allocator, prompt->tokens.tokens);
    infer_release(allocator, prompt->text);
    infer_release(allocator, prompt);
}
