#include "text/chat_rewrites.h"

#include "base/hash.h"
#include "text/chat_request.h"
#include "text/jinja/json.h"

/* Empty if the value is missing, or no string. */
static string text_of(const value *v) {
    return v && v->kind == VALUE_STRING ? v->string : (string){0};
}

static list items_of(const value *v) {
    return v && v->kind == VALUE_LIST ? *v->list : (list){0};
}

static bool has_role(jinja *j, const value *message, const char *role) {
    return is_text(*field(j, message, "role"), role);
}

static void append_paragraph(jinja *j, string *text, string more) {
    infer_jinja_append_text(j, text, text->length > 0 && more.length > 0 ? "\n\n" : "", FROM_REQUEST);
    infer_jinja_append(j, text, more);
}

/* Templates ask whether a key is there, while clients send null or [] for what they lack. */
static void drop_null_fields(dict *d, const char *unless_filled) {
    const size_t n_fields = d->length;
    d->length = 0;
    for (size_t i = 0; i < n_fields; i++) {
        const entry e = d->entries[i];
        const bool is_empty = unless_filled && is_text(e.key, unless_filled) && items_of(&e.item).length == 0;
        if (e.item.kind != VALUE_NONE && !is_empty)
            d->entries[d->length++] = e;
    }
}

/* ---- Content and reasoning ---- */

static void alias_reasoning(jinja *j, const value *message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    const value *found = NULL;
    for (size_t i = 0; i < COUNT(names) && !found; i++)
        found = field(j, message, names[i]);
    if (!found)
        return;
    const value reasoning = *found, aliased = infer_jinja_dict(j);
    put(j, aliased.dict, "thinking", reasoning);
    for (const entry *e = message->dict->entries; e < message->dict->entries + message->dict->length; e++) {
        if (is_text(e->key, "thinking"))
            aliased.dict->entries[0] = *e;
        else
            infer_jinja_put_new(j, aliased.dict, e->key, e->item);
    }
    put(j, aliased.dict, "reasoning_content", reasoning);
    *message->dict = *aliased.dict;
}

static void join_text_parts(jinja *j, value *content) {
    string joined = {0};
    for (size_t i = 0; i < content->list->length; i++) {
        const value part = list_at(content->list, i);
        const value *type = field(j, &part, "type"), *text = field(j, &part, "text");
        if (!type || !is_text(*type, "text") || !text || text->kind != VALUE_STRING)
            return;
        infer_jinja_append_text(j, &joined, i > 0 ? "\n" : "", FROM_REQUEST);
        infer_jinja_append(j, &joined, text->string);
    }
    *content = string_value(joined);
}

static void adapt_role_and_content(jinja *j, const value *message) {
    value *content = field(j, message, "content");
    if (content && content->kind == VALUE_LIST)
        join_text_parts(j, content);
    if (!content && has_role(j, message, "assistant")) /* OpenAI lets no other role go without */
        put(j, message->dict, "content", string_value((string){0}));
    if (has_role(j, message, "developer"))
        put(j, message->dict, "role", infer_jinja_text(j, "system"));
}

static void move_content_to_reasoning(jinja *j, const value *message) {
    string reasoning = text_of(field(j, message, "thinking"));
    const string content = text_of(field(j, message, "content"));
    if (reasoning.length == 0 || content.length == 0)
        return;
    append_paragraph(j, &reasoning, content);
    put(j, message->dict, "thinking", string_value(reasoning));
    put(j, message->dict, "content", string_value((string){0}));
}

static void add_part(jinja *j, list *parts, const char *type, string text) {
    const value part = infer_jinja_dict(j);
    put(j, part.dict, "type", infer_jinja_text(j, type));
    put(j, part.dict, type, string_value(text));
    infer_jinja_push(j, parts, part);
}

static void move_reasoning_to_part(jinja *j, const value *message) {
    const string reasoning = text_of(field(j, message, "reasoning_content"));
    value *content = field(j, message, "content");
    if (reasoning.length == 0 || !content || content->kind != VALUE_STRING)
        return;
    list parts = {0};
    add_part(j, &parts, "thinking", reasoning);
    add_part(j, &parts, "text", content->string);
    *content = infer_jinja_list(j, VALUE_LIST, parts);
}

/* Many templates read only the first, or only the last. */
static void join_system_messages(jinja *j, list *messages) {
    string joined = {0};
    size_t n = 0;
    for (; n < messages->length; n++) {
        const value message = list_at(messages, n), *content = field(j, &message, "content");
        if (!has_role(j, &message, "system") || !content || content->kind != VALUE_STRING)
            break;
        append_paragraph(j, &joined, content->string);
    }
    if (n < 2)
        return;
    *messages = sublist(*messages, n - 1, messages->length);
    put(j, list_at(messages, 0).dict, "content", string_value(joined));
}

/* ---- Calls and tools ---- */

static void parse_arguments(jinja *j, value *arguments) {
    if (!arguments || arguments->kind != VALUE_STRING)
        return;
    infer_error fault;
    const value parsed = arguments->string.length == 0
                             ? infer_jinja_dict(j)
                             : infer_jinja_from_json(j, bytes_of(arguments->string), FROM_REQUEST, &fault);
    if (parsed.kind == VALUE_DICT)
        *arguments = parsed;
}

static void put_name_first(const value *function) {
    for (size_t i = 1; function && function->kind == VALUE_DICT && i < function->dict->length; i++) {
        entry *entries = function->dict->entries;
        if (is_text(entries[i].key, "name")) {
            const entry name = entries[i];
            entries[i] = entries[0];
            entries[0] = name;
        }
    }
}

/* A call and its result get the same id, since it depends on the old one alone. */
static void shorten_id(jinja *j, value *id) {
    static const char digits[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    if (!id || id->kind != VALUE_STRING || id->string.length == CALL_ID_LENGTH)
        return;
    char text[CALL_ID_LENGTH];
    uint64_t hash = infer_hash(0, bytes_of(id->string).data, id->string.length);
    for (size_t i = 0; i < sizeof text; i++, hash /= sizeof digits - 1)
        text[i] = digits[hash % (sizeof digits - 1)];
    *id = string_value(infer_jinja_string(j, (str){text, sizeof text}, FROM_REQUEST));
}

static void adapt_call(jinja *j, value call, unsigned rewrites) {
    if (rewrites & ADAPT_REQUEST)
        put_name_first(field(j, &call, "function"));
    if (rewrites & ADAPT_ARGUMENTS)
        parse_arguments(j, field(j, field(j, &call, "function"), "arguments"));
    if (rewrites & ADAPT_CALL_IDS)
        shorten_id(j, field(j, &call, "id"));
}

static void adapt_tool(jinja *j, value tool, unsigned rewrites) {
    const value *function = field(j, &tool, "function");
    if (!function || function->kind != VALUE_DICT)
        return;
    drop_null_fields(function->dict, NULL);
    if (rewrites & ADAPT_TOOLS && !field(j, function, "description"))
        put(j, function->dict, "description", string_value((string){0}));
    if (rewrites & ADAPT_TOOLS && !field(j, function, "parameters")) {
        const str none = str_from("{\"type\": \"object\", \"properties\": {}}");
        put(j, function->dict, "parameters", infer_jinja_from_json(j, none, FROM_REQUEST, &(infer_error){0}));
    }
}

/* ---- The whole request ---- */

static void adapt_message(jinja *j, const value *message, unsigned rewrites) {
    if (rewrites & ADAPT_FIELDS) {
        drop_null_fields(message->dict, rewrites & ADAPT_REQUEST ? "tool_calls" : NULL);
        alias_reasoning(j, message);
    }
    if (rewrites & ADAPT_MESSAGES)
        adapt_role_and_content(j, message);
    const list calls = items_of(field(j, message, "tool_calls"));
    for (size_t i = 0; i < calls.length; i++)
        adapt_call(j, list_at(&calls, i), rewrites);
    if (rewrites & ADAPT_CALL_IDS)
        shorten_id(j, field(j, message, "tool_call_id"));
    if (rewrites & ADAPT_CALLS_ALONE && calls.length > 0)
        put(j, message->dict, "content", NONE);
    if (rewrites & ADAPT_CONTENT_TO_REASONING && calls.length > 0)
        move_content_to_reasoning(j, message);
    if (rewrites & ADAPT_REASONING_TO_PART)
        move_reasoning_to_part(j, message);
}

void infer_chat_adapt(jinja *j, dict *variables, unsigned rewrites) {
    list *messages = infer_jinja_lookup_name(j, variables, str_from("messages"))->list;
    for (size_t i = 0; i < messages->length; i++) {
        const value message = list_at(messages, i);
        adapt_message(j, &message, rewrites);
    }
    if (!(rewrites & ADAPT_REQUEST))
        return;
    join_system_messages(j, messages);
    drop_null_fields(variables, "tools");
    const list tools = items_of(infer_jinja_lookup_name(j, variables, str_from("tools")));
    for (size_t i = 0; i < tools.length; i++)
        adapt_tool(j, list_at(&tools, i), rewrites);
}
