/* The grammar of tools' arguments. */
#ifndef INFER_TEXT_CALLS_ARGUMENT_GRAMMAR_H
#define INFER_TEXT_CALLS_ARGUMENT_GRAMMAR_H

#include "text/calls/formats.h"
#include "text/calls/value_types.h"

/* Start from {b, syntax}. */
typedef struct argument_writer {
    grammar_builder *b;
    argument_syntax syntax;
    schema_compiler *compiler, *attempting; /* a failed attempt spoils only the second */
} argument_writer;

/* `parameters` is NULL if there are none. Unless `is_strict`, a schema that cannot be enforced yields to its
 * outline: the parameters' names and types, and which are required. */
grammar_node infer_arguments_write(argument_writer *w, json_t *parameters, bool is_strict);

void infer_argument_writer_release(argument_writer *w);

#endif
