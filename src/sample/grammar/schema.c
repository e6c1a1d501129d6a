/* From JSON Schema to nodes. Each set of schemas is declared when it is first met and defined later, in turn,
 * so neither recursion nor depth in a schema makes this recurse. */

#include "base/float_mode.h"
#include "sample/grammar/schema_exclusions.h"
#include "sample/grammar/schema_plan.h"

typedef struct schema_compiler {
    schema_reader r;
    json_syntaxes syntaxes;
    json_syntax *syntax; /* of the value that is being written */
    interner values;     /* of pending_value, up to its last member; the value is the node */
    branch_indexes indexes;
} compiler;

typedef struct pending_value {
    json_syntax *syntax;
    schema_set set;
} pending_value;

static grammar_node node_for(compiler *c, json_syntax *syntax, const schema_set *set) {
    const pending_value value = {syntax, infer_schema_essentials(&c->r, set)};
    const size_t n_bytes = offsetof(pending_value, set.members) + value.set.n_members * sizeof(void *);
    const int32_t id = infer_grammar_intern(c->r.b, &c->values, &value, n_bytes);
    if (id >= 0 && c->values.records[id].value < 0)
        c->values.records[id].value = infer_grammar_declare(c->r.b);
    return id < 0 ? GRAMMAR_NOTHING : c->values.records[id].value;
}

/* Blames the first of these keywords that the set has for an error that has just come up. */
static void blame_any(compiler *c, const schema_set *set, const char *const *keywords) {
    for (; *keywords; keywords++) {
        FOR_EACH_MEMBER(member, set) {
            if (json_object_get(*member, *keywords)) {
                infer_schema_blame(&c->r, *member, *keywords);
                return;
            }
        }
    }
}

/* ---- Scalars ---- */

static grammar_node write_string(compiler *c, const schema_set *set) {
    const term content = infer_schema_string_content(&c->r, set);
    if (has_failed(c->r.b))
        return GRAMMAR_NOTHING;
    const grammar_node node =
        infer_syntax_string(c->syntax, content, infer_schema_counts(set, "minLength", "maxLength"));
    blame_any(c, set, (const char *const[]){"pattern", "format", "maxLength", NULL});
    return node;
}

static grammar_node write_number(compiler *c, const schema_set *set, bool allows_fractions) {
    const number_limits limits = infer_schema_number_limits(&c->r, set);
    if (has_failed(c->r.b))
        return GRAMMAR_NOTHING;
    const grammar_node node = infer_term_write(&c->syntax->plain, &c->r.pool,
                                               infer_number_term(&c->r.pool, &limits, allows_fractions));
    blame_any(c, set, (const char *const[]){"multipleOf", NULL});
    return node;
}

static grammar_node write_listed(compiler *c, const schema_set *set) {
    const int unchecked = infer_schema_types_described(set) & (TYPE_BIT_ARRAY | TYPE_BIT_OBJECT);
    node_list forms = {0};
    listed_values values = {&c->r, set};
    for (const json_t *value; (value = infer_schema_next_value(&values));) {
        if (infer_schema_type_of(value) & unchecked)
            infer_schema_refuse(&c->r, set, infer_schema_find(set, "const") ? "const" : "enum",
                                "a listed array or object cannot be held to other keywords too");
        infer_node_list_add(c->r.b, &forms, infer_syntax_constant(c->syntax, value));
    }
    return infer_node_list_choice(c->r.b, &forms);
}

/* ---- Arrays ---- */

static grammar_node item_at(compiler *c, const schema_set *set, int32_t index) {
    schema_set item;
    infer_schema_item(&c->r, &item, set, (size_t)index);
    return node_for(c, c->syntax->inner, &item);
}

static int32_t less(int32_t count, int32_t n) {
    return count == UNBOUNDED ? count : count > n ? count - n : 0;
}

static grammar_node write_array(compiler *c, const schema_set *set) {
    grammar_builder *b = c->r.b;
    const range counts = infer_schema_counts(set, "minItems", "maxItems");
    FOR_EACH_MEMBER(member, set) {
        if (json_is_true(json_object_get(*member, "uniqueItems")) && counts.last > 1)
            infer_schema_refuse(&c->r, &(schema_set){1, {*member}}, "uniqueItems",
                                "this keyword cannot be enforced");
    }
    if (counts.first > counts.last)
        return GRAMMAR_NOTHING;
    if (counts.last == 0)
        return infer_syntax_enclose(c->syntax, "[]", GRAMMAR_NOTHING, true);

    /* The items that are spelled out: at least the first. */
    int32_t n = (int32_t)infer_schema_count_prefix(set);
    n = n < 1 ? 1 : n < counts.last ? n : counts.last;
    grammar_node rest = infer_grammar_repeat(b, SEQUENCE(b, c->syntax->comma, item_at(c, set, n)),
                                             less(counts.first, n), less(counts.last, n));
    for (int32_t i = n - 1; i > 0; i--)
        rest = infer_grammar_repeat(b, SEQUENCE(b, c->syntax->comma, item_at(c, set, i), rest),
                                    i < counts.first, 1);
    return infer_syntax_enclose(c->syntax, "[]", SEQUENCE(b, item_at(c, set, 0), rest), counts.first == 0);
}

/* ---- Objects ---- */

static term allowed_names(compiler *c, const schema_set *set) {
    schema_set names = {0};
    FOR_EACH_MEMBER(member, set) {
        infer_schema_add(&c->r, &names, json_object_get(*member, "propertyNames"));
    }
    if (infer_schema_open_alternatives(&names) || infer_schema_find(&names, "not"))
        infer_schema_refuse(&c->r, set, "propertyNames", "alternatives cannot be enforced here");
    return infer_schema_strings(&c->r, &names);
}

static grammar_node write_property(compiler *c, const schema_set *set, grammar_node key, const char *name) {
    schema_set value;
    infer_schema_property(&c->r, &value, set, name);
    return SEQUENCE(c->r.b, key, node_for(c, c->syntax->inner, &value), c->syntax->after_value);
}

/* One that is not listed. */
static grammar_node write_other_property(compiler *c, const schema_set *set, const interner *listed,
                                         term names) {
    term_pool *pool = &c->r.pool;
    if (has_failed(c->r.b))
        return GRAMMAR_NOTHING;
    text_list listed_names = {0};
    for (size_t i = 0; i < listed->n_records; i++)
        infer_text_list_add(pool, &listed_names, str_from(listed->records[i].data));
    const term taken = infer_text_list_choice(pool, &listed_names);
    const grammar_node key =
        infer_syntax_any_key(c->syntax, infer_term_and(pool, names, infer_term_not(pool, taken)));
    blame_any(c, set, (const char *const[]){"propertyNames", "additionalProperties", "required", NULL});
    return write_property(c, set, key, NULL);
}

/* Built from the end: `first` is what is left if nothing has been written yet, and `rest` if something has.
 */
static grammar_node write_object(compiler *c, const schema_set *set) {
    grammar_builder *b = c->r.b;
    const range counts = infer_schema_counts(set, "minProperties", "maxProperties");
    const term names = allowed_names(c, set);
    interner listed = infer_schema_list_properties(&c->r, set);
    const int32_t n_listed = (int32_t)listed.n_records, max_others = less(counts.last, n_listed);

    grammar_node first = GRAMMAR_NOTHING, rest = GRAMMAR_EMPTY;
    if (max_others > 0 && infer_schema_writes_others(set)) {
        const grammar_node other = write_other_property(c, set, &listed, names);
        const grammar_node another = SEQUENCE(b, c->syntax->comma, other);
        first = SEQUENCE(b, other, infer_grammar_repeat(b, another, 0, less(max_others, 1)));
        rest = infer_grammar_repeat(b, another, 0, max_others);
    }
    int32_t n_required = 0;
    for (int32_t i = n_listed; i-- > 0 && !has_failed(b);) {
        const str name = str_from(listed.records[i].data);
        const bool is_required = listed.records[i].value;
        const grammar_node key =
            infer_term_matches(&c->r.pool, names, name) ? infer_syntax_key(c->syntax, name) : GRAMMAR_NOTHING;
        const grammar_node from_here = SEQUENCE(b, write_property(c, set, key, name.data), rest);
        const grammar_node with_comma = SEQUENCE(b, c->syntax->comma, from_here);
        first = is_required ? from_here : CHOICE(b, from_here, first);
        rest = is_required ? with_comma : CHOICE(b, with_comma, rest);
        n_required += is_required;
    }
    infer_interner_release(&listed);

    if (counts.last < n_listed)
        return infer_schema_refuse(&c->r, set, "maxProperties",
                                   "it cannot be less than the listed properties");
    if (counts.first > 1 && counts.first > n_required)
        return infer_schema_refuse(&c->r, set, "minProperties", "it can be 1, or what `required` ensures");
    return infer_syntax_enclose(c->syntax, "{}", first, n_required == 0 && counts.first == 0);
}

/* ---- Any value ---- */

static grammar_node write_alternatives(compiler *c, const schema_set *set, const json_t *alternatives) {
    node_list branches = {0};
    for (size_t i = 0; i < json_array_size(alternatives) && !has_failed(c->r.b); i++) {
        schema_set branch = *set;
        infer_schema_take_branch(&c->r, &branch, alternatives, i);
        infer_node_list_add(c->r.b, &branches, node_for(c, c->syntax, &branch));
    }
    return infer_node_list_choice(c->r.b, &branches);
}

static grammar_node write_value(compiler *c, const schema_set *set) {
    grammar_builder *b = c->r.b;
    infer_grammar_spend(b, 32 * set->n_members);
    const json_t *alternatives = infer_schema_open_alternatives(set);
    if (alternatives)
        return write_alternatives(c, set, alternatives);
    if (!infer_schema_check_exclusions(&c->r, &c->indexes, set))
        return GRAMMAR_NOTHING;
    if (infer_schema_lists_values(set))
        return write_listed(c, set);

    const int types =
        infer_schema_types_written(set) & (c->syntax->is_tagged ? TYPE_BIT_OBJECT : TYPE_BITS_ALL);
    node_list forms = {0};
    if (types & TYPE_BIT_NULL)
        infer_node_list_add(b, &forms, infer_syntax_constant(c->syntax, json_null()));
    if (types & TYPE_BIT_BOOLEAN)
        infer_node_list_add(b, &forms,
                            CHOICE(b, infer_syntax_constant(c->syntax, json_true()),
                                   infer_syntax_constant(c->syntax, json_false())));
    if (types & TYPE_BIT_INTEGER)
        infer_node_list_add(b, &forms, write_number(c, set, types & TYPE_BIT_FRACTION));
    if (types & TYPE_BIT_STRING)
        infer_node_list_add(b, &forms, write_string(c, set));
    c->syntax = c->syntax->containers;
    if (types & TYPE_BIT_ARRAY)
        infer_node_list_add(b, &forms, write_array(c, set));
    if (types & TYPE_BIT_OBJECT)
        infer_node_list_add(b, &forms, write_object(c, set));
    return infer_node_list_choice(b, &forms);
}

static grammar_node write_all(compiler *c, const json_t *schema) {
    pending_value value = {0};
    infer_schema_add(&c->r, &value.set, schema);
    const grammar_node root = node_for(c, c->syntax, &value.set);
    for (size_t i = 0; i < c->values.n_records && !has_failed(c->r.b); i++) {
        const interned record = c->values.records[i];
        memcpy(&value, record.data, record.n_bytes);
        c->syntax = value.syntax;
        infer_grammar_define(c->r.b, record.value, write_value(c, &value.set));
    }
    return has_failed(c->r.b) ? GRAMMAR_NOTHING : root;
}

/* ---- Compilers ---- */

schema_compiler *infer_schema_compiler_create(grammar_builder *b, const json_dialect *dialect) {
    if (has_failed(b))
        return NULL;
    compiler *c = infer_alloc(b->allocator, 1, sizeof *c);
    if (!c) {
        infer_grammar_fail(b, INFER_ERROR_MEMORY, "out of memory for a schema");
        return NULL;
    }
    c->r.b = b;
    c->values.memory.allocator = c->r.checked.memory.allocator = c->r.listed.memory.allocator = b->allocator;
    c->indexes.lists.memory.allocator = c->indexes.marks.memory.allocator = b->allocator;
    infer_terms_init(&c->r.pool, b);
    infer_syntaxes_init(&c->syntaxes, &c->r.pool, dialect);
    return c;
}

grammar_node infer_schema_compile(schema_compiler *c, const json_t *document, const json_t *schema) {
    if (!c)
        return GRAMMAR_NOTHING;
    if (!json_is_object(schema) && !json_is_boolean(schema))
        return infer_grammar_fail(c->r.b, INFER_ERROR_ARGUMENT, "a schema must be an object, true or false");
    const fenv_t host_mode = enter_default_mode(); /* must not sway the spelling of numbers */
    c->r.document = document;
    c->syntax = c->syntaxes.at;
    const grammar_node root = write_all(c, schema);
    infer_interner_release(&c->values); /* these know schemas by their addresses */
    infer_interner_release(&c->r.checked);
    infer_interner_release(&c->r.listed);
    infer_branch_indexes_release(&c->indexes);
    fesetenv(&host_mode);
    return infer_grammar_can_match(c->r.b, root)
               ? root
               : infer_grammar_fail(c->r.b, INFER_ERROR_ARGUMENT, "no value can satisfy the schema");
}

void infer_schema_compiler_free(schema_compiler *c) {
    if (!c)
        return;
    infer_syntaxes_release(&c->syntaxes);
    infer_terms_release(&c->r.pool);
    infer_release(c->r.b->allocator, c);
}

grammar_node infer_grammar_schema(grammar_builder *b, const json_t *document, const json_t *schema,
                                  const json_dialect *dialect) {
    schema_compiler *c = infer_schema_compiler_create(b, dialect);
    const grammar_node root = infer_schema_compile(c, document, schema);
    infer_schema_compiler_free(c);
    return root;
}
