#include "sample/grammar/schema_set.h"

#include <math.h>

#include "sample/grammar/numbers.h"
#include "sample/grammar/pointer.h"

enum {
    LARGE_VALUE_ITEMS = 16 /* a keyword with more is checked once, however often its schema is met */
};

/* ---- Errors ---- */

/* Puts the path from `from` to `target` before the text, which grows backwards from the buffer's end. */
static bool prepend_path(char **text, const char *buffer, const json_t *from, const json_t *target) {
    char index[24] = "";
    const char *step = NULL;
    for (size_t i = 0; !step && i < json_array_size(from); i++) {
        if (prepend_path(text, buffer, json_array_get(from, i), target)) {
            infer_text_append(index, sizeof index, "%zu", i);
            step = index;
        }
    }
    FOR_EACH_ENTRY(entry, from) {
        if (!step && prepend_path(text, buffer, json_object_iter_value(entry), target))
            step = json_object_iter_key(entry);
    }
    for (size_t n = step ? strlen(step) + 1 : 0; n > 0 && *text > buffer; n--)
        *--*text = n > 1 ? step[n - 2] : '/';
    return step || from == target;
}

void infer_schema_blame(schema_reader *r, const json_t *schema, const char *keyword) {
    if (!has_failed(r->b) || r->b->error.status == INFER_ERROR_MEMORY)
        return;
    char buffer[256] = "", *path = buffer + sizeof buffer - 1;
    prepend_path(&path, buffer, r->document, schema);
    infer_error_prefix(&r->b->error, "\"%.80s\" at #%s", keyword, path);
}

static void fail_at(schema_reader *r, infer_status status, const json_t *schema, const char *keyword,
                    const char *why) {
    if (has_failed(r->b))
        return;
    infer_grammar_fail(r->b, status, "%s", why);
    infer_schema_blame(r, schema, keyword);
}

grammar_node infer_schema_refuse(schema_reader *r, const schema_set *set, const char *keyword,
                                 const char *why) {
    FOR_EACH_MEMBER(member, set) {
        if (json_object_get(*member, keyword))
            fail_at(r, INFER_ERROR_UNSUPPORTED, *member, keyword, why);
    }
    return GRAMMAR_NOTHING;
}

/* ---- Keywords ---- */

const schema_type infer_schema_named_types[N_SCHEMA_TYPES] = {
    {"null", TYPE_BIT_NULL},      {"boolean", TYPE_BIT_BOOLEAN}, {"integer", TYPE_BIT_INTEGER},
    {"number", TYPE_BITS_NUMBER}, {"string", TYPE_BIT_STRING},   {"array", TYPE_BIT_ARRAY},
    {"object", TYPE_BIT_OBJECT}};

int infer_schema_type_named(const json_t *name) {
    for (size_t i = 0; i < N_SCHEMA_TYPES; i++)
        if (str_is(string_of(name), infer_schema_named_types[i].name))
            return infer_schema_named_types[i].bits;
    return 0;
}

static bool is_array_of(const json_t *value, bool (*fits)(const json_t *)) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!fits(json_array_get(value, i)))
            return false;
    return json_is_array(value);
}

// clang-format off
static bool is_anything(const json_t *v) { return v; }
static bool is_boolean(const json_t *v)  { return json_is_boolean(v); }
static bool is_number(const json_t *v)   { return json_is_number(v); }
static bool is_string(const json_t *v)   { return json_is_string(v); }
static bool is_array(const json_t *v)    { return json_is_array(v); }
static bool is_bound(const json_t *v)    { return json_is_number(v) || json_is_boolean(v); }
static bool is_schema(const json_t *v)   { return json_is_object(v) || json_is_boolean(v); }
static bool is_type(const json_t *v)     { return infer_schema_type_named(v); }
static bool are_types(const json_t *v)   { return is_type(v) || (is_array_of(v, is_type) && json_array_size(v) <= N_SCHEMA_TYPES); }
static bool are_names(const json_t *v)   { return is_array_of(v, is_string); }
static bool are_schemas(const json_t *v) { return is_array_of(v, is_schema); }
static bool are_items(const json_t *v)   { return is_schema(v) || are_schemas(v); }
// clang-format on

static bool is_count(const json_t *v) {
    return json_is_number(v) && json_number_value(v) >= 0 &&
           json_number_value(v) == floor(json_number_value(v));
}

static bool are_properties(const json_t *v) {
    FOR_EACH_ENTRY(entry, v) {
        if (!is_schema(json_object_iter_value(entry)))
            return false;
    }
    return json_is_object(v);
}

#define A_COUNT  is_count, "must be a whole number, 0 or more"
#define A_NUMBER is_number, "must be a number"
#define A_STRING is_string, "must be a string"
#define A_SCHEMA is_schema, "must be a schema"
#define SCHEMAS  are_schemas, "must be an array of schemas"

static const struct keyword {
    const char *name;
    int types; /* that it is about; 0 for all */
    bool (*fits)(const json_t *value);
    const char *complaint;
} keywords[] = {
    {"type", 0, are_types,
     "must be null, boolean, integer, number, string, array or object, or a list of those"},
    {"enum", 0, is_array, "must be an array"},
    {"const", 0, is_anything},
    {"$ref", 0, A_STRING},
    {"allOf", 0, SCHEMAS},
    {"anyOf", 0, SCHEMAS},
    {"oneOf", 0, SCHEMAS},
    {"not", 0, A_SCHEMA},
    {"format", 0, A_STRING},
    {"minimum", TYPE_BITS_NUMBER, A_NUMBER},
    {"maximum", TYPE_BITS_NUMBER, A_NUMBER},
    {"exclusiveMinimum", TYPE_BITS_NUMBER, is_bound, "must be a number"},
    {"exclusiveMaximum", TYPE_BITS_NUMBER, is_bound, "must be a number"},
    {"multipleOf", TYPE_BITS_NUMBER, A_NUMBER},
    {"minLength", TYPE_BIT_STRING, A_COUNT},
    {"maxLength", TYPE_BIT_STRING, A_COUNT},
    {"pattern", TYPE_BIT_STRING, A_STRING},
    {"items", TYPE_BIT_ARRAY, are_items, "must be a schema"},
    {"prefixItems", TYPE_BIT_ARRAY, SCHEMAS},
    {"additionalItems", TYPE_BIT_ARRAY, A_SCHEMA},
    {"minItems", TYPE_BIT_ARRAY, A_COUNT},
    {"maxItems", TYPE_BIT_ARRAY, A_COUNT},
    {"uniqueItems", TYPE_BIT_ARRAY, is_boolean, "must be true or false"},
    {"properties", TYPE_BIT_OBJECT, are_properties, "must be an object of schemas"},
    {"required", TYPE_BIT_OBJECT, are_names, "must be an array of strings"},
    {"additionalProperties", TYPE_BIT_OBJECT, A_SCHEMA},
    {"propertyNames", TYPE_BIT_OBJECT, A_SCHEMA},
    {"minProperties", TYPE_BIT_OBJECT, A_COUNT},
    {"maxProperties", TYPE_BIT_OBJECT, A_COUNT},
};

/* These forbid no value. */
static bool is_annotation(str name) {
    static const char *const names[] = {
        "$schema",       "$id",      "id",        "$anchor",          "$comment",           "$defs",
        "definitions",   "title",    "default",   "description",      "examples",           "example",
        "deprecated",    "readOnly", "writeOnly", "contentEncoding",  "contentMediaType",   "contentSchema",
        "discriminator", "nullable", "strict",    "propertyOrdering", "markdownDescription"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (str_is(name, names[i]))
            return true;
    return str_starts_with(name, str_from("x-"));
}

static const struct keyword *find_keyword(str name) {
    for (size_t i = 0; i < COUNT(keywords); i++)
        if (str_is(name, keywords[i].name))
            return &keywords[i];
    return NULL;
}

static bool holds_rounded_number(grammar_builder *b, const json_t *value) {
    if (!infer_grammar_spend(b, (json_array_size(value) + json_object_size(value)) / 4))
        return false;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (holds_rounded_number(b, json_array_get(value, i)))
            return true;
    FOR_EACH_ENTRY(entry, value) {
        if (holds_rounded_number(b, json_object_iter_value(entry)))
            return true;
    }
    return infer_number_may_be_rounded(value);
}

static void check_value(schema_reader *r, const json_t *schema, const struct keyword *keyword,
                        const json_t *value) {
    const size_t size = json_array_size(value) + json_object_size(value);
    const int32_t n_checked = (int32_t)r->checked.n_records;
    if (size > LARGE_VALUE_ITEMS &&
        infer_grammar_intern(r->b, &r->checked, &value, sizeof(void *)) < n_checked)
        return;
    infer_grammar_spend(r->b, size / 4);
    const bool lists_values = strcmp(keyword->name, "enum") == 0 || strcmp(keyword->name, "const") == 0;
    if (!keyword->fits(value))
        fail_at(r, INFER_ERROR_ARGUMENT, schema, keyword->name, keyword->complaint);
    else if (lists_values && holds_rounded_number(r->b, value))
        fail_at(r, INFER_ERROR_UNSUPPORTED, schema, keyword->name,
                "a listed number of 2^53 or more is exact only as an integer within int64_t");
}

static void check_keywords(schema_reader *r, const json_t *schema) {
    FOR_EACH_ENTRY(entry, schema) {
        const str name = key_of(entry);
        if (!infer_grammar_spend(r->b, 2 + name.length / 64))
            return;
        const struct keyword *known = find_keyword(name);
        if (known)
            check_value(r, schema, known, json_object_iter_value(entry));
        else if (!is_annotation(name))
            fail_at(r, INFER_ERROR_UNSUPPORTED, schema, name.data, "this keyword cannot be enforced");
    }
    if (schema != r->document && json_object_get(schema, "$id") &&
        (json_object_get(schema, "$defs") || json_object_get(schema, "definitions")))
        fail_at(r, INFER_ERROR_UNSUPPORTED, schema, "$id",
                "a schema inside another cannot have its own base");
}

/* ---- Sets ---- */

static const json_t *resolve(schema_reader *r, const json_t *schema) {
    const str reference = string_of(json_object_get(schema, "$ref"));
    if (!reference.data || !infer_grammar_spend(r->b, reference.length / 4))
        return NULL;
    const json_t *target = infer_pointer_follow(r->document, reference);
    if (!is_local_pointer(reference))
        fail_at(r, INFER_ERROR_UNSUPPORTED, schema, "$ref",
                "only such references as #/$defs/name are followed");
    else if (!is_schema(target))
        fail_at(r, INFER_ERROR_ARGUMENT, schema, "$ref", "it points to no schema");
    return target;
}

bool infer_schema_has_member(const schema_set *set, const json_t *schema) {
    FOR_EACH_MEMBER(member, set) {
        if (*member == schema)
            return true;
    }
    return false;
}

void infer_schema_add(schema_reader *r, schema_set *set, const json_t *schema) {
    if (!schema || !infer_grammar_spend(r->b, 1) || infer_schema_has_member(set, schema))
        return;
    if (set->n_members == MAX_SET_MEMBERS)
        infer_grammar_fail(r->b, INFER_ERROR_UNSUPPORTED, "more than %d schemas apply to one value",
                           MAX_SET_MEMBERS);
    check_keywords(r, schema);
    if (has_failed(r->b))
        return;
    set->members[set->n_members++] = schema;
    infer_schema_add(r, set, resolve(r, schema));
    const json_t *all = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        infer_schema_add(r, set, json_array_get(all, i));
}

void infer_schema_take_branch(schema_reader *r, schema_set *set, const json_t *alternatives, size_t index) {
    infer_schema_add(r, set, alternatives);
    infer_schema_add(r, set, json_array_get(alternatives, index));
}

static bool only_leads_on(schema_reader *r, const schema_set *set, const json_t *member) {
    FOR_EACH_ENTRY(entry, member) {
        const str name = key_of(entry);
        const bool is_taken =
            str_is(name, "anyOf") && infer_schema_has_member(set, json_object_iter_value(entry));
        const bool is_idle = is_taken || str_is(name, "$ref") || str_is(name, "allOf") ||
                             (is_annotation(name) && !str_is(name, "discriminator"));
        if (!infer_grammar_spend(r->b, 1 + name.length / 64) || !is_idle)
            return false;
    }
    return !json_is_false(member);
}

/* An array goes with the schema that holds it. One that stays keeps its branch, which a oneOf looks for. */
schema_set infer_schema_essentials(schema_reader *r, const schema_set *set) {
    schema_set kept = {0}, dropped_arrays = {0};
    bool is_branch = false;
    FOR_EACH_MEMBER(member, set) {
        const bool is_dropped = json_is_array(*member) ? infer_schema_has_member(&dropped_arrays, *member)
                                                       : !is_branch && only_leads_on(r, set, *member);
        if (is_dropped)
            dropped_arrays.members[dropped_arrays.n_members++] = json_object_get(*member, "anyOf");
        else
            kept.members[kept.n_members++] = *member;
        is_branch = !is_dropped && json_is_array(*member);
    }
    return kept;
}

const json_t *infer_schema_find(const schema_set *set, const char *keyword) {
    FOR_EACH_MEMBER(member, set) {
        if (json_object_get(*member, keyword))
            return json_object_get(*member, keyword);
    }
    return NULL;
}

const json_t *infer_schema_open_alternatives(const schema_set *set) {
    FOR_EACH_MEMBER(member, set) {
        const json_t *lists[] = {json_object_get(*member, "anyOf"), json_object_get(*member, "oneOf")};
        for (size_t i = 0; i < COUNT(lists); i++)
            if (lists[i] && !infer_schema_has_member(set, lists[i]))
                return lists[i];
    }
    return NULL;
}

bool infer_schema_forbids_all(const json_t *schema) {
    const json_t *negated = json_object_get(schema, "not");
    return json_is_false(schema) || json_is_true(negated) ||
           (json_is_object(negated) && !json_object_size(negated));
}

static int types_of(const json_t *schema) {
    if (infer_schema_forbids_all(schema))
        return 0;
    const json_t *names = json_object_get(schema, "type");
    int types = names ? infer_schema_type_named(names) : TYPE_BITS_ALL;
    for (size_t i = 0; i < json_array_size(names); i++)
        types |= infer_schema_type_named(json_array_get(names, i));
    return types;
}

int infer_schema_types(const schema_set *set) {
    int types = TYPE_BITS_ALL;
    FOR_EACH_MEMBER(member, set) {
        types &= types_of(*member);
    }
    return types;
}

int infer_schema_types_described(const schema_set *set) {
    int types = 0;
    for (size_t i = 0; i < COUNT(keywords); i++)
        if (keywords[i].types & ~types && infer_schema_find(set, keywords[i].name))
            types |= keywords[i].types;
    return types;
}

static int32_t count_of(const json_t *count, int32_t absent) {
    return !count ? absent : (int32_t)fmin(json_number_value(count), UNBOUNDED);
}

range infer_schema_counts(const schema_set *set, const char *min_keyword, const char *max_keyword) {
    range counts = {0, UNBOUNDED};
    FOR_EACH_MEMBER(member, set) {
        const int32_t min = count_of(json_object_get(*member, min_keyword), 0);
        const int32_t max = count_of(json_object_get(*member, max_keyword), UNBOUNDED);
        counts = (range){min > counts.first ? min : counts.first, max < counts.last ? max : counts.last};
    }
    return counts;
}

void infer_schema_property(schema_reader *r, schema_set *out, const schema_set *set, const char *name) {
    out->n_members = 0;
    infer_grammar_spend(r->b, set->n_members);
    FOR_EACH_MEMBER(member, set) {
        const json_t *listed = name ? json_object_get(json_object_get(*member, "properties"), name) : NULL;
        infer_schema_add(r, out, listed ? listed : json_object_get(*member, "additionalProperties"));
    }
}

/* Before draft 2020-12, a tuple was an array in `items`, and the rest was `additionalItems`. */
size_t infer_schema_count_prefix(const schema_set *set) {
    size_t n = 0;
    FOR_EACH_MEMBER(member, set) {
        const size_t n_new = json_array_size(json_object_get(*member, "prefixItems"));
        const size_t n_old = json_array_size(json_object_get(*member, "items"));
        n = n_new > n ? n_new : n;
        n = n_old > n ? n_old : n;
    }
    return n;
}

void infer_schema_item(schema_reader *r, schema_set *out, const schema_set *set, size_t index) {
    out->n_members = 0;
    infer_grammar_spend(r->b, set->n_members);
    FOR_EACH_MEMBER(member, set) {
        const json_t *own = json_array_get(json_object_get(*member, "prefixItems"), index);
        const json_t *items = json_object_get(*member, "items");
        infer_schema_add(r, out, own);
        if (json_is_array(items))
            infer_schema_add(r, out,
                             index < json_array_size(items) ? json_array_get(items, index)
                                                            : json_object_get(*member, "additionalItems"));
        else if (!own)
            infer_schema_add(r, out, items);
    }
}
