#include "text/jinja/builtins.h"

#include <math.h>

static const builtin *find(const builtin *table, str name) {
    for (; table->name && name.length > 0; table++)
        if (table->name[0] == name.data[0] && str_is(name, table->name))
            return table;
    return NULL;
}

const builtin *infer_jinja_find_filter(str name) {
    static const builtin *const tables[] = {infer_jinja_scalar_filters, infer_jinja_sequence_filters,
                                            infer_jinja_web_filters, infer_jinja_wrapping_filters};
    const builtin *found = NULL;
    for (size_t i = 0; !found && i < COUNT(tables); i++)
        found = find(tables[i], name);
    return found;
}

const builtin *infer_jinja_find_test(str name) {
    return find(infer_jinja_tests, name);
}

/* Python has these too. Were they merely undefined, a template could print nothing for them. */
static const builtin integer_attributes[] = {{"as_integer_ratio"},
                                             {"bit_count"},
                                             {"bit_length"},
                                             {"conjugate"},
                                             {"denominator"},
                                             {"from_bytes"},
                                             {"imag"},
                                             {"numerator"},
                                             {"real"},
                                             {"to_bytes"},
                                             {0}};
static const builtin range_attributes[] = {{"start"}, {"step"}, {"stop"}, {0}};
static const builtin view_attributes[] = {{"isdisjoint"}, {"mapping"}, {0}};
static const builtin macro_attributes[] = {{"arguments"},     {"caller"}, {"catch_kwargs"},
                                           {"catch_varargs"}, {"name"},   {0}};

static value float_is_integer(jinja *j, const invocation *call) {
    (void)j;
    return boolean_value(isfinite(call->self.real) && call->self.real == floor(call->self.real));
}

static const builtin float_methods[] = {{"is_integer", float_is_integer, ""},
                                        {"as_integer_ratio"},
                                        {"conjugate"},
                                        {"fromhex"},
                                        {"hex"},
                                        {"imag"},
                                        {"real"},
                                        {0}};

const builtin *infer_jinja_find_method(value owner, str name) {
    switch (owner.kind) {
    case VALUE_BOOLEAN:
    case VALUE_INTEGER: return find(integer_attributes, name);
    case VALUE_FLOAT: return find(float_methods, name);
    case VALUE_STRING: return find(infer_jinja_string_methods, name);
    case VALUE_LIST: return find(infer_jinja_list_methods, name);
    case VALUE_TUPLE: return find(infer_jinja_tuple_methods, name);
    case VALUE_RANGE:
        return find(find(range_attributes, name) ? range_attributes : infer_jinja_tuple_methods, name);
    case VALUE_VIEW: return find(view_attributes, name);
    case VALUE_DICT: return find(infer_jinja_dict_methods, name);
    case VALUE_LOOP: return find(infer_jinja_loop_methods, name);
    case VALUE_MACRO: return find(macro_attributes, name);
    case VALUE_BUILTIN: /* dict.fromkeys */
        return strcmp(owner.builtin.function->name, "dict") == 0 && str_is(name, "fromkeys")
                   ? find(infer_jinja_dict_methods, name)
                   : NULL;
    default: return NULL;
    }
}

const builtin *infer_jinja_find_function(str name) {
    return find(infer_jinja_functions, name);
}

value infer_jinja_bind(jinja *j, const builtin *method, value owner) {
    value *self = infer_jinja_alloc(j, 1, sizeof *self);
    *self = owner;
    return (value){.kind = VALUE_BUILTIN, .builtin = {method, self}};
}

static void bind_parameters(jinja *j, value *args, const builtin *function, const dict *arguments) {
    size_t n_bound = 0;
    const char *next = function->parameters;
    for (size_t i = 0; *next; i++) {
        str name = {next, strcspn(next, "? ")};
        bool is_optional = next[name.length] == '?';
        next += name.length + strspn(next + name.length, "? ");
        const value *given = i < arguments->length && arguments->entries[i].key.kind == VALUE_ABSENT
                                 ? &arguments->entries[i].item
                                 : infer_jinja_lookup_name(j, arguments, name);
        if (given) {
            args[i] = *given;
            n_bound++;
        } else if (!is_optional) {
            infer_jinja_fail(j, "'%s' needs the argument '%.*s'", function->name, STR_ARGS(name));
        }
    }
    if (n_bound < arguments->length)
        infer_jinja_fail(j, "unexpected argument for '%s', which takes (%s)", function->name,
                         function->parameters);
}

value infer_jinja_invoke(jinja *j, const builtin *function, value self, const dict *arguments) {
    if (!function->run)
        infer_jinja_unsupported(j, "'%s'", function->name);
    invocation call = {.self = self, .rest = arguments, .variant = function->variant};
    spend(j, 2 + arguments->length);
    if (function->parameters[0] != '*')
        bind_parameters(j, call.args, function, arguments);
    descend(j);
    value result = function->run(j, &call);
    ascend(j);
    return result;
}

list infer_jinja_unnamed_arguments(jinja *j, const dict *arguments) {
    list items = {0};
    for (size_t i = 0; i < arguments->length; i++) {
        const entry *argument = &arguments->entries[i];
        if (argument->key.kind != VALUE_ABSENT)
            infer_jinja_fail(j, "unexpected argument '%.*s'", STR_ARGS(bytes_of(argument->key.string)));
        infer_jinja_push(j, &items, argument->item);
    }
    return items;
}

void infer_jinja_put_arguments(jinja *j, dict *d, const dict *arguments) {
    for (size_t i = 0; i < arguments->length; i++) {
        const entry *argument = &arguments->entries[i];
        if (argument->key.kind != VALUE_ABSENT)
            infer_jinja_put(j, d, argument->key, argument->item);
        else if (i == 0)
            infer_jinja_update(j, d, argument->item);
        else
            infer_jinja_fail(j, "expected at most one unnamed argument");
    }
}
