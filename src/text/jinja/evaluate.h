/* Walks the syntax tree: expressions in evaluate.c, statements in execute.c. */
#ifndef INFER_TEXT_JINJA_EVALUATE_H
#define INFER_TEXT_JINJA_EVALUATE_H

#include "text/jinja/parser.h"

/* A loop's iteration, a macro's call and a block each have one; an `if` has none. */
typedef struct scope {
    dict variables;
    struct scope *parent;
    bool is_captured; /* a macro or a loop may still refer to it, so it is not to be reused */
} scope;

typedef struct loop {
    const node *statement;
    scope *outer;
    list items;                /* those known to pass the loop's condition */
    struct generator *untried; /* or NULL. Read as late as possible: the body may change the answers */
    size_t index;
    int depth;             /* of a recursive loop, from 0 */
    value last_comparison; /* of loop.changed */
} loop;

/* Runs a parsed template with the given variables. */
string infer_jinja_render(jinja *j, const node *statements, dict variables);

value infer_jinja_evaluate(jinja *j, scope *s, const node *expression);

/* Passes a block's text through a chain of filters, which may be NULL. */
value infer_jinja_filter_block(jinja *j, scope *s, const node *filters, string text);

/* Evaluates a NODE_CALL. `caller` is the body of a call block, or NULL. */
value infer_jinja_evaluate_call(jinja *j, scope *s, const node *call, const value *caller);

/* Arguments are entries whose key is their name, or ABSENT for the unnamed ones, which come first. */
string infer_jinja_call_macro(jinja *j, const node *definition, scope *outer, const dict *arguments);
string infer_jinja_call_loop(jinja *j, const loop *l, const dict *arguments);

/* ABSENT for an unknown name. */
value infer_jinja_loop_field(jinja *j, loop *l, str name);

#endif
