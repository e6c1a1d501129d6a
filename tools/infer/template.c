/* infer template: the prompt that a chat request renders to. */
#include "command.h"
#include "input.h"
#include "output.h"
#include "template_flags.h"

typedef struct rendering {
    const char *request_path;
    bool is_served;
    template_flags template;

    str_buffer request;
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
    TRY(template_flags_apply(&chat, &r->template, error));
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
    rendering r = {.template = template_flags_unset()};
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
    template_flags_release(&r.template);
    return exit_status;
}
