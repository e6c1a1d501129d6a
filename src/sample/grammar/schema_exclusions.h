/* Whether the values that we write for a set are sure to fail the schemas that `oneOf` and `not` forbid. */
#ifndef INFER_SAMPLE_GRAMMAR_SCHEMA_EXCLUSIONS_H
#define INFER_SAMPLE_GRAMMAR_SCHEMA_EXCLUSIONS_H

#include "sample/grammar/schema_set.h"

/* What sets the branches of each oneOf apart. Start from zero, with the allocators of the interners. */
typedef struct branch_indexes {
    interner lists;             /* the arrays of oneOf, by address */
    interner marks;             /* the value is the number of a branch */
    struct branch_index *items; /* by list */
    size_t capacity;
} branch_indexes;

/* Leaves them empty, and ready for use. */
void infer_branch_indexes_release(branch_indexes *all);

/* False if `oneOf` leaves the set no value. Fails the build if `oneOf` or `not` cannot be enforced. The set
 * has no open alternatives. */
bool infer_schema_check_exclusions(schema_reader *r, branch_indexes *indexes, const schema_set *set);

#endif
