#include "common/flags.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "common/flags_private.h"
#include "common/process.h"

enum {
    HELP_COLUMN = 32,
    HELP_WIDTH = 100,
    MAX_WORD = 64 /* words are compared up to here for suggestions */
};

static const flag standard_flags[] = {
    {"-h --help", NULL, "show this text and exit", FLAG_IGNORED},
    {"--version", NULL, "show the version and exit", FLAG_IGNORED},
    {NULL},
};

flag_group infer_flags_group(const flag_command *command, size_t index) {
    return index < command->n_groups ? command->groups[index] : (flag_group){"Help", standard_flags};
}

/* ---- Help ---- */

static void print_flag(const flag *f) {
    int column = 0;
    const char *rest = f->names;
    for (str name; (name = next_word(&rest, " ")).length > 0;)
        column += printf("%s%.*s", column == 0 ? "  " : ", ", (int)name.length, name.data);
    if (f->value_name)
        column += printf(" %s", f->value_name);
    bool is_crowded = column + 2 > HELP_COLUMN;
    rest = f->help;
    for (str word; (word = next_word(&rest, " ")).length > 0; is_crowded = false) {
        if (is_crowded || column + 1 + (int)word.length > HELP_WIDTH) {
            putchar('\n');
            column = 0;
        }
        int gap = column < HELP_COLUMN ? HELP_COLUMN - column : 1;
        column += printf("%*s%.*s", gap, "", (int)word.length, word.data);
    }
    putchar('\n');
}

static void print_paragraph(const char *text) {
    if (text)
        printf("\n%s%s", text, str_ends_with(str_from(text), str_from("\n")) ? "" : "\n");
}

void infer_flags_list(const flag_command *command, void (*on_title)(const char *),
                      void (*on_flag)(const flag *)) {
    const char *heading = "";
    for (size_t i = 0; i <= command->n_groups; i++) {
        flag_group group = infer_flags_group(command, i);
        for (const flag *f = group.flags; f->names; f++) {
            if (!f->help)
                continue;
            if (group.title && strcmp(heading, group.title) != 0) {
                heading = group.title;
                on_title(heading);
            }
            on_flag(f);
        }
    }
}

static void print_title(const char *title) {
    printf("\n%s:\n", title);
}

static void print_help(const flag_command *command) {
    printf("Usage: %s %s\n", command->name, command->synopsis);
    print_paragraph(command->about);
    infer_flags_list(command, print_title, print_flag);
    print_paragraph(command->epilogue);
}

int infer_usage_error(const flag_command *command, const char *format, ...) {
    infer_error error;
    char message[sizeof error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    infer_error_set(&error, INFER_ERROR_ARGUMENT, "%s", message); /* makes it one printable line */
    fprintf(stderr, "%s: %s (see %s --help)\n", command->name, error.message, command->name);
    return EXIT_USAGE;
}

/* ---- Finding a flag, or the one that was meant ---- */

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

static bool same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

static size_t edit_distance(str a, str b) {
    size_t n_a = least(a.length, MAX_WORD), n_b = least(b.length, MAX_WORD);
    uint8_t edits[MAX_WORD + 1][MAX_WORD + 1]; /* between the first i letters of a and the first j of b */
    for (size_t i = 0; i <= n_a; i++) {
        for (size_t j = 0; j <= n_b; j++) {
            size_t best = i + j;
            if (i > 0 && j > 0)
                best = least(least(edits[i - 1][j], edits[i][j - 1]) + 1,
                             edits[i - 1][j - 1] + !same_letter(a.data[i - 1], b.data[j - 1]));
            if (i > 1 && j > 1 && same_letter(a.data[i - 1], b.data[j - 2]) &&
                same_letter(a.data[i - 2], b.data[j - 1]))
                best = least(best, edits[i - 2][j - 2] + 1);
            edits[i][j] = (uint8_t)best;
        }
    }
    return edits[n_a][n_b];
}

size_t infer_edit_distance(const char *a, const char *b) {
    return edit_distance(str_from(a), str_from(b));
}

static str without_dashes(str name) {
    while (name.length > 0 && name.data[0] == '-')
        name = (str){name.data + 1, name.length - 1};
    return name;
}

static bool spells(str typed, str name) {
    bool is_long = str_starts_with(name, str_from("--"));
    for (size_t i = 0; i < typed.length && i < name.length; i++)
        if (typed.data[i] != name.data[i] && !(is_long && typed.data[i] == '_' && name.data[i] == '-'))
            return false;
    return typed.length == name.length;
}

/* 0 for a match. Wrong dashes weigh least, and a name that is cut short or drawn out counts as one edit. */
static size_t mismatch(str typed, str name) {
    if (spells(typed, name))
        return 0;
    str a = without_dashes(typed), b = without_dashes(name);
    bool is_prefix = least(a.length, b.length) >= 3 && (str_starts_with(a, b) || str_starts_with(b, a));
    size_t n_edits = edit_distance(a, b);
    return 1 + 2 * (is_prefix ? least(n_edits, 1) : n_edits) +
           (typed.length - a.length != name.length - b.length);
}

typedef struct flag_match {
    const flag *flag;
    void *values;
    str name;
    size_t mismatch;
} flag_match;

static flag_match nearest_flag(const flag_command *command, str typed) {
    flag_match best = {standard_flags, .mismatch = SIZE_MAX};
    for (size_t i = 0; i <= command->n_groups; i++) {
        flag_group group = infer_flags_group(command, i);
        for (const flag *f = group.flags; f->names; f++) {
            const char *rest = f->names;
            for (str name; (name = next_word(&rest, " ")).length > 0;) {
                flag_match match = {f, group.values, name, mismatch(typed, name)};
                best = match.mismatch < best.mismatch ? match : best;
            }
        }
    }
    return best;
}

const flag *infer_flags_find(const flag_command *command, const char *typed) {
    flag_match match = nearest_flag(command, str_from(typed));
    return match.mismatch == 0 ? match.flag : NULL;
}

static int fail_unknown(const flag_command *command, str typed, flag_match nearest) {
    for (const flag_advice *advice = command->advice; advice && advice->names; advice++) {
        const char *rest = advice->names;
        for (str name; (name = next_word(&rest, " ")).length > 0;)
            if (spells(typed, name))
                return infer_usage_error(command, "unknown flag %.*s; %s", STR_ARGS(typed), advice->text);
    }
    size_t n_edits = (nearest.mismatch - 1) / 2;
    if (n_edits > 1 && n_edits > without_dashes(typed).length / 2)
        return infer_usage_error(command, "unknown flag %.*s", STR_ARGS(typed));
    return infer_usage_error(command, "unknown flag %.*s; did you mean %.*s?", STR_ARGS(typed),
                             STR_ARGS(nearest.name));
}

/* ---- Values ---- */

bool infer_parse_int(int64_t *out, const char *text, int64_t min, int64_t max) {
    char *end;
    errno = 0;
    long long value = strtoll(text, &end, 10);
    if (end == text || *end != '\0' || errno != 0 || value < min || value > max)
        return false;
    *out = value;
    return true;
}

static bool is_choice(const flag *f, const char *text) {
    const char *rest = f->value_name;
    for (str word; (word = next_word(&rest, "[|]")).length > 0;)
        if (str_is(word, text))
            return true;
    return false;
}

static int append(const flag_command *command, flag_list *list, const char *item) {
    if (!infer_reserve(NULL, &list->items, &list->capacity, list->n_items + 1, sizeof *list->items)) {
        fprintf(stderr, "%s: out of memory\n", command->name);
        return EXIT_FAILURE;
    }
    list->items[list->n_items++] = item;
    return FLAGS_PARSED;
}

static int store_int(void *field, const flag_command *command, const flag *f, str name, const char *text) {
    int64_t max = f->kind == FLAG_INT ? INT32_MAX : INT64_MAX, min = -max - 1, value;
    if (f->min != 0 || f->max != 0) {
        min = f->min > (double)min ? (int64_t)f->min : min;
        max = f->max < (double)max ? (int64_t)f->max : max;
    }
    if (!infer_parse_int(&value, text, min, max))
        return infer_usage_error(command,
                                 "%.*s needs a whole number from %" PRId64 " to %" PRId64 ", not \"%s\"",
                                 STR_ARGS(name), min, max, text);
    if (f->kind == FLAG_INT)
        *(int32_t *)field = (int32_t)value;
    else
        *(int64_t *)field = value;
    return FLAGS_PARSED;
}

static int store_float(float *field, const flag_command *command, const flag *f, str name, const char *text) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end != '\0' || !isfinite((float)value))
        return infer_usage_error(command, "%.*s needs a number, not \"%s\"", STR_ARGS(name), text);
    if ((f->min != 0 || f->max != 0) && (value < f->min || value > f->max))
        return infer_usage_error(command, "%.*s needs a number from %g to %g, not %s", STR_ARGS(name), f->min,
                                 f->max, text);
    *field = (float)value;
    return FLAGS_PARSED;
}

static int store(const flag_command *command, flag_match match, const char *text) {
    const flag *f = match.flag;
    void *field = (char *)match.values + f->offset;
    if (f->kind == FLAG_CHOICE && !is_choice(f, text))
        return infer_usage_error(command, "%.*s needs one of %s, not \"%s\"", STR_ARGS(match.name),
                                 f->value_name, text);
    switch (f->kind) {
    case FLAG_LIST: return append(command, field, text);
    case FLAG_INT:
    case FLAG_INT64: return store_int(field, command, f, match.name, text);
    case FLAG_FLOAT: return store_float(field, command, f, match.name, text);
    default: *(const char **)field = text; return FLAGS_PARSED;
    }
}

/* ---- Parsing ---- */

static int finish_printing(const flag_command *command) {
    infer_error error;
    const infer_status status = infer_flush_stdout(&error);
    if (status == INFER_OK || status == INFER_ERROR_CANCELLED)
        return EXIT_SUCCESS;
    fprintf(stderr, "%.*s: %s\n", (int)strcspn(command->name, " "), command->name, error.message);
    return EXIT_FAILURE;
}

static int answer_standard_flag(const flag_command *command, const flag *f) {
    if (f == standard_flags)
        print_help(command);
    else
        printf("%.*s %s\n", (int)strcspn(command->name, " "), command->name, INFER_VERSION);
    return finish_printing(command);
}

/* Parses the flag at argv[*at], and moves `at` to the last argument that it used. */
static int parse_flag(const flag_command *command, int argc, char **argv, int *at) {
    str typed = {argv[*at], strcspn(argv[*at], "=")};
    const char *value = typed.data[typed.length] == '=' ? typed.data + typed.length + 1 : NULL;
    flag_match match = nearest_flag(command, typed);
    if (match.mismatch > 0)
        return fail_unknown(command, typed, match);
    const flag *f = match.flag;
    if (f == &standard_flags[0] || f == &standard_flags[1])
        return answer_standard_flag(command, f);

    if (f->kind == FLAG_SWITCH || !f->value_name) {
        if (value)
            return infer_usage_error(command, "%.*s takes no value", STR_ARGS(typed));
        if (f->kind == FLAG_SWITCH)
            *(bool *)((char *)match.values + f->offset) = true;
        return FLAGS_PARSED;
    }
    bool is_optional = f->value_name[0] == '[';
    if (!value && *at + 1 < argc && (!is_optional || is_choice(f, argv[*at + 1])))
        value = argv[++*at];
    if (!value && !is_optional)
        return infer_usage_error(command, "%.*s needs a value, %s", STR_ARGS(typed), f->value_name);
    return value && f->kind != FLAG_IGNORED ? store(command, match, value) : FLAGS_PARSED;
}

/* Often it was meant as a second value, as in llama.cpp's older --lora-scaled FILE SCALE. */
static int fail_unexpected(const flag_command *command, char **argv, int at) {
    const flag *f = at > 2 ? infer_flags_find(command, argv[at - 2]) : NULL;
    if (!f || !f->value_name)
        return infer_usage_error(command, "unexpected argument \"%s\"", argv[at]);
    return infer_usage_error(command, "unexpected argument \"%s\"; %s takes one value, %s", argv[at],
                             argv[at - 2], f->value_name);
}

int infer_flags_parse(flag_command *command, int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--man") == 0) {
        infer_flags_print_manual(command);
        return finish_printing(command);
    }
    if (argc > 2 && strcmp(argv[1], "--complete") == 0) {
        infer_flags_print_completions(command, argv[argc - 2], argv[argc - 1]);
        return finish_printing(command);
    }
    bool flags_ended = false;
    int status = FLAGS_PARSED;
    for (int at = 1; at < argc && status == FLAGS_PARSED; at++) {
        const char *argument = argv[at];
        bool is_flag = !flags_ended && argument[0] == '-' && argument[1] != '\0';
        if (is_flag && strcmp(argument, "--") == 0)
            flags_ended = true;
        else if (is_flag)
            status = parse_flag(command, argc, argv, &at);
        else if (command->positionals.n_items < command->max_positionals)
            status = append(command, &command->positionals, argument);
        else
            status = fail_unexpected(command, argv, at);
    }
    return status;
}

static void release_list(flag_list *list) {
    infer_release(NULL, (void *)list->items);
    *list = (flag_list){0};
}

void infer_flags_release(flag_command *command) {
    release_list(&command->positionals);
    for (size_t i = 0; i < command->n_groups; i++)
        for (const flag *f = command->groups[i].flags; f->names; f++)
            if (f->kind == FLAG_LIST)
                release_list((flag_list *)((char *)command->groups[i].values + f->offset));
}
