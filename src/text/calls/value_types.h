/* The JSON types that a tool's schema allows a parameter, and that a raw value can be read as, as
 * sets of TYPE_BIT_*. */
#ifndef INFER_TEXT_CALLS_VALUE_TYPES_H
#define INFER_TEXT_CALLS_VALUE_TYPES_H

#include "sample/grammar/schema_values.h"
#include "text/calls/patterns.h"

/* The schema need not be valid: what cannot be understood allows anything. Finding out takes a bounded
 * number of steps, which are spent from `b` unless that is NULL. */
int infer_parameter_types(const json_t *parameters, str key, grammar_builder *b);

/* The value of a `type` keyword that allows these; NULL if memory ran out. */
json_t *infer_type_names(int types);

/* The type of a JSON text, or 0 if it is none. */
int infer_type_of_json(str text);

#endif
