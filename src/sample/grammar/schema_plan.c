#include "sample/grammar/schema_plan.h"

int infer_schema_types_written(const schema_set *set) {
    const int allowed = infer_schema_types(set);
    if (allowed != TYPE_BITS_ALL || infer_schema_lists_values(set))
        return allowed;
    const int described =
        infer_schema_types_described(set) | (infer_schema_find(set, "format") ? TYPE_BIT_STRING : 0);
    return described ? described : allowed;
}

bool infer_schema_writes_others(const schema_set *set) {
    FOR_EACH_MEMBER(member, set) {
        if (json_is_false(json_object_get(*member, "additionalProperties")))
            return false;
    }
    return !infer_schema_find(set, "properties") || infer_schema_find(set, "additionalProperties");
}

static void list_property(schema_reader *r, interner *names, const char *name, bool is_always_written) {
    const int32_t id = infer_grammar_intern(r->b, names, name, strlen(name) + 1);
    if (id >= 0)
        names->records[id].value = is_always_written || names->records[id].value > 0;
}

/* Under `oneOf`, a tag tells the branches apart, and so is written even if it has a default. */
static bool is_tag(const schema_set *set, str name, const json_t *schema) {
    const json_t *named = json_object_get(infer_schema_find(set, "discriminator"), "propertyName");
    return json_object_get(schema, "const") || (json_is_string(named) && str_equal(string_of(named), name));
}

interner infer_schema_list_properties(schema_reader *r, const schema_set *set) {
    interner names = {.memory.allocator = r->b->allocator};
    const bool has_tags = infer_schema_find(set, "oneOf");
    FOR_EACH_MEMBER(member, set) {
        const json_t *properties = json_object_get(*member, "properties");
        FOR_EACH_ENTRY(entry, properties) {
            list_property(r, &names, json_object_iter_key(entry),
                          has_tags && is_tag(set, key_of(entry), json_object_iter_value(entry)));
        }
    }
    FOR_EACH_MEMBER(member, set) {
        const json_t *required = json_object_get(*member, "required");
        for (size_t i = 0; i < json_array_size(required); i++) {
            const str name = string_of(json_array_get(required, i));
            if (strlen(name.data) != name.length)
                infer_schema_refuse(r, set, "required", "a name cannot hold U+0000");
            list_property(r, &names, name.data, true);
        }
    }
    return names;
}

/* ---- Exclusions. Each test may miss one, and so cause a refusal, but never claims one falsely. ---- */

typedef struct exclusion {
    schema_reader *r;
    const schema_set *written;
    int types;
    interner properties;
    size_t n_properties;
} exclusion;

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
    return limits.low.value && limits.high.value &&
           infer_number_compare(limits.high.value, limits.low.value) <
               (limits.low.is_exclusive || limits.high.is_exclusive);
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

static bool are_distinct_strings(schema_reader *r, const json_t *branches) {
    interner seen = {.memory.allocator = r->b->allocator};
    size_t n = 0;
    for (const json_t *value; json_is_string(value = json_object_get(json_array_get(branches, n), "const"));
         n++)
        if (infer_grammar_intern(r->b, &seen, json_string_value(value), json_string_length(value)) !=
            (int32_t)n)
            break;
    infer_interner_release(&seen);
    return n == json_array_size(branches);
}

/* An enum whose values have titles is written so. It may be long, and its pairs are then too many to try. */
static bool is_titled_enum(schema_reader *r, const json_t *branches) {
    const int32_t id = branches ? infer_grammar_intern(r->b, &r->choices, &branches, sizeof(void *)) : -1;
    if (id >= 0 && r->choices.records[id].value < 0)
        r->choices.records[id].value = are_distinct_strings(r, branches);
    return id >= 0 && r->choices.records[id].value;
}

static bool check_member(exclusion *e, const json_t *member) {
    const json_t *branches = json_object_get(member, "oneOf"), *negated = json_object_get(member, "not");
    const size_t n_rivals = is_titled_enum(e->r, branches) ? 0 : json_array_size(branches);
    size_t n_taken = 0;
    for (size_t i = 0; i < n_rivals && !has_failed(e->r->b); i++) {
        if (infer_schema_has_member(e->written, json_array_get(branches, i)))
            n_taken++;
        else
            require_excluded(
                e, member, "oneOf", json_array_get(branches, i),
                "a value might match several of its schemas, which cannot be prevented; use anyOf");
    }
    if (negated)
        require_excluded(e, member, "not", negated, "this keyword cannot be enforced");
    return n_taken <= 1;
}

bool infer_schema_check_exclusions(schema_reader *r, const schema_set *set) {
    if (!infer_schema_find(set, "oneOf") && !infer_schema_find(set, "not"))
        return true;
    exclusion e = {r, set, infer_schema_types_written(set), infer_schema_list_properties(r, set)};
    e.n_properties = e.properties.n_records;
    bool has_values = true;
    FOR_EACH_MEMBER(member, set) {
        has_values &= check_member(&e, *member);
    }
    infer_interner_release(&e.properties);
    return has_values;
}
