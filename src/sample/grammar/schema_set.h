/* The schemas that one value must satisfy together: the one written for it, those that it refers to or lists
 * in allOf, and the branches that were taken. Each keyword is then read across all of them, so nothing is
 * merged. */
#ifndef INFER_SAMPLE_GRAMMAR_SCHEMA_SET_H
#define INFER_SAMPLE_GRAMMAR_SCHEMA_SET_H

#include "sample/grammar/json_syntax.h"

enum {
    MAX_SET_MEMBERS = 64
};

/* The array of an anyOf or oneOf is itself a member once one of its branches has been taken. */
typedef struct schema_set {
    size_t n_members;
    const json_t *members[MAX_SET_MEMBERS];
} schema_set;

#define FOR_EACH_MEMBER(member, set)                                                                         \
    for (const json_t *const *(member) = (set)->members; (member) < (set)->members + (set)->n_members;       \
         (member)++)

enum {
    TYPE_BIT_NULL = 1 << 0,
    TYPE_BIT_BOOLEAN = 1 << 1,
    TYPE_BIT_INTEGER = 1 << 2,
    TYPE_BIT_FRACTION = 1 << 3,
    TYPE_BIT_STRING = 1 << 4,
    TYPE_BIT_ARRAY = 1 << 5,
    TYPE_BIT_OBJECT = 1 << 6,
    TYPE_BITS_NUMBER = TYPE_BIT_INTEGER | TYPE_BIT_FRACTION,
    TYPE_BITS_ALL = (1 << 7) - 1
};

/* The values of the keyword `type`. */
typedef struct schema_type {
    const char *name;
    int bits;
} schema_type;

enum {
    N_SCHEMA_TYPES = 7
};

extern const schema_type infer_schema_named_types[N_SCHEMA_TYPES];

/* Its bits, or 0 for anything else. */
int infer_schema_type_named(const json_t *name);

typedef struct schema_reader {
    grammar_builder *b;
    const json_t *document;
    term_pool pool;
    interner checked; /* the large values of keywords, by address */
    interner listed;  /* the address of an enum and the hash of a value; the value is its first place there */
} schema_reader;

/* Fails the build for a keyword of the first member that has it, with its path. */
grammar_node infer_schema_refuse(schema_reader *r, const schema_set *set, const char *keyword,
                                 const char *why);

/* Puts a keyword and its path before the build's error, if there is one. */
void infer_schema_blame(schema_reader *r, const json_t *schema, const char *keyword);

/* Checks the schema's own keywords, and adds it with all that it refers to. NULL adds nothing. */
void infer_schema_add(schema_reader *r, schema_set *set, const json_t *schema);

/* Adds a branch of the open alternatives. */
void infer_schema_take_branch(schema_reader *r, schema_set *set, const json_t *alternatives, size_t index);

/* The same set without the members that only led to others, so that references to one schema are equal. */
schema_set infer_schema_essentials(schema_reader *r, const schema_set *set);

bool infer_schema_has_member(const schema_set *set, const json_t *schema);

/* The keyword's value in the first member that has it, or NULL. */
const json_t *infer_schema_find(const schema_set *set, const char *keyword);

/* An anyOf or oneOf of which no branch has been taken, or NULL. */
const json_t *infer_schema_open_alternatives(const schema_set *set);

/* Whether it is `false`, or says so with `not`. It need not have been checked. */
bool infer_schema_forbids_all(const json_t *schema);

/* The types that the set allows, and those that its keywords are about. */
int infer_schema_types(const schema_set *set);
int infer_schema_types_described(const schema_set *set);

/* The tightest of such bounds as minItems and maxItems. */
range infer_schema_counts(const schema_set *set, const char *min_keyword, const char *max_keyword);

/* What applies to a property. With NULL for its name, to one that no member lists. */
void infer_schema_property(schema_reader *r, schema_set *out, const schema_set *set, const char *name);

/* How many items have schemas of their own, and what applies to one. */
size_t infer_schema_count_prefix(const schema_set *set);
void infer_schema_item(schema_reader *r, schema_set *out, const schema_set *set, size_t index);

#endif
