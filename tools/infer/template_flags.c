#include "template_flags.h"

#include <jansson.h>
#include <stdlib.h>

#include "common/text_file.h"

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
