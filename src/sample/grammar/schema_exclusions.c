/* Each test here may miss an exclusion, and so cause a refusal, but never claims one falsely. */
#include "sample/grammar/schema_exclusions.h"

#include "base/hash.h"
#include "sample/grammar/schema_plan.h"

enum {
    MAX_RIVALS = 128 /* so many branches of a oneOf may each be tested against more than so many */
};

typedef struct exclusion {
    schema_reader *r;
    branch_indexes *indexes;
    const schema_set *written;
    int types;
    interner properties;
    size_t n_properties;
} exclusion;

/* ---- The test of one schema ---- */

static bool has_no_value(schema_reader *r, const schema_set *set) {
    return !infer_schema_types(set) ||
           (infer_schema_lists_values(set) &&
            !infer_schema_next_value(&(listed_values){r, set, .ignores_formats = true}));
}

static bool has_clashing_property(exclusion *e, const schema_set *both) {
    for (size_t i = 0; i < e->n_properties && !has_failed(e->r->b); i++) {
        if (!e->properties.records[i].value)
            continue;
        schema_set property;
        infer_schema_property(e->r, &property, both, e->properties.records[i].data);
        if (has_no_value(e->r, &property))
            return true;
    }
    return false;
}

static bool requires_unwritten_property(exclusion *e, const schema_set *both) {
    if (infer_schema_writes_others(e->written) || infer_schema_lists_values(e->written))
        return false;
    FOR_EACH_MEMBER(member, both) {
        const json_t *required = json_object_get(*member, "required");
        for (size_t i = 0; i < json_array_size(required); i++) {
            const str name = string_of(json_array_get(required, i));
            if (infer_grammar_intern(e->r->b, &e->properties, name.data, name.length + 1) >=
                (int32_t)e->n_properties)
                return true;
        }
    }
    return false;
}

static bool are_numbers_apart(schema_reader *r, const schema_set *both) {
    const number_limits limits = infer_schema_number_limits(r, both);
    return infer_number_bounds_cross(&limits);
}

static bool are_counts_apart(const schema_set *both, const char *min_keyword, const char *max_keyword) {
    const range counts = infer_schema_counts(both, min_keyword, max_keyword);
    return counts.first > counts.last;
}

/* Whether nothing that we write satisfies `both`, which has the written set's members and more. */
static bool is_excluded(exclusion *e, const schema_set *both) {
    if (!infer_grammar_spend(e->r->b, 4 * both->n_members))
        return true;
    int types = has_no_value(e->r, both) ? 0 : e->types & infer_schema_types(both);
    if (types & TYPE_BITS_NUMBER && are_numbers_apart(e->r, both))
        types &= ~TYPE_BITS_NUMBER;
    if (types & TYPE_BIT_STRING && are_counts_apart(both, "minLength", "maxLength"))
        types &= ~TYPE_BIT_STRING;
    if (types & TYPE_BIT_ARRAY && are_counts_apart(both, "minItems", "maxItems"))
        types &= ~TYPE_BIT_ARRAY;
    if (!types || (types == TYPE_BIT_OBJECT &&
                   (requires_unwritten_property(e, both) || has_clashing_property(e, both))))
        return true;

    const json_t *alternatives = infer_schema_open_alternatives(both);
    for (size_t i = 0; i < json_array_size(alternatives) && !has_failed(e->r->b); i++) {
        schema_set branch = *both;
        infer_schema_take_branch(e->r, &branch, alternatives, i);
        if (!is_excluded(e, &branch))
            return false;
    }
    return alternatives;
}

static void require_excluded(exclusion *e, const json_t *holder, const char *keyword, const json_t *other,
                             const char *why) {
    schema_set both = *e->written;
    infer_schema_add(e->r, &both, other);
    if (!is_excluded(e, &both))
        infer_schema_refuse(e->r, &(schema_set){1, {holder}}, keyword, why);
}

/* ---- Marks, which spare a oneOf the test of each pair of its branches ---- */

/* A value can satisfy a marked branch only if it has one of that branch's marks. */
typedef enum mark_kind {
    MARK_VALUE, /* it is a listed value */
    MARK_TAG,   /* its tag is one, unless it has none */
    MARK_NAME,  /* it has a required property, unless it is no object */
    UNMARKED
} mark_kind;

typedef struct branch_index {
    const json_t *branches;
    const char *tag; /* or NULL */
    struct branch_group {
        node_list numbers; /* of branches */
        int types;         /* that any of them allows */
    } groups[UNMARKED + 1];
    size_t n_crowded; /* the branches that have had more than MAX_RIVALS */
} branch_index;

/* The number of the branch that has the mark, or -1. If none has, `claimant` gets it, and may be -1. */
static int32_t owner_of(exclusion *e, const branch_index *index, mark_kind kind, uint64_t hash,
                        int32_t claimant) {
    const uint64_t mark[] = {(uintptr_t)index->branches, kind, hash};
    const int32_t id = infer_grammar_intern(e->r->b, &e->indexes->marks, mark, sizeof mark);
    if (id >= 0 && e->indexes->marks.records[id].value < 0)
        e->indexes->marks.records[id].value = claimant;
    return id < 0 ? -1 : e->indexes->marks.records[id].value;
}

static uint64_t hash_name(exclusion *e, str name) {
    return infer_grammar_spend(e->r->b, name.length / 256) ? infer_hash(0, name.data, name.length) : 0;
}

/* Those of `types` that its listed values have, if it lists any. */
static int narrow_types(schema_reader *r, const schema_set *set, int types) {
    int listed = infer_schema_lists_values(set) ? 0 : types;
    listed_values values = {r, set, .ignores_formats = true};
    for (const json_t *value; listed != types && (value = infer_schema_next_value(&values));)
        listed |= infer_schema_type_of(value);
    return listed & types;
}

/* How many different values the branches so far have listed first for the property, with this one. */
static int32_t count_vote(exclusion *e, interner *votes, const schema_set *branch, str name) {
    schema_set property;
    infer_schema_property(e->r, &property, branch, name.data);
    const json_t *value = infer_schema_next_value(&(listed_values){e->r, &property, .ignores_formats = true});
    if (!value)
        return 0;
    const uint64_t vote[] = {hash_name(e, name), infer_schema_hash_value(e->r->b, value)};
    const int32_t n_known = (int32_t)votes->n_records;
    if (infer_grammar_intern(e->r->b, votes, vote, sizeof vote) < n_known)
        return 0;
    const int32_t tally = infer_grammar_intern(e->r->b, votes, vote, sizeof *vote);
    return tally < 0 ? 0 : ++votes->records[tally].value + 1;
}

/* The property whose listed values tell the most branches apart. */
static const char *find_tag(exclusion *e, const json_t *branches) {
    interner votes = {.memory.allocator = e->r->b->allocator};
    const char *tag = NULL;
    int32_t most = 0;
    for (size_t i = 0; i < json_array_size(branches) && !has_failed(e->r->b); i++) {
        schema_set branch = {0};
        infer_schema_add(e->r, &branch, json_array_get(branches, i));
        FOR_EACH_MEMBER(member, &branch) {
            const json_t *properties = json_object_get(*member, "properties");
            FOR_EACH_ENTRY(entry, properties) {
                const int32_t n = has_failed(e->r->b) ? 0 : count_vote(e, &votes, &branch, key_of(entry));
                tag = n > most ? json_object_iter_key(entry) : tag;
                most = n > most ? n : most;
            }
        }
    }
    infer_interner_release(&votes);
    return tag;
}

/* False unless the set lists values, and no earlier branch has one of them. */
static bool claim_values(exclusion *e, const branch_index *index, mark_kind kind, const schema_set *set,
                         int32_t number) {
    listed_values values = {e->r, set, .ignores_formats = true};
    for (const json_t *value; (value = infer_schema_next_value(&values));)
        if (owner_of(e, index, kind, infer_schema_hash_value(e->r->b, value), number) != number)
            return false;
    return infer_schema_lists_values(set);
}

static mark_kind mark_branch(exclusion *e, const branch_index *index, const schema_set *branch,
                             int32_t number) {
    if (claim_values(e, index, MARK_VALUE, branch, number))
        return MARK_VALUE;
    schema_set tag;
    infer_schema_property(e->r, &tag, branch, index->tag);
    if (index->tag && claim_values(e, index, MARK_TAG, &tag, number))
        return MARK_TAG;
    FOR_EACH_MEMBER(member, branch) {
        const json_t *required = json_object_get(*member, "required");
        for (size_t i = 0; i < json_array_size(required) && !has_failed(e->r->b); i++) {
            const uint64_t name = hash_name(e, string_of(json_array_get(required, i)));
            if (owner_of(e, index, MARK_NAME, name, number) == number)
                return MARK_NAME;
        }
    }
    return UNMARKED;
}

/* NULL after a failure. */
static branch_index *find_index(exclusion *e, const json_t *branches) {
    grammar_builder *b = e->r->b;
    branch_indexes *all = e->indexes;
    const int32_t id = infer_grammar_intern(b, &all->lists, &branches, sizeof(void *));
    if (!infer_grammar_reserve(b, &all->items, &all->capacity, all->lists.n_records, sizeof *all->items))
        return NULL;
    branch_index *index = &all->items[id];
    if (index->branches)
        return index;
    *index = (branch_index){branches, find_tag(e, branches)};
    for (int32_t i = 0; i < (int32_t)json_array_size(branches) && !has_failed(b); i++) {
        schema_set branch = {0};
        infer_schema_add(e->r, &branch, json_array_get(branches, (size_t)i));
        struct branch_group *group = &index->groups[mark_branch(e, index, &branch, i)];
        infer_node_list_add(b, &group->numbers, i);
        group->types |= narrow_types(e->r, &branch, infer_schema_types(&branch));
    }
    return has_failed(b) ? NULL : index;
}

void infer_branch_indexes_release(branch_indexes *all) {
    const infer_allocator *allocator = all->lists.memory.allocator;
    for (size_t i = 0; i < all->capacity; i++)
        for (size_t kind = 0; kind <= UNMARKED; kind++)
            infer_release(allocator, all->items[i].groups[kind].numbers.items);
    infer_release(allocator, all->items);
    infer_interner_release(&all->lists);
    infer_interner_release(&all->marks);
    *all = (branch_indexes){all->lists, all->marks};
}

/* ---- Rivals: the branches that a written value might satisfy ---- */

static void add_owner(exclusion *e, node_list *rivals, const branch_index *index, mark_kind kind,
                      uint64_t hash) {
    const int32_t owner = owner_of(e, index, kind, hash, -1);
    if (owner >= 0 && (rivals->n_items == 0 || rivals->items[rivals->n_items - 1] != owner))
        infer_node_list_add(e->r->b, rivals, owner);
}

/* This and the next return false if the marks of what is written are not known. */
static bool add_owners_of_values(exclusion *e, node_list *rivals, const branch_index *index, mark_kind kind,
                                 const schema_set *set) {
    listed_values values = {e->r, set, .ignores_formats = true};
    for (const json_t *value; (value = infer_schema_next_value(&values));)
        add_owner(e, rivals, index, kind, infer_schema_hash_value(e->r->b, value));
    return infer_schema_lists_values(set);
}

static bool add_owners(exclusion *e, node_list *rivals, const branch_index *index, mark_kind kind) {
    if (kind == MARK_VALUE)
        return add_owners_of_values(e, rivals, index, kind, e->written);
    if (kind == UNMARKED || (e->types & index->groups[kind].types) != TYPE_BIT_OBJECT)
        return false;
    if (kind == MARK_NAME &&
        (infer_schema_writes_others(e->written) || infer_schema_lists_values(e->written)))
        return false;
    for (size_t i = 0; i < e->n_properties; i++) {
        const interned *p = &e->properties.records[i];
        if (kind == MARK_NAME) {
            add_owner(e, rivals, index, kind, hash_name(e, str_from(p->data)));
        } else if (p->value && strcmp(p->data, index->tag) == 0) {
            schema_set tag;
            infer_schema_property(e->r, &tag, e->written, index->tag);
            return add_owners_of_values(e, rivals, index, kind, &tag);
        }
    }
    return kind == MARK_NAME;
}

/* Release the items with infer_release. */
static node_list find_rivals(exclusion *e, const branch_index *index) {
    node_list rivals = {0};
    for (mark_kind kind = 0; kind <= UNMARKED; kind++) {
        const struct branch_group *group = &index->groups[kind];
        if (!(e->types & group->types) || add_owners(e, &rivals, index, kind))
            continue;
        for (size_t i = 0; i < group->numbers.n_items; i++)
            infer_node_list_add(e->r->b, &rivals, group->numbers.items[i]);
    }
    return rivals;
}

/* ---- Keywords ---- */

static void refuse_crowd(exclusion *e, const json_t *holder) {
    infer_schema_refuse(e->r, &(schema_set){1, {holder}}, "oneOf",
                        "more than 128 of its schemas have no listed value, constant property or required "
                        "one to set them apart; use anyOf");
}

/* False if the written set has two of the branches. */
static bool check_one_of(exclusion *e, const json_t *holder) {
    const json_t *branches = json_object_get(holder, "oneOf");
    branch_index *index = branches ? find_index(e, branches) : NULL;
    if (!index)
        return true;
    if (index->groups[UNMARKED].numbers.n_items > MAX_RIVALS)
        refuse_crowd(e, holder);
    const node_list rivals = find_rivals(e, index);
    int32_t taken = -1;
    bool has_two = false;
    for (size_t i = 0; i < rivals.n_items && infer_grammar_spend(e->r->b, 1); i++) {
        const json_t *rival = json_array_get(branches, (size_t)rivals.items[i]);
        if (infer_schema_has_member(e->written, rival)) {
            has_two |= taken >= 0 && taken != rivals.items[i];
            taken = rivals.items[i];
        } else {
            require_excluded(
                e, holder, "oneOf", rival,
                "a value might match several of its schemas, which cannot be prevented; use anyOf");
        }
    }
    infer_release(e->r->b->allocator, rivals.items);
    /* A branch may be written many times, but counts once: when it first gets a mark of no kind. */
    const int32_t serial = (int32_t)index->n_crowded;
    if (rivals.n_items > MAX_RIVALS + 1 && owner_of(e, index, UNMARKED, (uint64_t)taken, serial) == serial &&
        ++index->n_crowded > MAX_RIVALS)
        refuse_crowd(e, holder);
    return !has_two;
}

bool infer_schema_check_exclusions(schema_reader *r, branch_indexes *indexes, const schema_set *set) {
    if (!infer_schema_find(set, "oneOf") && !infer_schema_find(set, "not"))
        return true;
    exclusion e = {r, indexes, set, narrow_types(r, set, infer_schema_types_written(set)),
                   infer_schema_list_properties(r, set)};
    e.n_properties = e.properties.n_records;
    bool has_values = true;
    FOR_EACH_MEMBER(member, set) {
        has_values &= check_one_of(&e, *member);
        const json_t *negated = json_object_get(*member, "not");
        if (negated)
            require_excluded(&e, *member, "not", negated, "this keyword cannot be enforced");
    }
    infer_interner_release(&e.properties);
    return has_values;
}
