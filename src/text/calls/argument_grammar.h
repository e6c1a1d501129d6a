/* The grammar of one tool's arguments. */
#ifndef INFER_TEXT_CALLS_ARGUMENT_GRAMMAR_H
#define INFER_TEXT_CALLS_ARGUMENT_GRAMMAR_H

#include "text/calls/formats.h"
#include "text/calls/value_types.h"

/* `parameters` is NULL if there are none. Unless `is_strict`, a schema that cannot be enforced yields to its
 * outline: the parameters' names and types, and which are required. */
grammar_node infer_grammar_arguments(grammar_builder *b, json_t *parameters, argument_syntax syntax,
                                     bool is_strict);

#endif
