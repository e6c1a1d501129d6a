/* Command lines, parsed and documented from tables.
 *
 *     static const flag compute_flags[] = {
 *         {"-t --threads", "N", "threads to use", FLAG_INT, offsetof(compute, n_threads), 1, 1024},
 *         {NULL},
 *     };
 *
 * Flags may stand anywhere among the positional arguments, and "--" ends them. A value follows its flag as
 * the next argument or after "=". In a long flag "_" serves as "-". The last of a repeated flag wins, unless
 * it is a list. A field whose flag is not given is left alone, so preset the defaults.
 *
 * Two first arguments serve an installation. "--man" prints a man page. "--complete WORD..." prints, as lines
 * of "CANDIDATE<tab>DESCRIPTION", what the last word may become; where that is nothing, a shell offers files.
 */
#ifndef INFER_TOOLS_FLAGS_H
#define INFER_TOOLS_FLAGS_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "base/error.h"

enum {
    EXIT_USAGE = 2,
    FLAGS_PARSED = -1 /* not an exit status: go on */
};

/* Each comment names the type of the field. */
typedef enum flag_kind {
    FLAG_SWITCH, /* bool: takes no value, and sets it to true */
    FLAG_TEXT,   /* const char * */
    FLAG_LIST,   /* flag_list: each use adds an item */
    FLAG_INT,    /* int32_t */
    FLAG_INT64,  /* int64_t */
    FLAG_FLOAT,  /* float: finite */
    FLAG_CHOICE, /* const char *: one of the words of `value_name`, which is spelled "a|b|c" */
    FLAG_IGNORED /* no field: takes a value if it has a `value_name` */
} flag_kind;

typedef struct flag {
    const char *names;      /* separated by spaces */
    const char *value_name; /* in brackets, as in "[on|off]", it is a choice that may be left out */
    const char *help;       /* NULL hides the flag from --help */
    flag_kind kind;
    size_t offset;   /* of the field in its group's `values` */
    double min, max; /* of a number; both 0: whatever the field holds */
} flag;

/* The items point into argv. */
typedef struct flag_list {
    const char **items;
    size_t n_items, capacity;
} flag_list;

typedef struct flag_group {
    const char *title; /* its heading in --help */
    const flag *flags; /* ends with {NULL} */
    void *values;
} flag_group;

/* Flags of another program that stay unknown here, and what to tell those who try them. */
typedef struct flag_advice {
    const char *names; /* separated by spaces */
    const char *text;
} flag_advice;

typedef struct flag_command {
    const char *name;     /* "infer bench" */
    const char *synopsis; /* what follows the name in the usage line */
    const char *about;    /* printed as it is before the flags; may be NULL */
    const char *epilogue; /* likewise after them */
    const flag_group *groups;
    size_t n_groups;
    size_t max_positionals;
    const flag_advice *advice; /* ends with {NULL}; may be NULL */
    flag_list positionals;     /* filled in by parsing */
} flag_command;

/* Parses argv[1] onward. Returns FLAGS_PARSED, or else the status to exit with: 0 after printing -h, --help
 * or --version, EXIT_USAGE after printing what is wrong. Call infer_flags_release in every case. */
int infer_flags_parse(flag_command *command, int argc, char **argv);

/* Frees the positionals and the FLAG_LIST fields. */
void infer_flags_release(flag_command *command);

/* Prints "NAME: MESSAGE (see NAME --help)" as one line on stderr, and returns EXIT_USAGE. */
int infer_usage_error(const flag_command *command, const char *format, ...) PRINTF_LIKE(2);

/* Whether a FLAG_TEXT or FLAG_CHOICE was given, and as this word. */
static inline bool flag_is(const char *given, const char *word) {
    return given && strcmp(given, word) == 0;
}

/* A whole decimal number in [min, max]. */
bool infer_parse_int(int64_t *out, const char *text, int64_t min, int64_t max);

/* Edits between two words, ignoring case; a swap of neighbours is one. For suggestions. */
size_t infer_edit_distance(const char *a, const char *b);

#endif
