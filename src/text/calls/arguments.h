/* Reads a call's arguments in any syntax, and writes them as JSON while they come. */
#ifndef INFER_TEXT_CALLS_ARGUMENTS_H
#define INFER_TEXT_CALLS_ARGUMENTS_H

#include "text/calls/deltas.h"
#include "text/calls/formats.h"
#include "text/calls/value_types.h"

typedef struct argument_reader {
    delta_queue *out;
    argument_syntax syntax;
    const json_t *parameters; /* the tool's schema, or NULL */
    bool is_done;

    size_t depth;        /* SYNTAX_JSON */
    bool is_escaped;     /* likewise */
    bool has_members;    /* SYNTAX_TAGS */
    str_buffer brackets; /* SYNTAX_BARE: those that are open */
    bool expects_key;    /* likewise */

    bool is_in_value;  /* in JSON, a string; otherwise any raw text */
    int types;         /* that the schema allows the current parameter */
    bool is_streaming; /* the raw text can only be a string, and its quote has been written */
    str_buffer held;   /* until then, the raw text */
} argument_reader;

/* The reader is zeroed, or has been used before. */
void infer_arguments_begin(argument_reader *r, delta_queue *out, argument_syntax syntax,
                           const json_t *parameters);

/* Takes some of the text, which is not empty, and returns how much. None means that it needs to see more,
 * unless it is done. */
size_t infer_arguments_read(argument_reader *r, str text);

/* Ends arguments that are not done. They stay unclosed, so that nobody mistakes them for whole. */
void infer_arguments_cut_off(argument_reader *r, str unread);

void infer_arguments_release(argument_reader *r);

#endif
