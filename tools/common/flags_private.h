/* What the parser of command lines shares with the two other readers of its tables. */
#ifndef INFER_TOOLS_FLAGS_PRIVATE_H
#define INFER_TOOLS_FLAGS_PRIVATE_H

#include <string.h>

#include "base/str.h"
#include "common/flags.h"

/* The command's groups, and at index n_groups that of the standard flags. */
flag_group infer_flags_group(const flag_command *command, size_t index);

/* The flag that the parser would take `typed` for, or NULL. */
const flag *infer_flags_find(const flag_command *command, const char *typed);

/* Goes through the flags that have a help text, with each new title before its first. */
void infer_flags_list(const flag_command *command, void (*on_title)(const char *),
                      void (*on_flag)(const flag *));

/* These print to stdout. `previous` is the word before the one that is being typed. */
void infer_flags_print_manual(const flag_command *command);
void infer_flags_print_completions(const flag_command *command, const char *previous, const char *typed);

/* Takes the next word off `rest`; it is empty at the end. */
static inline str next_word(const char **rest, const char *separators) {
    const char *start = *rest + strspn(*rest, separators);
    size_t length = strcspn(start, separators);
    *rest = start + length;
    return (str){start, length};
}

#endif
