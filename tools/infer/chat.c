/* The terminal chat. Each turn submits the whole conversation, rendered anew, because templates rewrite
 * earlier turns; the engine finds by itself how much of it is already cached. */
#include <stdio.h>

#include "base/memory.h"
#include "line_editor.h"
#include "output.h"
#include "session.h"

typedef struct conversation {
    session *session;
    line_editor *editor;
    infer_message *messages; /* owns their contents */
    size_t n_messages, capacity;
    size_t n_pinned; /* the system prompt, which no command removes */
    bool has_ended;
} conversation;

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = 1;
}

/* Ctrl-C must break off the editor's wait for a key, but not a write of the reply. */
static void catch_interrupts(int flags) {
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt, .sa_flags = flags}, NULL);
    interrupted = 0;
}

static infer_status add_message(conversation *c, const char *role, str text, infer_error *error) {
    str_buffer copy = {0};
    if (!infer_reserve(NULL, &c->messages, &c->capacity, c->n_messages + 1, sizeof *c->messages) ||
        !infer_str_append(&copy, text.data, text.length))
        return FAIL_MEMORY(error, "the conversation");
    c->messages[c->n_messages++] = (infer_message){role, copy.data, copy.length};
    return INFER_OK;
}

static void keep_messages(conversation *c, size_t n_kept) {
    while (c->n_messages > n_kept)
        infer_release(NULL, (void *)c->messages[--c->n_messages].content);
}

/* ---- Turns ---- */

#define WAYS_OUT "/undo drops the last exchange, and /clear all of them"

static infer_status answer(reply *reply, conversation *c, str text, infer_error *error) {
    TRY(add_message(c, "user", text, error));
    infer_prompt *prompt;
    TRY(session_render(&prompt, c->session, c->messages, c->n_messages, error));
    catch_interrupts(SA_RESTART);
    infer_status status = session_reply(reply, c->session, prompt, &interrupted, error);
    infer_prompt_free(prompt);
    TRY(status);
    c->session->sampling.seed++; /* so that asking again after /undo can give another answer */
    return add_message(c, "assistant", (str){reply->text.data, reply->text.length}, error);
}

/* A turn that fails leaves the conversation as it was. Only losing the output ends the chat. */
static infer_status take_turn(conversation *c, str text, infer_error *error) {
    size_t n_before = c->n_messages;
    reply reply = {0};
    infer_status status = answer(&reply, c, text, error);
    bool is_fatal = status == INFER_ERROR_IO || status == INFER_ERROR_CANCELLED;

    if (status == INFER_ERROR_CONTEXT && n_before > c->n_pinned)
        output_note("%s. The chat is kept without this message; " WAYS_OUT, error->message);
    else if (status != INFER_OK && !is_fatal)
        output_note("%s", error->message);
    else if (status == INFER_OK && reply.finish_reason == INFER_FINISH_NONE)
        fputs(reply.text.length ? "[stopped]\n" : "\n[stopped]\n", stderr);
    else if (session_ran_out_of_context(c->session, &reply))
        output_note("the context of %d tokens is full; " WAYS_OUT,
                    infer_model_get_info(c->session->model)->context_length);

    if (status != INFER_OK || (reply.finish_reason == INFER_FINISH_NONE && reply.text.length == 0))
        keep_messages(c, n_before);
    else
        c->has_ended = c->session->is_single_turn;
    reply_release(&reply);
    return is_fatal ? status : INFER_OK;
}

/* ---- Slash commands ---- */

static void clear_chat(conversation *c) {
    keep_messages(c, c->n_pinned);
    fputs("The chat is cleared.\n", stderr);
}

static void undo_exchange(conversation *c) {
    bool has_exchange = c->n_messages > c->n_pinned;
    if (has_exchange)
        keep_messages(c, c->n_messages - 2);
    fputs(has_exchange ? "The last exchange is dropped.\n" : "There is nothing to undo.\n", stderr);
}

static void end_chat(conversation *c) {
    c->has_ended = true;
}

static void show_help(conversation *c);

static const struct slash_command {
    const char *name, *help;
    void (*run)(conversation *c);
} slash_commands[] = {
    {"/clear", "forget the conversation, but not the system prompt", clear_chat},
    {"/undo", "forget the last message and its reply", undo_exchange},
    {"/exit", "leave, as Ctrl-D does", end_chat},
    {"/quit", NULL, end_chat},
    {"/help", "show this", show_help},
};

static void show_help(conversation *c) {
    (void)c;
    for (size_t i = 0; i < COUNT(slash_commands); i++)
        if (slash_commands[i].help)
            fprintf(stderr, "%-8s%s\n", slash_commands[i].name, slash_commands[i].help);
    fputs("A \\ at the end of a line continues the message. Ctrl-C stops a reply.\n", stderr);
}

/* A command is a slash and one word, so that a message may start with a path or with "/no_think". */
static bool run_slash_command(conversation *c, str line) {
    str word = {line.data, 1 + strspn(line.data + 1, "abcdefghijklmnopqrstuvwxyz")};
    if (line.data[0] != '/' || word.length + strspn(line.data + word.length, " ") != line.length)
        return false;
    for (size_t i = 0; i < COUNT(slash_commands); i++)
        if (str_is(word, slash_commands[i].name)) {
            slash_commands[i].run(c);
            return true;
        }
    output_note("unknown command %.*s; /help lists them", STR_ARGS(word));
    return true;
}

/* ---- The loop ---- */

static infer_status converse(conversation *c, str system_prompt, str first_message, infer_error *error) {
    if (system_prompt.data)
        TRY(add_message(c, "system", system_prompt, error));
    c->n_pinned = c->n_messages;
    TRY(line_editor_create(&c->editor, error));

    if (!c->session->chat.template_source && !infer_model_get_info(c->session->model)->chat_template)
        output_note("this model has no chat template, so ChatML is used; with -p it continues plain text");
    fputs("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands.\n", stderr);
    if (first_message.data)
        TRY(take_turn(c, first_message, error));

    while (!c->has_ended) {
        fputc('\n', stderr);
        catch_interrupts(0);
        str line;
        TRY(line_editor_read(&line, c->editor, error));
        if (!line.data)
            break;
        if (line.length > 0 && !run_slash_command(c, line))
            TRY(take_turn(c, line, error));
    }
    return INFER_OK;
}

infer_status session_chat(session *session, str system_prompt, str first_message, infer_error *error) {
    conversation c = {.session = session};
    infer_status status = converse(&c, system_prompt, first_message, error);
    line_editor_free(c.editor);
    keep_messages(&c, 0);
    infer_release(NULL, c.messages);
    return status;
}
