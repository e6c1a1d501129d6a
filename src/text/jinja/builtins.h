/* Filters, tests, methods and global functions: each is one row of a table. */
#ifndef INFER_TEXT_JINJA_BUILTINS_H
#define INFER_TEXT_JINJA_BUILTINS_H

#include "text/jinja/operators.h"

enum {
    MAX_PARAMETERS = 4
};

typedef struct invocation {
    value self;                 /* what is filtered or tested, or the owner of a method */
    value args[MAX_PARAMETERS]; /* by parameter; ABSENT if not given */
    const dict *rest;           /* all the arguments, for a builtin whose parameters are "*" */
    int variant;
} invocation;

typedef struct builtin {
    const char *name;
    value (*run)(jinja *j, const invocation *call); /* NULL: jinja2 has it, so using it is a final fault */
    const char *parameters; /* names between spaces, with ? after the optional ones; or "*" */
    int variant;            /* tells apart the rows that share a function */
    bool changes_owner;     /* such a method can be called, but is no attribute, as in the sandbox */
} builtin;

/* Each table ends with a row without a name. */
extern const builtin infer_jinja_scalar_filters[], infer_jinja_sequence_filters[], infer_jinja_web_filters[],
    infer_jinja_wrapping_filters[], infer_jinja_tests[], infer_jinja_functions[];
extern const builtin infer_jinja_string_methods[], infer_jinja_list_methods[], infer_jinja_tuple_methods[],
    infer_jinja_dict_methods[], infer_jinja_loop_methods[];

/* These return NULL for an unknown name. */
const builtin *infer_jinja_find_filter(str name);
const builtin *infer_jinja_find_test(str name);
const builtin *infer_jinja_find_method(value owner, str name);
const builtin *infer_jinja_find_function(str name);

value infer_jinja_bind(jinja *j, const builtin *method, value owner);

/* Arguments are entries whose key is their name, or ABSENT for the unnamed ones, which come first. */
value infer_jinja_invoke(jinja *j, const builtin *function, value self, const dict *arguments);

/* A generator that passes each item through `step`, which drops it by returning ABSENT. */
value infer_jinja_generate(jinja *j, value iterable, const builtin *step, const dict *arguments);

static inline bool is_true_by_default(value argument) {
    return argument.kind == VALUE_ABSENT || infer_jinja_is_true(argument);
}

static inline dict arguments_after(const dict *arguments, size_t n_skipped) {
    return n_skipped < arguments->length
               ? (dict){arguments->entries + n_skipped, arguments->length - n_skipped}
               : (dict){0};
}

/* The values of the arguments, none of which may be named. */
list infer_jinja_unnamed_arguments(jinja *j, const dict *arguments);

/* Adds arguments as dict() takes them: a dict or a list of pairs, then named ones. */
void infer_jinja_put_arguments(jinja *j, dict *d, const dict *arguments);

/* Shared by filters and string methods. */
value infer_jinja_strip_value(jinja *j, value text, int sides, value characters);
string infer_jinja_replace(jinja *j, string s, string old, string replacement, int64_t max_count);
string infer_jinja_center(jinja *j, string s, int64_t width, string fill);
list infer_jinja_split(jinja *j, value text, value separator, int64_t max_count, int side);
list infer_jinja_split_lines(jinja *j, value text, bool keeps_ends);
bool infer_jinja_has_case(jinja *j, string s, character_class wanted);

#endif
