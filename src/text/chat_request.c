#include "text/chat_request.h"

#include "text/jinja/json.h"

#define REFUSE(j, ...) infer_jinja_escape(j, FAIL((j)->error, INFER_ERROR_ARGUMENT, __VA_ARGS__))

str infer_chat_text(const char *data, size_t length) {
    str text = {data ? data : "", data ? length : 0}, mark = str_from("\xEF\xBB\xBF");
    return str_starts_with(text, mark) ? (str){text.data + mark.length, text.length - mark.length} : text;
}

/* NULL if the value is no object, or lacks the key. */
static value *field(jinja *j, const value *object, const char *key) {
    return object && object->kind == VALUE_DICT ? infer_jinja_lookup_name(j, object->dict, str_from(key))
                                                : NULL;
}

static void put(jinja *j, dict *d, const char *key, value item) {
    infer_jinja_put(j, d, infer_jinja_text(j, key), item);
}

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
    json_fault fault;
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
    return variables;
}

/* ---- Rewrites. Each returns whether it changed something. ---- */

static bool join_text_parts(jinja *j, value *content) {
    string joined = {0};
    for (size_t i = 0; i < content->list->length; i++) {
        value part = list_at(content->list, i);
        const value *type = field(j, &part, "type"), *text = field(j, &part, "text");
        if (!type || !is_text(*type, "text") || !text || text->kind != VALUE_STRING)
            return false;
        infer_jinja_append_text(j, &joined, i > 0 ? "\n" : "", FROM_REQUEST);
        infer_jinja_append(j, &joined, text->string);
    }
    *content = string_value(joined);
    return true;
}

static bool adapt_content(jinja *j, const value *message) {
    value *content = field(j, message, "content");
    if (content && content->kind != VALUE_NONE)
        return content->kind == VALUE_LIST && join_text_parts(j, content);
    /* OpenAI lets only the assistant go without content. */
    if (!is_text(*field(j, message, "role"), "assistant"))
        return false;
    put(j, message->dict, "content", string_value((string){0}));
    return true;
}

/* OpenAI's clients send `"tool_calls": null`, while templates ask whether the key is there. */
static bool drop_null_fields(dict *message) {
    size_t n_fields = message->length;
    message->length = 0;
    for (size_t i = 0; i < n_fields; i++)
        if (message->entries[i].item.kind != VALUE_NONE || is_text(message->entries[i].key, "content"))
            message->entries[message->length++] = message->entries[i];
    return message->length < n_fields;
}

static bool adapt_role(jinja *j, const value *message) {
    value *role = field(j, message, "role");
    if (!is_text(*role, "developer"))
        return false;
    *role = infer_jinja_text(j, "system");
    return true;
}

static bool adapt_arguments(jinja *j, const value *message) {
    const value *calls = field(j, message, "tool_calls");
    bool changed = false;
    for (size_t i = 0; calls && calls->kind == VALUE_LIST && i < calls->list->length; i++) {
        value call = list_at(calls->list, i);
        value *arguments = field(j, field(j, &call, "function"), "arguments");
        if (!arguments || arguments->kind != VALUE_STRING)
            continue;
        json_fault fault;
        value parsed = arguments->string.length == 0
                           ? infer_jinja_dict(j)
                           : infer_jinja_from_json(j, bytes_of(arguments->string), FROM_REQUEST, &fault);
        if (parsed.kind == VALUE_DICT) {
            *arguments = parsed;
            changed = true;
        }
    }
    return changed;
}

bool infer_chat_adapt(jinja *j, const dict *variables, unsigned rewrites) {
    const list *messages = infer_jinja_lookup_name(j, variables, str_from("messages"))->list;
    bool changed = false;
    for (size_t i = 0; i < messages->length; i++) {
        value message = list_at(messages, i);
        if (rewrites & ADAPT_MESSAGES) {
            changed |= adapt_content(j, &message);
            changed |= drop_null_fields(message.dict);
            changed |= adapt_role(j, &message);
        }
        if (rewrites & ADAPT_ARGUMENTS)
            changed |= adapt_arguments(j, &message);
    }
    return changed;
}
