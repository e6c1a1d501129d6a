/* infer -m MODEL -p PROMPT: gathers the prompt and the settings, then answers once or starts the chat. */
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "command.h"
#include "constraint_flags.h"
#include "draft_flags.h"
#include "input.h"
#include "output.h"
#include "prompt_cache.h"
#include "sampling_flags.h"
#include "session.h"
#include "template_flags.h"

enum {
    STDIN_WAIT_MS = 300,
    MAX_UNSAVED_TOKENS = 16 /* are sooner read again than a whole cache is written */
};

typedef struct generation {
    const char *prompt_text, *prompt_path, *system_text, *system_path;
    bool is_raw, is_interactive, escapes_files, no_escape;
    bool json, shows_control, ignores_eos, no_speed;
    int32_t max_tokens;
    flag_list stops;
    sampling_flags sampling;
    template_flags template;
    constraint_flags constraint;
    draft_flags draft;
    prompt_cache cache;
    bool caches_reply;

    str_buffer prompt, system; /* the data of one that was not given is NULL */
    session session;
    infer_prompt *tokenized;
    reply reply;
} generation;

#define FIELD(name) offsetof(generation, name)

static const flag prompt_flags[] = {
    {"-p --prompt", "TEXT", "the prompt; it follows the text of -f or of piped stdin", FLAG_TEXT,
     FIELD(prompt_text)},
    {"-f --file", "FILE", "read the prompt from a file; - is stdin", FLAG_TEXT, FIELD(prompt_path)},
    {"-sys --system-prompt", "TEXT", "the system prompt", FLAG_TEXT, FIELD(system_text)},
    {"-sysf --system-prompt-file", "FILE", "read it from a file", FLAG_TEXT, FIELD(system_path)},
    {"--raw -no-cnv --no-conversation", NULL, "continue plain text, without the chat template", FLAG_SWITCH,
     FIELD(is_raw)},
    {"-i --interactive -cnv --conversation", NULL, "on a terminal, go on to a chat after the prompt",
     FLAG_SWITCH, FIELD(is_interactive)},
    {"-st --single-turn", NULL, "end a chat after its first reply", FLAG_SWITCH,
     FIELD(session.is_single_turn)},
    {"--no-escape", NULL, "leave \\n, \\t and the like in -p, -sys and --stop as they are", FLAG_SWITCH,
     FIELD(no_escape)},
    {"-e --escape", NULL, "expand them in files and stdin too", FLAG_SWITCH, FIELD(escapes_files)},
    {"--prompt-cache", "FILE", "keep the prompt's cache there, to start from it next time", FLAG_TEXT,
     FIELD(cache.path)},
    {"--prompt-cache-ro", NULL, "never write that file", FLAG_SWITCH, FIELD(cache.is_read_only)},
    {"--prompt-cache-all", NULL, "save the reply's cache there too", FLAG_SWITCH, FIELD(caches_reply)},
    {NULL},
};

static const flag reply_flags[] = {
    {"-n --predict --n-predict", "N", "most tokens to generate (default: -1, no limit)", FLAG_INT,
     FIELD(max_tokens), -2, INT32_MAX},
    {"--stop -r --reverse-prompt", "TEXT", "end the reply before this text; may be repeated", FLAG_LIST,
     FIELD(stops)},
    {"--ignore-eos", NULL, "go on past end-of-generation tokens", FLAG_SWITCH, FIELD(ignores_eos)},
    {"-sp --special", NULL, "print control tokens too", FLAG_SWITCH, FIELD(shows_control)},
    {"--json", NULL, "print one object: text, tokens, finish_reason, timings", FLAG_SWITCH, FIELD(json)},
    {"--no-perf", NULL, "omit the line of statistics", FLAG_SWITCH, FIELD(no_speed)},
    {"--no-display-prompt --no-context-shift --simple-io", NULL, NULL, FLAG_IGNORED},
    {NULL},
};

/* ---- The prompt ---- */

static str text_of(const str_buffer *buffer) {
    return (str){buffer->data, buffer->length};
}

/* The file, a blank line and the argument. Either may be NULL. */
static infer_status gather_text(str_buffer *out, const generation *g, const char *path, const char *argument,
                                infer_error *error) {
    if (path) {
        TRY(infer_input_read_prompt(out, path, error));
        if (g->escapes_files && !g->no_escape)
            out->length = input_expand_escapes(out->data, out->length);
    }
    if (argument && *argument && out->length > 0)
        TRY(input_append_argument(out, "\n\n", false, error));
    return argument ? input_append_argument(out, argument, !g->no_escape, error) : INFER_OK;
}

/* Whether stdin, beside -p, is meant for us, as in `git diff | infer -p "Review this"`. It is not if it is a
 * file that a `while read` loop is part way through. Nor can we wait long for a pipe: many parents hand down
 * one that they never write to or close. */
static bool stdin_adds_to_prompt(bool *gave_up) {
    if (isatty(STDIN_FILENO) || lseek(STDIN_FILENO, 0, SEEK_CUR) > 0)
        return false;
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    *gave_up = poll(&input, 1, STDIN_WAIT_MS) == 0;
    /* nohup leaves a stdin that is ready but not open for reading. */
    return input.revents & POLLIN && read(STDIN_FILENO, &input, 0) == 0;
}

static infer_status gather_prompt(bool *gave_up_on_stdin, generation *g, infer_error *error) {
    const char *path = g->prompt_path;
    if (!path && (g->prompt_text ? stdin_adds_to_prompt(gave_up_on_stdin) : !isatty(STDIN_FILENO)))
        path = "-";
    TRY(gather_text(&g->system, g, g->system_path, g->system_text, error));
    TRY(gather_text(&g->prompt, g, path, g->prompt_text, error));
    if (g->prompt_text || g->prompt.length > 0)
        return INFER_OK;
    if (g->prompt_path)
        return FAIL(error, INFER_ERROR_FORMAT, "%s is empty, so there is no prompt", infer_input_name(path));
    if (path || g->is_raw || g->json)
        return FAIL(error, INFER_ERROR_ARGUMENT, "no prompt: give -p TEXT or -f FILE, or pipe one in");
    return INFER_OK; /* the chat will ask for one */
}

static infer_status tokenize_prompt(generation *g, infer_error *error) {
    const session *s = &g->session;
    if (!g->is_raw && (s->chat.template_source || infer_model_get_info(s->model)->chat_template)) {
        const infer_message messages[] = {{"system", g->system.data, g->system.length},
                                          {"user", g->prompt.data, g->prompt.length}};
        size_t first = g->system.data ? 0 : 1;
        return session_render(&g->tokenized, s, messages + first, 2 - first, error);
    }
    /* Plain text has no roles, so a system prompt simply comes first. */
    str text = text_of(&g->prompt);
    if (g->system.length > 0) {
        if (!infer_str_append(&g->system, "\n\n", 2) || !infer_str_append(&g->system, text.data, text.length))
            return FAIL_MEMORY(error, "the prompt");
        text = text_of(&g->system);
    }
    return infer_prompt_from_text(&g->tokenized, s->model, text.data, text.length, INFER_TEXT_PARSE_CONTROL,
                                  error);
}

/* ---- The settings ---- */

static infer_status prepare_request(infer_request *request, generation *g, infer_error *error) {
    for (size_t i = 0; i < g->stops.n_items; i++) {
        char *stop = (char *)g->stops.items[i]; /* it lies in argv, which is writable */
        if (!g->no_escape)
            input_expand_escapes(stop, strlen(stop));
        if (!*stop)
            return FAIL(error, INFER_ERROR_ARGUMENT, "--stop cannot be empty");
    }
    *request = (infer_request){
        .size = sizeof *request,
        .stops = g->stops.items,
        .n_stops = g->stops.n_items,
        .max_tokens = g->max_tokens > 0 ? g->max_tokens : 0,
        .flags = (g->max_tokens == 0 ? INFER_REQUEST_PROMPT_ONLY : 0) |
                 (g->ignores_eos ? INFER_REQUEST_IGNORE_EOS : 0) |
                 (g->shows_control ? INFER_REQUEST_SHOW_CONTROL : 0),
    };
    return INFER_OK;
}

/* ---- The reply ---- */

static double milliseconds_each(double per_second) {
    return per_second > 0 ? 1000 / per_second : 0;
}

/* The fields of llama.cpp's server. */
static json_t *timings_json(const reply *reply) {
    double prompt_speed = reply_prompt_speed(reply), generation_speed = reply_generation_speed(reply);
    // clang-format off
    return json_pack("{si si sf sf sf sI sf sf sf si si}",
                     "cache_n", reply->n_cached_tokens,
                     "prompt_n", reply->n_prompt_tokens - reply->n_cached_tokens,
                     "prompt_ms", 1000 * reply->prompt_seconds,
                     "prompt_per_token_ms", milliseconds_each(prompt_speed),
                     "prompt_per_second", prompt_speed,
                     "predicted_n", (json_int_t)reply->n_tokens,
                     "predicted_ms", 1000 * reply->generation_seconds,
                     "predicted_per_token_ms", milliseconds_each(generation_speed),
                     "predicted_per_second", generation_speed,
                     "draft_n", reply->n_drafted_tokens,
                     "draft_accepted", reply->n_accepted_tokens);
    // clang-format on
}

static infer_status print_json(const reply *reply, uint64_t seed, infer_error *error) {
    json_t *tokens = json_array(), *object = json_object();
    for (size_t i = 0; i < reply->n_tokens; i++)
        output_json_append(&tokens, json_integer(reply->tokens[i]));
    output_json_set(&object, "text", output_json_string(text_of(&reply->text)));
    output_json_set(&object, "tokens", tokens);
    output_json_set(&object, "finish_reason",
                    json_string(reply->finish_reason == INFER_FINISH_STOP ? "stop" : "length"));
    output_json_set(&object, "seed", json_integer((json_int_t)seed));
    output_json_set(&object, "timings", timings_json(reply));
    return output_json(object, error);
}

/* Before the reply, which might evict some of it or be interrupted. */
static infer_status cache_prompt(generation *g, infer_error *error) {
    if (!g->cache.path || g->cache.is_read_only)
        return INFER_OK;
    TRY(session_read_prompt(&g->reply, &g->session, g->tokenized, error));
    size_t n_tokens;
    infer_prompt_tokens(&n_tokens, g->tokenized);
    const size_t n_cached = (size_t)g->reply.n_cached_tokens;
    const bool has_news = g->reply.was_read && (n_cached == 0 || n_tokens - n_cached > MAX_UNSAVED_TOKENS);
    return has_news ? prompt_cache_save(&g->cache, g->session.engine, error) : INFER_OK;
}

static infer_status answer_once(generation *g, infer_error *error) {
    session *s = &g->session;
    TRY(tokenize_prompt(g, error));
    TRY(cache_prompt(g, error));
    TRY(session_reply(&g->reply, s, g->tokenized, NULL, error));
    if (g->json)
        return print_json(&g->reply, s->sampling.seed, error);
    if (session_ran_out_of_context(s, &g->reply))
        output_note("the reply is cut short: the context of %d tokens is full (-c sets it)",
                    infer_model_get_info(s->model)->context_length);
    return INFER_OK;
}

static infer_status generate(void *state, model_flags *model, infer_error *error) {
    generation *g = state;
    session *s = &g->session;
    if (g->is_raw && (g->template.path || g->template.variables_json))
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "--raw uses no chat template; drop it or the template flags");
    TRY(prepare_request(&s->request, g, error));
    TRY(constraint_flags_settle(&g->constraint, error));
    TRY(draft_flags_settle(&g->draft, model, error));
    g->template.thinks_only_if_asked = g->constraint.source.data != NULL; /* it leaves no room for that */
    TRY(template_flags_apply(&s->chat, &g->template, error));
    bool gave_up_on_stdin = false;
    TRY(gather_prompt(&gave_up_on_stdin, g, error));

    TRY(draft_flags_load_model(&s->draft_model, &g->draft, model, error));
    TRY(command_load_model(&s->model, model, 0, error));
    s->request.adapters = model->adapters.items;
    s->request.n_adapters = model->adapters.count;
    TRY(sampling_flags_apply(&s->sampling, &g->sampling, s->model, error));
    sampling_translate(&s->sampling);
    TRY(constraint_flags_apply(&s->request, &s->sampling, &g->constraint, s->model, error));
    infer_engine_options options = command_engine_options(model);
    draft_flags_apply(&options, &g->draft, s->draft_model);
    TRY(infer_engine_create(&s->engine, s->model, &options, error));
    TRY(prompt_cache_load(&g->cache, s->engine, error));
    s->is_endless = model->cache.is_endless;
    s->streams = !g->json;
    s->shows_speed = !g->json && !g->no_speed;

    bool may_chat = isatty(STDIN_FILENO) && !g->is_raw && !g->json && !s->is_single_turn;
    if (!g->prompt.data || (g->is_interactive && may_chat)) {
        TRY(session_chat(s, text_of(&g->system), text_of(&g->prompt), error));
        return prompt_cache_save(&g->cache, s->engine, error);
    }
    TRY(answer_once(g, error));
    if (g->caches_reply)
        TRY(prompt_cache_save(&g->cache, s->engine, error));
    if (gave_up_on_stdin)
        output_note("stdin was silent for %d ms, so the prompt is -p alone; add '-f -' to wait for it, or "
                    "'</dev/null' not to",
                    STDIN_WAIT_MS);
    return INFER_OK;
}

int generate_main(int argc, char **argv, const char *about) {
    generation g = {
        .max_tokens = -1,
        .sampling = sampling_flags_unset(),
        .template = template_flags_unset(),
        .draft.max_tokens = -1,
    };
    const command generate_command = {
        .name = "infer",
        .synopsis = "(-m FILE | -hf REPO) [-p TEXT] [flags]",
        .about = about,
        .groups = {{"Prompt", prompt_flags, &g},
                   {"Reply", reply_flags, &g},
                   {"Sampling (defaults apply unless the model's file recommends others)",
                    sampling_flag_table, &g.sampling},
                   {"Constraints", constraint_flag_table, &g.constraint},
                   {"Chat template", template_flag_table, &g.template},
                   {"Speculative decoding (the reply stays the same)", draft_flag_table, &g.draft}},
        .run = generate,
    };
    int exit_status = command_main(&generate_command, argc, argv);
    reply_release(&g.reply);
    infer_prompt_free(g.tokenized);
    infer_engine_free(g.session.engine);
    constraint_flags_release(&g.constraint);
    infer_model_free(g.session.model);
    infer_model_free(g.session.draft_model);
    template_flags_release(&g.template);
    infer_str_release(&g.system);
    infer_str_release(&g.prompt);
    return exit_status;
}
