#include "text/jinja/builtins.h"

static const builtin *find(const builtin *table, str name) {
    for (; table->name && name.length > 0; table++)
        if (table->name[0] == name.data[0] && str_is(name, table->name))
            return table;
    return NULL;
}

const builtin *infer_jinja_find_filter(str name) {
    const builtin *found = find(infer_jinja_scalar_filters, name);
    return found ? found : find(infer_jinja_sequence_filters, name);
}

const builtin *infer_jinja_find_test(str name) {
    return find(infer_jinja_tests, name);
}

const builtin *infer_jinja_find_method(value owner, str name) {
    switch (owner.kind) {
    case VALUE_STRING: return find(infer_jinja_string_methods, name);
    case VALUE_LIST: return find(infer_jinja_list_methods, name);
    case VALUE_TUPLE:
    case VALUE_RANGE: return find(infer_jinja_tuple_methods, name);
    case VALUE_DICT: return find(infer_jinja_dict_methods, name);
    case VALUE_LOOP: return find(infer_jinja_loop_methods, name);
    default: return NULL;
    }
}

const builtin *infer_jinja_find_function(str name) {
    return find(infer_jinja_functions, name);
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
