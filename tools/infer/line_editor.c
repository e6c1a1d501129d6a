#include "line_editor.h"

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <wchar.h>

#include "base/error.h"
#include "base/memory.h"

/* Bracketed paste: once asked, a terminal wraps pasted text in two marks. */
#define PASTE_ON    "\033[?2004h"
#define PASTE_OFF   "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END   "\033[201~"

enum {
    HISTORY_ENTRIES = 1000,
    CTRL_C = 3
};

struct line_editor {
    EditLine *line;
    History *history;
    str_buffer message;
    bool marks_pastes;
    bool is_continued; /* the line being read is not the message's first */
    bool is_interrupted;
};

static line_editor *editor_of(EditLine *line) {
    line_editor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor;
}

static char *prompt_text(EditLine *line) {
    return editor_of(line)->is_continued ? ". " : "> ";
}

/* While editing, Ctrl-C is a key. As a signal it would be lost if it came between two reads. */
static unsigned char drop_message(EditLine *line, wint_t key) {
    (void)key;
    editor_of(line)->is_interrupted = true;
    return CC_EOF;
}

/* That turns off all the terminal's signal keys, so Ctrl-Z sends its own. */
static unsigned char suspend(EditLine *line, wint_t key) {
    (void)line;
    (void)key;
    kill(0, SIGTSTP);
    return CC_REDISPLAY;
}

/* Bound to PASTE_START. What follows is text and not keys, so a line break in it does not send the line. */
static unsigned char insert_paste(EditLine *line, wint_t key) {
    (void)key;
    static const wchar_t end[] = L"" PASTE_END;
    size_t n_matched = 0;
    wchar_t c, previous = 0;
    while (end[n_matched] && el_wgetc(line, &c) == 1) {
        if (c == CTRL_C)
            return drop_message(line, c);
        if (c == end[n_matched]) {
            n_matched++;
            continue;
        }
        n_matched = c == end[0];
        /* The terminal driver may have swapped CR and LF, so either order is one line break. */
        bool is_break = c == '\r' || c == '\n';
        bool ends_pair = is_break && previous == (c == '\r' ? '\n' : '\r');
        if (!n_matched && !ends_pair)
            el_winsertstr(line, (wchar_t[]){is_break ? '\n' : c, 0});
        previous = ends_pair ? 0 : c;
    }
    return CC_REFRESH;
}

/* libedit decodes keys by the locale, and would drop all but ASCII in the "C" locale of a bare container. */
static void use_utf8_locale(void) {
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
}

infer_status line_editor_create(line_editor **out, infer_error *error) {
    use_utf8_locale();
    line_editor *editor = *out = infer_alloc(NULL, 1, sizeof *editor);
    if (!editor || !(editor->history = history_init()) ||
        !(editor->line = el_init("infer", stdin, stderr, stderr))) {
        line_editor_free(editor);
        *out = NULL;
        return FAIL_MEMORY(error, "the line editor");
    }
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_ENTRIES);
    history(editor->history, &event, H_SETUNIQUE, 1);

    EditLine *line = editor->line;
    el_set(line, EL_CLIENTDATA, editor);
    el_set(line, EL_PROMPT, prompt_text);
    el_set(line, EL_EDITOR, "emacs");
    el_set(line, EL_SIGNAL, 1);
    el_set(line, EL_HIST, history, editor->history);
    el_wset(line, EL_ADDFN, L"insert-paste", L"Insert a bracketed paste", insert_paste);
    el_set(line, EL_BIND, PASTE_START, "insert-paste", NULL);
    el_wset(line, EL_ADDFN, L"drop-message", L"Drop the message", drop_message);
    el_set(line, EL_SETTY, "-d", "-isig", NULL);
    el_set(line, EL_BIND, "^C", "drop-message", NULL);
    el_wset(line, EL_ADDFN, L"suspend", L"Suspend the job", suspend);
    el_set(line, EL_BIND, "^Z", "suspend", NULL);
    el_set(line, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    el_set(line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(line, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_source(line, NULL);

    const char *terminal = getenv("TERM");
    editor->marks_pastes = isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
    return INFER_OK;
}

void line_editor_free(line_editor *editor) {
    if (!editor)
        return;
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    infer_str_release(&editor->message);
    infer_release(NULL, editor);
}

/* Without its newline. The data is NULL if there is no line; `is_interrupted` then says why. */
static str read_line(line_editor *editor) {
    if (editor->marks_pastes)
        fputs(PASTE_ON, stderr);
    int count;
    errno = 0;
    editor->is_interrupted = false;
    const char *text = el_gets(editor->line, &count);
    editor->is_interrupted |= !text && errno == EINTR;
    if (editor->marks_pastes)
        fputs(PASTE_OFF, stderr);
    if (!text)
        return (str){0};
    str line = str_from(text);
    line.length -= str_ends_with(line, str_from("\n"));
    return line;
}

infer_status line_editor_read(str *message, line_editor *editor, infer_error *error) {
    str_buffer *text = &editor->message;
    text->length = 0;
    editor->is_continued = false;
    do {
        str line = read_line(editor);
        if (!line.data) {
            fputc('\n', stderr);
            *message = (str){editor->is_interrupted ? "" : NULL, 0};
            return INFER_OK;
        }
        if (!infer_str_append(text, line.data, line.length))
            return FAIL_MEMORY(error, "the message");
        editor->is_continued = str_ends_with(line, str_from("\\"));
        if (editor->is_continued)
            text->data[text->length - 1] = '\n';
    } while (editor->is_continued);

    HistEvent event;
    if (text->length > 0)
        history(editor->history, &event, H_ENTER, text->data);
    *message = (str){text->data, text->length};
    return INFER_OK;
}
