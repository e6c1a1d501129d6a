#include "text/calls/rules.h"

#include "base/json.h"

#define REFUSE(error, ...) FAIL(error, INFER_ERROR_ARGUMENT, __VA_ARGS__)

/* Clients send null for a field that they mean to leave out. */
static json_t *field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* ---- tools ---- */

static bool is_tool_name(str name) {
    for (size_t i = 0; i < name.length; i++)
        if (!is_name_byte(name.data[i]))
            return false;
    return name.length > 0 && name.length <= MAX_TOOL_NAME_BYTES;
}

static infer_status check_tool(const json_t *tool, size_t i, infer_error *error) {
    const json_t *type = field(tool, "type"), *function = field(tool, "function");
    const json_t *parameters = field(function, "parameters"), *strict = field(function, "strict");
    const json_t *description = field(function, "description"), *outer_type = field(parameters, "type");
    if (type && !str_is(string_of(type), "function"))
        return REFUSE(error, "tools[%zu].type must be \"function\"", i);
    if (!json_is_object(function))
        return REFUSE(error, "tools[%zu].function must be an object", i);
    if (!is_tool_name(tool_name(tool)))
        return REFUSE(error,
                      "tools[%zu].function.name must have 1 to %d bytes, and no space, quote, bracket or "
                      "backslash",
                      i, MAX_TOOL_NAME_BYTES);
    if (description && !json_is_string(description))
        return REFUSE(error, "tools[%zu].function.description must be a string", i);
    if ((parameters && !json_is_object(parameters)) ||
        (json_is_string(outer_type) && !str_is(string_of(outer_type), "object")))
        return REFUSE(error, "tools[%zu].function.parameters must be the schema of an object", i);
    if (strict && !json_is_boolean(strict))
        return REFUSE(error, "tools[%zu].function.strict must be true or false", i);
    return INFER_OK;
}

static infer_status read_tools(reply_rules *rules, json_t *tools, infer_error *error) {
    if (json_array_size(tools) > MAX_TOOLS)
        return REFUSE(error, "tools may list %d, and this lists %zu", MAX_TOOLS, json_array_size(tools));
    rules->tools = json_incref(tools);
    rules->callable = json_object();
    if (!rules->callable)
        return FAIL_MEMORY(error, "the tools");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        TRY(check_tool(json_array_get(tools, i), i, error));
        const char *name = tool_name(json_array_get(tools, i)).data;
        if (json_object_get(rules->callable, name))
            return REFUSE(error, "tools[%zu].function.name repeats \"%s\"", i, name);
        if (json_object_set_new(rules->callable, name, json_integer((json_int_t)i)))
            return FAIL_MEMORY(error, "the tools");
    }
    return INFER_OK;
}

/* ---- tool_choice ---- */

static infer_status allow_tool(reply_rules *rules, const json_t *offered, const json_t *reference,
                               infer_error *error) {
    const str name = tool_name(reference);
    json_t *index = json_object_getn(offered, name.data, name.length);
    if (!index)
        return REFUSE(error, "tool_choice names the function \"%.*s\", which is not among the tools",
                      STR_ARGS(name));
    return json_object_set(rules->callable, name.data, index) ? FAIL_MEMORY(error, "the tools") : INFER_OK;
}

static infer_status choose_among(reply_rules *rules, const json_t *offered, const json_t *choice,
                                 infer_error *error) {
    if (str_is(string_of(field(choice, "type")), "function")) {
        rules->needs_call = rules->is_one_call = true;
        return allow_tool(rules, offered, choice, error);
    }
    const json_t *allowed = field(choice, "allowed_tools"), *references = field(allowed, "tools");
    const str mode = string_of(field(allowed, "mode"));
    if (!str_is(string_of(field(choice, "type")), "allowed_tools"))
        return REFUSE(error, "tool_choice must be \"none\", \"auto\", \"required\", or an object of the type "
                             "\"function\" or \"allowed_tools\"");
    if (!json_is_array(references) || !(str_is(mode, "auto") || str_is(mode, "required")))
        return REFUSE(error, "tool_choice.allowed_tools must have a list of tools, and the mode \"auto\" or "
                             "\"required\"");
    rules->needs_call = str_is(mode, "required");
    for (size_t i = 0; i < json_array_size(references); i++)
        TRY(allow_tool(rules, offered, json_array_get(references, i), error));
    return INFER_OK;
}

static infer_status read_choice(reply_rules *rules, const json_t *choice, infer_error *error) {
    rules->needs_call = str_is(string_of(choice), "required");
    if (!choice || rules->needs_call || str_is(string_of(choice), "auto"))
        return INFER_OK;
    json_t *offered = rules->callable;
    rules->callable = json_object();
    const infer_status status = !rules->callable ? FAIL_MEMORY(error, "the tools")
                                : str_is(string_of(choice), "none")
                                    ? INFER_OK
                                    : choose_among(rules, offered, choice, error);
    json_decref(offered);
    return status;
}

/* ---- The whole request ---- */

static infer_status read_response_format(reply_rules *rules, const json_t *format, infer_error *error) {
    const str type = string_of(field(format, "type"));
    if (!format || str_is(type, "text"))
        return INFER_OK;
    if (str_is(type, "json_schema")) {
        json_t *schema = field(field(format, "json_schema"), "schema");
        if (!json_is_object(schema) && !json_is_boolean(schema))
            return REFUSE(error, "response_format.json_schema.schema must be a schema");
        rules->answer_schema = json_incref(schema);
        return INFER_OK;
    }
    if (!str_is(type, "json_object"))
        return REFUSE(error, "response_format.type must be \"text\", \"json_object\" or \"json_schema\"");
    json_t *schema = field(format, "schema"); /* where llama.cpp's clients put one */
    rules->answer_schema = schema ? json_incref(schema) : json_pack("{ss}", "type", "object");
    return rules->answer_schema ? INFER_OK : FAIL_MEMORY(error, "the response format");
}

static infer_status read_fields(reply_rules *rules, const json_t *request, infer_error *error) {
    const json_t *parallel = field(request, "parallel_tool_calls");
    if (parallel && !json_is_boolean(parallel))
        return REFUSE(error, "parallel_tool_calls must be true or false");
    rules->is_one_call = json_is_false(parallel);
    TRY(read_tools(rules, field(request, "tools"), error));
    TRY(read_choice(rules, field(request, "tool_choice"), error));
    if (rules->needs_call && json_object_size(rules->callable) == 0)
        return REFUSE(error, "tool_choice demands a call, but there is no tool to call");
    return read_response_format(rules, field(request, "response_format"), error);
}

/* The renderer has read the same text, so it is an object. */
static infer_status read_request(reply_rules *rules, str request_json, infer_error *error) {
    rules->is_from_request = true;
    if (request_json.length == 0)
        return INFER_OK;
    json_t *request;
    TRY(infer_json_read(&request, request_json, error));
    const infer_status status = read_fields(rules, request, error);
    json_decref(request);
    return status;
}

/* ---- The prompt ---- */

/* A marker that a message spells does not count. */
static bool ends_with_marker(const rendered_chat *prompt, const char *marker) {
    str text = {prompt->text, prompt->length};
    text = str_trim_end(text);
    const size_t n = strlen(marker);
    return str_ends_with(text, str_from(marker)) && !memchr(prompt->from_template + text.length - n, 0, n);
}

static infer_status read_prompt(reply_rules *rules, const rendered_chat *prompt, infer_error *error) {
    const reasoning_style *style = rules->style = prompt->reasoning_style;
    if (style && ends_with_marker(prompt, style->open))
        rules->reasoning = REASONING_OPEN;
    else if (style && (style->resume || !ends_with_marker(prompt, style->close)))
        rules->reasoning = REASONING_MAY_OPEN;

    rules->format = json_array_size(rules->tools) > 0 ? prompt->call_format : NULL;
    if (rules->needs_call && !rules->format)
        return FAIL(
            error, INFER_ERROR_UNSUPPORTED,
            "tool_choice demands a call, but the chat template writes none in a format that is known");
    return INFER_OK;
}

infer_status infer_rules_render(reply_rules *rules, rendered_chat *prompt, const chat_format *format,
                                const infer_chat *chat, const infer_allocator *allocator,
                                infer_error *error) {
    *rules = (reply_rules){0};
    infer_status status = infer_chat_render(prompt, format, chat, allocator, error);
    /* If a template failed on a malformed tool, the field's name says more than the template's line. */
    if (chat->flags & INFER_CHAT_OPENAI && (status == INFER_OK || status == INFER_ERROR_TEMPLATE)) {
        const str json = infer_chat_text(chat->request_json, chat->request_json_length);
        const infer_status checked = read_request(rules, json, error);
        status = checked == INFER_OK ? status : checked;
    }
    if (status == INFER_OK)
        status = read_prompt(rules, prompt, error);
    if (status != INFER_OK) {
        infer_rules_release(rules);
        infer_chat_release(prompt, allocator);
    }
    return status;
}

reply_rules infer_rules_copy(const reply_rules *rules) {
    json_incref(rules->tools);
    json_incref(rules->callable);
    json_incref(rules->answer_schema);
    return *rules;
}

void infer_rules_release(reply_rules *rules) {
    json_decref(rules->tools);
    json_decref(rules->callable);
    json_decref(rules->answer_schema);
    *rules = (reply_rules){0};
}

const json_t *infer_rules_find_function(const reply_rules *rules, str name) {
    const json_t *index = json_object_getn(rules->callable, name.data, name.length);
    return index ? field(json_array_get(rules->tools, (size_t)json_integer_value(index)), "function") : NULL;
}
