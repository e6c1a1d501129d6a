#include "template_flags.h"

#include <stdlib.h>

#include "base/json.h"
#include "common/text_file.h"

#define FIELD(name) offsetof(template_flags, name)
#define THINKING    "enable_thinking"

const flag template_flag_table[] = {
    {"--chat-template-file", "FILE", "a Jinja template to use instead of the model's", FLAG_TEXT,
     FIELD(path)},
    {"--chat-template-kwargs", "JSON", "its variables, such as '{\"enable_thinking\": false}'", FLAG_TEXT,
     FIELD(variables_json)},
    {"-rea --reasoning", "on|off|auto", "set its " THINKING, FLAG_CHOICE, FIELD(reasoning)},
    {"--reasoning-budget", "-1|0", "0 is --reasoning off", FLAG_INT, FIELD(reasoning_budget), -1, 0},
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

static infer_status set_thinking(template_flags *flags, json_t *variables, infer_error *error) {
    const bool is_off = flags->reasoning_budget == 0 || flag_is(flags->reasoning, "off");
    const bool is_on = !is_off && flag_is(flags->reasoning, "on");
    if (!is_off && !is_on && (!flags->thinks_only_if_asked || json_object_get(variables, THINKING)))
        return INFER_OK;
    if (json_object_set_new(variables, THINKING, json_boolean(is_on)) != 0 ||
        !(flags->changed_variables = json_dumps(variables, 0)))
        return FAIL_MEMORY(error, "the template's variables");
    flags->variables_json = flags->changed_variables;
    return INFER_OK;
}

static infer_status settle_variables(template_flags *flags, infer_error *error) {
    json_t *variables;
    infer_status status =
        infer_json_read(&variables, str_from(flags->variables_json ? flags->variables_json : "{}"), error);
    if (status == INFER_OK)
        status = json_is_object(variables) ? set_thinking(flags, variables, error)
                                           : FAIL(error, INFER_ERROR_ARGUMENT, "it has no braces");
    json_decref(variables);
    if (status == INFER_ERROR_ARGUMENT)
        infer_error_prefix(error, "--chat-template-kwargs is not a JSON object");
    return status;
}

infer_status template_flags_apply(infer_chat *chat, template_flags *flags, infer_error *error) {
    TRY(settle_variables(flags, error));
    if (flags->path) {
        TRY(infer_input_read_text(&flags->source, flags->path, error));
        if (flags->source.length == 0)
            return FAIL(error, INFER_ERROR_TEMPLATE, "the chat template %s is empty", flags->path);
    }
    *chat = (infer_chat){.size = sizeof *chat,
                         .template_source = flags->source.data,
                         .template_source_length = flags->source.length,
                         .variables_json = flags->variables_json,
                         .variables_json_length = flags->variables_json ? strlen(flags->variables_json) : 0};
    return read_clock(&chat->unix_time, error);
}

void template_flags_release(template_flags *flags) {
    infer_str_release(&flags->source);
    free(flags->changed_variables);
}
