/* A template's syntax tree. */
#ifndef INFER_TEXT_JINJA_PARSER_H
#define INFER_TEXT_JINJA_PARSER_H

#include "text/jinja/operators.h"

/* Beside each kind stand the fields that it uses. Those in [] may be NULL, and those with ... are chains
 * linked by `next`. Names are strings in `value`. */
typedef enum node_kind {
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* value */
    NODE_LIST,        /* [ items... ] */
    NODE_TUPLE,       /* ( items... ) */
    NODE_DICT,        /* { items... }, keys and values in turn */
    NODE_ATTRIBUTE,   /* subject.value */
    NODE_ITEM,        /* subject[items] */
    NODE_SLICE,       /* subject[items...]: start, stop and step */
    NODE_CALL,        /* subject(items...) */
    NODE_FILTER,      /* [subject] | value(items...), and [function]; a block supplies the missing subject */
    NODE_TEST,        /* subject is value(items...), and [function] */
    NODE_ARGUMENT,    /* value=subject, where an unnamed one has no value; a parameter may have no subject */
    NODE_SPREAD,      /* *subject */
    NODE_SPREAD_DICT, /* **subject */
    NODE_NOT,         /* not subject */
    NODE_SIGN,        /* op subject */
    NODE_BINARY,      /* subject op items */
    NODE_COMPARISON,  /* subject items..., each a NODE_BINARY without a subject */
    NODE_CHOICE,      /* subject if condition else [otherwise] */

    NODE_PRINT,      /* {{ subject }}, or plain text */
    NODE_DO,         /* do subject */
    NODE_IF,         /* if condition: body... else: otherwise..., where elif is a lone NODE_IF */
    NODE_FOR,        /* for target in subject if [condition]: body... else: otherwise...; value is "loop" */
    NODE_SET,        /* set target = subject */
    NODE_BLOCK,      /* body... through the filters in [subject], into [target] or else the output */
    NODE_WITH,       /* with items..., each a NODE_SET: body... */
    NODE_MACRO,      /* macro value(items...): body... */
    NODE_CALL_BLOCK, /* call(items...) subject: body... */
    NODE_BREAK,
    NODE_CONTINUE
} node_kind;

typedef struct node {
    node_kind kind;
    uint32_t line;
    operation op;
    bool is_recursive, names_loop;                  /* of a loop; the second if its body has that name */
    bool takes_varargs, takes_kwargs, takes_caller; /* of a macro whose body names them */
    value value;
    const struct builtin *function;
    struct node *subject, *items, *target, *condition, *body, *otherwise, *next;
} node;

/* The template's statements; NULL if it is empty. */
const node *infer_jinja_parse(jinja *j, str source);

/* The last step of parsing, in scoping.c. */
void infer_jinja_settle_scopes(jinja *j, node **statements);

#endif
