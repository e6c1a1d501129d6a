/* The words that may finish what is being typed, for the scripts in tools/install/completions. */
#include <ctype.h>
#include <stdio.h>

#include "common/flags_private.h"

static void offer(str word, const char *description, const char *typed) {
    if (str_starts_with(word, str_from(typed)))
        printf("%.*s\t%s\n", STR_ARGS(word), description);
}

/* Among choices such as "N|all|auto", a word in capitals stands for something else. */
static void offer_choices(const flag *f, const char *typed) {
    const char *rest = strchr(f->value_name, '|') ? f->value_name : "";
    for (str word; (word = next_word(&rest, "[|]")).length > 0;)
        if (!isupper((unsigned char)word.data[0]))
            offer(word, "", typed);
}

static void offer_flags(const flag_command *command, const char *typed) {
    for (size_t i = 0; i <= command->n_groups; i++) {
        for (const flag *f = infer_flags_group(command, i).flags; f->names; f++) {
            const char *rest = f->help ? f->names : "";
            for (str name; (name = next_word(&rest, " ")).length > 0;)
                offer(name, f->help, typed);
        }
    }
}

void infer_flags_print_completions(const flag_command *command, const char *previous, const char *typed) {
    const flag *f = infer_flags_find(command, previous);
    const bool is_dashed = typed[0] == '-';
    if (f && f->value_name && !(f->value_name[0] == '[' && is_dashed))
        offer_choices(f, typed);
    else if (is_dashed)
        offer_flags(command, typed);
}
