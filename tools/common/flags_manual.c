/* A command's help as a man page. */
#include <ctype.h>
#include <stdio.h>

#include "common/flags_private.h"

/* Left alone, troff would turn some of these into typographic marks, which a shell does not take. */
static void print_escaped(str text) {
    for (size_t i = 0; i < text.length; i++) {
        switch (text.data[i]) {
        case '\\': fputs("\\e", stdout); break;
        case '-': fputs("\\-", stdout); break;
        case '\'': fputs("\\(aq", stdout); break;
        default: putchar(text.data[i]);
        }
    }
}

static void print_line(str text) {
    fputs("\\&", stdout); /* so that a leading dot starts no request */
    print_escaped(text);
    putchar('\n');
}

/* "infer bench" has the page infer-bench. */
static void print_page_name(const flag_command *command, int (*change_case)(int)) {
    for (const char *c = command->name; *c; c++) {
        if (*c == ' ')
            fputs("\\-", stdout);
        else
            putchar(change_case((unsigned char)*c));
    }
}

/* Prose is filled. Indented lines are tables, and keep their shape. */
static void print_text(const char *text) {
    bool is_table = false;
    while (text && *text) {
        const str line = {text, strcspn(text, "\n")};
        if (is_table != (text[0] == ' '))
            puts(is_table ? ".fi" : ".nf");
        is_table = text[0] == ' ';
        if (line.length == 0)
            puts(".PP");
        else
            print_line(line);
        text += line.length + (text[line.length] == '\n');
    }
    if (is_table)
        puts(".fi");
}

/* Without its full stop. The dot in "llama.cpp" ends nothing. */
static str first_sentence(const char *text) {
    size_t n = 0;
    while (text[n] && text[n] != '\n' && !(text[n] == '.' && !isgraph((unsigned char)text[n + 1])))
        n++;
    return (str){text, n};
}

static void print_head(const flag_command *command) {
    fputs(".TH ", stdout);
    print_page_name(command, toupper);
    puts(" 1 \"\" \"infer " INFER_VERSION "\"\n.nh\n.ad l\n.SH NAME");
    print_page_name(command, tolower);
    const char *about = command->about ? command->about : "";
    fputs(" \\- ", stdout);
    print_escaped(first_sentence(about));
    printf("\n.SH SYNOPSIS\n.B %s\n", command->name);
    print_line(str_from(command->synopsis));
}

static void print_flag(const flag *f) {
    const char *rest = f->names, *separator = ".TP\n";
    for (str name; (name = next_word(&rest, " ")).length > 0; separator = ", ") {
        printf("%s\\fB", separator);
        print_escaped(name);
        fputs("\\fR", stdout);
    }
    if (f->value_name) {
        fputs(" \\fI", stdout);
        print_escaped(str_from(f->value_name));
        fputs("\\fR", stdout);
    }
    putchar('\n');
    print_line(str_from(f->help));
}

static void print_title(const char *title) {
    printf(".SS \"%s\"\n", title);
}

void infer_flags_print_manual(const flag_command *command) {
    print_head(command);
    puts(".SH DESCRIPTION");
    print_text(command->about);
    puts(".SH OPTIONS");
    infer_flags_list(command, print_title, print_flag);
    if (command->epilogue) {
        puts(".SH NOTES");
        print_text(command->epilogue);
    }
}
