#include "text/chat.h"

#include <time.h>

#include "text/chat_request.h"
#include "text/jinja/evaluate.h"

static const char chatml[] = "{% for message in messages %}"
                             "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
                             "{% endfor %}"
                             "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

#define MEGABYTE          ((uint64_t)1 << 20)
#define MAX_REQUEST_BYTES (256 * MEGABYTE)

static uint64_t at_most(uint64_t number, uint64_t limit) {
    return number < limit ? number : limit;
}

/* Limits grow with the request, which the caller chose, and not with the template, which is untrusted. Steps
 * grow fastest, because real templates search the whole conversation once for each message. */
static infer_status choose_limits(jinja_limits *out, const infer_chat *chat, infer_error *error) {
    if (chat->n_messages > 0 && !chat->messages)
        return FAIL(error, INFER_ERROR_ARGUMENT, "messages is NULL, but n_messages is %zu", chat->n_messages);
    uint64_t n_bytes = (chat->request_json ? chat->request_json_length : 0) +
                       (chat->variables_json ? chat->variables_json_length : 0);
    for (size_t i = 0; i < chat->n_messages; i++) {
        const infer_message *m = &chat->messages[i];
        if (!m->role || (!m->content && m->content_length > 0))
            return FAIL(error, INFER_ERROR_ARGUMENT, "messages[%zu].%s is NULL", i,
                        m->role ? "content" : "role");
        n_bytes += sizeof "{'role':'','content':''}" + strlen(m->role) + m->content_length;
    }
    if (n_bytes > MAX_REQUEST_BYTES)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the conversation is larger than %d MB",
                    (int)(MAX_REQUEST_BYTES / MEGABYTE));
    *out = (jinja_limits){.n_steps = at_most(50000000 + 2000 * n_bytes, 2000000000),
                          .memory_bytes = at_most(128 * MEGABYTE + 128 * n_bytes, 4000 * MEGABYTE),
                          .string_bytes = at_most(16 * MEGABYTE + 16 * n_bytes, 1000 * MEGABYTE)};
    return INFER_OK;
}

/* One attempt to render a chat. */
typedef struct attempt {
    rendered_chat *out;
    const chat_format *format;
    const infer_chat *chat;
    unsigned rewrites; /* ADAPT_* */
    bool may_retry;    /* the template ran, so other messages might get through */
} attempt;

static str choose_source(jinja *j, const attempt *a, const dict *variables) {
    if (a->chat->template_source)
        return (str){a->chat->template_source, a->chat->template_source_length};
    const value *tools = infer_jinja_lookup_name(j, variables, str_from("tools"));
    if (a->format->tool_use_source.length > 0 && tools && infer_jinja_is_true(*tools))
        return a->format->tool_use_source;
    return a->format->source.length > 0 ? a->format->source : str_from(chatml);
}

static void copy_out(jinja *j, rendered_chat *out, string prompt) {
    const infer_allocator *allocator = j->arena.allocator;
    char *text = infer_alloc(allocator, (size_t)prompt.length + 1, 1);
    uint8_t *from_template = text ? infer_alloc(allocator, prompt.length, 1) : NULL;
    if (!from_template) {
        infer_release(allocator, text);
        infer_jinja_escape(j, FAIL_MEMORY(j->error, "the prompt"));
    }
    memcpy(text, bytes_of(prompt).data, prompt.length);
    memcpy(from_template, origins_of(prompt), prompt.length);
    *out = (rendered_chat){text, from_template, prompt.length};
}

static void render(jinja *j, void *user) {
    attempt *a = user;
    dict variables = infer_chat_variables(j, a->format, a->chat);
    if (a->rewrites && !infer_chat_adapt(j, &variables, a->rewrites))
        infer_jinja_escape(j, INFER_ERROR_TEMPLATE); /* it would fail as it did before */
    str source = choose_source(j, a, &variables);
    const node *statements = infer_jinja_parse(j, infer_chat_text(source.data, source.length));
    a->may_retry = true;
    copy_out(j, a->out, infer_jinja_render(j, statements, variables));
}

/* The messages go to the template as they are, so whatever jinja2 renders comes out the same. Only if the
 * template fails on them are they rewritten: fully, and then sparing the arguments, which some templates
 * need as strings. If nothing helps, the first error stands. A final fault ends the attempts, since a later
 * one could give a prompt that is not jinja2's. */
infer_status infer_chat_render(rendered_chat *out, const chat_format *format, const infer_chat *chat,
                               const infer_allocator *allocator, infer_error *error) {
    static const unsigned rewrites[] = {0, ADAPT_MESSAGES | ADAPT_ARGUMENTS, ADAPT_MESSAGES};
    *out = (rendered_chat){0};
    jinja_limits limits;
    TRY(choose_limits(&limits, chat, error));
    int64_t now = chat->unix_time ? chat->unix_time : (int64_t)time(NULL);
    infer_error reported = {0};
    for (size_t i = 0; i < COUNT(rewrites); i++) {
        infer_error fault = {0};
        attempt a = {out, format, chat, rewrites[i]};
        jinja j = {
            .arena.allocator = allocator, .error = &fault, .limits = limits, .unix_time = now, .line = 1};
        infer_status status = infer_jinja_protect(&j, render, &a);
        if (status == INFER_OK)
            return INFER_OK;
        if (i == 0 || status != INFER_ERROR_TEMPLATE || j.is_final)
            reported = fault;
        if (status != INFER_ERROR_TEMPLATE || !a.may_retry || j.is_final)
            break;
    }
    if (error)
        *error = reported;
    return reported.status;
}
