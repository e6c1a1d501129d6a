/* What a set of schemas says of strings, numbers and listed values. */
#ifndef INFER_SAMPLE_GRAMMAR_SCHEMA_VALUES_H
#define INFER_SAMPLE_GRAMMAR_SCHEMA_VALUES_H

#include "sample/grammar/numbers.h"
#include "sample/grammar/schema_set.h"

/* The strings that its patterns and formats allow, whatever their length. */
term infer_schema_string_content(schema_reader *r, const schema_set *set);

/* The same with their lengths, and with any `enum`: all the strings that satisfy the set. */
term infer_schema_strings(schema_reader *r, const schema_set *set);

number_limits infer_schema_number_limits(schema_reader *r, const schema_set *set);

int infer_schema_type_of(const json_t *value);

/* Of a listed value. Those that JSON Schema calls equal, as it does 1 and 1.0, have equal hashes. */
uint64_t infer_schema_hash_value(grammar_builder *b, const json_t *value);

/* Goes through the values of a `const` or `enum`. Start from {r, set}. */
typedef struct listed_values {
    schema_reader *r;
    const schema_set *set;
    bool ignores_formats; /* ours are narrower than a validator's, so they prove no value invalid */
    size_t next;
} listed_values;

bool infer_schema_lists_values(const schema_set *set);

/* The next that the set does not rule out, or NULL. Alternatives, `not`, and what it says of the insides of
 * arrays and objects are left to the caller. */
const json_t *infer_schema_next_value(listed_values *values);

#endif
