#include "text/chat.h"

#include <time.h>

#include "text/chat_request.h"
#include "text/chat_rewrites.h"
#include "text/jinja/evaluate.h"

static const char chatml[] = "{% for message in messages %}"
                             "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
                             "{% endfor %}"
                             "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

#define MEGABYTE          ((uint64_t)1 << 20)
#define MAX_REQUEST_BYTES (256 * MEGABYTE)

str infer_chat_text(const char *data, size_t length) {
    return str_without_bom(data ? (str){data, length} : str_from(""));
}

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
    bool may_retry;    /* the template ran and failed, but other messages might get through */
    infer_error fault;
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
    str source = choose_source(j, a, &variables);
    const reasoning_style *style = infer_reasoning_style_of(source);
    infer_chat_adapt(j, &variables,
                     a->rewrites | (style && a->rewrites & ADAPT_REQUEST ? style->rewrites : 0));
    const node *statements = infer_jinja_parse(j, infer_chat_text(source.data, source.length));
    a->may_retry = true;
    copy_out(j, a->out, infer_jinja_render(j, statements, variables));
    a->out->reasoning_style = style;
}

static infer_status run_attempt(attempt *a, const infer_allocator *allocator) {
    jinja j = {.arena.allocator = allocator, .error = &a->fault, .line = 1};
    TRY(choose_limits(&j.limits, a->chat, &a->fault));
    j.unix_time = a->chat->unix_time ? a->chat->unix_time : (int64_t)time(NULL);
    const infer_status status = infer_jinja_protect(&j, render, a);
    a->may_retry &= status == INFER_ERROR_TEMPLATE && !j.is_final;
    return status;
}

void infer_chat_release(rendered_chat *prompt, const infer_allocator *allocator) {
    infer_release(allocator, prompt->text);
    infer_release(allocator, prompt->from_template);
    *prompt = (rendered_chat){0};
}

enum {
    N_ATTEMPTS = 4,
    FOR_ANY_TEMPLATE = ADAPT_FIELDS | ADAPT_MESSAGES,
    FOR_A_CLIENT = FOR_ANY_TEMPLATE | ADAPT_REQUEST
};

/* Tries each set of rewrites until the template accepts one. If none helps, the first error stands. A final
 * fault ends the attempts, since a later one could give a prompt that is not jinja2's. */
static infer_status render_somehow(rendered_chat *out, const chat_format *format, const infer_chat *chat,
                                   const unsigned rewrites[N_ATTEMPTS], const infer_allocator *allocator,
                                   infer_error *error) {
    infer_error reported = {0};
    for (size_t i = 0; i < N_ATTEMPTS; i++) {
        attempt a = {out, format, chat, rewrites[i]};
        if (run_attempt(&a, allocator) == INFER_OK)
            return INFER_OK;
        if (i == 0 || !a.may_retry)
            reported = a.fault;
        if (!a.may_retry)
            break;
    }
    if (error)
        *error = reported;
    return reported.status;
}

typedef struct template_habits {
    const call_format *call_format;
    unsigned rewrites; /* under which it writes a call properly */
} template_habits;

/* A template may garble a call without failing, so it is shown a sample in each form until it writes that in
 * a known format. */
static infer_status study_template(template_habits *out, const chat_format *format, const infer_chat *chat,
                                   const infer_allocator *allocator, infer_error *error) {
    static const unsigned forms[] = {ADAPT_ARGUMENTS, 0, ADAPT_ARGUMENTS | ADAPT_CALLS_ALONE,
                                     ADAPT_CALLS_ALONE};
    const infer_chat sample = {.request_json = infer_sample_call_request,
                               .request_json_length = strlen(infer_sample_call_request),
                               .template_source = chat->template_source,
                               .template_source_length = chat->template_source_length,
                               .unix_time = chat->unix_time};
    *out = (template_habits){NULL, FOR_A_CLIENT | ADAPT_ARGUMENTS};
    for (size_t i = 0; i < COUNT(forms) && !out->call_format; i++) {
        rendered_chat prompt = {0};
        attempt a = {&prompt, format, &sample, FOR_A_CLIENT | forms[i]};
        const infer_status status = run_attempt(&a, allocator);
        if (status == INFER_ERROR_MEMORY)
            return FAIL_MEMORY(error, "the prompt");
        if (status != INFER_OK && !a.may_retry)
            break;
        const str text = {prompt.text, prompt.length};
        out->call_format = infer_call_format_of(text);
        if (out->call_format)
            out->rewrites = a.rewrites | out->call_format->rewrites;
        else if (infer_sample_call_is_misprinted(text))
            out->rewrites = FOR_A_CLIENT;
        infer_chat_release(&prompt, allocator);
    }
    return INFER_OK;
}

infer_status infer_chat_render(rendered_chat *out, const chat_format *format, const infer_chat *chat,
                               const infer_allocator *allocator, infer_error *error) {
    /* Whatever transformers renders comes out the same. Some templates need null content, and some need
     * arguments as strings. */
    static const unsigned faithful[N_ATTEMPTS] = {ADAPT_FIELDS, 0, FOR_ANY_TEMPLATE | ADAPT_ARGUMENTS,
                                                  FOR_ANY_TEMPLATE};
    *out = (rendered_chat){0};
    if (!(chat->flags & INFER_CHAT_OPENAI))
        return render_somehow(out, format, chat, faithful, allocator, error);

    template_habits habits;
    TRY(study_template(&habits, format, chat, allocator, error));
    const unsigned helpful[N_ATTEMPTS] = {habits.rewrites, habits.rewrites | ADAPT_TOOLS,
                                          habits.rewrites & ~ADAPT_ARGUMENTS, ADAPT_FIELDS};
    TRY(render_somehow(out, format, chat, helpful, allocator, error));
    out->call_format = habits.call_format;
    return INFER_OK;
}
