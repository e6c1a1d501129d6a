/* The values of JSON Schema's `format`. */
#ifndef INFER_SAMPLE_GRAMMAR_FORMATS_H
#define INFER_SAMPLE_GRAMMAR_FORMATS_H

#include "base/str.h"

/* A pattern that only strings of the format match; empty if the format says nothing about a string, and NULL
 * if it is unknown. `has_pattern` is whether the schema brings one of its own. */
const char *infer_format_pattern(str name, bool has_pattern);

#endif
