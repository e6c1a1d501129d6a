#include "text/chat_request.h"

#include "text/jinja/json.h"

enum {
    MAX_VARIABLES = 1024 /* they are searched in order, each time that a template uses a name */
};

#define REFUSE(j, ...) infer_jinja_escape(j, FAIL((j)->error, INFER_ERROR_ARGUMENT, __VA_ARGS__))

static void add_entries(jinja *j, dict *d, const dict *more) {
    for (size_t i = 0; i < more->length; i++)
        infer_jinja_put_new(j, d, more->entries[i].key, more->entries[i].item);
}

static value string_from(jinja *j, str bytes, origin from) {
    return string_value(infer_jinja_string(j, bytes, from));
}

static value read_object(jinja *j, const char *json, size_t length, const char *what) {
    if (!json)
        return infer_jinja_dict(j);
    infer_error fault;
    value object = infer_jinja_from_json(j, infer_chat_text(json, length), FROM_REQUEST, &fault);
    if (object.kind == VALUE_ABSENT)
        REFUSE(j, "invalid JSON in %s: %s", what, fault.message);
    if (object.kind != VALUE_DICT)
        REFUSE(j, "%s must be a JSON object, not %s", what, infer_jinja_kind_name(object));
    return object;
}

/* Templates spell control tokens from roles, as in '<|' + role + '|>'. So a role that is known to be one
 * counts as the template's own text, and any other, such as "end", stays the request's. */
static void trust_role(jinja *j, value *role) {
    static const char *const known[] = {"assistant",   "developer", "function", "ipython", "model",
                                        "observation", "system",    "tool",     "user"};
    for (size_t i = 0; i < COUNT(known); i++)
        if (is_text(*role, known[i]))
            *role = infer_jinja_text(j, known[i]);
}

static void check_message(jinja *j, value message, size_t index) {
    if (message.kind != VALUE_DICT)
        REFUSE(j, "messages[%zu] must be an object, not %s", index, infer_jinja_kind_name(message));
    value *role = field(j, &message, "role");
    if (!role || role->kind != VALUE_STRING)
        REFUSE(j, "messages[%zu].role must be a string, such as \"user\"", index);
    trust_role(j, role);
    const value *tool_calls = field(j, &message, "tool_calls");
    if (tool_calls && tool_calls->kind != VALUE_LIST && tool_calls->kind != VALUE_NONE)
        REFUSE(j, "messages[%zu].tool_calls must be a list, not %s", index,
               infer_jinja_kind_name(*tool_calls));
}

static value read_messages(jinja *j, const value *request, const infer_chat *chat) {
    const value *given = field(j, request, "messages");
    if (!given && chat->n_messages == 0)
        REFUSE(j, "the request has no \"messages\"");
    if (given && given->kind != VALUE_LIST)
        REFUSE(j, "\"messages\" must be a list, not %s", infer_jinja_kind_name(*given));
    list messages = given ? *given->list : (list){0};
    for (size_t i = 0; i < chat->n_messages; i++) {
        const infer_message *m = &chat->messages[i];
        value message = infer_jinja_dict(j);
        put(j, message.dict, "role", string_from(j, str_from(m->role), FROM_REQUEST));
        put(j, message.dict, "content", string_from(j, (str){m->content, m->content_length}, FROM_REQUEST));
        infer_jinja_push(j, &messages, message);
    }
    for (size_t i = 0; i < messages.length; i++)
        check_message(j, list_at(&messages, i), i);
    return infer_jinja_list(j, VALUE_LIST, messages);
}

dict infer_chat_variables(jinja *j, const chat_format *format, const infer_chat *chat) {
    value request = read_object(j, chat->request_json, chat->request_json_length, "the request");
    value extras =
        read_object(j, chat->variables_json, chat->variables_json_length, "the template variables");
    const value *tools = field(j, &request, "tools"), *kwargs = field(j, &request, "chat_template_kwargs");
    if (tools && tools->kind != VALUE_LIST && tools->kind != VALUE_NONE)
        REFUSE(j, "\"tools\" must be a list, not %s", infer_jinja_kind_name(*tools));
    if (kwargs && kwargs->kind != VALUE_DICT && kwargs->kind != VALUE_NONE)
        REFUSE(j, "\"chat_template_kwargs\" must be an object, not %s", infer_jinja_kind_name(*kwargs));

    /* A lookup takes the first entry of a name, so each source hides those after it. */
    dict variables = {0};
    put(j, &variables, "messages", read_messages(j, &request, chat));
    put(j, &variables, "add_generation_prompt",
        boolean_value(!(chat->flags & INFER_CHAT_NO_GENERATION_PROMPT)));
    put(j, &variables, "bos_token", string_from(j, format->bos_text, FROM_TEMPLATE));
    put(j, &variables, "eos_token", string_from(j, format->eos_text, FROM_TEMPLATE));
    if (kwargs && kwargs->kind == VALUE_DICT)
        add_entries(j, &variables, kwargs->dict);
    add_entries(j, &variables, request.dict);
    add_entries(j, &variables, extras.dict);
    if (variables.length > MAX_VARIABLES)
        REFUSE(j, "the request's fields make more than %d template variables", MAX_VARIABLES);
    return variables;
}
