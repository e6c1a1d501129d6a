/* infer template: the prompt that a chat request renders to. */
#include "template.h"

#include <stdlib.h>

#include "command.h"
#include "input.h"
#include "output.h"

const flag template_flag_table[] = {
    {"--chat-template-file", "FILE", "a Jinja template to use instead of the model's", FLAG_TEXT,
     offsetof(template_flags, path)},
    {"--chat-template-kwargs", "JSON", "its variables, such as '{\"enable_thinking\": false}'", FLAG_TEXT,
     offsetof(template_flags, variables_json)},
    {NULL},
};

static infer_status read_clock(int64_t *unix_time, infer_error *error) {
    const char *epoch = getenv("SOURCE_DATE_EPOCH");
    if (!epoch || !*epoch)
        return INFER_OK;
    if (!infer_parse_int(unix_time, epoch, 0, INT64_MAX))
        return FAIL(error, INFER_ERROR_ARGUMENT, "SOURCE_DATE_EPOCH must be a number of seconds, not '%s'",
                    epoch);
    if (*unix_time == 0)
        *unix_time = 1; /* to the library, 0 means the real clock */
    return INFER_OK;
}

static infer_status check_variables(const char *text, infer_error *error) {
    json_error_t fault;
    json_t *value = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, &fault);
    const char *cause = !value ? fault.text : json_is_object(value) ? NULL : "it has no braces";
    json_decref(value);
    if (cause)
        return FAIL(error, INFER_ERROR_ARGUMENT, "--chat-template-kwargs is not a JSON object: %s", cause);
    return INFER_OK;
}

infer_status template_prepare(infer_chat *chat, str_buffer *source, const template_flags *flags,
                              infer_error *error) {
    *chat = (infer_chat){.size = sizeof *chat};
    if (flags->variables_json) {
        TRY(check_variables(flags->variables_json, error));
        chat->variables_json = flags->variables_json;
        chat->variables_json_length = strlen(flags->variables_json);
    }
    if (flags->path) {
        TRY(infer_input_read_text(source, flags->path, error));
        if (source->length == 0)
            return FAIL(error, INFER_ERROR_TEMPLATE, "the chat template %s is empty", flags->path);
        chat->template_source = source->data;
        chat->template_source_length = source->length;
    }
    return read_clock(&chat->unix_time, error);
}

typedef struct rendering {
    const char *request_path;
    bool is_served;
    template_flags template;

    str_buffer source, request;
    infer_model *model;
    infer_prompt *prompt;
} rendering;

static const flag request_flags[] = {
    {"-f --file", "FILE", "an OpenAI-style object with `messages` and `tools` (default: stdin)", FLAG_TEXT,
     offsetof(rendering, request_path)},
    {"--as-served", NULL, "check and rewrite the request as `infer serve` does", FLAG_SWITCH,
     offsetof(rendering, is_served)},
    {NULL},
};

static infer_status render(void *state, model_flags *model, infer_error *error) {
    rendering *r = state;
    TRY(input_default_to_stdin(&r->request_path, "no request: give -f FILE", error));
    infer_chat chat;
    TRY(template_prepare(&chat, &r->source, &r->template, error));
    TRY(infer_input_read_text(&r->request, r->request_path, error));
    chat.request_json = r->request.data;
    chat.request_json_length = r->request.length;
    chat.flags = r->is_served ? INFER_CHAT_OPENAI : 0;
    TRY(command_load_model(&r->model, model, INFER_MODEL_VOCABULARY_ONLY, error));

    infer_status status = infer_prompt_from_chat(&r->prompt, r->model, &chat, error);
    if (status == INFER_ERROR_ARGUMENT) { /* the file is at fault, and not the command line */
        infer_error_prefix(error, "%s", infer_input_name(r->request_path));
        return INFER_ERROR_FORMAT;
    }
    TRY(status);
    str text;
    text.data = infer_prompt_text(&text.length, r->prompt);
    return output_text(text, error);
}

int template_main(int argc, char **argv) {
    rendering r = {0};
    const command template = {
        .name = "infer template",
        .synopsis = "-m FILE -f REQUEST.json [flags]",
        .about = "Prints the prompt that a chat request renders to, with the assistant's turn opened.\n"
                 "SOURCE_DATE_EPOCH sets the time that the template sees.",
        .groups = {{"Request", request_flags, &r}, {"Chat template", template_flag_table, &r.template}},
        .run = render,
    };
    int exit_status = command_main(&template, argc, argv);
    infer_prompt_free(r.prompt);
    infer_model_free(r.model);
    infer_str_release(&r.request);
    infer_str_release(&r.source);
    return exit_status;
}
