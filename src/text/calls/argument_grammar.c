#include "text/calls/argument_grammar.h"

#include <stdlib.h>

/* ---- Schemas made from a tool's. Each is NULL if memory ran out. ---- */

static json_t *unless_failed(json_t *json, bool has_failed) {
    if (has_failed)
        json_decref(json);
    return has_failed ? NULL : json;
}

static json_t *outline_of(grammar_builder *b, const json_t *parameters) {
    const json_t *listed = json_object_get(parameters, "properties");
    const json_t *needed = json_object_get(parameters, "required");
    const json_t *others = json_object_get(parameters, "additionalProperties");
    const bool is_open = others ? !json_is_false(others) : json_object_size(listed) == 0;
    json_t *outline = json_pack("{ss s{} s[] sb}", "type", "object", "properties", "required",
                                "additionalProperties", is_open);
    json_t *properties = json_object_get(outline, "properties"),
           *required = json_object_get(outline, "required");
    bool failed = !outline;
    FOR_EACH_ENTRY(entry, listed) {
        json_t *types = infer_type_names(infer_parameter_types(parameters, key_of(entry), b));
        failed |= json_object_set_new(properties, key_of(entry).data, json_pack("{so}", "type", types)) != 0;
    }
    for (size_t i = 0; i < json_array_size(needed); i++) {
        json_t *name = json_array_get(needed, i);
        if (json_is_string(name) &&
            json_object_getn(listed, json_string_value(name), json_string_length(name)))
            failed |= json_array_append(required, name) != 0;
    }
    return unless_failed(outline, failed);
}

/* A raw string that reads as another of its parameter's types is parsed as that, and would escape that type's
 * constraints. This schema forbids such strings, and a few like them. */
static json_t *disambiguation_of(grammar_builder *b, const json_t *parameters) {
    static const struct {
        int type;
        const char *unlike;
    } rivals[] = {{TYPE_BIT_ARRAY, "^\\s*([^\\s[]|$)|[^\\s\\]]\\s*$"},
                  {TYPE_BIT_OBJECT, "^\\s*([^\\s{]|$)|[^\\s}]\\s*$"},
                  {TYPE_BITS_NUMBER, "^\\s*(0[0-9]|$)|[^-+.0-9eE\\s]|[0-9]-|\\..*\\."}};
    const json_t *listed = json_object_get(parameters, "properties");
    json_t *schema = listed ? json_pack("{s{}}", "properties") : json_true();
    bool failed = !schema;
    FOR_EACH_ENTRY(entry, listed) {
        const int types = infer_parameter_types(parameters, key_of(entry), b);
        if (!(types & TYPE_BIT_STRING) || types == TYPE_BIT_STRING || types == TYPE_BITS_ALL)
            continue;
        json_t *patterns = json_pack("[b]", true);
        for (size_t i = 0; i < COUNT(rivals); i++)
            if (types & rivals[i].type)
                failed |=
                    json_array_append_new(patterns, json_pack("{ss}", "pattern", rivals[i].unlike)) != 0;
        failed |= json_object_set_new(json_object_get(schema, "properties"), key_of(entry).data,
                                      json_pack("{so}", "allOf", patterns)) != 0;
    }
    return unless_failed(schema, failed);
}

/* As Jinja's dictsort does, for ASCII. */
static int compare_keys(const void *a, const void *b) {
    const char *const x = *(const char *const *)a, *const y = *(const char *const *)b;
    size_t i = 0;
    while (x[i] && ascii_lower(x[i]) == ascii_lower(y[i]))
        i++;
    const int order = (unsigned char)ascii_lower(x[i]) - (unsigned char)ascii_lower(y[i]);
    return order ? order : strcmp(x, y);
}

static json_t *sorted_copy(json_t *json, const infer_allocator *allocator) {
    if (json_is_array(json)) {
        json_t *copy = json_array();
        bool failed = false;
        for (size_t i = 0; i < json_array_size(json) && !failed; i++)
            failed = json_array_append_new(copy, sorted_copy(json_array_get(json, i), allocator));
        return unless_failed(copy, failed);
    }
    if (!json_is_object(json))
        return json_incref(json);
    const char **keys = infer_alloc(allocator, json_object_size(json), sizeof *keys);
    if (!keys)
        return NULL;
    size_t n_keys = 0;
    FOR_EACH_ENTRY(entry, json) {
        keys[n_keys++] = json_object_iter_key(entry);
    }
    qsort(keys, n_keys, sizeof *keys, compare_keys);
    json_t *copy = json_object();
    bool failed = false;
    for (size_t i = 0; i < n_keys && !failed; i++)
        failed = json_object_set_new(copy, keys[i], sorted_copy(json_object_get(json, keys[i]), allocator));
    infer_release(allocator, keys);
    return unless_failed(copy, failed);
}

/* ---- Compiling ---- */

static json_dialect dialect_of(argument_syntax syntax) {
    if (syntax == SYNTAX_TAGS)
        return (json_dialect){
            .tags = {str_from(TAG_KEY_OPEN), str_from(TAG_KEY_CLOSE), str_from(TAG_VALUE_CLOSE)},
            .allows_python_constants = true};
    if (syntax == SYNTAX_BARE)
        return (json_dialect){str_from(BARE_QUOTE), .has_bare_keys = true, .is_compact = true,
                              .allows_python_constants = true};
    return (json_dialect){0};
}

/* Properties are written in the schema's order, and a model that has learnt another would skip the optional
 * ones. With bare keys, it has learnt them sorted. */
static grammar_node compile(argument_writer *w, schema_compiler **compiler, json_t *parameters) {
    grammar_builder *b = w->b;
    const json_dialect dialect = dialect_of(w->syntax);
    if (!*compiler)
        *compiler = infer_schema_compiler_create(b, &dialect);
    json_t *document =
        w->syntax == SYNTAX_BARE ? sorted_copy(parameters, b->allocator) : json_incref(parameters);
    json_t *schema = json_pack("{ss s[Oo]}", "type", "object", "allOf", document,
                               w->syntax == SYNTAX_TAGS ? disambiguation_of(b, parameters) : json_true());
    const grammar_node node = schema
                                  ? infer_schema_compile(*compiler, document, schema)
                                  : infer_grammar_fail(b, INFER_ERROR_MEMORY, "out of memory for a schema");
    json_decref(schema);
    json_decref(document);
    return node;
}

static grammar_node compile_new(argument_writer *w, json_t *parameters) {
    const grammar_node node = compile(w, &w->compiler, parameters);
    json_decref(parameters);
    return node;
}

grammar_node infer_arguments_write(argument_writer *w, json_t *parameters, bool is_strict) {
    if (has_failed(w->b))
        return GRAMMAR_NOTHING;
    if (!parameters)
        return compile_new(w, json_pack("{sb}", "additionalProperties", false));
    if (is_strict)
        return compile(w, &w->compiler, parameters);
    infer_grammar_begin_attempt(w->b);
    const grammar_node node = compile(w, &w->attempting, parameters);
    if (!infer_grammar_end_attempt(w->b))
        return node;
    infer_schema_compiler_free(w->attempting);
    w->attempting = NULL;
    return compile_new(w, outline_of(w->b, parameters));
}

void infer_argument_writer_release(argument_writer *w) {
    infer_schema_compiler_free(w->compiler);
    infer_schema_compiler_free(w->attempting);
}
