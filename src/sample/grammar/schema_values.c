#include "sample/grammar/schema_values.h"

#include "base/hash.h"
#include "sample/grammar/formats.h"

enum {
    MAX_DIVISOR = 1000
};

/* ---- Strings ---- */

static term read_pattern(schema_reader *r, const json_t *schema, const char *keyword, str pattern) {
    if (pattern.length == 0 || has_failed(r->b))
        return TERM_ALL;
    const term t = infer_term_pattern(&r->pool, pattern);
    infer_schema_blame(r, schema, keyword);
    return t;
}

static term read_format(schema_reader *r, const json_t *schema) {
    const str name = string_of(json_object_get(schema, "format"));
    if (!name.data || has_failed(r->b))
        return TERM_ALL;
    const char *pattern = infer_format_pattern(name, json_object_get(schema, "pattern"));
    if (pattern)
        return read_pattern(r, schema, "format", str_from(pattern));
    infer_grammar_fail(r->b, INFER_ERROR_UNSUPPORTED, "\"%.*s\" cannot be enforced", STR_ARGS(name));
    infer_schema_blame(r, schema, "format");
    return TERM_NONE;
}

static term read_content(schema_reader *r, const schema_set *set, bool ignores_formats) {
    term content = TERM_ALL;
    FOR_EACH_MEMBER(member, set) {
        const str pattern = string_of(json_object_get(*member, "pattern"));
        content = infer_term_and(&r->pool, content, read_pattern(r, *member, "pattern", pattern));
        if (!ignores_formats)
            content = infer_term_and(&r->pool, content, read_format(r, *member));
    }
    return content;
}

term infer_schema_string_content(schema_reader *r, const schema_set *set) {
    return read_content(r, set, false);
}

static term sized_content(schema_reader *r, const schema_set *set, bool ignores_formats) {
    const range length = infer_schema_counts(set, "minLength", "maxLength");
    const term content = read_content(r, set, ignores_formats);
    return infer_term_and(&r->pool, content,
                          infer_term_repeat(&r->pool, TERM_CHARACTER, length.first, length.last));
}

term infer_schema_strings(schema_reader *r, const schema_set *set) {
    if (!infer_schema_lists_values(set))
        return infer_schema_types(set) & TYPE_BIT_STRING ? sized_content(r, set, false) : TERM_NONE;
    text_list listed = {0};
    listed_values values = {r, set};
    for (const json_t *value; (value = infer_schema_next_value(&values));)
        if (json_is_string(value))
            infer_text_list_add(&r->pool, &listed, string_of(value));
    return infer_text_list_choice(&r->pool, &listed);
}

/* ---- Numbers ---- */

/* `sign` is 1 for a low bound, and -1 for a high one. */
static void tighten(number_bound *bound, number_bound other, int sign) {
    if (!json_is_number(other.value))
        return;
    const int order = bound->value ? sign * infer_number_compare(other.value, bound->value) : 1;
    if (order > 0 || (order == 0 && other.is_exclusive))
        *bound = other;
}

/* In draft 4, the exclusive keyword was a flag on the other. */
static void read_bound(number_bound *bound, const json_t *inclusive, const json_t *exclusive, int sign) {
    tighten(bound, (number_bound){inclusive, json_is_true(exclusive)}, sign);
    tighten(bound, (number_bound){exclusive, true}, sign);
}

/* A multiple of both, or 0 if there is none that we can count to. */
static int32_t common_multiple(int32_t a, const json_t *b) {
    const double divisor = json_number_value(b);
    if (divisor < 1 || divisor > MAX_DIVISOR || !infer_number_is_whole(b))
        return 0;
    int32_t multiple = (int32_t)divisor;
    while (a > 0 && multiple % a != 0)
        multiple += (int32_t)divisor;
    return multiple <= MAX_DIVISOR ? multiple : 0;
}

number_limits infer_schema_number_limits(schema_reader *r, const schema_set *set) {
    number_limits limits = {0};
    FOR_EACH_MEMBER(member, set) {
        const json_t *m = *member, *divisor = json_object_get(m, "multipleOf");
        read_bound(&limits.low, json_object_get(m, "minimum"), json_object_get(m, "exclusiveMinimum"), 1);
        read_bound(&limits.high, json_object_get(m, "maximum"), json_object_get(m, "exclusiveMaximum"), -1);
        if (!divisor)
            continue;
        limits.divisor = common_multiple(limits.divisor, divisor);
        if (!limits.divisor)
            infer_schema_refuse(r, &(schema_set){1, {m}}, "multipleOf",
                                "only a whole number from 1 to 1000 can be enforced");
    }
    return limits;
}

/* ---- Listed values ---- */

int infer_schema_type_of(const json_t *value) {
    if (json_is_number(value))
        return infer_number_is_whole(value) ? TYPE_BIT_INTEGER : TYPE_BIT_FRACTION;
    return json_is_string(value)   ? TYPE_BIT_STRING
           : json_is_array(value)  ? TYPE_BIT_ARRAY
           : json_is_object(value) ? TYPE_BIT_OBJECT
           : json_is_null(value)   ? TYPE_BIT_NULL
                                   : TYPE_BIT_BOOLEAN;
}

/* Unlike json_equal, this finds 1 equal to 1.0. */
static bool are_equal(grammar_builder *builder, const json_t *a, const json_t *b) {
    if (!b || !infer_grammar_spend(builder, 1 + json_string_length(a) / 256))
        return false;
    if (json_is_number(a) && json_is_number(b))
        return infer_number_compare(a, b) == 0;
    if (json_typeof(a) != json_typeof(b) || json_array_size(a) != json_array_size(b) ||
        json_object_size(a) != json_object_size(b))
        return false;
    for (size_t i = 0; i < json_array_size(a); i++)
        if (!are_equal(builder, json_array_get(a, i), json_array_get(b, i)))
            return false;
    FOR_EACH_ENTRY(entry, a) {
        if (!are_equal(builder, json_object_iter_value(entry),
                       json_object_get(b, json_object_iter_key(entry))))
            return false;
    }
    return str_equal(string_of(a), string_of(b));
}

uint64_t infer_schema_hash_value(grammar_builder *b, const json_t *value) {
    if (!infer_grammar_spend(b, 1 + json_string_length(value) / 256))
        return 0;
    if (json_is_number(value)) { /* a listed whole number fits an integer */
        const double x = json_number_value(value);
        const json_int_t whole = json_is_integer(value) ? json_integer_value(value) : (json_int_t)x;
        return infer_hash((uint64_t)whole, &(double){x == 0 ? 0 : x}, sizeof x);
    }
    uint64_t hash = infer_hash(json_typeof(value), json_string_value(value), json_string_length(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        hash = infer_hash(infer_schema_hash_value(b, json_array_get(value, i)), &hash, sizeof hash);
    FOR_EACH_ENTRY(entry, value) { /* a sum, since their order does not count */
        const str key = key_of(entry);
        hash += infer_hash(infer_schema_hash_value(b, json_object_iter_value(entry)), key.data, key.length);
    }
    return hash;
}

/* Where in the list a value with this one's hash first stands, or -1. If that is not known, it is `place`. */
static int32_t first_place(schema_reader *r, const json_t *list, const json_t *value, int32_t place) {
    const uint64_t key[] = {(uintptr_t)list, infer_schema_hash_value(r->b, value)};
    const int32_t id = infer_grammar_intern(r->b, &r->listed, key, sizeof key);
    if (id >= 0 && r->listed.records[id].value < 0)
        r->listed.records[id].value = place;
    return id < 0 ? -1 : r->listed.records[id].value;
}

static bool is_in(schema_reader *r, const json_t *value, const json_t *list) {
    const int32_t n = (int32_t)json_array_size(list);
    const bool is_new = n > 0 && first_place(r, list, json_array_get(list, 0), -1) < 0;
    for (int32_t i = 0; is_new && i < n && !has_failed(r->b); i++)
        first_place(r, list, json_array_get(list, (size_t)i), i);
    for (int32_t i = first_place(r, list, value, -1); i >= 0 && i < n && !has_failed(r->b); i++)
        if (are_equal(r->b, value, json_array_get(list, (size_t)i)))
            return true;
    return false;
}

/* `source` is an enum that the value is known to be in. */
static bool admits(const listed_values *values, const json_t *value, const json_t *source) {
    schema_reader *r = values->r;
    const schema_set *set = values->set;
    if (!(infer_schema_types(set) & infer_schema_type_of(value)))
        return false;
    FOR_EACH_MEMBER(member, set) {
        const json_t *constant = json_object_get(*member, "const"), *list = json_object_get(*member, "enum");
        if ((constant && !are_equal(r->b, value, constant)) ||
            (list && list != source && !is_in(r, value, list)))
            return false;
    }
    if (json_is_string(value))
        return infer_term_matches(&r->pool, sized_content(r, set, values->ignores_formats), string_of(value));
    if (!json_is_number(value))
        return true;
    const number_limits limits = infer_schema_number_limits(r, set);
    if (infer_number_may_be_cut_off(value, &limits))
        infer_schema_refuse(r, set, "exclusiveMinimum",
                            "a bound beyond int64_t cannot be told from a listed -2^63");
    return infer_number_is_within(value, &limits);
}

bool infer_schema_lists_values(const schema_set *set) {
    return infer_schema_find(set, "const") || infer_schema_find(set, "enum");
}

static const json_t *shortest_enum(const schema_set *set) {
    const json_t *shortest = NULL;
    FOR_EACH_MEMBER(member, set) {
        const json_t *list = json_object_get(*member, "enum");
        if (list && (!shortest || json_array_size(list) < json_array_size(shortest)))
            shortest = list;
    }
    return shortest;
}

const json_t *infer_schema_next_value(listed_values *values) {
    const schema_set *set = values->set;
    const json_t *constant = infer_schema_find(set, "const");
    const json_t *list = constant ? NULL : shortest_enum(set);
    while (values->next < (constant ? 1 : json_array_size(list)) &&
           infer_grammar_spend(values->r->b, 4 * set->n_members)) {
        const json_t *value = constant ? constant : json_array_get(list, values->next);
        values->next++;
        if (admits(values, value, list))
            return value;
    }
    return NULL;
}
