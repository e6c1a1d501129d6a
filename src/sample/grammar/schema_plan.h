/* Which of a set's valid values we write, where that is not all of them. A set here has no open
 * alternatives. */
#ifndef INFER_SAMPLE_GRAMMAR_SCHEMA_PLAN_H
#define INFER_SAMPLE_GRAMMAR_SCHEMA_PLAN_H

#include "sample/grammar/schema_values.h"

/* Without `type`, only the types that its keywords are about. */
int infer_schema_types_written(const schema_set *set);

/* Whether an object may get properties that are not listed: if it lists none, or asks for others. */
bool infer_schema_writes_others(const schema_set *set);

/* The properties to write, in order. A record is a name with its NUL, and its value says whether it is always
 * written. Release them with infer_interner_release. */
interner infer_schema_list_properties(schema_reader *r, const schema_set *set);

#endif
