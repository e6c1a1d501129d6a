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
